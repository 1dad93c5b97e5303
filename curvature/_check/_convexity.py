"""nonconvex_loss: a direction in output space along which the loss curves down."""

from collections.abc import Callable

import numpy as np

from curvature._check._arrays import Arrays, rms
from curvature._check._points import Points, shrunk
from curvature._check._report import Notes, listing
from curvature._check._subject import Subject

_KRYLOV_SIZE = 30


def check_convexity(subject: Subject, points: Points, notes: Notes) -> None:
    stage = subject.loss_stage
    precision = stage.program.precision
    slack = max(1e-6, 1e3 * precision.rounding, 5e-3 * precision.iterates)
    if stage.obstacle or slack > 0.1:
        notes.undecided("nonconvex_loss", "The loss has no usable second derivative.")
        return
    near = subject.model(points.near)
    # A robust loss is convex near its minimum only, so look also where training may lead.
    candidates = [near.outputs]
    reach = 4 * max(1.0, rms(near.outputs[points.live]))
    for params in points.far:
        chord = np.nan_to_num(subject.model(params).outputs - near.outputs, posinf=0, neginf=0)
        candidates.append(near.outputs + chord * reach / max(reach, np.abs(chord).max()))

    for outputs in candidates:
        lowest, direction, floor = _lowest_curvature(subject, outputs, near.extras, slack)
        if lowest < -floor:
            leaves = subject.outputs.where(np.abs(direction) > np.abs(direction).max() / 10)
            place = "these parameters" if outputs is near.outputs else "nearby parameters"
            weight = subject.objective(points.near).weight or 1.0
            notes.found(
                "nonconvex_loss",
                f"The loss is not convex in {listing(leaves)}: at {place} its Hessian with respect "
                f"to the outputs has an eigenvalue of {lowest / weight:.2g} or "
                "less. The Gauss-Newton matrix can then be indefinite. Move the part that is not "
                "convex, such as a sigmoid before a squared error, from loss_fn into forward_fn. "
                "For a likelihood with a learned variance, use the Fisher matrix.",
                leaves,
            )
            return
        if np.isnan(lowest) and outputs is near.outputs:
            notes.undecided("nonconvex_loss", "The second derivative of the loss is not finite.")
            return


def _lowest_curvature(
    subject: Subject, outputs: np.ndarray, extras: Arrays, slack: float
) -> tuple[float, np.ndarray, float]:
    """Return the lowest curvature found, its direction, and the size that rounding can give it."""
    is_number = np.isfinite(outputs)

    def product(vector: np.ndarray, at: np.ndarray = outputs) -> np.ndarray:
        return np.where(
            is_number, np.asarray(subject.loss(at, extras, direction=vector).curvature), 0
        )

    start = is_number * subject.rng.normal(size=outputs.size)
    # For a loss that treats each output alone, this picks just those with negative curvature.
    picked = start * (start * product(start) < 0)
    results = [_ritz_pairs(product, vector) for vector in (start, picked) if vector.any()]
    lowest, _, direction = min(results, key=lambda result: result[0])
    slope = np.abs(subject.loss(outputs, extras).gradient).max()
    usual = results[0][1] + slope / np.max(np.abs(outputs), where=is_number, initial=1.0)
    # The Hessian of a saturated softmax is nothing but the rounding of an unsaturated one.
    unsaturated = np.abs(np.nan_to_num(product(start, shrunk(outputs)), posinf=0, neginf=0)).max()
    rounding = subject.loss_stage.program.precision.rounding
    return lowest, direction, slack * usual + 100 * rounding * unsaturated


def _ritz_pairs(
    product: Callable[[np.ndarray], np.ndarray], start: np.ndarray
) -> tuple[float, float, np.ndarray]:
    """Return the lowest and the largest |vᵀHv| over a Krylov space, and the v of the lowest.

    Both are attained, so a negative one is proof. H need not be symmetric.
    """
    basis = [start / np.linalg.norm(start)]
    projection = np.zeros((_KRYLOV_SIZE + 1, _KRYLOV_SIZE))
    for size in range(1, _KRYLOV_SIZE + 1):
        vector = product(basis[-1])
        length = np.linalg.norm(vector)
        if not np.isfinite(length):
            return np.nan, np.nan, start
        # The second pass restores the orthogonality that cancellation takes from the first.
        for index, other in 2 * list(enumerate(basis)):
            projection[index, size - 1] += (overlap := other @ vector)
            vector = vector - overlap * other
        projection[size, size - 1] = rest = np.linalg.norm(vector)
        if rest <= 1e-10 * length:
            break
        basis.append(vector / rest)
    square = projection[:size, :size]
    values, vectors = np.linalg.eigh((square + square.T) / 2)
    direction = sum(weight * vector for weight, vector in zip(vectors[:, 0], basis, strict=False))
    return values[0], np.abs(values).max(), np.asarray(direction)
