"""How the damping λ follows the quality of the steps."""

import dataclasses
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from curvature import _trees as trees
from optimizers._line_search import SearchResult
from optimizers._model import LocalModel, Proposal
from optimizers._state import LastStep


class Review(NamedTuple):
    """The evidence that a damping rule gets. No field changes with the scale of the loss.

    Attributes:
        reduction_ratio: Actual over predicted decrease of this step, on its own batch. It is NaN
            if the objective after the step is, and 1 if both decreases are lost in rounding.
        transfer_ratio: The last step's decrease on this batch, which it had not seen, over the
            decrease predicted on its own. It is near 1 without noise and below 0 where the step
            fitted noise. It is NaN on a repeated batch, or where it is not known.
        last_rate: The fraction of the last step that was taken.
    """

    reduction_ratio: Array
    transfer_ratio: Array
    last_rate: Array


class DampingRule(Protocol):
    """Sets the next step's λ. A plain function `(damping, reduction_ratio) -> damping` will do."""

    def update(self, damping: Array, review: Review) -> Array: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class LevenbergMarquardt:
    """Multiply λ by `factor` if ρ < 1/4 or ρ is NaN, and divide by it if ρ > 3/4."""

    factor: float = 1.5

    def update(self, damping: Array, review: Review) -> Array:
        ratio = review.reduction_ratio
        kept_or_lowered = jnp.where(ratio > 3 / 4, damping / self.factor, damping)
        return jnp.where(ratio >= 1 / 4, kept_or_lowered, damping * self.factor)


@dataclasses.dataclass(frozen=True)
class NoiseAware:
    """Follow ρ on a fixed batch, and keep steps from fitting the noise of changing ones."""

    def update(self, damping: Array, review: Review) -> Array:
        ratio = review.reduction_ratio
        exact = jnp.where(ratio > 3 / 4, 1 / 5, jnp.where(ratio >= 1 / 4, 1, 3))
        noisy = jnp.where(ratio > 3 / 4, 2 / 3, jnp.where(ratio >= 1 / 4, 1, 1.5))
        return damping * jnp.where(jnp.isnan(review.transfer_ratio), exact, noisy)


def predicted_decrease(model: LocalModel, step: Array, curvature: Array) -> Array:
    """Return q(0) − q(step) for the undamped model, given the step's damped curvature."""
    undamped = curvature - model.damping * trees.dot(step, step)
    return -trees.dot(model.gradient, step) - undamped / 2


def review_step(
    model: LocalModel, proposal: Proposal, search: SearchResult, last: LastStep
) -> Review:
    predicted = predicted_decrease(model, proposal.step, proposal.curvature)
    actual = model.value - search.whole_step_value
    # A step too short to measure says that λ is too large, if anything.
    is_lost = (jnp.abs(predicted) <= model.rounding) & (jnp.abs(actual) <= model.rounding)
    ratio = jnp.where(is_lost, 1, actual / jnp.abs(predicted))

    transfer = jnp.full_like(ratio, jnp.nan)
    if proposal.last_curvature is not None:
        # This batch's model, moved back to where the last step began, gives that step's decrease.
        curvature = proposal.last_curvature - model.damping * trees.dot(last.memory, last.memory)
        decrease = predicted_decrease(model, last.memory, proposal.last_curvature)
        decrease += last.rate * curvature
        change = jnp.abs(model.value - last.objective)
        is_new_batch = change > model.rounding + last.predicted_decrease / 100
        is_known = is_new_batch & (last.predicted_decrease > 0)
        transfer = jnp.where(is_known, decrease / last.predicted_decrease, jnp.nan)
    return Review(ratio, transfer, last.rate)


def initial_damping(model: LocalModel, damping: Array) -> Array:
    """Replace a damping of zero by a fraction of the curvature along the gradient."""

    def from_curvature() -> Array:
        length = trees.norm(model.gradient)
        direction = trees.scale(1 / length, model.gradient)
        curvature = jnp.abs(model.operator.gram([direction])[0, 0])
        # Where the loss is flat, this keeps the first step within a few times the parameters' size.
        floor = length / (1 + trees.norm(model.params))
        return jnp.where(length == 0, 0, 0.1 * jnp.maximum(curvature, floor))

    return lax.cond(damping > 0, lambda: damping, from_curvature)


def keep_in_range(damping: Array) -> Array:
    """Keep λ where its square and its reciprocal's are finite."""
    limit = float(jnp.finfo(damping.dtype).max) ** 0.5 / 16
    return jnp.where(damping == 0, 0, jnp.clip(damping, 1 / limit, limit))
