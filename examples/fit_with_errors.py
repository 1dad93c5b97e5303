"""Fit a spectral line through outliers, print the table, and plot the curve with its error band."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import optimizers

TRUTH = {"background": 0.5, "centre": 4.2, "height": 3.0, "width": 0.8}
FIRST_GUESS = {"background": 0.1, "centre": 5.0, "height": 1.0, "width": 2.0}
NOISE = 0.2


def line(params: dict[str, Array], x: Array) -> Array:
    distance = (x - params["centre"]) / params["width"]
    return params["background"] + params["height"] / (1 + distance**2)


def main(picture: Path = Path("fit_with_errors.png")) -> optimizers.LeastSquaresResult:
    rng, x = np.random.default_rng(0), np.linspace(0, 10, 60)
    y = line(TRUTH, x) + NOISE * rng.normal(size=len(x))
    y[[7, 38, 51]] += 2.5

    fit = optimizers.least_squares(
        lambda params, data: (line(params, data["x"]) - data["y"]) / NOISE,
        FIRST_GUESS,
        batch={"x": x, "y": y},
        bounds=(0, np.inf),
        loss=optimizers.Huber(scale=2.0),
        absolute_sigma=True,
    )
    print(fit)

    grid = np.linspace(0, 10, 400)
    error = jnp.sqrt(jnp.diag(fit.covariance_of(lambda params: line(params, grid))))
    curve = line(fit.params, grid)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(x, y, NOISE, fmt=".", color="grey", label="data")
    axes.plot(grid, line(TRUTH, grid), "k--", label="truth")
    axes.plot(grid, curve, label="fit")
    axes.fill_between(
        grid, curve - 2 * error, curve + 2 * error, alpha=0.3, label="2 standard errors"
    )
    axes.legend()
    figure.savefig(picture, dpi=120)
    print(f"Saved {picture}.")
    return fit


if __name__ == "__main__":
    main()
