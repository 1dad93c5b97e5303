"""Tell a wrong derivative from rounding and kinks, by differences at many step sizes.

For a step h along a line, the residual is (y′(0) + y′(h))/2 − (y(h) − y(0))/h. Curvature adds h² to
it, rounding adds 1/h, and a kink or a jump adds something only once h reaches it. A wrong rule
alone leaves a residual that stays the same as h changes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from curvature._check._arrays import rms
from curvature._check._program import SINGLE, Precision

# In the order in which they are tried. A right derivative usually needs the first two.
_DOUBLE_STEPS = (1e-6, 1e-5, 1e-7, 1e-8, 1e-4, 1e-3, 1e-9, 1e-2, 1e-10)
_SINGLE_STEPS = (1e-2, 3e-3, 1e-3, 3e-2, 3e-4, 1e-1, 1e-4, 3e-5, 1e-5)
# Terms that cancel exactly in theory leave this much behind, through their float32 constants.
_RESIDUE = 4 * SINGLE


class Sample(NamedTuple):
    """A vector at a point of a line, and the derivative along the line that JAX claims for it."""

    value: np.ndarray
    slope: np.ndarray
    usual_slope: float = 0.0
    """For a single number, whose slope may be small by chance, the size that it has otherwise."""


class Comparison(NamedTuple):
    """If there is no error and it does not agree, nothing is known."""

    agrees: bool = False
    is_flat: bool = False
    """It agrees only in that nothing changes along the line."""
    error: float | None = None
    """The largest relative error that is certain."""


class _Step(NamedTuple):
    residual: np.ndarray
    error: np.ndarray
    error_at_end: np.ndarray
    allowed: np.ndarray
    change: np.ndarray


def compare(
    sample: Callable[[float], Sample], sizes: Sequence[int], precision: Precision, magnitude: float
) -> Comparison:
    """Compare slopes with differences, in blocks of these sizes, so that no block hides another.

    `magnitude` is the size of the values at a milder point. A saturated loss is tiny, but has the
    rounding of the terms that cancelled in it.
    """
    lengths = np.array([size for size in sizes if size])
    starts = np.cumsum(lengths) - lengths

    def norms(vector: np.ndarray) -> np.ndarray:
        return np.sqrt(np.add.reduceat(vector**2, starts) / lengths)

    origin = sample(0.0)
    if not (np.isfinite(origin.value).all() and np.isfinite(origin.slope).all()):
        return Comparison()
    own, scale = norms(origin.value), rms(origin.value) + rms(origin.slope)
    eps, tolerance = precision.rounding, precision.tolerance
    matches, zeros = np.zeros((2, len(lengths)), int)
    steps = {}
    for h in _DOUBLE_STEPS if precision.is_double else _SINGLE_STEPS:
        end = sample(h)
        secant, slope = (end.value - origin.value) / h, (origin.slope + end.slope) / 2
        change, claim, error = norms(secant), norms(slope), norms(slope - secant)
        size = np.maximum(np.maximum(change, claim), origin.usual_slope)
        allowed = np.clip(_RESIDUE * scale, tolerance * size, max(tolerance, 5e-3) * size)
        steps[h] = _Step(slope - secant, error, norms(end.slope - secant), allowed, change)
        is_match = error < allowed
        matches += is_match
        # A step that is lost in rounding shows no change, whatever the derivative.
        if h > 5e3 * eps:
            zeros += (
                ~is_match
                & (error >= np.maximum(change, claim) / 2)
                & (claim <= _RESIDUE * own + min(1e3 * eps, 1e-6) * scale)
                & (change <= _RESIDUE * own + min(20 * eps / h, 1e-6) * scale)
            )
        # One step could agree by chance, if its curvature made up for the error.
        if np.all(matches + zeros >= 2):
            return Comparison(agrees=True, is_flat=not matches.any())

    rounding = eps * np.maximum(own, max(rms(origin.value), magnitude))
    errors = _steady_errors(steps, norms, rounding)[matches + zeros < 2]
    return Comparison(error=float(errors.max()) if errors.any() else None)


def _steady_errors(
    steps: dict[float, _Step], norms: Callable[[np.ndarray], np.ndarray], rounding: np.ndarray
) -> np.ndarray:
    """Return each block's relative error if three neighbouring steps agree on it, or else zero."""
    errors = np.zeros_like(rounding)
    ladder = sorted(steps)
    for index, h in enumerate(ladder[:-2]):
        fine, middle, coarse = three = [steps[size] for size in ladder[index : index + 3]]
        error = np.min([step.error for step in three], axis=0)
        spread = np.maximum(
            norms(fine.residual - middle.residual), norms(coarse.residual - middle.residual)
        )
        is_steady = (spread < error / 5) & (error > middle.allowed) & (error > 10 * rounding / h)
        # On a kink the slope at the origin is a convention, and the one at the end is right.
        is_steady &= fine.error_at_end > error / 2
        for size, other in steps.items():
            is_steady &= ~((other.error < error / 4) & (error > 2 * rounding / size))
        errors = np.where(is_steady, middle.error / middle.change, errors)
    return errors
