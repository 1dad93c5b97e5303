"""ignored_examples: places in the batch where the loss notices nothing that is put there.

Padding is no such place. Its mask belongs to the example, so a real example put there counts.
"""

from typing import Any

import numpy as np

from curvature._check._arrays import Arrays, rms
from curvature._check._examples import Examples, View
from curvature._check._report import Notes, listing
from curvature._core.validation import is_array

_MOST_TESTS = 256


def check_ignored(examples: Examples, notes: Notes) -> bool:
    """Return whether no place in the batch is known to be ignored."""
    all_count = True
    for group in examples.groups:
        ignored, untested = _find(examples, group)
        names = examples.names(group)
        if ignored.any():
            all_count = False
            _report(examples, ignored, names, notes)
        elif untested:
            notes.undecided(
                "ignored_examples",
                f"No output has a row for each example, so {listing(names)} had to be tested "
                f"piece by piece, and {untested} of {group} examples were left over. Try a batch "
                f"of {_MOST_TESTS // 2} or fewer.",
                names,
            )
    return all_count


def _report(examples: Examples, ignored: np.ndarray, names: list[str], notes: Notes) -> None:
    indices = np.flatnonzero(ignored)
    if _is_declared_padding(examples, ignored):
        return
    fact = (
        f"The loss ignores {len(indices)} of the {len(ignored)} examples in {listing(names)}: "
        f"number{'s' * (len(indices) > 1)} {listing(indices.tolist(), limit=32)}. Whatever is put "
        "in their place, it stays the same."
    )
    has_indices = any(leaf.dtype.kind in "iu" for leaf in examples.subject.data)
    if (~ignored).sum() > 1 and has_indices and examples.groups_interact:
        reason = f"{fact} Other leaves of the batch may index them, as in a padded graph."
        notes.undecided("ignored_examples", reason, names)
        return
    if ignored.all():
        remedy = "Check that forward_fn and loss_fn read these leaves of their batch argument."
    else:
        remedy = (
            "Look for an index on the batch axis. For instance jnp.min(x, axis)[0] is the first "
            "example, whereas in PyTorch it would be the minima. If they are padding, put a mask "
            "in the batch, and return (total, weight)."
        )
    notes.found("ignored_examples", f"{fact} {remedy}", names, indices)


def _find(examples: Examples, group: int) -> tuple[np.ndarray, int]:
    """Return flags for the ignored examples, and how many others were not tested."""
    rng, has_rows = examples.subject.rng, group in examples.output_groups
    # Batch norm would let an example reach the loss although its own term is missing.
    alone = has_rows and examples.outputs_have_rows and len(examples.groups) == 1
    view = examples.loss_alone if alone else examples.whole
    base = view.evaluate(view.arrays)

    silent = np.asarray(~examples.rows(base.gradient, group).any(axis=1))
    donors = np.arange(group) if silent.all() else np.flatnonzero(~silent)
    replacements = [view.taken({group: rng.choice(donors, group)})]
    if silent.any() and not silent.all():
        refilled = view.evaluate(view.mixed({group: silent}, replacements[0]))
        silent &= ~examples.rows(refilled.gradient, group).any(axis=1)
    if not silent.any():
        return silent, 0
    replacements += [_garbled(view, group, size, rng) for size in (1.0, -1.0, 100.0)]

    def is_ignored(rows: np.ndarray) -> bool:
        flags = {group: np.isin(np.arange(group), rows)}
        return all(view.evaluate(view.mixed(flags, r)).total == base.total for r in replacements)

    ignored = np.zeros(group, bool)
    if not has_rows and any(examples.output_groups):
        is_read = not is_ignored(np.arange(group))
        is_numbers = any(len(a) == group and a.dtype.kind in "fc" for a in examples.subject.data)
        # Edges, tables and identifiers are not examples, and need not all be used.
        if examples.groups_interact if is_read else not is_numbers:
            return ignored, 0

    pending = [np.flatnonzero(silent)]
    for _ in range(_MOST_TESTS):
        if not pending:
            break
        if is_ignored(rows := pending.pop(0)):
            ignored[rows] = True
        elif len(rows) > 1:
            pending += np.array_split(rows, 2)
    return ignored, sum(map(len, pending))


def _garbled(view: View, group: int, size: float, rng: np.random.Generator) -> Arrays:
    """Return the arrays with every entry of a group changed, masks and labels included."""

    def garble(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "b":
            return ~array
        if array.dtype.kind in "iu":
            return np.where(array > 0, array - 1, 1).astype(array.dtype)
        noise = size * (rms(array) or 1.0) * (0.5 + rng.random(array.shape))
        return np.nan_to_num(array, posinf=0, neginf=0) + noise

    pairs = zip(view.arrays, view.groups, strict=True)
    return [garble(array) if other == group else array for array, other in pairs]


def _is_declared_padding(examples: Examples, ignored: np.ndarray) -> bool:
    """Say whether a mask or a count outside the examples, or the weight, explains them."""
    subject, counted = examples.subject, int((~ignored).sum())

    def explains(leaf: Any) -> bool:
        if not (is_array(leaf) and isinstance(leaf.dtype, np.dtype)) and not isinstance(leaf, int):
            return False
        array = np.asarray(leaf)
        if not array.ndim:
            return bool(counted > 1 and array == counted and ignored[counted:].all())
        if len(array) != len(ignored):
            return False
        rows = array.reshape(len(array), -1) != 0
        return np.array_equal(~rows.any(axis=1), ignored) or np.array_equal(rows.all(1), ignored)

    if not counted:
        return False
    weight = examples.whole.evaluate(subject.data).weight
    is_weight = subject.returns_pair and counted > 1 and weight == counted
    return is_weight or any(map(explains, subject.shared))
