"""The covariance of a fit too large to hold it: solves with JᵀJ, made when they are asked for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import LinearMap, Products, trees
from optimizers._fit.covariance import noise_of
from optimizers._fit.jacobians import Jacobian
from optimizers._fit.residuals import Residuals

# The directions that the data leave open are counted exactly up to this many, and else estimated.
_PROBES = 16
# A variance is unknown if the damping that the factorization needs changes it by this part.
_BLURRED = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solved:
    residuals: Residuals
    jacobian: Jacobian
    point: Array
    is_free: Array
    is_absolute: bool = dataclasses.field(metadata={"static": True})

    @jax.jit
    def matrix(self, slopes: Array | None = None) -> Array:
        slopes = jnp.diag(jnp.ones_like(self.point)) if slopes is None else slopes
        solve, spread = self._inverse()
        images, lost, is_open = lax.map(solve, slopes, batch_size=_PROBES)
        matrix = trees.contract(slopes, images.T) + trees.contract(lost, lost.T)
        varies = is_open | (jnp.diag(matrix) != 0)
        is_unknown = (is_open[:, None] | is_open[None]) & varies[:, None] & varies[None]
        return jnp.where(is_unknown, jnp.inf, spread**2 * (matrix + matrix.T) / 2)

    @jax.jit
    def errors(self) -> Array:
        def error(index: Array) -> Array:
            image, lost, is_open = solve(jnp.zeros_like(self.point).at[index].set(1))
            return jnp.where(is_open, jnp.inf, spread * jnp.sqrt(image[index] + jnp.sum(lost**2)))

        solve, spread = self._inverse()
        return lax.map(error, jnp.arange(len(self.point)), batch_size=_PROBES)

    def preconditioner(self) -> LinearMap:
        """Return about the inverse of the cost's Hessian, with ones for the held parameters."""
        _, weighing, unit = self.residuals.weighed(self.point)
        system = self.jacobian.linearized(self.residuals, self.point, weighing, unit).system
        roots = self.residuals.epsilon**0.25 * system.columns
        solve = system.factor(jnp.where(self.is_free, roots, jnp.inf))
        return lambda b: jnp.where(self.is_free, solve(b) / unit**2, b)

    def _inverse(self) -> tuple[Callable, Array]:
        """Return g ↦ (x, Dx, whether g is undetermined) for x = (JᵀJ + D²)⁻¹g, and the spread.

        D is just large enough for a singular JᵀJ. Then gᵀx + ‖Dx‖² is gᵀ(JᵀJ)⁻¹g up to order D⁴.
        """
        residuals, point = self.residuals, self.point
        _, weighing, unit = residuals.weighed(point)
        unweighted = weighing._replace(weights=jnp.ones_like(weighing.weights))
        linear = self.jacobian.linearized(residuals, point, unweighted, unit)
        system: Any = linear.system
        accuracy = {"rtol": residuals.epsilon**0.6} if isinstance(system, Products) else {}
        system = dataclasses.replace(system, is_strict=True, **accuracy)
        columns = jnp.where(self.is_free, system.columns, 0)
        probes = jax.random.normal(jax.random.key(0), (2, _PROBES, len(point)), point.dtype)

        def factor(damping: Array) -> LinearMap:
            return system.factor(jnp.where(self.is_free, jnp.sqrt(damping) * columns, jnp.inf))

        def fails(damping: Array) -> Array:
            return (damping < 1e-3) & ~trees.all_finite(factor(damping)(columns * probes[0, 0]))

        least = jnp.asarray(getattr(system, "floor", 32 * trees.epsilon(point)), point.dtype)
        damping = lax.while_loop(fails, lambda damping: 16 * damping, least)
        inverse, roots = factor(damping), jnp.sqrt(damping) * columns

        def solve(slope: Array) -> tuple[Array, Array, Array]:
            image = inverse(slope)
            is_open = jnp.sum((roots * image) ** 2) > _BLURRED * jnp.sum(slope * image)
            return (
                image,
                roots * image,
                is_open | jnp.any(self.is_free & (columns == 0) & (slope != 0)),
            )

        # This projects on the open directions, so its trace counts them, as in Hutch++.
        project = jax.vmap(lambda v: roots * inverse(roots * v))
        basis = jnp.linalg.qr(project(probes[0]).T)[0].T
        rest = probes[1] - trees.contract(trees.contract(probes[1], basis.T), basis)
        both = jnp.concatenate([basis, rest / _PROBES**0.5])
        rank = jnp.sum(columns > 0).astype(point.dtype) - jnp.round(jnp.sum(both * project(both)))
        return solve, noise_of(residuals.loss, weighing, linear.rows, rank, unit, self.is_absolute)
