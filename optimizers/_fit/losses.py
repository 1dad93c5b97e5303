"""Losses that bound the pull of an outlier, with the meaning of SciPy's `loss` and `f_scale`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from curvature.extend import PyTree, validation


class Weighing(NamedTuple):
    """A cost, with its gradient and its positive, diagonal curvature in the residuals."""

    cost: Array
    gradient: PyTree
    curvature: PyTree


@dataclasses.dataclass(frozen=True)
class Loss:
    """A residual r costs ½·scale²·ρ(z), with z = |r / scale|²."""

    scale: ArrayLike = 1.0

    def __post_init__(self) -> None:
        validation.check_nonnegative("scale", self.scale)
        if not isinstance(self.scale, jax.core.Tracer) and np.asarray(self.scale) == 0:
            raise ValueError("scale is 0. Pass the size of residual at which outliers begin.")

    def _rho(self, z: Array) -> tuple[Array, Array, Array]:
        """Return ρ, ρ′ and zρ″."""
        raise NotImplementedError

    def _weigh(self, residuals: Array, unit: Array, floor: float) -> Weighing:
        """Weigh residuals that are given in `unit`, with one or two parts on the last axis.

        The true curvature ρ′ + 2zρ″ is zero or negative for outliers, so it is kept above floor·ρ′.
        For a complex residual it is the mean over both directions.
        """
        scale, parts = jnp.asarray(self.scale, unit.dtype) / unit, residuals.shape[-1]
        rho, slope, bend = self._rho(jnp.sum((residuals / scale) ** 2, axis=-1, keepdims=True))
        curvature = jnp.maximum(slope + 2 / parts * bend, floor * slope)
        curvature = jnp.broadcast_to(curvature, residuals.shape)
        return Weighing(jnp.sum(rho) * scale * scale / 2, slope * residuals, curvature)


class Squares(Loss):
    def _weigh(self, residuals: Array, unit: Array, floor: float) -> Weighing:
        return Weighing(jnp.sum(residuals**2) / 2, residuals, jnp.ones_like(residuals))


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
