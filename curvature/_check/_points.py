"""The parameters at which the experiments are made."""

from typing import NamedTuple

import numpy as np

from curvature._check._subject import Subject


class Points(NamedTuple):
    """The given parameters are often special: biases are zero, so that ReLUs sit on their kinks,
    and a layer that starts at zero hides all those before it. A small random move ends that."""

    distance: float
    """How far `near` lies from the given parameters, as a fraction of their size."""
    near: np.ndarray
    far: list[np.ndarray]
    live: np.ndarray
    """Marks the outputs that the loss looks at: no metrics, masked logits or padding."""


def find_points(subject: Subject) -> Points | None:
    """Return points at which the loss and its gradient are finite, if there are any."""
    slopes = []

    def is_finite(params: np.ndarray) -> bool:
        loss = subject.objective(params)
        gradient = subject.model(params, cotangent=loss.gradient).gradient
        if not (np.isfinite(loss.total) and np.isfinite(gradient).all()):
            return False
        slopes.append(loss.gradient)
        return True

    for distance in (1e-2, 1e-3, 1e-4, 1e-6, 1e-8):
        if is_finite(near := subject.moved(distance)):
            far = list(filter(is_finite, map(subject.moved, (1.0, 1.0, 0.3))))
            live = np.any([slope != 0 for slope in slopes], axis=0)
            is_number = np.isfinite(subject.model(near).outputs)
            return Points(distance, near, far, is_number & (live | ~live.any()))
    return None


def shrunk(outputs: np.ndarray) -> np.ndarray:
    """Scale outputs to 1 or less, at which no loss saturates."""
    return outputs / np.max(np.abs(outputs), where=np.isfinite(outputs), initial=1.0)
