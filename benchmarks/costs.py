"""Measure what a CG iteration costs in gradients, and how a Kronecker step scales."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import curvature
import optimizers
from benchmarks.report import RESULTS, markdown_table
from benchmarks.tasks.layers import Layer, dense, init_mlp
from benchmarks.tasks.task import PyTree
from curvature.preconditioners import Kronecker

ROUNDS = 5
ITERATIONS = 10
# Enough steps to include the samples and the turns of the bases that steps pay for in between.
STEPS = 24
WARM_STEPS = 36
AUTOENCODER = (784, 1000, 500, 250, 30, 250, 500, 1000, 784)


def forward_fn(params: list[Layer], x: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jnp.tanh(dense(layer, x))
    return dense(params[-1], x)


def loss_fn(logits: jax.Array, x: jax.Array) -> jax.Array:
    return (jax.nn.softplus(logits) - x * logits).sum(-1).mean()


def inputs(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).random(shape, np.float32))


def interleaved(runs: Sequence[Callable[[], Any]]) -> np.ndarray:
    """Return the seconds of each run, in a row for each round. A first round is thrown away."""

    def seconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    return np.array([[seconds(run) for run in runs] for _ in range(ROUNDS + 1)])[1:]


@jax.jit
def gradients(params: PyTree, batch: jax.Array) -> PyTree:
    """Take gradients in a compiled loop, as CG takes its products, each at a new point."""

    def descend(_: int, params: PyTree) -> PyTree:
        grads = jax.grad(lambda params: loss_fn(forward_fn(params, batch), batch))(params)
        return jax.tree.map(lambda value, slope: value - 1e-6 * slope, params, grads)

    return jax.lax.fori_loop(0, ITERATIONS, descend, params)


@jax.jit
def solve(params: PyTree, batch: jax.Array, iterations: int) -> curvature.CGResult:
    class Budget:
        max_iterations = 100

        def init(self, progress: curvature.Progress) -> None:
            return None

        def update(self, state: None, progress: curvature.Progress) -> tuple[None, jax.Array]:
            return None, progress.iteration >= iterations

    operator = curvature.gauss_newton(forward_fn, loss_fn, params, batch=batch, damping=1e-3)
    return curvature.conjugate_gradient(operator, params, stopping_rule=Budget())


def iteration_in_gradients(examples: int) -> float:
    """Take the difference of two solves, which leaves out the linearization."""
    problem = init_mlp(AUTOENCODER, 0), inputs(examples, 784)
    assert solve(*problem, ITERATIONS + 1).iterations == ITERATIONS + 1
    runs = [partial(solve, *problem, count) for count in (1, ITERATIONS + 1)]
    short, long, reference = interleaved([*runs, partial(gradients, *problem)]).T
    return median((long - short) / reference)


def kronecker_steps(width: int, examples: int) -> tuple[Callable[[], Any], int, int]:
    """Return a run of steps that are past the first ones, its bytes, and the parameter count."""
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=Kronecker())

    def step(carry: PyTree, batch: jax.Array) -> PyTree:
        updates, state = optimizer.update(None, carry[1], carry[0], batch=batch)
        return jax.tree.map(jnp.add, carry[0], updates), state

    params, batches = init_mlp((64, width, width, 64), 0), list(inputs(STEPS, examples, 64))
    carry = params, optimizer.init(params)
    compiled = jax.jit(step).lower(carry, batches[0]).compile()

    def run(carry: PyTree) -> PyTree:
        for batch in batches:
            carry = compiled(carry, batch)
        return carry

    for _ in range(WARM_STEPS // STEPS):
        carry = run(carry)
    memory = compiled.memory_analysis()
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    return partial(run, carry), memory.temp_size_in_bytes + memory.argument_size_in_bytes, size


def main() -> None:
    rows = [[examples, f"{iteration_in_gradients(examples):.2f}"] for examples in (128, 1000)]
    iteration = markdown_table(["Batch", "One CG iteration, in gradients"], rows)
    shapes = (128, 500), (128, 5000), (512, 500)
    runs, memories, sizes = zip(*(kronecker_steps(*shape) for shape in shapes), strict=True)
    seconds = interleaved(runs)
    rows = [
        [
            f"{sizes[i]:,}",
            f"{shapes[i][1]:,}",
            f"{median(seconds[:, i] / seconds[:, 0]):.1f}",
            f"{memories[i] / memories[0]:.1f}",
        ]
        for i in range(len(shapes))
    ]
    scaling = markdown_table(["Parameters", "Examples", "Relative time", "Relative memory"], rows)
    page = f"# Costs\n\nMedians of {ROUNDS} interleaved rounds.\n\n{iteration}\n\n{scaling}\n"
    print(page)
    (RESULTS / "costs.md").write_text(page)


if __name__ == "__main__":
    main()
