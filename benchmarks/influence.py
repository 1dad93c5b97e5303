"""Count the products that influence solves take on MNIST, with the Kronecker form and without."""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np

import curvature
from benchmarks import digits
from benchmarks.tasks.layers import softmax_loss

RTOL, MAX_ITERATIONS = 1e-3, 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist.npz")
    parser.add_argument("--examples", type=int, default=digits.EXAMPLES)
    parser.add_argument("--queries", type=int, default=3)
    parser.add_argument("--damping", type=float, default=1e-3)
    arguments = parser.parse_args()
    params = digits.trained(digits.load(arguments.data, "train"))
    train = curvature.Dataset(
        digits.batches(digits.load(arguments.data, "train", arguments.examples), 250)
    )
    queries = digits.load(arguments.data, "test", arguments.queries)
    problem = digits.forward_fn, softmax_loss, params
    options = {"batch": train, "damping": arguments.damping}

    scores = curvature.influence(
        *problem, queries=queries, key=jax.random.key(0), rtol=RTOL, **options
    )
    matrix = curvature.gauss_newton(*problem, **options)
    solve = functools.partial(curvature.conjugate_gradient, matrix, rtol=RTOL)
    print("| Query | Plain CG | Kronecker form | Ratio | Residual |")
    for index, query in enumerate(digits.batches(queries, 1)):
        b = jax.grad(lambda p, q: softmax_loss(digits.forward_fn(p, q), q))(params, query)
        plain = solve(b, max_iterations=MAX_ITERATIONS)
        np.testing.assert_equal(plain.status, curvature.Status.CONVERGED)
        ours, residual = scores.iterations[index], scores.residual_norms[index]
        counts = f"{plain.iterations} | {ours} | {plain.iterations / ours:.1f}"
        print(f"| {index} | {counts} | {residual:.1e} |", flush=True)


if __name__ == "__main__":
    main()
