"""coupled_examples and wrong_reduction: is the loss a sum of a term for each example?"""

from collections.abc import Callable

import numpy as np

from curvature._check._arrays import Arrays
from curvature._check._examples import Examples, Selection
from curvature._check._report import Notes, first_line, listing

_NOISES = (0.0, 0.3, 0.0, 0.3, 1.0, 1.0)
_CONSEQUENCE = (
    "Unsplit products are right, but for empirical_fisher. A batch that is split, by "
    "microbatch_size, axis_name or a Dataset, may be refused, or need all outputs at once."
)


def check_splitting(examples: Examples, all_count: bool, notes: Notes) -> None:
    if examples.groups_interact:
        reason = (
            "Leaves of different lengths act together, as nodes and edges or a shared table do, so "
            "this batch cannot be split. To split it, stack the examples on one leading axis, and "
            "move shared arrays into context."
        )
        notes.undecided("coupled_examples", reason)
        notes.undecided("wrong_reduction", reason)
        return

    is_coupled = _check_trades(examples, notes)
    if not all_count:
        reason = "Some places in the batch never count, so its parts cannot be compared with it."
        if is_coupled is False:
            notes.undecided("coupled_examples", reason)
        notes.undecided("wrong_reduction", reason)
        return

    if is_coupled is False and _depends_on_order(examples):
        is_coupled = True
        notes.found(
            "coupled_examples",
            f"The loss changes when the examples are put in another order. {_CONSEQUENCE} Look "
            "for an index or a range on the batch axis, such as [0] after jnp.min in one term, or "
            "positions added along the wrong axis.",
        )
    try:
        repeat, copies, is_noisy = _repetition(examples)
    except Exception as error:
        notes.undecided(
            "wrong_reduction",
            f"The functions fail on a batch of another size ({first_line(error)}), so the batch "
            "cannot be split. Read every array that has a row for each example from the batch.",
        )
        return
    _check_reduction(examples, repeat, copies, is_noisy or bool(is_coupled), notes)


def _check_trades(examples: Examples, notes: Notes) -> bool | None:
    """Return whether examples are coupled, or None if that stays unknown."""
    rng, failures, passes = examples.subject.rng, [], 0
    for noise in _NOISES if max(examples.groups) > 1 else ():
        flags = {group: rng.permutation(group) < group // 2 for group in examples.groups}
        other = examples.other_batch(noise)
        is_additive = examples.is_additive(other, flags)
        passes += is_additive is True
        if is_additive is False:
            failures.append((examples.whole.mixed(flags, other), flags))
    if not failures:
        if passes and examples.slack < 1e-3:
            return False
        notes.undecided(
            "coupled_examples",
            "Exchanging examples showed nothing. Try at least two different examples, in float32 "
            "or better.",
        )
        return None

    leaves = _coupled_outputs(examples, *failures[0])
    if leaves:
        cause = (
            f"In {listing(leaves)} the model's result for one example depends on the others, as "
            f"with batch norm in training mode. {_CONSEQUENCE} Leave the batch whole, wrap "
            "the model in ghost_batches, or use layer norm or running statistics passed as context."
        )
    elif any(_has_shared_divisor(examples, *failure) for failure in failures):
        notes.found(
            "wrong_reduction",
            "The loss divides by a number that depends on the batch, such as the sum of a mask or "
            f"of weights. {_CONSEQUENCE} Return the pair (total, weight), not its quotient.",
        )
        notes.undecided("coupled_examples", "The shared divisor hides any other coupling.")
        return True
    else:
        where = "The loss" if examples.outputs_have_rows else "The model with its loss"
        cause = (
            f"{where} is not a sum of one term for each example. {_CONSEQUENCE} Look for centring "
            "or normalizing over the batch, a root or a logarithm after the mean, or shapes (n, 1) "
            "and (n,) that broadcast to (n, n). If the coupling is meant, leave the batch whole."
        )
    notes.found("coupled_examples", cause, leaves)
    return True


def _coupled_outputs(examples: Examples, batch: Arrays, changed: Selection) -> list[str]:
    """Name the outputs that differ for examples that are the same in `batch`."""
    subject, layout = examples.subject, examples.subject.outputs
    before, after = (subject.model(examples.points.near, data).outputs for data in (None, batch))
    differs = examples.points.live & ~np.isclose(before, after, rtol=examples.slack, atol=0)
    leaves = zip(layout.names, layout.split(differs), examples.output_groups, strict=True)
    return [name for name, flags, group in leaves if group and flags[~changed[group]].any()]


def _has_shared_divisor(examples: Examples, batch: Arrays, changed: Selection) -> bool:
    """Say whether other examples only scale an example's gradient, and only through their data."""
    subject = examples.subject
    if not examples.outputs_have_rows or subject.returns_pair:
        return False
    before, after = (subject.model(examples.points.near, data) for data in (None, batch))

    def slopes(outputs: np.ndarray, extras: Arrays, data: Arrays) -> np.ndarray:
        gradient = subject.loss(outputs, extras, data).gradient
        return np.concatenate([examples.rows(gradient, n)[~changed[n]].ravel() for n in changed])

    def is_same(left: np.ndarray, right: np.ndarray) -> bool:
        return bool(np.linalg.norm(left - right) < 100 * examples.slack * np.linalg.norm(right))

    base = slopes(before.outputs, before.extras, subject.data)
    new = slopes(before.outputs, after.extras, batch)
    return (
        is_same(slopes(after.outputs, before.extras, subject.data), base)
        and not is_same(new, base)
        and is_same(new, base * (new @ base) / (base @ base))
    )


def _depends_on_order(examples: Examples) -> bool:
    subject = examples.subject
    # A dropout mask goes with the place in the batch, and that is no fault.
    view = examples.loss_alone if subject.model_stage.is_random else examples.whole
    if subject.loss_stage.is_random or not (view is examples.whole or examples.outputs_have_rows):
        return False
    orders = (lambda n: np.roll(np.arange(n), 1), subject.rng.permutation)
    batches = [view.taken({n: order(n) for n in examples.groups}) for order in orders]
    totals = np.array([view.evaluate(batch).total for batch in [view.arrays, *batches]])
    # A total of terms of both signs may be near zero, so the slope lends it a scale.
    base = examples.loss_alone.evaluate(examples.loss_alone.arrays)
    outputs = subject.model(examples.points.near).outputs
    scale = np.abs(totals).max() + np.abs(base.gradient * outputs)[examples.points.live].sum()
    return bool(np.ptp(totals) > examples.slack * scale)


def _repetition(examples: Examples) -> tuple[Callable[[np.ndarray], Arrays], int, bool]:
    """Return params ↦ (total, weight) on copies of the batch, their number, and whether the
    copies get different random numbers."""
    subject = examples.subject
    if not subject.loss_stage.is_random:
        if not subject.model_stage.is_random:
            return subject.repeated_objective(2), 2, False
        if examples.outputs_have_rows:
            subject.result_lengths(2)
            copies = [2 if group else 1 for group in examples.loss_alone.groups]
            return subject.repeated_loss(copies), 2, False
    # With more copies, a sum and a mean lie further apart than the noise can bridge.
    return subject.repeated_objective(4), 4, True


def _check_reduction(
    examples: Examples,
    repeat: Callable[[np.ndarray], Arrays],
    copies: int,
    is_rough: bool,
    notes: Notes,
) -> None:
    """On copies of the batch, a rightly declared total grows with their number."""
    subject, points = examples.subject, [examples.points.near, *examples.points.far]
    ratios = np.array([np.divide(repeat(p), subject.objective(p)[:2]) for p in points]) / copies
    if subject.reduction == "sum" and not subject.returns_pair:
        ratios[:, 1] = 1
    ratios = ratios[np.isfinite(ratios).all(axis=1)]
    totals, weights = ratios.T

    def is_about(values: np.ndarray, target: float, factor: float) -> bool:
        return bool(np.all((target / factor < values) & (values < target * factor)))

    if not ratios.size:
        notes.undecided("wrong_reduction", "The loss is zero, so its sum is also its mean.")
        return
    if is_about(ratios, 1, 1 + examples.tolerance):
        return
    rough = copies**0.3
    if subject.returns_pair and not (is_rough and is_about(weights, 1, rough)):
        fault = (
            f"With the batch repeated {copies} times, the total grows {copies * totals[0]:.3g} "
            f"times and the weight {copies * weights[0]:.3g} times. Both must be sums over the "
            "examples: return (jnp.sum(mask * losses), jnp.sum(mask))."
        )
    elif is_about(totals, copies, rough) and subject.reduction == "mean":
        fault = (
            'The loss is a sum over the examples, but is taken as a mean. Pass reduction="sum", '
            "or average the loss."
        )
    elif is_about(totals, 1 / copies, rough) and subject.returns_pair:
        fault = "The total that loss_fn returns is a mean over the examples. Return their sum."
    elif is_about(totals, 1 / copies, rough) and subject.reduction == "sum":
        fault = 'The loss is a mean over the examples, but reduction is "sum". Leave reduction out.'
    elif is_rough:
        notes.undecided(
            "wrong_reduction",
            "Random numbers or coupled examples change the loss when the batch is repeated, so "
            "its reduction could not be confirmed.",
        )
        return
    else:
        growth = totals[0] * (copies if subject.reduction == "sum" else 1)
        fault = (
            f"The loss is neither a mean nor a sum over the examples: with the batch repeated "
            f"{copies} times, it grows {growth:.5g} times. Reduce all its terms in the same way. A "
            "term that belongs to no example, such as a penalty, needs a mean, or weight_decay."
        )
    notes.found("wrong_reduction", f"{fault} {_CONSEQUENCE}")
