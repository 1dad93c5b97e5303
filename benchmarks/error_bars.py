"""Compare Laplace posteriors on rotated MNIST digits: the Kronecker form, and laplax.

Each runs in a process of its own, for its peak memory. laplax's dense and diagonal forms take a
product for each parameter, so it runs Lanczos, on all of the training set or on a scaled share. Its
rank is the number of products that fit into our whole time, with its own compilation left out.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
import scipy.optimize
import scipy.special
from jax.flatten_util import ravel_pytree

import curvature
from benchmarks import digits

ANGLES, IMAGES = (0, 15, 30, 45, 60, 90), 300
SHARES = (1, 5)
PRIORS = np.logspace(-1, 5, 25)


class Run(NamedTuple):
    name: str
    seconds: float
    megabytes: float
    prior: float
    variance: np.ndarray


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def ours(params: Any, train: digits.Batch, test: digits.Batch) -> list[Run]:
    started = time.perf_counter()
    posterior = curvature.laplace(
        digits.forward_fn,
        curvature.likelihoods.Categorical(),
        params,
        batch=curvature.Dataset(digits.batches(train, 250)),
        key=jax.random.key(0),
        form=curvature.kronecker,
    )
    prior = float(posterior.prior_precision)
    cost = time.perf_counter() - started, peak_megabytes()
    return [Run("Kronecker form", *cost, prior, np.asarray(posterior.predict(test)[1]))]


def peer(
    params: Any, train: digits.Batch, test: digits.Batch, share: int, seconds: float
) -> list[Run]:
    from laplax.curv import create_ggn_mv, estimate_curvature, set_posterior_fn

    def model_fn(input: jax.Array, params: Any) -> jax.Array:
        return digits.forward_fn(params, {"x": input[None]})[0]

    params, count = jax.tree.map(jnp.asarray, params), len(train["y"])
    data = {"input": jnp.asarray(train["x"][::share]), "target": jnp.asarray(train["y"][::share])}
    product = create_ggn_mv(model_fn, params, data, "cross_entropy", num_total_samples=count)
    multiply = jax.jit(product)
    rank = int(seconds / min(timed(lambda: multiply(params))[1] for _ in range(4)))
    # Outside of a compiled loop, XLA keeps its fast kernels for the convolutions' derivatives.
    options = {"layout": params, "key": jax.random.key(0), "rank": rank, "mv_jit": False}
    terms, spent = timed(lambda: estimate_curvature("lanczos", multiply, **options))
    cost = spent, peak_megabytes()

    # laplax's evidence for a low rank leaves out the other directions, so the exact one is used.
    values, square = np.maximum(terms.S, 0), float(jnp.sum(ravel_pytree(params)[0] ** 2))
    prior = scipy.optimize.brentq(lambda a: np.sum(values / (values + a)) - a * square, 1e-6, 1e6)
    rows_of = jax.vmap(jax.jacrev(lambda p, x: model_fn(x, p)), (None, 0))
    flat_rows = jax.jit(
        lambda x: jax.vmap(jax.vmap(lambda g: ravel_pytree(g)[0]))(rows_of(params, x))
    )
    along, lengths = [], []
    for images in np.split(test["x"], len(test["x"]) // 100):
        rows = flat_rows(images)
        along.append(np.asarray(rows @ terms.U, float) ** 2)
        lengths.append(np.asarray(jnp.sum(rows**2, axis=-1), float))
    along, lengths = np.concatenate(along), np.concatenate(lengths)

    def variance(prior: float) -> np.ndarray:
        return along @ (1 / (values + prior)) + (lengths - along.sum(axis=-1)) / prior

    # One formula serves all priors, and must give what laplax's own covariance does.
    posterior = set_posterior_fn("lanczos", terms, layout=params)({"prior_prec": prior})
    row = jax.grad(lambda p: model_fn(test["x"][0], p)[0])(params)
    own = ravel_pytree(row)[0] @ ravel_pytree(posterior.cov_mv(posterior.state)(row))[0]
    np.testing.assert_allclose(variance(prior)[0, 0], own, rtol=0.02)

    logits = digits.forward_fn(params, test)
    best = min(PRIORS, key=lambda prior: losses(logits, variance(prior), test)[1:].mean())
    name = f"laplax, rank {rank}, {count // share:,} images"
    return [
        Run(name, *cost, prior, variance(prior)),
        Run(f"{name}, prior tuned on the rotated digits", *cost, best, variance(best)),
    ]


def timed(fn: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return jax.block_until_ready(fn()), time.perf_counter() - started


def losses(logits: np.ndarray, variance: np.ndarray, test: digits.Batch) -> np.ndarray:
    """Return the negative log-likelihood at each angle, by the probit approximation."""
    logs = scipy.special.log_softmax(logits / np.sqrt(1 + np.pi / 8 * variance), axis=1)
    return -logs[np.arange(len(logs)), test["y"]].reshape(len(ANGLES), -1).mean(axis=1)


def apart(fn: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(fn, *args).result()


def prepare(folder: Path) -> tuple:
    train, upright = digits.load(folder, "train"), digits.load(folder, "test", IMAGES)
    turned = [scipy.ndimage.rotate(upright["x"], a, (2, 1), False, order=1) for a in ANGLES]
    test = {"x": np.concatenate(turned), "y": np.tile(upright["y"], len(ANGLES))}
    params = digits.trained(train)
    return jax.device_get((params, train, test, digits.forward_fn(params, test)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist.npz")
    # A child inherits its parent's peak memory, so the parent does no work.
    params, train, test, logits = apart(prepare, parser.parse_args().data)

    def show(run: Run) -> None:
        by_angle = losses(logits, run.variance, test)
        scores = " | ".join(f"{loss:.3f}" for loss in (*by_angle, by_angle[1:].mean()))
        cost = f"{run.prior:.3g} | {run.seconds:.1f} | {run.megabytes:.0f}"
        print(f"| {run.name} | {scores} | {cost} |", flush=True)

    print("| Method |", *(f"{a}° |" for a in ANGLES), "Rotated | Prior | Seconds | MB |")
    show(Run("Plain network", 0, 0, np.inf, 0 * logits))
    for share in SHARES:
        (first,) = apart(ours, params, train, test)
        for run in first, *apart(peer, params, train, test, share, first.seconds):
            show(run)


if __name__ == "__main__":
    main()
