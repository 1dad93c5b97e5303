"""The rule of `least_squares`, whose solves are exact and whose batch is fixed."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from optimizers._damping.review import Review

# Below this share of the step's curvature, λ does not shape the step.
_NEGLIGIBLE_SHARE = 0.01
# A good step that gains less than this part of the cost is being held back by λ, or is the last.
_NEGLIGIBLE_PROGRESS = 1e-5


@dataclasses.dataclass(frozen=True)
class FixedBatch:
    """Lower λ tenfold after a good step. After a poor one, raise it to where it matters."""

    def update(self, damping: Array, review: Review) -> Array:
        ratio, fraction = review.reduction_ratio, review.search_fraction
        raised = jnp.clip(fraction**-0.75, 2.5, 100)
        raised = jnp.maximum(raised, _NEGLIGIBLE_SHARE / jnp.maximum(review.damping_share, 1e-30))
        lowered = jnp.where(review._progress < _NEGLIGIBLE_PROGRESS, 1 / 1000, 1 / 10)
        is_poor = ~(ratio >= 1 / 4) | (fraction < 1)
        return damping * jnp.select([is_poor, ratio > 3 / 4], [raised, lowered], 1)
