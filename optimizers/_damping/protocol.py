"""What a damping rule is, and the range in which λ is kept."""

from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
from jax import Array

from optimizers._damping.review import Review


class DampingRule(Protocol):
    """Sets the next step's λ. A plain function `(damping, reduction_ratio) -> damping` will do."""

    def update(self, damping: Array, review: Review) -> Array:
        """Return the next λ."""


AnyDampingRule = DampingRule | Callable[[Array, Array], Array] | None


def adapt(rule: AnyDampingRule, damping: Array, review: Review) -> Array:
    if rule is None:
        return damping
    new = rule(damping, review.reduction_ratio) if callable(rule) else rule.update(damping, review)
    # A rule may pass on a ratio of NaN, which would then refuse every later step.
    return keep_in_range(jnp.where(jnp.isnan(new), 2 * damping, new).astype(damping.dtype))


def keep_in_range(damping: Array) -> Array:
    """Keep λ where its square and its reciprocal's are finite."""
    limit = float(jnp.finfo(damping.dtype).max) ** 0.5 / 16
    return jnp.where(damping == 0, 0, jnp.clip(damping, 1 / limit, limit))
