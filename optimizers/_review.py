"""How well a step did, measured so that the scale of the loss does not matter."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from curvature import _trees as trees
from curvature._trees import PyTree
from optimizers._line_search import SearchResult
from optimizers._model import LocalModel, Proposal
from optimizers._state import LastStep

_MAX_CHANGED_BATCHES = 16
_MAX_NOISY_STEPS = 200
# Below this transfer ratio, most of a step went into the noise of its batch.
_NOISY_TRANSFER = 0.15


class Review(NamedTuple):
    """The evidence that a damping rule gets. No field changes with the scale of the loss.

    Attributes:
        reduction_ratio: ρ, the actual over the predicted decrease on the step's own batch. It is
            NaN if the objective after the step is, and 1 if both decreases are lost in rounding.
        search_fraction: The part of the step that the line search kept; 0 if it was refused.
        damping_share: How much of the step's curvature is damping, from 0 to 1.
        relative_damping: λ over the mean curvature; NaN if the preconditioner does not estimate it.
        caution: `LocalModel.caution`.
        is_noisy: Whether the batch changes from step to step.
        transfer_ratio: The last step's decrease on this batch, which it had not seen, over the
            decrease predicted on its own. It is 1 or more without noise, below 0 where the step
            fitted noise, and NaN where the step rule does not measure it.
        last_rate: The multiple of the last proposed step that was taken.
    """

    reduction_ratio: Array
    search_fraction: Array
    damping_share: Array
    relative_damping: Array
    caution: Array
    is_noisy: Array
    transfer_ratio: Array
    last_rate: Array


def count_changed_batches(model: LocalModel, last: LastStep) -> Array:
    """Count the steps whose objective did not start where the last one ended.

    An agreement only halves the count, since two batches may agree by chance.
    """
    tolerance = model.rounding + last.predicted_decrease / 100
    has_changed = (jnp.abs(model.value - last.objective) > tolerance) & (last.objective != 0)
    raised = jnp.minimum(last.changed_batches + 1, _MAX_CHANGED_BATCHES)
    return jnp.where(has_changed, raised, last.changed_batches // 2)


def count_noisy_steps(count: Array, review: Review) -> Array:
    """Count up for a step that did little for the next batch, and down for one that did much.

    Averaged steps are not measured, and all count up.
    """
    transfers = review.transfer_ratio > _NOISY_TRANSFER
    counted = jnp.clip(jnp.where(transfers, count - 1, count + 1), 0, _MAX_NOISY_STEPS)
    # A step that had to be cut suggests an average that has gone stale.
    went_wrong = ~(review.reduction_ratio > 0) | (review.search_fraction < 1)
    return jnp.where(review.is_noisy, jnp.where(went_wrong, counted * 3 // 4, counted), 0)


def predicted_decrease(
    model: LocalModel, step: PyTree, curvature: Array, rate: Array | float = 1.0
) -> Array:
    """Return q(0) − q(rate·step) for the undamped model, given the step's damped curvature."""
    undamped = curvature - model.damping * trees.dot(step, step)
    return -rate * trees.dot(model.gradient, step) - rate**2 * undamped / 2


def review_step(
    model: LocalModel, proposal: Proposal, search: SearchResult, last: LastStep, is_noisy: Array
) -> Review:
    share = proposal.damping_share
    if share is None:
        share = model.damping * trees.dot(proposal.step, proposal.step) / proposal.curvature
    # In half precision the objective is a staircase. If the search shortened a step that λ already
    # held back until it stayed on the same stair, more damping would only keep it there.
    is_stranded = (share > 1 / 2) & (search.value == model.value)
    is_stranded &= (search.fraction > 0) & (search.fraction < 1)
    mean_curvature = model.inverse.mean_curvature if model.inverse else None
    return Review(
        reduction_ratio=jnp.where(is_stranded, 1, _reduction_ratio(model, proposal, search)),
        search_fraction=jnp.where(is_stranded, 1, search.fraction),
        # Without a step, or along negative curvature, λ is all that holds the step.
        damping_share=jnp.where(share >= 0, jnp.minimum(share, 1), 1),
        relative_damping=model.damping / (jnp.nan if mean_curvature is None else mean_curvature),
        caution=model.caution,
        is_noisy=is_noisy,
        transfer_ratio=_transfer_ratio(model, proposal, last),
        last_rate=last.rate,
    )


def _reduction_ratio(model: LocalModel, proposal: Proposal, search: SearchResult) -> Array:
    predicted = predicted_decrease(model, proposal.step, proposal.curvature, search.trial_rate)
    actual = model.value - search.trial_value
    # A step too short to measure says that λ is too large, if anything.
    is_lost = (jnp.abs(predicted) <= model.rounding) & (jnp.abs(actual) <= model.rounding)
    # Half precision rounds short steps away. More damping would shorten them further, for good.
    shortfall = model.rounding_cost(trees.scale(search.trial_rate, proposal.step))
    return jnp.where(is_lost | (actual == 0), 1, (actual + shortfall) / jnp.abs(predicted))


def _transfer_ratio(model: LocalModel, proposal: Proposal, last: LastStep) -> Array:
    if proposal.memory_curvature is None:
        return jnp.full_like(model.value, jnp.nan)
    # On this batch's model, the last step ran from −rate times itself to zero.
    gain = -predicted_decrease(model, last.memory, proposal.memory_curvature, -last.rate)
    promised = last.rate * last.predicted_decrease
    return gain / jnp.where(promised > 0, promised, jnp.inf)
