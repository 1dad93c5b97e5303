"""Losses that bound the pull of an outlier, with the meaning of SciPy's `loss` and `f_scale`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from curvature.extend import trees, validation

# Outliers keep this part of their reweighted curvature. With none, steps from afar overshoot, and
# with all of it, convergence takes half as many steps again.
_LEAST_WEIGHT = 0.1


class Weighing(NamedTuple):
    """A cost, with its derivatives in each residual.

    Attributes:
        cost: Of all residuals.
        gradient: The first derivatives.
        curvature: The second, which are zero or negative for outliers. Those of a complex residual
            are the mean over both directions.
        weights: The same, raised to a positive part of ρ′.
    """

    cost: Array
    gradient: Array
    curvature: Array
    weights: Array


@dataclasses.dataclass(frozen=True)
class Loss:
    """A residual r costs ½·scale²·ρ(z), with z = |r / scale|²."""

    scale: ArrayLike = 1.0

    def __post_init__(self) -> None:
        validation.check_nonnegative("scale", self.scale)
        if not isinstance(self.scale, jax.core.Tracer) and np.asarray(self.scale) == 0:
            raise ValueError("scale is 0. Pass the size of residual at which outliers begin.")

    def __init_subclass__(cls) -> None:
        def unflatten(_: None, leaves: tuple[Any]) -> Loss:
            # JAX also builds trees of placeholders, which would not pass the check.
            loss = object.__new__(cls)
            object.__setattr__(loss, "scale", *leaves)
            return loss

        jax.tree_util.register_pytree_node(cls, lambda loss: ((loss.scale,), None), unflatten)

    def _rho(self, z: Array) -> tuple[Array, Array, Array]:
        """Return ρ, ρ′ and zρ″."""
        raise NotImplementedError


class Squares(Loss):
    pass


def weigh(loss: Loss, residuals: Array, unit: Array) -> Weighing:
    """Weigh residuals that are given in `unit`, with one or two parts on the last axis."""
    if isinstance(loss, Squares):
        ones = jnp.ones_like(residuals)
        return Weighing(trees.contract(residuals, residuals, 2) / 2, residuals, ones, ones)
    scale, parts = jnp.asarray(loss.scale, unit.dtype) / unit, residuals.shape[-1]
    rho, slope, bend = loss._rho(jnp.sum((residuals / scale) ** 2, axis=-1, keepdims=True))
    curvature = jnp.broadcast_to(slope + 2 / parts * bend, residuals.shape)
    weights = jnp.maximum(curvature, _LEAST_WEIGHT * slope)
    return Weighing(jnp.sum(rho) * scale * scale / 2, slope * residuals, curvature, weights)


class Huber(Loss):
    """Quadratic up to |r| = scale and linear beyond: ρ(z) = z up to 1, then 2√z − 1.

    A residual costs ½·scale²·ρ(|r / scale|²).
    """

    def _rho(self, z: Array) -> tuple[Array, Array, Array]:
        is_inlier = z <= 1
        root = jnp.sqrt(jnp.where(is_inlier, 1, z))
        return jnp.where(is_inlier, z, 2 * root - 1), 1 / root, jnp.where(is_inlier, 0, -0.5 / root)


class SoftL1(Loss):
    """A smooth form of `Huber`: ρ(z) = 2(√(1 + z) − 1)."""

    def _rho(self, z: Array) -> tuple[Array, Array, Array]:
        root = jnp.sqrt(1 + z)
        return 2 * z / (root + 1), 1 / root, -0.5 / root * (z / (1 + z))


class Cauchy(Loss):
    """ρ(z) = ln(1 + z), which all but ignores far outliers. It adds local minima."""

    def _rho(self, z: Array) -> tuple[Array, Array, Array]:
        slope = 1 / (1 + z)
        return jnp.log1p(z), slope, -(z * slope) * slope
