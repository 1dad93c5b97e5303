"""Compare Laplace posteriors on rotated MNIST digits: the default, and laplax.

Each fit runs in a process of its own, for its peak memory, and ours runs again before each of
laplax's. Lanczos gets as many products as fit into that time, with its own compilation left out.
"""

import argparse
import concurrent.futures
import importlib.metadata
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
from benchmarks.race import machine
from benchmarks.tasks.layers import dense

RESULTS = Path(__file__).with_name("results") / "error_bars.md"
ANGLES, IMAGES = (0, 15, 30, 45, 60, 90), 300
# laplax's method, and the share of the training set on which it runs.
PEERS = ("lanczos", 1), ("lanczos", 5), ("full", 1)
PRIORS = np.logspace(-3, 3, 13)


class Run(NamedTuple):
    name: str
    seconds: float
    megabytes: float
    prior: float
    variances: list[np.ndarray]
    """At the evidence's prior, and then at each of PRIORS."""


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def ours(params: Any, train: digits.Batch, test: digits.Batch | None) -> Run:
    started = time.perf_counter()
    posterior = curvature.laplace(
        digits.forward_fn,
        curvature.likelihoods.Categorical(),
        params,
        batch=curvature.Dataset(digits.batches(train, 250)),
        key=jax.random.key(0),
    )
    prior = float(posterior.prior_precision)
    cost = time.perf_counter() - started, peak_megabytes()

    if test is None:
        return Run("Default", *cost, prior, [])

    # The form's rows give the variances under all priors at once, and must agree with `predict`.
    rows = np.asarray(posterior.precision.rows, float)
    values, vectors = np.linalg.eigh(rows @ rows.T)
    vectors = (rows.T @ (vectors / np.sqrt(values))).astype(np.float32)
    variances = variances_of(whole_network, params, test["x"], values, vectors, prior)
    own = posterior.predict({"x": test["x"][:10]})[1]
    np.testing.assert_allclose(variances[0][:10], own, rtol=0.02)
    return Run("Default", *cost, prior, variances)


def whole_network(input: jax.Array, params: Any) -> jax.Array:
    return digits.forward_fn(params, {"x": input[None]})[0]


def variances_of(
    model_fn: Callable, params: Any, inputs: Any, values: Any, vectors: Any, prior: float
) -> list[np.ndarray]:
    """Return those of the logits, given some eigenpairs, at the prior and at each of PRIORS."""
    rows_of = jax.vmap(jax.jacrev(lambda p, x: model_fn(x, p)), (None, 0))
    flat_rows = jax.jit(
        lambda x: jax.vmap(jax.vmap(lambda g: ravel_pytree(g)[0]))(rows_of(params, x))
    )
    along, lengths = [], []
    for some in np.split(inputs, len(inputs) // 100):
        rows = flat_rows(some)
        along.append(np.asarray(rows @ vectors, float) ** 2)
        lengths.append(np.asarray(jnp.sum(rows**2, axis=-1), float))
    along, lengths = np.concatenate(along), np.concatenate(lengths)
    is_full = vectors.shape[0] == vectors.shape[1]
    rest = 0 if is_full else np.maximum(lengths - along.sum(axis=-1), 0)
    return [along @ (1 / (values + each)) + rest / each for each in (prior, *PRIORS)]


def peer(
    params: Any, train: digits.Batch, test: digits.Batch, method: str, share: int, seconds: float
) -> Run:
    from laplax.curv import create_ggn_mv, estimate_curvature, set_posterior_fn

    params, count = jax.tree.map(jnp.asarray, params), len(train["y"])
    inputs, test_inputs = jnp.asarray(train["x"][::share]), test["x"]
    if method == "full":
        # It takes a product for each parameter, which is affordable only for the last layer.
        inputs, test_inputs = (jax.jit(digits.features)(params, x) for x in (inputs, test_inputs))
        params = params[-1]

    def model_fn(input: jax.Array, params: Any) -> jax.Array:
        return dense(params, input) if method == "full" else whole_network(input, params)

    data = {"input": inputs, "target": jnp.asarray(train["y"][::share])}
    product = create_ggn_mv(model_fn, params, data, "cross_entropy", num_total_samples=count)
    multiply = jax.jit(product)
    rank = int(seconds / min(timed(lambda: multiply(params))[1] for _ in range(4)))
    # Outside of a compiled loop, XLA keeps its fast kernels for the convolutions' derivatives.
    options = {"layout": params, "key": jax.random.key(0), "rank": rank, "mv_jit": False}
    estimate, spent = timed(lambda: estimate_curvature(method, multiply, **options))
    cost = spent, peak_megabytes()

    # laplax's evidence for a low rank leaves out the other directions, so the exact one is used.
    values, vectors = np.linalg.eigh(estimate) if method == "full" else (estimate.S, estimate.U)
    values, square = np.maximum(values, 0), float(jnp.sum(ravel_pytree(params)[0] ** 2))
    prior = scipy.optimize.brentq(lambda a: np.sum(values / (values + a)) - a * square, 1e-6, 1e6)
    variances = variances_of(model_fn, params, test_inputs, values, vectors, prior)

    # One formula serves all priors, and must give what laplax's own covariance does.
    posterior = set_posterior_fn(method, estimate, layout=params)({"prior_prec": prior})
    row = jax.grad(lambda p: model_fn(test_inputs[0], p)[0])(params)
    own = ravel_pytree(row)[0] @ ravel_pytree(posterior.cov_mv(posterior.state)(row))[0]
    np.testing.assert_allclose(variances[0][0, 0], own, rtol=0.02)

    kind = "dense last layer" if method == "full" else f"rank {rank}"
    return Run(f"laplax, {kind}, {count // share:,} images", *cost, prior, variances)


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

    def scores(variance: np.ndarray) -> str:
        by_angle = losses(logits, variance, test)
        return " | ".join(f"{loss:.3f}" for loss in (*by_angle, by_angle[1:].mean()))

    def row(run: Run) -> str:
        tuned = min((losses(logits, v, test) for v in run.variances), key=lambda x: x[1:].mean())
        rest = f"{run.prior:.3g} | {run.seconds:.1f} | {run.megabytes:.0f}"
        best = f"{tuned[1:].mean():.3f} ({tuned[0]:.3f})"
        return f"| {run.name} | {scores(run.variances[0])} | {rest} | {best} |"

    own, peers = [], []
    for method, share in PEERS:
        own.append(apart(ours, params, train, None if own else test))
        peers.append(apart(peer, params, train, test, method, share, own[-1].seconds))
        print(row(peers[-1]), flush=True)
    seconds = float(np.median([run.seconds for run in own]))
    lines = [
        "# Error bars on rotated digits",
        "",
        f"Written by `python -m benchmarks.error_bars` on {machine()}, JAX {jax.__version__}, "
        f"laplax {importlib.metadata.version('laplax')}, in float32.",
        "",
        f"| Method | {' | '.join(f'{angle}°' for angle in ANGLES)} | Rotated | Prior | Seconds "
        "| MB | Tuned |",
        "|---" * (len(ANGLES) + 6) + "|",
        f"| Plain network | {scores(0 * logits)} | | | | |",
        *map(row, [own[0]._replace(seconds=seconds), *peers]),
        "",
        f"- One convolutional network of {sum(x.size for x in jax.tree.leaves(params)):,} "
        f"parameters, trained on {digits.EXAMPLES:,} MNIST images.",
        f"- The scores are negative log-likelihoods of {IMAGES} test images at each angle, by the "
        "probit approximation. Rotated is their mean without 0°.",
        "- The prior maximises the evidence. Tuned is Rotated under the prior that is best on "
        "these very images, with the score at 0° in brackets.",
        "- Seconds and peak MB are those of the fit. Ours is the median of "
        f"{len(own)} runs, each before one of laplax's, and includes compilation and the evidence.",
        "- The rank is the number of compiled products that fit into our time. The dense form has "
        "no limit on its time.",
    ]
    RESULTS.write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
