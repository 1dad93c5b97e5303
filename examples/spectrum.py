"""Plot a network's Hessian spectrum before and after training, and its sharpness along the way.

Sharpness is the largest eigenvalue. Under gradient descent with the rate η it grows until it
reaches 2/η, beyond which the steps are unstable, and then hovers there (Cohen et al., 2021). The
images are scikit-learn's 8 × 8 digits.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import curvature

Params = dict[str, Array]
Batch = dict[str, Array]

RATE = 0.1
REPORTS = 40


def loss(params: Params, batch: Batch) -> Array:
    hidden = jnp.tanh(jnp.tanh(batch["x"] @ params["first"]) @ params["second"])
    return jnp.sum((hidden @ params["third"] - batch["y"]) ** 2, axis=1).mean() / 2


@functools.partial(jax.jit, static_argnames="steps")
def descend(params: Params, batch: Batch, steps: int) -> Params:
    def step(_: Array, params: Params) -> Params:
        return jax.tree.map(lambda p, g: p - RATE * g, params, jax.grad(loss)(params, batch))

    return jax.lax.fori_loop(0, steps, step, params)


@jax.jit
def sharpness(params: Params, batch: Batch, key: Array) -> Array:
    pairs = curvature.eigenpairs(curvature.hessian(loss, params, batch=batch), key=key)
    return jnp.where(pairs.converged[0], pairs.values[0], jnp.nan)


@jax.jit
def density(params: Params, batch: Batch, key: Array) -> curvature.SpectralDensity:
    return curvature.spectral_density(curvature.hessian(loss, params, batch=batch), key=key)


def main(
    steps: int = 4000, width: int = 48, images: int = 1000, picture: Path = Path("spectrum.png")
) -> list[float]:
    """Train, save the picture, and return the sharpness along the way."""
    pixels, labels = load_digits(return_X_y=True)
    batch = {"x": jnp.asarray(pixels[:images] / 16), "y": jax.nn.one_hot(labels[:images], 10)}
    rng, key = np.random.default_rng(0), jax.random.key(0)
    shapes = {"first": (64, width), "second": (width, width), "third": (width, 10)}
    params = {
        name: jnp.asarray(rng.normal(size=shape) / (2 * shape[0] ** 0.5))
        for name, shape in shapes.items()
    }

    before, history = density(params, batch, key), [float(sharpness(params, batch, key))]
    interval = max(steps // REPORTS, 1)
    for _ in range(steps // interval):
        params = descend(params, batch, interval)
        history.append(float(sharpness(params, batch, key)))
    after = density(params, batch, key)
    print(f"Sharpness went from {history[0]:.2f} to {history[-1]:.2f}; 2/η is {2 / RATE:.2f}.")

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    blur = float(np.nanmax(history)) / 200
    before.plot(left, width=blur, label="before training")
    after.plot(left, width=blur, label="after training")
    left.set_title("Spectrum of the Hessian")
    left.legend()
    right.plot(interval * np.arange(len(history)), history, label="largest eigenvalue")
    right.axhline(2 / RATE, color="grey", linestyle="--", label="2/η")
    right.set(title="Sharpness", xlabel="step", ylim=(0, None))
    right.legend()
    figure.savefig(picture, dpi=120)
    print(f"Saved {picture}.")
    return history


if __name__ == "__main__":
    main()
