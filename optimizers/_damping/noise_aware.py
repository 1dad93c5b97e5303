"""The default rule, which tells nonlinearity from noise."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from optimizers._damping.review import Review

# The constants of NoiseAware were chosen on the benchmarks; docs/algorithm.md gives the reasons.
_NEGLIGIBLE_SHARE = 0.01
# A good step that gains less than this part of the objective is held back by λ, or is the last.
_NEGLIGIBLE_PROGRESS = 1e-5
_NOISY_SHARE = 0.1
_TRANSFER_MARGIN = 0.1
_GAIN = 0.3
# At the noise floor a quarter of all steps win by chance, but mostly after one that lost.
_WINS_BEYOND_CHANCE = 3
# Where the estimated curvature is too small, the share stays high however far λ falls.
_FLOOR_OVER_MEAN = 0.001


@dataclasses.dataclass(frozen=True)
class NoiseAware:
    """Follow ρ on a repeated batch, and keep steps from fitting the noise of changing ones.

    On a repeated batch λ may fall to rounding level. On changing batches, with the Kronecker
    preconditioner, it holds its share of the step's curvature near 10%, above a floor set by the
    mean curvature. With other preconditioners it rises while steps do nothing for the next batch,
    and falls as on a repeated batch while they win a good part of the objective there.
    Where the curvature of earlier batches is remembered, it follows ρ as on a repeated batch.
    If the loss stays at zero under a given gradient, λ is held at 1% of the gradient's curvature.
    It reads only ratios, so scaling the loss scales λ and changes no step.
    """

    def update(self, damping: Array, review: Review) -> Array:
        is_noisy = review.batch_changes & (not review._recalls)
        factor = jnp.where(is_noisy, _against_noise(review), _against_nonlinearity(review))
        # Steps on a batch that they have seen always seem to help.
        factor = jnp.where(
            review._is_reused & (not review._recalls), jnp.where(_has_failed(review), 2, 1), factor
        )
        # A bent step keeps ρ near 1 until its bend is not found at all. The rounds give warning.
        factor = jnp.where(factor < 1, factor ** (1 - review._effort), factor)
        # Without a loss to compare, λ is held where it barely touches the gradient's main
        # directions, and still bounds the step along the flat ones.
        unguided = jnp.clip(_NEGLIGIBLE_SHARE / review._gradient_share, 1 / 4, 2)
        return damping * jnp.where(review._is_blind, unguided, factor)


def _against_nonlinearity(review: Review) -> Array:
    ratio, share, fraction = review.reduction_ratio, review.damping_share, review.search_fraction
    went_down = (ratio > 0) | (fraction < 1)
    # One λ may be freezing parameters of another scale. It keeps falling while it hardly touches
    # the step, and faster once the parameters that it lets move have nothing left to gain.
    is_idle = went_down & (share < _NEGLIGIBLE_SHARE) & (fraction >= 1 / 4)
    # Beside earlier batches its share is small whatever it does, so there a cut step counts.
    is_idle &= (fraction == 1) | (review._batches == 1)
    is_spent = went_down & (review._progress < _NEGLIGIBLE_PROGRESS) & (fraction >= 1 / 64)
    is_poor = ~(ratio >= 1 / 4) | (fraction < 1)
    # The more the search had to cut, the further λ is from where it should be. After a long fall
    # it jumps back to where it matters.
    raised = jnp.clip(fraction**-0.75, 2.5, 100)
    raised = jnp.maximum(raised, _NEGLIGIBLE_SHARE / jnp.maximum(share, 1e-30))
    cases = [is_spent, is_idle, is_poor, ratio > 3 / 4]
    return jnp.select(cases, [1 / 1000, 1 / 10, raised, 1 / 4], 1)


def restraint(surplus: Array, rate: Array) -> Array:
    """Return the factor on what holds steps back, given the transfer ratio's surplus."""
    return jnp.exp(-_GAIN * rate * jnp.clip(surplus, -2, 2))


def _against_noise(review: Review) -> Array:
    def odds(share: Array | float) -> Array | float:
        return share / (1 - share)

    by_share = jnp.clip((odds(_NOISY_SHARE) / odds(review.damping_share)) ** _GAIN, 0.1, 1.5)
    # At the noise floor a step gains nothing on a new batch. The margin then raises λ, and since
    # it shrinks as λ takes over, λ grows linearly: the 1/t rate of stochastic approximation.
    rate = jnp.minimum(review._last_rate, 1)
    surplus = review.transfer_ratio - _TRANSFER_MARGIN * rate * (1 - review.damping_share)
    by_transfer = restraint(surplus, rate)
    if review._damping_over_mean is not None:
        factor = jnp.fmax(by_share, jnp.minimum(_FLOOR_OVER_MEAN / review._damping_over_mean, 10))
    else:
        factor = jnp.where(jnp.isfinite(surplus), by_transfer, by_share)
        outruns_noise = (review._wins >= _WINS_BEYOND_CHANCE) & (review.reduction_ratio > 3 / 4)
        factor = jnp.where(outruns_noise, 1 / 4, factor)
    return jnp.where(_has_failed(review), 2, factor)


def _has_failed(review: Review) -> Array:
    return ~(review.reduction_ratio > 0) | (review.search_fraction < 1)
