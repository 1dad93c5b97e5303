"""Count the products that influence solves take on MNIST, by default and with plain CG."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import curvature
from benchmarks import digits
from benchmarks.tasks.layers import softmax_loss

RESULTS = Path(__file__).with_name("results") / "influence.md"
RTOL, MAX_ITERATIONS = 1e-3, 2000


def by_default(params: list, data: digits.Batch, queries: digits.Batch, damping: float) -> tuple:
    """Return the products and the fresh residual of each query."""
    scores = curvature.influence(
        digits.forward_fn,
        softmax_loss,
        params,
        batch=data,
        queries=queries,
        key=jax.random.key(0),
        damping=damping,
        rtol=RTOL,
        max_iterations=MAX_ITERATIONS,
    )
    assert scores.converged.all()
    return np.asarray(scores.iterations), np.asarray(scores.residual_norms)


def by_plain_cg(params: list, data: digits.Batch, queries: digits.Batch, damping: float) -> tuple:
    """The same, on the formed matrix, whose thousands of products take seconds."""
    point, unravel = ravel_pytree(params)

    def logits(point: jax.Array, image: jax.Array) -> jax.Array:
        return digits.forward_fn(unravel(point), {"x": image[None]})[0]

    @jax.jit
    @jax.vmap
    def rows(image: jax.Array) -> jax.Array:
        p, J = jax.nn.softmax(logits(point, image)), jax.jacrev(logits)(point, image)
        return jnp.sqrt(p)[:, None] * (J - p @ J)

    @jax.vmap
    def gradient(image: jax.Array, label: jax.Array) -> jax.Array:
        return jax.grad(lambda point: -jax.nn.log_softmax(logits(point, image))[label])(point)

    matrix = damping * np.eye(len(point), dtype=np.float32)
    for batch in digits.batches(data, 250):
        some = np.asarray(rows(batch["x"])).reshape(-1, len(point))
        matrix += some.T @ some / len(data["y"])

    def solve(matrix: jax.Array, b: jax.Array) -> tuple:
        options = {"rtol": RTOL, "max_iterations": MAX_ITERATIONS}
        result = curvature.conjugate_gradient(lambda v: v @ matrix, b, **options)
        residual = jnp.linalg.norm(b - result.solution @ matrix) / jnp.linalg.norm(b)
        return result.iterations, residual

    right_sides = gradient(queries["x"], queries["y"])
    return jax.device_get(jax.jit(jax.vmap(solve, (None, 0)))(matrix, right_sides))


def report(ours: tuple, plain: tuple, examples: int, damping: float) -> None:
    lines = [
        "# Products for influence solves",
        "",
        f"Written by `python -m benchmarks.influence` with JAX {jax.__version__}, in float32. The "
        "network is that of [error_bars.md](error_bars.md), and the matrix is over the first "
        f"{examples:,} of its {digits.EXAMPLES:,} training images. The damping is {damping:g}, and "
        f"all solves stop at a relative residual of {RTOL:g}. The default has no set-up, and takes "
        "the queries in this order. Plain CG's products are counted on the formed matrix.",
        "",
        "| Test image | Plain CG | Default | Fresh residual, plain | Fresh residual, default |",
        "|---|---|---|---|---|",
    ]
    for index, row in enumerate(zip(plain[0], ours[0], plain[1], ours[1], strict=True)):
        lines.append("| {} | {} | {} | {:.1e} | {:.1e} |".format(index, *row))
    total, own = plain[0].sum(), ours[0].sum()
    lines.append(f"| All | {total} | {own}, or {own / total:.2f} of that | | |")
    RESULTS.write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist.npz")
    parser.add_argument("--queries", type=int, default=20)
    parser.add_argument("--examples", type=int, default=2000, help="that are scored")
    parser.add_argument("--damping", type=float, default=1e-3)
    arguments = parser.parse_args()
    params = digits.trained(digits.load(arguments.data, "train"))
    data = digits.load(arguments.data, "train", arguments.examples)
    problem = (
        params,
        data,
        digits.load(arguments.data, "test", arguments.queries),
        arguments.damping,
    )
    report(by_default(*problem), by_plain_cg(*problem), arguments.examples, arguments.damping)


if __name__ == "__main__":
    main()
