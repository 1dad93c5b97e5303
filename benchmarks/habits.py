"""Train small networks on MNIST in the loops that people really write, and report the test error.

Nothing decays: neither the rate nor the weights. Adam takes the better of two rates for each loop.
"""

import dataclasses
import functools
from collections.abc import Iterator
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import optimizers
from benchmarks.tasks.layers import Layer, dense, init_mlp, softmax_loss
from benchmarks.tasks.task import PyTree

Examples = dict[str, np.ndarray]
CLASSES = 10
ADAM_RATES = 1e-3, 3e-3
OURS = "kronecker_descent", "hessian_free"


@dataclasses.dataclass(frozen=True)
class Habit:
    """A training loop.

    Attributes:
        side: The images are averaged down to this many pixels a side.
        hidden: The widths of the tanh layers.
        steps: The number of updates.
        batch_size: The number of examples in a batch.
        reuse: How many steps in a row get each batch.
        offset: A constant in the loss.
        white: The value of a white pixel.
        hinge: Whether the loss is a squared hinge, which is often exactly zero.
        short_every: After so many steps comes a batch of 3, as at the end of an epoch.
        corrupt_every: After so many steps comes a batch whose labels are weighted by 1e12, or NaN.
        heads: The batches cycle through so many tasks, each with its own last layer.
        pretraining: Steps of Adam before the loop, on the transposed images.
    """

    side: int = 14
    hidden: tuple[int, ...] = (64,)
    steps: int = 1500
    batch_size: int = 64
    reuse: int = 1
    offset: float = 0.0
    white: float = 1.0
    hinge: bool = False
    short_every: int | None = None
    corrupt_every: int | None = None
    heads: int = 1
    pretraining: int = 0


HABITS = {
    "A new batch each step": Habit(),
    **{f"Each batch used {n} times running": Habit(reuse=n) for n in (2, 4, 10)},
    "The same, 10 times, on a tiny network": Habit(7, (16,), batch_size=32, reuse=10),
    "The constant 1e5 added to the loss": Habit(offset=1e5),
    "Pixels left at 0 to 255": Habit(white=255.0),
    "A squared hinge loss": Habit(hinge=True),
    "A batch of 3 after every 50": Habit(hidden=(16,), short_every=50),
    "A corrupt batch after every 100": Habit(corrupt_every=100),
    "Batches that cycle through 4 heads": Habit(heads=4),
    "Batches that cycle through 8 heads": Habit(heads=8),
    "Fine-tuning a trained network": Habit(hidden=(128, 128), steps=200, pretraining=3000),
    "20,000 steps, 49-16-10": Habit(7, (16,), steps=20_000),
    "20,000 steps, 49-256-10": Habit(7, (256,), steps=20_000),
}


def forward_fn(params: tuple[list[Layer], list[Layer]], batch: PyTree) -> Array:
    (body, heads), x = params, batch["x"]
    for layer in body:
        x = jnp.tanh(dense(layer, x))
    return jnp.stack([dense(head, x) for head in heads])[batch["head"]]


def loss_fn(hinge: bool, logits: Array, batch: PyTree) -> Array:
    signs = 2 * jax.nn.one_hot(batch["y"], CLASSES, dtype=logits.dtype) - 1
    squared_hinge = jnp.square(jax.nn.relu(1 - signs * logits)).sum(-1).mean()
    loss = squared_hinge if hinge else softmax_loss(logits, batch)
    return batch["weight"] * loss + batch["offset"]


def build(name: str, hinge: bool, rate: Array | float) -> optax.GradientTransformationExtraArgs:
    if name == "hessian_free":
        return optimizers.hessian_free(forward_fn, functools.partial(loss_fn, hinge))
    if name == "kronecker_descent":
        return optimizers.kronecker_descent()
    return optax.apply_if_finite(optax.adam(rate), max_consecutive_errors=10)


@functools.partial(jax.jit, static_argnames=("name", "hinge"))
def step(name: str, hinge: bool, rate: float, carry: PyTree, batch: PyTree) -> PyTree:
    params, state = carry
    grads = jax.grad(lambda params: loss_fn(hinge, forward_fn(params, batch), batch))(params)
    updates, state = build(name, hinge, rate).update(grads, state, params, batch=batch)
    return optax.apply_updates(params, updates), state


def shrunk(habit: Habit, examples: Examples) -> Examples:
    """Take images of 28 × 28 pixels in [0, 1] to the habit's inputs."""
    pool = 28 // habit.side
    x = np.reshape(examples["x"], (-1, habit.side, pool, habit.side, pool)).mean((2, 4))
    return {"x": np.float32(habit.white * x.reshape(len(x), -1)), "y": np.asarray(examples["y"])}


def batches(habit: Habit, train: Examples, seed: int) -> Iterator[PyTree]:
    def is_due(period: int | None, index: int) -> bool:
        return period is not None and index % period == period - 1

    rng = np.random.default_rng(seed)
    for index in range(habit.steps // habit.reuse):
        size = 3 if is_due(habit.short_every, index) else habit.batch_size
        rows = rng.integers(len(train["y"]), size=size)
        weight = rng.choice([1e12, np.nan]) if is_due(habit.corrupt_every, index) else 1
        numbers = {"weight": np.float32(weight), "offset": np.float32(habit.offset)}
        batch = {"x": train["x"][rows], "y": train["y"][rows], "head": index % habit.heads}
        yield from [batch | numbers] * habit.reuse


def trained(habit: Habit, name: str, rate: float, train: Examples, seed: int) -> PyTree:
    if habit.pretraining:
        before = dataclasses.replace(habit, steps=habit.pretraining, pretraining=0)
        transposed = train | {"x": np.reshape(train["x"], (-1, 28, 28)).swapaxes(1, 2)}
        params = trained(before, "adam", ADAM_RATES[0], transposed, seed)
    else:
        body = init_mlp((habit.side**2, *habit.hidden), seed)
        seeds = range(seed + 1, seed + 1 + habit.heads)
        params = body, [init_mlp((habit.hidden[-1], CLASSES), each)[0] for each in seeds]
    carry = params, build(name, habit.hinge, rate).init(params)
    for batch in batches(habit, shrunk(habit, train), seed):
        carry = step(name, habit.hinge, rate, carry, batch)
    return carry[0]


def error_percent(habit: Habit, name: str, train: Examples, test: Examples, seed: int) -> float:
    """Return the test error after the loop, averaged over the heads."""
    test = shrunk(habit, test)

    def error(rate: float) -> float:
        params = trained(habit, name, rate, train, seed)
        guesses = [forward_fn(params, test | {"head": h}).argmax(-1) for h in range(habit.heads)]
        return 100 * float(np.mean(np.array(guesses) != test["y"]))

    return min(map(error, ADAM_RATES if name == "adam" else [1.0]))


def main() -> None:
    # The tests run short forms of these loops, and need none of what follows.
    from benchmarks import arguments
    from benchmarks.report import RESULTS, markdown_table
    from benchmarks.tasks import mnist

    parser = arguments.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    train, test = (jax.device_get(mnist.load(args.data, split)) for split in ("train", "test"))
    names, rows = (*OURS, "adam"), []
    for title, habit in HABITS.items():
        errors = (
            [error_percent(habit, n, train, test, s) for s in range(args.seeds)] for n in names
        )
        rows.append([title, *(f"{median(each):.1f}" for each in errors)])
        print(*rows[-1], sep="  ", flush=True)
    table = markdown_table(["Loop", *names], rows)
    page = f"# Habits\n\nTest error on MNIST in %, medians of {args.seeds} seeds.\n\n{table}\n"
    (RESULTS / "habits.md").write_text(page)


if __name__ == "__main__":
    main()
