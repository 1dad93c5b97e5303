"""unused_parameters: leaves that no change makes the loss notice."""

import itertools

import numpy as np

from curvature._check._points import Points
from curvature._check._report import Notes, listing
from curvature._check._subject import Subject


def check_unused(subject: Subject, points: Points, notes: Notes) -> None:
    layout, origins = subject.parameters, [points.near, *points.far]
    losses = [subject.objective(origin) for origin in origins]
    has_gradient = np.zeros(layout.size, bool)
    for origin, loss in zip(origins, losses, strict=True):
        has_gradient |= subject.model(origin, cotangent=loss.gradient).gradient != 0

    def matters(leaf: int) -> bool:
        # A zero gradient is no proof: units may be dead, or the leaf may only pick an index.
        noise = np.maximum(subject.scales, 1.0) * subject.rng.normal(size=layout.size)
        moves = (size * layout.only(leaf, noise) for size in (1.0, -1.0, 1e3, -1e3))
        return any(
            subject.objective(origin + move).total != loss.total
            for move, (origin, loss) in itertools.product(moves, zip(origins, losses, strict=True))
        )

    unused = [
        name
        for leaf, name in enumerate(layout.names)
        if layout.sizes[leaf] and not has_gradient[layout.slices[leaf]].any() and not matters(leaf)
    ]
    if unused:
        notes.found(
            "unused_parameters",
            f"The loss on this batch does not depend on {listing(unused)}: even large changes "
            "leave it the same to the last bit. Look for a layer that is never called, or for a "
            "result that is dropped or overwritten. If that is as meant, take the leaves out of "
            "params: they only add zero eigenvalues.",
            unused,
        )
