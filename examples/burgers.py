"""Solve Burgers' equation with a physics-informed network, and plot the solution and its error.

    u_t + u u_x = ν u_xx,   u(0, x) = −sin πx,   u(t, ±1) = 0

With ν = 0.01/π a shock forms at x = 0. Each step draws new points, more of them where the residual
is large, since few uniform ones would fall into the shock.
"""

import argparse
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from scipy.special import softmax

import optimizers

Params = list[tuple[Array, Array]]
Terms = dict[str, Array]


def init(key: Array, width: int) -> Params:
    shapes = list(pairwise([2, width, width, width, 1]))
    bias_key, *keys = jax.random.split(key, len(shapes) + 1)
    (first, _), *rest = [
        (jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for key, shape in zip(keys, shapes, strict=True)
    ]
    # Sharp features that are spread over the domain fit sooner.
    return [(3 * first, 1.5 * jax.random.normal(bias_key, (width,))), *rest]


def network(params: Params, t: Array, x: Array) -> Array:
    hidden = jnp.stack([2 * t - 1, x])
    for weights, bias in params[:-1]:
        hidden = jnp.tanh(hidden @ weights + bias)
    return (hidden @ params[-1][0] + params[-1][1])[0]


def equation(viscosity: float, params: Params, t: Array, x: Array) -> Array:
    def with_slope(x: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: network(params, t, x), (x,), (1.0,))

    (u, u_x), (_, u_xx) = jax.jvp(with_slope, (x,), (1.0,))
    _, u_t = jax.jvp(lambda t: network(params, t, x), (t,), (1.0,))
    return u_t + u * u_x - viscosity * u_xx


def inside(viscosity: float, params: Params, points: Array) -> Array:
    return jax.vmap(partial(equation, viscosity, params))(*points.T)


def residuals(viscosity: float, params: Params, batch: Terms) -> Terms:
    """Return a leaf for each term, with a row for each of its points."""
    t, x = batch["edge"].T
    # −sin πx is both the first profile and zero at the walls.
    return {
        "inside": batch["weights"] * inside(viscosity, params, batch["inside"]),
        "edge": jax.vmap(partial(network, params))(t, x) + jnp.sin(jnp.pi * x),
    }


def loss_fn(residuals: Terms, batch: Terms) -> Array:
    return sum(jnp.mean(term**2) for term in residuals.values())


def draw(viscosity: float, params: Params, key: Array, points: int) -> Terms:
    first, *keys = jax.random.split(key, 4)
    drawn, weights = optimizers.collocation_points(
        first, points, [0, -1], [1, 1], residual_fn=partial(inside, viscosity), params=params
    )
    sides = ([0, -1], [0, 1]), ([0, -1], [1, -1]), ([0, 1], [1, 1])
    edge = [
        optimizers.collocation_points(key, points // 15, *corners)[0]
        for key, corners in zip(keys, sides, strict=True)
    ]
    return {"inside": drawn, "weights": weights, "edge": jnp.concatenate(edge)}


def truth(viscosity: float, t: float, x: np.ndarray) -> np.ndarray:
    """Cole and Hopf's integral, by the trapezoidal rule."""
    z = np.linspace(-14, 14, 701)
    angle = np.pi * (x[:, None] - np.sqrt(4 * viscosity * t) * z)
    weights = softmax(-(z**2) - np.cos(angle) / (2 * np.pi * viscosity), axis=1)
    return -np.sum(weights * np.sin(angle), axis=1)


def plot(t: np.ndarray, x: np.ndarray, found: np.ndarray, error: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    figure.colorbar(left.pcolormesh(t, x, found.T, cmap="RdBu_r"))
    figure.colorbar(right.pcolormesh(t, x, error.T, norm=LogNorm(error.max() / 1e4, clip=True)))
    left.set(title="Solution", xlabel="t", ylabel="x")
    right.set(title="Absolute error", xlabel="t")
    figure.savefig(path, dpi=120)


def main(
    picture: Path, steps: int, viscosity: float = 0.01 / np.pi, width: int = 20, points: int = 1500
) -> float:
    """Return the relative L2 error. It needs float64."""
    forward_fn = partial(residuals, viscosity)
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, balance=optimizers.BalanceTerms())

    @jax.jit
    def step(params: Params, state: optax.OptState) -> tuple[Params, optax.OptState]:
        batch = draw(viscosity, params, jax.random.fold_in(jax.random.key(1), state.count), points)
        updates, state = optimizer.update(None, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    t, x = np.linspace(0, 1, 101), np.linspace(-1, 1, 257)
    exact = np.stack([truth(viscosity, time, x) for time in t])
    on_grid = jax.jit(lambda params: jnp.vectorize(partial(network, params))(t[:, None], x))

    params = init(jax.random.key(0), width)
    state = optimizer.init(params)
    for count in range(1, steps + 1):
        params, state = step(params, state)
        if count % 25 == 0 or count == steps:
            found = np.asarray(on_grid(params))
            error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
            print(f"step {count:4}  loss {state.info.loss:.1e}  error {error:.1e}", flush=True)
    plot(t, x, found, np.abs(found - exact), picture)
    return float(error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("burgers.png"))
    parser.add_argument("--steps", type=int, default=300)
    jax.config.update("jax_enable_x64", True)
    main(**vars(parser.parse_args()))
