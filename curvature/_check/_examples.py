"""Where the examples lie in the batch and in the outputs, and batches with some of them changed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from curvature._check._arrays import Arrays, join
from curvature._check._points import Points
from curvature._check._subject import LossPass, Subject

Selection = dict[int, np.ndarray]
"""Flags or indices for the rows of some groups. A group is known by its length."""


class View(NamedTuple):
    """The loss as a function of arrays, some of which have a row for each example of a group."""

    arrays: Arrays
    groups: list[int | None]
    evaluate: Callable[[Arrays], LossPass]

    def taken(self, indices: Selection) -> Arrays:
        pairs = zip(self.arrays, self.groups, strict=True)
        return [array[indices[group]] if group in indices else array for array, group in pairs]

    def mixed(self, flags: Selection, chosen: Arrays, rest: Arrays | None = None) -> Arrays:
        """Return the flagged rows of `chosen`, among the other rows of `rest` or of the view."""
        arrays = list(self.arrays if rest is None else rest)
        for index, group in enumerate(self.groups):
            if group in flags:
                arrays[index] = arrays[index].copy()
                arrays[index][flags[group]] = chosen[index][flags[group]]
        return arrays


class Examples:
    """`whole` is the objective as a function of the batch. `loss_alone` is the loss as a function
    of the outputs, the extras and the batch."""

    def __init__(self, subject: Subject, points: Points) -> None:
        self.subject, self.points = subject, points
        data_groups: list[int | None] = [len(leaf) for leaf in subject.data]
        self.groups = list(dict.fromkeys(len(leaf) for leaf in subject.data if len(leaf)))
        self.whole = View(
            subject.data, data_groups, functools.partial(subject.objective, points.near)
        )

        model = subject.model(points.near)
        results = subject.outputs.split(model.outputs) + model.extras
        groups = [len(r) if r.ndim and len(r) in self.groups else None for r in results]
        try:
            # An axis may be as long as the batch by chance. Then it does not grow with it.
            doubled = zip(groups, subject.result_lengths(2), strict=True)
            groups = [group if group and 2 * group == new else None for group, new in doubled]
        except Exception:
            pass  # The model takes batches of one size only, so the lengths are all there is.
        outputs = len(subject.outputs.sizes)
        self.output_groups = groups[:outputs]
        self.loss_alone = View(
            results + subject.data,
            groups + data_groups,
            lambda arrays: subject.loss(
                join(arrays[:outputs]), arrays[outputs : len(results)], arrays[len(results) :]
            ),
        )
        live = zip(self.output_groups, subject.outputs.split(points.live), strict=True)
        self.outputs_have_rows = all(group or not flags.any() for group, flags in live)

        precisions = [subject.model_stage.program.precision, subject.loss_stage.program.precision]
        self.tolerance = max(precision.tolerance for precision in precisions)
        self.slack = max(max(1e-10, 100 * p.rounding, 1e-5 * p.iterates) for p in precisions)

    def names(self, group: int) -> list[str]:
        pairs = zip(self.subject.data_names, self.subject.data, strict=True)
        return [name for name, leaf in pairs if len(leaf) == group]

    def rows(self, vector: np.ndarray, group: int) -> np.ndarray:
        """Return the part of a vector in output space that has a row for each example."""
        leaves = zip(self.subject.outputs.split(vector), self.output_groups, strict=True)
        own = [leaf.reshape(group, -1) for leaf, other in leaves if other == group]
        return np.concatenate([np.zeros((group, 0)), *own], axis=1)

    def other_batch(self, noise: float) -> Arrays:
        """Return a batch with another example in each place, and its real numbers rescaled."""
        rng = self.subject.rng
        others = {n: (np.arange(n) + rng.integers(1, max(n, 2), n)) % n for n in self.groups}
        return [
            leaf * np.exp(noise * rng.normal(size=leaf.shape)) if _is_continuous(leaf) else leaf
            for leaf in self.whole.taken(others)
        ]

    def is_additive(self, other: Arrays, flags: Selection) -> bool | None:
        """Say whether two batches can trade examples and keep the sum of their totals.

        That holds for any sum of one term per example. No example changes its place, so a dropout
        mask does not disturb it, and no shape changes, so nothing is compiled. None means that
        the trade showed nothing.
        """
        view = self.whole
        batches = (
            view.arrays,
            other,
            view.mixed(flags, other),
            view.mixed(flags, view.arrays, other),
        )
        pairs = np.array([view.evaluate(batch)[:2] for batch in batches])
        if not np.isfinite(pairs).all() or np.ptp(pairs[:, 0]) == 0:
            return None
        gaps = np.abs(pairs[0] + pairs[1] - pairs[2] - pairs[3])
        return bool(np.all(gaps <= self.slack * np.abs(pairs).mean(axis=0)))

    @functools.cached_property
    def groups_interact(self) -> bool:
        """True for nodes and edges, or for a table that all examples share."""
        return len(self.groups) > 1 and any(
            self.is_additive(self.other_batch(noise), {group: np.ones(group, bool)}) is False
            for group in self.groups
            for noise in (0.0, 0.3)
        )


def _is_continuous(leaf: np.ndarray) -> bool:
    """Masks and one-hot labels are not, whatever their dtype."""
    return leaf.dtype.kind in "fc" and not np.isin(leaf, (0, 1)).all()
