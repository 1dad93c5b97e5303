"""Time the tracing and compiling of one training step, relative to Muon's."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import jax
import optax

import optimizers
from benchmarks import arguments
from benchmarks.contestants.optax_peers import muon_axes
from benchmarks.report import RESULTS, markdown_table
from benchmarks.tasks import TASKS, autoencoder
from benchmarks.tasks.layers import dense, init_mlp
from benchmarks.tasks.task import PyTree

OURS = "kronecker_descent", "hessian_free", "hessian_free, same_batch=False"
Model = tuple[Callable[..., PyTree], Callable[..., PyTree], PyTree, PyTree]


def many_leaves(count: int) -> Model:
    def forward_fn(params: PyTree, batch: PyTree) -> PyTree:
        x = batch["x"]
        for layer in params:
            x += jax.nn.tanh(dense(layer, x))
        return x

    params = init_mlp((32,) * (count // 2 + 1), seed=0)
    return forward_fn, autoencoder.loss_fn, params, {"x": jax.numpy.zeros((64, 32))}


def of_task(name: str, data: Path) -> Model:
    task = TASKS[name](data)
    batch = task.sample(task.source(0), jax.numpy.int32(0), batch_size=64)
    return task.forward_fn, task.loss_fn, task.init(0), batch


def seconds(name: str, model: Model) -> float:
    forward_fn, loss_fn, params, batch = model
    optimizer = {
        "muon": optax.contrib.muon(0.02, muon_weight_dimension_numbers=muon_axes),
        "kronecker_descent": optimizers.kronecker_descent(),
    }.get(name, optimizers.hessian_free(forward_fn, loss_fn))
    keywords = {"same_batch": False} if name == OURS[-1] else {}

    def step(params: PyTree, state: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        grads = jax.grad(lambda params: loss_fn(forward_fn(params, batch), batch))(params)
        updates, state = optimizer.update(grads, state, params, batch=batch, **keywords)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(optimizer.init, params)
    jax.clear_caches()
    began = time.perf_counter()
    jax.jit(step).lower(params, state, batch).compile()
    return time.perf_counter() - began


def main() -> None:
    parser = arguments.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    models = {
        name: of_task(name, args.data) for name in ("autoencoder", "classifier", "transformer")
    }
    models |= {f"{count} small leaves": many_leaves(count) for count in (30, 300)}
    rows = []
    for title, model in models.items():
        rounds = [{n: seconds(n, model) for n in ("muon", *OURS)} for _ in range(args.rounds)]
        ratios = (median(times[name] / times["muon"] for times in rounds) for name in OURS)
        rows.append([title, *(f"{ratio:.1f}" for ratio in ratios)])
        print(*rows[-1], rounds, flush=True)
    method = f"Time to trace and compile a step, over Muon's. Interleaved rounds: {args.rounds}."
    table = markdown_table(["Model", *OURS], rows)
    (RESULTS / "compilation.md").write_text(f"# Compilation\n\n{method}\n\n{table}\n")


if __name__ == "__main__":
    main()
