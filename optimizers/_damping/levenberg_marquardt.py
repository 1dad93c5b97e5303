"""The classical rule."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from optimizers._damping.review import Review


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
