"""True solutions on a grid of t in [0, 1] and x in [−1, 1], found without any network."""

from collections.abc import Callable

import numpy as np
from scipy import fft, special


def burgers(t: np.ndarray, x: np.ndarray, viscosity: float = 0.01 / np.pi) -> np.ndarray:
    """Cole and Hopf's integral for u(0, x) = −sin πx, by the trapezoidal rule."""
    # The integrand is a Gaussian in z times a factor that varies by up to exp(1/πν).
    z = np.linspace(-14, 14, 701)

    def at(time: float) -> np.ndarray:
        angle = np.pi * (x[:, None] - np.sqrt(4 * viscosity * time) * z)
        weights = special.softmax(-(z**2) - np.cos(angle) / (2 * np.pi * viscosity), axis=1)
        return -np.sum(weights * np.sin(angle), axis=1)

    return np.stack([at(time) for time in t])


def allen_cahn(t: np.ndarray, x: np.ndarray, modes: int = 8192, steps: int = 10) -> np.ndarray:
    nodes, k = _periodic_grid(modes)
    start = nodes**2 * np.cos(np.pi * nodes)
    return _evolve(start, 5 - 1e-4 * k**2, lambda u: fft.rfft(-5 * u**3), t, x, steps)


def kdv(t: np.ndarray, x: np.ndarray, modes: int = 512, steps: int = 200) -> np.ndarray:
    nodes, k = _periodic_grid(modes)
    start = np.cos(np.pi * nodes)
    return _evolve(start, 1j * 0.022**2 * k**3, lambda u: -0.5j * k * fft.rfft(u**2), t, x, steps)


def _periodic_grid(modes: int) -> tuple[np.ndarray, np.ndarray]:
    return np.linspace(-1, 1, modes, endpoint=False), np.pi * np.arange(modes // 2 + 1)


def _evolve(
    start: np.ndarray,
    linear: np.ndarray,
    nonlinear: Callable[[np.ndarray], np.ndarray],
    t: np.ndarray,
    x: np.ndarray,
    steps: int,
) -> np.ndarray:
    """Integrate v' = linear·v + nonlinear(u) for the spectrum v of u, from one tick to the next.

    This is the classical Runge-Kutta method with an integrating factor. The ticks along t must be
    evenly spaced from zero, and those along x must be nodes.
    """
    h = (t[1] - t[0]) / steps
    half = np.exp(h * linear / 2)

    def slope(v: np.ndarray) -> np.ndarray:
        return h * nonlinear(fft.irfft(v))

    spectra = [v := fft.rfft(start)]
    for _ in t[1:]:
        for _ in range(steps):
            a = slope(v)
            b = slope(half * (v + a / 2))
            c = slope(half * v + b / 2)
            d = slope(half * (half * v + c))
            v = half * (half * (v + a / 6) + (b + c) / 3) + d / 6
        spectra.append(v)
    return fft.irfft(spectra)[:, np.rint((x + 1) / 2 * len(start)).astype(int) % len(start)]
