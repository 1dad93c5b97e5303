"""How well a step did, measured so that the scale of the loss does not matter."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from curvature._core import trees
from optimizers import _averaging as averaging
from optimizers._line_search import SearchResult
from optimizers._model import LocalModel, Proposal
from optimizers._state import LastStep

# Below this transfer ratio, most of a step went into the noise of its batch.
_NOISY_TRANSFER = 0.4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Review:
    """The evidence that the optimizer gives to a damping rule.

    No field changes with the scale of the loss.

    Attributes:
        reduction_ratio: ρ, the actual over the predicted decrease on the step's own batch. It is
            NaN if the objective after the step is, and 1 if both decreases are lost in rounding.
        search_fraction: The part of the step that the line search kept; 0 if it was refused.
        damping_share: How much of the step's curvature is damping, from 0 to 1.
        batch_changes: Whether the batch changes from step to step.
        transfer_ratio: The last step's decrease on this batch, which it had not seen, over the
            decrease predicted on its own. It is 1 or more without noise, and below 0 where the step
            fitted noise. It is NaN for averaged steps, and with step rules other than `Subspace`.
    """

    reduction_ratio: Array
    search_fraction: Array
    damping_share: Array
    batch_changes: Array
    transfer_ratio: Array
    _last_rate: Array | float = 1.0
    # The decrease on the step's own batch, as a fraction of the objective; NaN unless the solve is
    # exact, since a rough one can gain little for other reasons than λ.
    _progress: Array | float = jnp.nan
    # λ over the least that noise calls for; NaN unless the preconditioner knows the mean curvature.
    _damping_over_floor: Array | float = jnp.nan


def review_step(model: LocalModel, proposal: Proposal, search: SearchResult) -> Review:
    share = proposal._damping_share
    if share is None:
        share = model.damping * trees.dot(proposal.step, proposal.step) / proposal.curvature
    # In half precision the objective is a staircase. If the search shortened a step that λ already
    # held back until it stayed on the same stair, more damping would only keep it there.
    is_stranded = (share > 1 / 2) & (search.value == model.value)
    is_stranded &= (search.fraction > 0) & (search.fraction < 1)
    # The trial does not depend on the learning rate.
    reached = jnp.where(search.fraction < 1, search.value, search.trial_value)
    return Review(
        reduction_ratio=jnp.where(is_stranded, 1, _reduction_ratio(model, proposal, search)),
        search_fraction=jnp.where(is_stranded, 1, search.fraction),
        # Without a step, or along negative curvature, λ is all that holds the step.
        damping_share=jnp.where(share >= 0, jnp.minimum(share, 1), 1),
        batch_changes=model._changed_batches > 0,
        transfer_ratio=_transfer_ratio(model, proposal),
        _progress=jnp.abs(1 - reached / model.value) if model._is_exact else jnp.nan,
        _last_rate=model._last.rate,
        _damping_over_floor=model.damping / averaging.damping_floor(model),
    )


def remember_step(
    model: LocalModel, proposal: Proposal, search: SearchResult, review: Review
) -> LastStep:
    accepted = search.fraction > 0
    last = model._last
    had_average = averaging.is_on(last.noisy_steps)
    if proposal._pace is None:
        # A short last batch may be solved exactly. The average outlasts a few such steps.
        noisy_steps, pace = last.noisy_steps // 2, last.pace
        memory = trees.select(had_average, last.memory, proposal.memory)
    else:
        noisy_steps = _count_noisy_steps(last.noisy_steps, review)
        pace, memory = averaging.next_pace(model, proposal, search), proposal.memory
    # Once averaging ends, the average must not be taken for a step.
    keeps_memory = accepted & (averaging.is_on(noisy_steps) | ~had_average)
    return LastStep(
        memory=trees.select(keeps_memory, memory, trees.zeros_like(last.memory)),
        rate=search.rate,
        predicted_decrease=model._predicted_decrease(proposal.step, proposal.curvature),
        was_exact=jnp.array(model._is_exact),
        objective=jnp.where(accepted, search.value, model.value),
        changed_batches=model._changed_batches,
        noisy_steps=noisy_steps,
        pace=pace,
    )


def _count_noisy_steps(count: Array, review: Review) -> Array:
    """Count up for a step that did little for the next batch, and down for one that did much.

    Averaged steps are not measured, and all count up.
    """
    transfers = review.transfer_ratio > _NOISY_TRANSFER
    change = jnp.where(transfers, -1, 1) * (review._last_rate > 0)
    counted = jnp.clip(count + change, 0, averaging.MAX_NOISY_STEPS)
    # A step that had to be cut suggests an average that has gone stale.
    went_wrong = ~(review.reduction_ratio > 0) | (review.search_fraction < 1)
    return jnp.where(review.batch_changes, jnp.where(went_wrong, counted * 3 // 4, counted), 0)


def _reduction_ratio(model: LocalModel, proposal: Proposal, search: SearchResult) -> Array:
    predicted = model._predicted_decrease(proposal.step, proposal.curvature, search.trial_rate)
    actual = model.value - search.trial_value
    # A step too short to measure says that λ is too large, if anything.
    is_lost = (jnp.abs(predicted) <= model._rounding) & (jnp.abs(actual) <= model._rounding)
    # Half precision rounds short steps away. More damping would shorten them further, for good.
    shortfall = model._rounding_cost(trees.scale(search.trial_rate, proposal.step))
    return jnp.where(is_lost | (actual == 0), 1, (actual + shortfall) / jnp.abs(predicted))


def _transfer_ratio(model: LocalModel, proposal: Proposal) -> Array:
    if proposal._memory_curvature is None:
        return jnp.full_like(model.value, jnp.nan)
    # On this batch's model, the last step ran from −rate times itself to zero.
    last = model._last
    gain = -model._predicted_decrease(last.memory, proposal._memory_curvature, -last.rate)
    promised = last.rate * last.predicted_decrease
    ratio = gain / jnp.where(promised > 0, promised, jnp.inf)
    return jnp.where(averaging.is_on(last.noisy_steps), jnp.nan, ratio)
