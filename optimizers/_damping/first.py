"""The first λ, from the curvature's own scale."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import trees
from optimizers._model import LocalModel, length

# A deep network takes lasting harm from first steps that are damped much more or much less.
OVER_CURVATURE = 0.1


@dataclasses.dataclass(frozen=True)
class FirstDamping:
    """Replaces a λ of zero, unless the caller chose the first one.

    Attributes:
        is_given: Whether the caller did.
        fraction: Of the curvature along the gradient.
        is_tentative: Whether a poor first step is refused, and λ raised to all of that curvature.
    """

    is_given: bool
    fraction: float
    is_tentative: bool

    def fill_in(self, model: LocalModel, damping: Array) -> Array:
        def from_curvature() -> Array:
            slope = length(model.gradient)
            # Where the loss is flat, this gives λ a scale, and the line search does the rest.
            floor = slope / (1 + length(model.params))
            if model._mean_curvature is not None:
                mean = jnp.maximum(model._mean_curvature, floor / float(trees.size(model.params)))
                return OVER_CURVATURE * mean
            direction = trees.scale(1 / slope, model.gradient)
            curvature = jnp.abs(model.operator.gram([direction])[0, 0])
            return jnp.where(slope == 0, 0, self.fraction * jnp.maximum(curvature, floor))

        return damping if self.is_given else lax.cond(damping > 0, lambda: damping, from_curvature)

    def is_rash(self, model: LocalModel, before: Array, reduction_ratio: Array) -> Array | bool:
        """Tell whether λ was a guess, and its step left the model. An exact solve's is bent."""
        is_guess = self.is_tentative and model._mean_curvature is None and not model._is_exact
        return is_guess and (before == 0) & (reduction_ratio < 1 / 2)
