"""How the damping λ starts, and how it follows the quality of the steps."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
from jax import Array, lax

from curvature._core import trees
from optimizers._model import LocalModel, length
from optimizers._review import Review

# The constants of NoiseAware were chosen on the benchmarks; docs/algorithm.md gives the reasons.
_NEGLIGIBLE_SHARE = 0.01
_NEGLIGIBLE_PROGRESS = 1e-5
_NOISY_SHARE = 0.1
_TRANSFER_MARGIN = 0.1
_GAIN = 0.3
_FIRST_OVER_MEAN = 0.1


class DampingRule(Protocol):
    """Sets the next step's λ. A plain function `(damping, reduction_ratio) -> damping` will do."""

    def update(self, damping: Array, review: Review) -> Array:
        """Return the next λ."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LevenbergMarquardt:
    """Multiply λ by `factor` if ρ < 1/4 or ρ is NaN, and divide by it if ρ > 3/4.

    On mini-batches ρ is flattered by the noise that the step has fitted, and λ keeps falling.
    """

    factor: float = 1.5

    def __post_init__(self) -> None:
        if not self.factor >= 1:
            raise ValueError(f"factor is {self.factor}. Pass a number of at least 1.")

    def update(self, damping: Array, review: Review) -> Array:
        ratio = review.reduction_ratio
        kept_or_lowered = jnp.where(ratio > 3 / 4, damping / self.factor, damping)
        return jnp.where(ratio >= 1 / 4, kept_or_lowered, damping * self.factor)


@dataclasses.dataclass(frozen=True)
class NoiseAware:
    """Follow ρ on a repeated batch, and keep steps from fitting the noise of changing ones.

    On a repeated batch λ may fall to rounding level. On changing batches, with the Kronecker
    preconditioner, it holds its share of the step's curvature near 10%, above a floor set by the
    mean curvature. With other preconditioners it rises while steps do nothing for the next batch.
    It reads only ratios, so scaling the loss scales λ and changes no step.
    """

    def update(self, damping: Array, review: Review) -> Array:
        factor = jnp.where(
            review.batch_changes, _against_noise(review), _against_nonlinearity(review)
        )
        return damping * factor


def _against_nonlinearity(review: Review) -> Array:
    ratio, share, fraction = review.reduction_ratio, review.damping_share, review.search_fraction
    went_down = (ratio > 0) | (fraction < 1)
    # One λ may be freezing parameters of another scale. It keeps falling while it hardly touches
    # the step, and faster once the parameters that it lets move have nothing left to gain.
    is_idle = went_down & (share < _NEGLIGIBLE_SHARE) & (fraction >= 1 / 4)
    is_spent = went_down & (review._progress < _NEGLIGIBLE_PROGRESS) & (fraction >= 1 / 64)
    is_poor = ~(ratio >= 1 / 4) | (fraction < 1)
    # The more the search had to cut, the further λ is from where it should be. After a long fall
    # it jumps back to where it matters.
    raised = jnp.clip(fraction**-0.75, 2.5, 100)
    raised = jnp.maximum(raised, _NEGLIGIBLE_SHARE / jnp.maximum(share, 1e-30))
    cases = [is_spent, is_idle, is_poor, ratio > 3 / 4]
    return jnp.select(cases, [1 / 1000, 1 / 10, raised, 1 / 4], 1)


def _against_noise(review: Review) -> Array:
    def odds(share: Array | float) -> Array | float:
        return share / (1 - share)

    by_share = jnp.clip((odds(_NOISY_SHARE) / odds(review.damping_share)) ** _GAIN, 0.1, 1.5)
    # At the noise floor a step gains nothing on a new batch. The margin then raises λ, and since
    # it shrinks as λ takes over, λ grows linearly: the 1/t rate of stochastic approximation.
    rate = jnp.minimum(review._last_rate, 1)
    surplus = review.transfer_ratio - _TRANSFER_MARGIN * rate * (1 - review.damping_share)
    by_transfer = jnp.exp(-_GAIN * rate * jnp.clip(surplus, -2, 2))
    is_estimated = ~jnp.isnan(review._damping_over_floor)
    factor = jnp.where(is_estimated | jnp.isnan(review.transfer_ratio), by_share, by_transfer)
    # Where the estimated curvature is too small, the share stays high however far λ falls.
    factor = jnp.fmax(factor, jnp.minimum(1 / review._damping_over_floor, 10))
    has_failed = ~(review.reduction_ratio > 0) | (review.search_fraction < 1)
    return jnp.where(has_failed, 2, factor)


AnyDampingRule = DampingRule | Callable[[Array, Array], Array] | None


def adapt(rule: AnyDampingRule, damping: Array, review: Review) -> Array:
    if rule is None:
        return damping
    new = rule(damping, review.reduction_ratio) if callable(rule) else rule.update(damping, review)
    # A rule may pass on a ratio of NaN, which would then refuse every later step.
    return keep_in_range(jnp.where(jnp.isnan(new), 2 * damping, new).astype(damping.dtype))


def initial_damping(model: LocalModel, damping: Array, rule: AnyDampingRule) -> Array:
    """Replace a damping of zero by a fraction of the curvature."""

    def from_curvature() -> Array:
        slope = length(model.gradient)
        # Where the loss is flat, this gives λ a scale, and the line search does the rest.
        floor = slope / (1 + length(model.params))
        if model._mean_curvature is not None:
            # A deep network takes lasting harm from first steps that are damped much more than
            # this, and from those damped much less, which drive its units into saturation.
            mean = jnp.maximum(model._mean_curvature, floor / float(trees.size(model.params)))
            return _FIRST_OVER_MEAN * mean
        direction = trees.scale(1 / slope, model.gradient)
        curvature = jnp.abs(model.operator.gram([direction])[0, 0])
        # NoiseAware lowers λ quickly, other rules may not.
        fraction = 0.1 if isinstance(rule, NoiseAware) else 0.01
        return jnp.where(slope == 0, 0, fraction * jnp.maximum(curvature, floor))

    return lax.cond(damping > 0, lambda: damping, from_curvature)


def keep_in_range(damping: Array) -> Array:
    """Keep λ where its square and its reciprocal's are finite."""
    limit = float(jnp.finfo(damping.dtype).max) ** 0.5 / 16
    return jnp.where(damping == 0, 0, jnp.clip(damping, 1 / limit, limit))
