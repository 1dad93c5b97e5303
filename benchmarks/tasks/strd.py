"""Nonlinear regression problems from NIST's Statistical Reference Datasets (StRD)."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.numpy import exp, pi


def _saturation(b: Array, x: Array) -> Array:
    return b[0] * (1 - exp(-b[1] * x))


def _rational(b: Array, x: Array) -> Array:
    """A ratio of polynomials of equal degree, the constant of the denominator being 1."""
    split = len(b) // 2 + 1
    return jnp.polyval(b[:split][::-1], x) / (1 + x * jnp.polyval(b[split:][::-1], x))


def _enso(b: Array, x: Array) -> Array:
    def cycle(period: Array | float, cosine: Array, sine: Array) -> Array:
        return cosine * jnp.cos(2 * pi * x / period) + sine * jnp.sin(2 * pi * x / period)

    return b[0] + cycle(12, b[1], b[2]) + cycle(*b[3:6]) + cycle(*b[6:9])


def _gauss(b: Array, x: Array) -> Array:
    def peak(height: Array, centre: Array, width: Array) -> Array:
        return height * exp(-((x - centre) ** 2) / width**2)

    return b[0] * exp(-b[1] * x) + peak(*b[2:5]) + peak(*b[5:8])


MODELS: dict[str, Callable[[Array, Array], Array]] = {
    "BoxBOD": _saturation,
    "Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos3": lambda b, x: b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturation,
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}


class Problem(NamedTuple):
    name: str
    starts: np.ndarray  # NIST's two, one to a row
    certified: np.ndarray
    deviations: np.ndarray  # of the parameters, also certified
    batch: dict[str, np.ndarray]

    def forward_fn(self, params: Array, batch: dict[str, Array]) -> Array:
        return MODELS[self.name](params, batch["x"])

    def loss_fn(self, outputs: Array, batch: dict[str, Array]) -> Array:
        return jnp.mean((outputs - batch["y"]) ** 2) / 2

    def residuals(self, params: Array, batch: dict[str, Array]) -> Array:
        return self.forward_fn(params, batch) - batch["y"]


def load(folder: Path, name: str) -> Problem:
    """Read NIST's file `name`.dat, whose observations begin on line 61."""
    text = (folder / f"{name}.dat").read_text()
    table = np.array(re.findall(r"^\s*b\d+\s*=" + 4 * r"\s*(\S+)", text, re.MULTILINE), float)
    y, x = np.loadtxt(text.splitlines()[60:], unpack=True)
    return Problem(name, table[:, :2].T, table[:, 2], table[:, 3], {"x": x, "y": y})
