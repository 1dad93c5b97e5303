"""Plot a small network's fit to noisy points, with the error band of its Laplace posterior.

The points leave a gap, and the band widens there and beyond their ends. Training and the evidence
take turns, so that the weight decay is the prior that the posterior assumes.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure

import curvature

Params = dict[str, Array]

NOISE = 0.1


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


def truth(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * x) + x / 3


def forward_fn(params: Params, x: Array) -> Array:
    return jnp.tanh(jnp.outer(x, params["slopes"]) + params["offsets"]) @ params["heights"]


@functools.partial(jax.jit, static_argnames="steps")
def train(params: Params, x: Array, y: Array, prior_precision: Array, steps: int) -> Params:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, steps))

    def negative_log_posterior(params: Params) -> Array:
        misfit = jnp.sum((forward_fn(params, x) - y) ** 2) / NOISE**2
        return (misfit + prior_precision * optax.tree.vdot(params, params)) / 2

    def step(_: Array, carry: tuple[Params, optax.OptState]) -> tuple[Params, optax.OptState]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(negative_log_posterior)(params), state)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]


@jax.jit
def posterior_of(params: Params, x: Array) -> curvature.Posterior:
    likelihood = curvature.likelihoods.Gaussian(variance=NOISE**2)
    return curvature.laplace(forward_fn, likelihood, params, batch=x, key=jax.random.key(0))


def main(width: int = 32, steps: int = 3000, picture: Path = Path("error_band.png")) -> Band:
    """Train, save the picture, and return the band."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-3, -1, 30), rng.uniform(1, 3, 30)])
    y = truth(x) + NOISE * rng.normal(size=len(x))
    params = {
        name: jnp.asarray(rng.normal(size=width)) for name in ("slopes", "offsets", "heights")
    }

    prior_precision = jnp.ones(())
    for _ in range(3):
        params = train(params, x, y, prior_precision, steps)
        posterior = posterior_of(params, x)
        prior_precision = posterior.prior_precision
        print(f"prior precision {prior_precision:.3f}")
    grid = np.linspace(-5, 5, 201)
    mean, variance = posterior.predict(grid)
    band = Band(grid, np.asarray(mean), np.sqrt(variance))

    figure = Figure(figsize=(7, 4), layout="constrained")
    ax = figure.subplots()
    low, high = band.mean - 2 * band.deviation, band.mean + 2 * band.deviation
    ax.fill_between(grid, low, high, alpha=0.25, label="±2 standard deviations")
    ax.plot(grid, band.mean, label="network")
    ax.plot(grid, truth(grid), "--", color="grey", label="truth")
    ax.plot(x, y, ".", color="black", label="data")
    ax.legend()
    figure.savefig(picture, dpi=120)
    print(f"Saved {picture}.")
    return band


if __name__ == "__main__":
    # The prior is a few millionths of the Fisher matrix's diagonal, which float32 cannot resolve.
    jax.config.update("jax_enable_x64", True)
    main()
