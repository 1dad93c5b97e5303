"""Training on mini-batches, from starts and at scales that nobody tuned for.

A random network of the same family makes the labels, so the least loss is known. A run's score is
its excess over that on held-out examples: a squared distance, or a Kullback-Leibler divergence.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from scipy import special

import optimizers
from benchmarks.contestants.optax_peers import muon_axes
from benchmarks.population.models import FEATURES, MODELS, OUTPUTS, Model, Params
from benchmarks.report import markdown_table

_WORST = 5
KINDS = "regression", "separable", "long_tail", "rare_events"
EXAMPLES, HELD_OUT = 32_768, 4_096
STEPS = {200: 0.2, 500: 0.25, 1000: 0.25, 2000: 0.15, 5000: 0.1, 20_000: 0.05}
ADAM_RATES, MUON_RATES = (1e-3, 5e-3, 2.5e-2), (2e-3, 1e-2, 5e-2)
# This share of the best constant's excess loss is added to every score, so that two runs that have
# both solved a problem are not compared by their last digits.
SOLVED = 1e-5


class Draw(NamedTuple):
    """A problem and a training loop.

    Attributes:
        start: A factor on the usual first weights.
        is_one_layer: Whether it applies to one matrix alone.
        inputs: The scale of real inputs.
        targets: The scale of a regression's targets.
        reuse: How many steps in a row get each batch.
        is_short: Whether every 50th batch has only 3 examples.
        decays: Whether the rate falls to zero in the second half.
    """

    seed: int
    model: str
    kind: str
    start: float
    is_one_layer: bool
    inputs: float
    targets: float
    batch_size: int
    reuse: int
    is_short: bool
    steps: int
    decays: bool


def draw(seed: int) -> Draw:
    rng = np.random.default_rng([seed, 0])

    def mostly_one(chance: float, low: float, high: float) -> float:
        value = float(f"{10 ** rng.uniform(low, high):.1g}")
        return value if rng.random() < chance else 1.0

    name = list(MODELS)[seed // 2 % len(MODELS)]
    model, kind = MODELS[name], str(rng.choice(KINDS, p=(0.4, 0.2, 0.25, 0.15)))
    batch_size, is_zero = int(rng.choice(model.batch_sizes)), rng.random() < 0.1
    steps = int(rng.choice(list(STEPS), p=list(STEPS.values())))
    return Draw(
        seed=seed,
        model=name,
        kind=kind,
        start=0.0 if is_zero else mostly_one(0.4, -4, 1),
        is_one_layer=is_zero or rng.random() < 0.3,
        inputs=1.0 if model.tokens else mostly_one(0.35, -2, 3),
        targets=mostly_one(0.5, -2, 3) if kind == "regression" else 1.0,
        batch_size=batch_size,
        reuse=int(rng.choice([1, 4, 10], p=(0.8, 0.1, 0.1))),
        is_short=rng.random() < 0.15,
        steps=min(steps, model.examples // batch_size),
        decays=rng.random() < 0.5,
    )


class Problem(NamedTuple):
    """A draw as the arguments of its family's one program."""

    params: Params
    x: Array
    y: Array
    held_out: Array
    truth: Array
    order: Array
    kind: int
    size_index: int
    reuse: int
    is_short: bool
    steps: int
    decays: bool
    solved: float


def _usual_start(model: Model, rng: np.random.Generator) -> dict[str, np.ndarray]:
    def leaf(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, name == "gain", np.float32)
        fan_in = shape[-1] if name in ("table", "positions") else math.prod(shape[:-1])
        return np.float32(rng.normal(size=shape) / math.sqrt(fan_in))

    return {name: leaf(name, shape) for name, shape in model.shapes.items()}


def _inputs(model: Model, rng: np.random.Generator, count: int) -> np.ndarray:
    if model.tokens:
        vocabulary, length = model.tokens
        zipf = 1 / np.arange(1, vocabulary + 1)
        return np.int32(rng.choice(vocabulary, (count, length), p=zipf / zipf.sum()))
    spreads = np.geomspace(1, 10 ** rng.uniform(-2, 0), FEATURES)
    mixing = spreads[:, None] * np.linalg.qr(rng.normal(size=(FEATURES, FEATURES)))[0]
    x = rng.normal(size=(count, FEATURES)) @ mixing
    return np.float32(x / x.std() + rng.choice([0, 1]) * rng.random(FEATURES))


def _labels(
    draw: Draw, outputs: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return labels, and their expectation, from the outputs of the labelling network."""
    standard = (outputs - outputs.mean(0)) / outputs.std(0).mean()
    if draw.kind == "regression":
        noise = 10 ** rng.uniform(-2, 0) * rng.normal(size=outputs.shape)
        truth = outputs / outputs.std()
        return draw.targets * (truth + noise), draw.targets * truth
    if draw.kind == "rare_events":
        truth = special.expit(standard - rng.uniform(4, 7))
        return rng.random(truth.shape) < truth, truth
    if draw.kind == "separable":
        return (np.eye(OUTPUTS)[standard.argmax(1)],) * 2
    logits = 1.5 * standard - rng.uniform(1.5, 3) * np.log(np.arange(1, OUTPUTS + 1))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return np.eye(OUTPUTS)[labels], special.softmax(logits, axis=1)


def problem(draw: Draw) -> Problem:
    rng, model = np.random.default_rng([draw.seed, 1]), MODELS[draw.model]
    x = _inputs(model, rng, EXAMPLES + HELD_OUT)
    outputs = np.asarray(jax.jit(model.forward)(_usual_start(model, rng), x))
    y, truth = map(np.float32, _labels(draw, outputs, rng))
    x, truth = x if model.tokens else np.float32(draw.inputs) * x, truth[EXAMPLES:]

    params = _usual_start(model, rng)
    params |= {name: 0 * leaf for name, leaf in params.items() if name.endswith("_up")}
    scaled = [name for name, leaf in params.items() if leaf.ndim > 1 and leaf.any()]
    if draw.is_one_layer:
        # Zeros anywhere but in the last layer could leave no gradient at all.
        scaled = [rng.choice(scaled)] if draw.start else {"head"} & set(params)
    params |= {name: np.float32(draw.start) * params[name] for name in scaled}

    kind, mean = KINDS.index(draw.kind), truth.mean(0) + 0 * truth
    link = {"regression": np.asarray, "rare_events": special.logit}.get(draw.kind, np.log)
    order = np.int32(np.concatenate([rng.permutation(EXAMPLES) for _ in range(8)]))
    return Problem(
        *(params, x[:EXAMPLES], y[:EXAMPLES], x[EXAMPLES:], truth, order),
        *(kind, model.batch_sizes.index(draw.batch_size), draw.reuse, draw.is_short),
        *(draw.steps, draw.decays, SOLVED * float(_excess(kind, link(mean + 1e-30), truth))),
    )


def _losses(kind: Array, outputs: Array, y: Array) -> Array:
    def squares(z: Array) -> Array:
        return jnp.mean((z - y) ** 2, -1)

    def classes(z: Array) -> Array:
        return optax.softmax_cross_entropy(z, y)

    def events(z: Array) -> Array:
        return optax.sigmoid_binary_cross_entropy(z, y).mean(-1)

    return lax.switch(jnp.array([0, 1, 1, 2])[kind], (squares, classes, events), outputs)


@jax.jit
def _excess(kind: Array, outputs: Array, truth: Array) -> Array:
    entropy, of_absence = jax.scipy.special.entr(jnp.stack([truth, 1 - truth]))
    least = 0 * truth[:, 0], entropy.sum(-1), entropy.sum(-1), (entropy + of_absence).mean(-1)
    return jnp.mean(_losses(kind, outputs, truth) - lax.select_n(kind, *least))


def gradient(model: Model, problem: Problem, params: Params, step: Array) -> Params:
    index = step // problem.reuse

    def on_batch(size: int) -> Params:
        rows = lax.dynamic_slice_in_dim(problem.order, index * size % len(problem.order), size)
        is_kept = jnp.arange(size) < jnp.where(problem.is_short & (index % 50 == 49), 3, size)

        def loss(params: Params) -> Array:
            outputs = model.forward(params, problem.x[rows])
            return jnp.mean(_losses(problem.kind, outputs, problem.y[rows]), where=is_kept)

        return jax.grad(loss)(params)

    branches = [functools.partial(on_batch, size) for size in model.batch_sizes]
    return lax.switch(problem.size_index, branches)


def score(model: Model, problem: Problem, params: Params) -> Array:
    outputs = model.forward(params, problem.held_out)
    return _excess(problem.kind, outputs, problem.truth) + problem.solved


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(
    name: str, at_rate: Callable[..., optax.GradientTransformation], rate: float, problem: Problem
) -> Array:
    """Return the score after the last step."""
    model = MODELS[name]

    def step(index: Array, carry: tuple[Params, optax.OptState]) -> tuple[Params, optax.OptState]:
        params, state = carry
        fall = jnp.where(problem.decays, jnp.minimum(2 - 2 * index / problem.steps, 1), 1)
        grads = gradient(model, problem, params, index)
        updates, state = at_rate(rate * fall).update(grads, state, params)
        return optax.apply_updates(params, updates), state

    start = problem.params, at_rate(rate).init(problem.params)
    return score(model, problem, lax.fori_loop(0, problem.steps, step, start)[0])


def _muon(rate: Array) -> optax.GradientTransformation:
    def axes(path: tuple, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        return None if path[0].key in ("table", "positions") else muon_axes(leaf)

    return optax.contrib.muon(
        rate,
        adam_learning_rate=0.3 * rate,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, axes),
    )


def ours(draw: Draw, problem: Problem) -> float:
    return float(train(draw.model, optimizers.kronecker_descent, 1.0, problem))


def judges(draw: Draw, problem: Problem) -> dict[str, float]:
    """Return the scores of the start, of Adam at 1e-3, and of the best of the six peers."""
    runs = [(optax.adam, rate) for rate in ADAM_RATES] + [(_muon, rate) for rate in MUON_RATES]
    scores = [float(train(draw.model, *run, problem)) for run in runs]
    start = float(train(draw.model, optax.adam, 0.0, problem._replace(steps=0)))
    return {"start": start, "adam": scores[0], "best": float(np.nanmin(scores))}


def scores(draw: Draw, problem: Problem, judged: dict[str, float]) -> dict[str, float]:
    return judged | {"ours": np.nan_to_num(ours(draw, problem), nan=np.inf)}


def page(draws: list[Draw], scores: dict[str, np.ndarray]) -> str:
    over_best, over_adam = scores["ours"] / scores["best"], scores["ours"] / scores["adam"]
    is_lost = scores["ours"] > scores["start"]
    groups = {"All": np.full(len(draws), True)}
    for field in "model", "kind", "reuse", "decays":
        values = np.array([getattr(draw, field) for draw in draws])
        groups |= {f"{field} {value}": values == value for value in np.unique(values)}
    header = ["Draws", "Count", "Lost", "Within 10% of the best", "Over twice Adam's"]
    summary = [
        [
            *(name, rows.sum(), is_lost[rows].sum(), f"{np.mean(over_best[rows] <= 1.1):.0%}"),
            *(np.sum(over_adam[rows] > 2), f"{np.median(over_best[rows]):.2f}"),
        ]
        for name, rows in groups.items()
    ]
    worst = dict.fromkeys([*np.argsort(-over_adam)[:_WORST], *np.argsort(-over_best)[:_WORST]])
    cases = [[*draws[i], f"{over_adam[i]:.2g}", f"{over_best[i]:.3g}"] for i in worst]
    parts = [
        "# The training population",
        "Excess loss of `kronecker_descent`, against Adam at 1e-3 and the best of six peers. "
        "A run is lost if it ends above its start.",
        markdown_table([*header, "Median over the best"], summary),
        "The worst draws, by either judge:",
        markdown_table([*Draw._fields, "Over Adam", "Over the best"], cases),
    ]
    return "\n\n".join(parts) + "\n"
