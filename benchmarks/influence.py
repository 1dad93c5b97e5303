"""Count the products that influence solves take on MNIST, with the Kronecker form and without."""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np

import curvature
from benchmarks import digits
from benchmarks.tasks.layers import softmax_loss

RESULTS = Path(__file__).with_name("results") / "influence.md"
RTOL, MAX_ITERATIONS = 1e-3, 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist.npz")
    parser.add_argument("--queries", type=int, default=1)
    parser.add_argument("--examples", type=int, default=2000, help="that are scored")
    parser.add_argument("--damping", type=float, default=1e-3)
    arguments = parser.parse_args()
    data = digits.load(arguments.data, "train", arguments.examples)
    queries = digits.load(arguments.data, "test", arguments.queries)
    params = digits.trained(digits.load(arguments.data, "train"))
    problem = digits.forward_fn, softmax_loss, params
    options = {"batch": curvature.Dataset(digits.batches(data, 250)), "damping": arguments.damping}

    scores = curvature.influence(
        *problem, queries=queries, key=jax.random.key(0), rtol=RTOL, **options
    )
    matrix = curvature.gauss_newton(*problem, **options)
    solve = functools.partial(curvature.conjugate_gradient, matrix, rtol=RTOL)
    lines = [
        "# Products for an influence solve",
        "",
        f"Written by `python -m benchmarks.influence` with JAX {jax.__version__}, in float32. The "
        "network is that of [error_bars.md](error_bars.md), and the matrix is over the first "
        f"{arguments.examples:,} of its {digits.EXAMPLES:,} training images. "
        f"The damping is {arguments.damping:g}, and both solves stop at a relative residual of "
        f"{RTOL:g}. The products that building the form costs are not counted.",
        "",
        "| Test image | Plain CG | Kronecker form | Ratio | Fresh residual |",
        "|---|---|---|---|---|",
    ]
    for index, query in enumerate(digits.batches(queries, 1)):
        b = jax.grad(lambda p, q: softmax_loss(digits.forward_fn(p, q), q))(params, query)
        plain = solve(b, max_iterations=MAX_ITERATIONS)
        np.testing.assert_equal(int(plain.status), curvature.Status.CONVERGED)
        ours, residual = scores.iterations[index], scores.residual_norms[index]
        counts = f"{plain.iterations} | {ours} | {plain.iterations / ours:.1f}"
        lines.append(f"| {index} | {counts} | {residual:.1e} |")
        print(lines[-1], flush=True)
    RESULTS.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
