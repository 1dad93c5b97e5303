"""The covariance of a least-squares fit, from the triangular factor of its Jacobian."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import trees
from optimizers._fit.residuals import Residuals, column_norms


def covariance_of(
    residuals: Residuals, triangle: Array, cost: Array, is_free: Array, is_absolute: bool
) -> tuple[Array, Array]:
    """Return s²(RᵀR)⁻¹ for the free parameters, zero for the others, and its diagonal's roots.

    s² is the reduced chi-square, or 1 if the residuals' own scale is absolute.
    """
    is_finite = trees.all_finite((triangle, cost))
    triangle = jnp.where(is_free[None, :] & is_finite, triangle, 0)
    # On columns of length 1, neither the rank nor the rounding depends on the units.
    norms = lax.stop_gradient(column_norms(triangle))
    norms = jnp.where(norms > 0, norms, 1)
    balanced = triangle / norms[None, :]
    _, values, axes = jnp.linalg.svd(lax.stop_gradient(balanced))
    noise = residuals.rank_tolerance
    is_null = values <= noise * values[0]
    with jax.default_matmul_precision("highest"):
        # Unlike the SVD, this has a derivative at repeated singular values.
        root = jnp.linalg.pinv(balanced, rtol=noise)
    inverse = trees.contract(root, root.T)
    # A parameter is undetermined if null directions, even at the level of rounding, would give it
    # more variance than all others.
    in_null_space = jnp.sum(jnp.where(is_null[:, None], axes**2, 0), axis=0)
    is_open = in_null_space > (noise * values[0]) ** 2 * jnp.diag(inverse)

    spread = 1 / residuals.unit
    if not is_absolute:
        freedom = residuals.rows - jnp.sum(~is_null)
        spread = jnp.sqrt(2 * cost / jnp.maximum(freedom, 1).astype(cost.dtype))
        is_open |= freedom < 1
    is_open &= is_free
    scales = jnp.where(is_free & ~is_open, spread / norms, 0) * jnp.where(is_finite, 1, jnp.nan)
    is_open &= is_finite
    covariance = scales[:, None] * inverse * scales[None, :]
    errors = scales * jnp.sqrt(jnp.where(is_free & ~is_open, jnp.diag(inverse), 1))
    is_unknown = (is_open[:, None] | is_open[None, :]) & is_free[:, None] & is_free[None, :]
    return jnp.where(is_unknown, jnp.inf, covariance), jnp.where(is_open, jnp.inf, errors)
