"""How well a step did, measured so that the scale of the loss does not matter."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from curvature import _trees as trees
from curvature._trees import PyTree
from optimizers._line_search import SearchResult
from optimizers._model import LocalModel, Proposal
from optimizers._state import LastStep

_MAX_NOISY_STEPS = 400


class Review(NamedTuple):
    """The evidence that a damping rule gets. No field changes with the scale of the loss.

    Attributes:
        reduction_ratio: ρ, the actual over the predicted decrease on the step's own batch. It is
            NaN if the objective after the step is, and 1 if both decreases are lost in rounding.
        search_fraction: The part of the step that the line search kept; 0 if it was refused.
        damping_share: How much of the step's curvature is damping, from 0 to 1.
        is_noisy: Whether the batch changes from step to step.
        transfer_ratio: The last step's decrease on this batch, which it had not seen, over the
            decrease predicted on its own. It is near 1 without noise, below 0 where the step fitted
            noise, and NaN where the step rule does not measure it.
        last_rate: The multiple of the last proposed step that was taken.
    """

    reduction_ratio: Array
    search_fraction: Array
    damping_share: Array
    is_noisy: Array
    transfer_ratio: Array
    last_rate: Array


def count_noisy_steps(model: LocalModel, last: LastStep) -> Array:
    """Count the steps whose objective did not start where the last one ended.

    An agreement only halves the count, since two batches may agree by chance.
    """
    tolerance = model.rounding + last.predicted_decrease / 100
    has_changed = (jnp.abs(model.value - last.objective) > tolerance) & (
        last.predicted_decrease != 0
    )
    raised = jnp.minimum(last.noisy_steps + 1, _MAX_NOISY_STEPS)
    return jnp.where(has_changed, raised, last.noisy_steps // 2)


def predicted_decrease(
    model: LocalModel, step: PyTree, curvature: Array, rate: Array | float = 1.0
) -> Array:
    """Return q(0) − q(rate·step) for the undamped model, given the step's damped curvature."""
    undamped = curvature - model.damping * trees.dot(step, step)
    return -rate * trees.dot(model.gradient, step) - rate**2 * undamped / 2


def review_step(
    model: LocalModel, proposal: Proposal, search: SearchResult, last: LastStep
) -> Review:
    share = proposal.damping_share
    if share is None:
        share = model.damping * trees.dot(proposal.step, proposal.step) / proposal.curvature
    return Review(
        reduction_ratio=_reduction_ratio(model, proposal, search),
        search_fraction=search.fraction,
        # Without a step, or along negative curvature, λ is all that holds the step.
        damping_share=jnp.where(share >= 0, jnp.minimum(share, 1), 1),
        is_noisy=model.noisy_steps > 0,
        transfer_ratio=_transfer_ratio(model, proposal, last),
        last_rate=last.rate,
    )


def _reduction_ratio(model: LocalModel, proposal: Proposal, search: SearchResult) -> Array:
    predicted = predicted_decrease(model, proposal.step, proposal.curvature, search.trial_rate)
    actual = model.value - search.trial_value
    # A step too short to measure says that λ is too large, if anything.
    is_lost = (jnp.abs(predicted) <= model.rounding) & (jnp.abs(actual) <= model.rounding)
    # Half precision rounds short steps away. More damping would shorten them further, for good.
    trial = trees.scale(search.trial_rate, proposal.step)
    shortfall = trees.dot(model.gradient, trees.subtract(model.rounded(trial), trial))
    return jnp.where(is_lost | (actual == 0), 1, (actual + shortfall) / jnp.abs(predicted))


def _transfer_ratio(model: LocalModel, proposal: Proposal, last: LastStep) -> Array:
    if proposal.memory_curvature is None:
        return jnp.full_like(model.value, jnp.nan)

    def decrease(rate: Array) -> Array:
        return predicted_decrease(model, last.memory, proposal.memory_curvature, rate)

    # On this batch's model, the whole of the last step ran from −rate to 1 − rate.
    gain = decrease(1 - last.rate) - decrease(-last.rate)
    return jnp.where(last.predicted_decrease > 0, gain / last.predicted_decrease, 0)
