"""The covariance of a least-squares fit, from the triangular factor of its Jacobian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import Triangle, column_norms, trees
from optimizers._fit.gauss_newton import NULL, WEAK
from optimizers._problems.losses import Loss, Squares, Weighing


class Covariance(NamedTuple):
    """C = spread²·root·rootᵀ where the data determine it. Parameters on a bound are constants.

    Attributes:
        root: Of the pseudo-inverse of JᵀJ.
        blind: The directions that the data do not determine, as columns. Each is as long as the
            root would be along it, were it only just lost in rounding.
        spread: The size of the noise in the residuals.
    """

    root: Array
    blind: Array
    spread: Array

    def parts(self, slopes: Array | None) -> tuple[Array, Array]:
        """Return a root of the covariance of slopes·θ, and which entries are undetermined."""
        root, blind = (x if slopes is None else trees.contract(slopes, x) for x in self[:2])
        norms = column_norms(lax.stop_gradient(root).T)
        is_open = (column_norms(blind.T) > norms) | (jnp.isinf(self.spread) & (norms > 0))
        return jnp.where(jnp.isinf(self.spread), 0, self.spread) * root, is_open

    def matrix(self, slopes: Array | None = None) -> Array:
        root, is_open = self.parts(slopes)
        varies = is_open | (root != 0).any(axis=1)
        is_unknown = (is_open[:, None] | is_open[None]) & varies[:, None] & varies[None]
        return jnp.where(is_unknown, jnp.inf, trees.contract(root, root.T))

    def errors(self) -> Array:
        root, is_open = self.parts(None)
        varies = ~is_open & (root != 0).any(axis=1)
        errors = jnp.where(varies, column_norms(jnp.where(varies[:, None], root, 1).T), 0)
        return jnp.where(is_open, jnp.inf, errors)


def covariance_from(system: Triangle, is_free: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """Return the first two fields of a `Covariance`, and the rank of J."""
    # On columns of length 1, neither the rank nor the rounding depends on the units.
    norms = lax.stop_gradient(jnp.where(system.columns > 0, system.columns, 1))
    balanced = jnp.where(
        is_free[None] & jnp.isfinite(system.matrix), system.matrix / norms[None], 0
    )
    _, values, axes = jnp.linalg.svd(lax.stop_gradient(balanced))
    is_null = values <= NULL * epsilon * values[0]
    with jax.default_matmul_precision("highest"):
        # Unlike the SVD, this has a derivative at repeated singular values.
        root = jnp.linalg.pinv(balanced, rtol=NULL * epsilon)
    # Rounding leaks into a null direction, so where they stand apart as those of redundant
    # parameters do, a slight part of one is ignored. At the end of a graded spectrum it is not.
    is_graded = jnp.any(~is_null & (values < WEAK * epsilon**0.5 * values[0]))
    least = jnp.where(is_graded, 0.3, 2 * NULL) * epsilon * jnp.maximum(values[0], 1)
    scales = jnp.where(is_free, 1 / norms, 0)[:, None]
    return scales * root, scales * jnp.where(is_null[None], axes.T / least, 0), jnp.sum(~is_null)


def noise_of(
    loss: Loss, weighing: Weighing, rows: Array, rank: Array, unit: Array, is_absolute: bool
) -> Array:
    """Return s, such that the covariance is s²(JᵀJ)⁻¹ if all residuals have the same noise.

    It is the sandwich formula with Huber's correction for small samples, and for squares the root
    of the reduced chi-square. A row that does not count has a residual of zero, and so a curvature
    of one.
    """
    if is_absolute and isinstance(loss, Squares):
        return 1 / unit
    # Outliers are not of the known size, so they may add to the errors, but never take from them.
    least = 1 / unit if is_absolute else 0.0
    count, rank = rows.astype(weighing.cost.dtype), rank.astype(weighing.cost.dtype)
    shortfalls = 1 - weighing.curvature
    mean = 1 - jnp.sum(shortfalls) / count
    variance = jnp.sum(shortfalls**2) / count - (1 - mean) ** 2
    correction = 1 + rank / count * variance / mean**2
    spread = jnp.linalg.norm(weighing.gradient) / jnp.sqrt(jnp.maximum(count - rank, 1))
    spread = jnp.maximum(correction * spread / mean, least)
    return jnp.where((mean <= 0) | (count <= rank), jnp.inf, spread)
