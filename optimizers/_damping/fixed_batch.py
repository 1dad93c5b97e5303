"""The rule of `least_squares`, whose solves are exact and whose batch is fixed."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from optimizers._damping.noise_aware import NEGLIGIBLE_PROGRESS, after_poor_step
from optimizers._damping.review import Review


@dataclasses.dataclass(frozen=True)
class FixedBatch:
    """Lower λ tenfold after a good step. After a poor one, raise it to where it matters."""

    def update(self, damping: Array, review: Review) -> Array:
        is_poor, raised = after_poor_step(review)
        lowered = jnp.where(review._progress < NEGLIGIBLE_PROGRESS, 1 / 1000, 1 / 10)
        return damping * jnp.select([is_poor, review.reduction_ratio > 3 / 4], [raised, lowered], 1)
