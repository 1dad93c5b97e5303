"""Forming and factoring a dense Gram matrix that may be singular to rounding."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature._core import trees


def signs(*shape: int) -> Array:
    """Return fixed, random ±1. Constants take less time to compile than a generator does."""
    return jnp.asarray(np.random.default_rng(0).choice(np.array([-1, 1], np.int8), shape))


def with_unit_diagonal(matrix: Array) -> tuple[Array, Array]:
    """Return the scales S and SAS, in which rounding harms each row in proportion to its size."""
    diagonal = jnp.abs(jnp.diag(matrix))
    scales = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    return scales, scales[:, None] * matrix * scales[None, :]


def symmetric_product(left: Array, right: Array) -> Array:
    """Return a symmetric left·rightᵀ."""
    return from_lower_blocks(len(left), lambda some: (left[some], right[some]))


def from_lower_blocks(size: int, factors: Callable[[slice], tuple[Array, Array]]) -> Array:
    """Return a symmetric ABᵀ, given some rows of both at a time.

    XLA makes no use of symmetry, and on a CPU it is fastest where both are contracted along rows.
    """
    indices = range(min(4, -(-size // 128)))
    ends = [index * size // len(indices) for index in indices] + [size]
    lefts, rights = zip(*(factors(slice(ends[i], ends[i + 1])) for i in indices), strict=True)
    lower = {
        (i, j): trees.contract(lefts[i], rights[j], (1, 1)) for i in indices for j in range(i + 1)
    }
    return jnp.block([[lower[i, j] if j <= i else lower[j, i].T for j in indices] for i in indices])


def cholesky_with_least_jitter(matrix: Array, epsilon: float) -> tuple[Array, Array]:
    """Factor a matrix whose diagonal is up to 1, and return what had to be added to it as well."""

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        jitter = 16 * carry[1]
        # LAPACK reads by columns, so the transpose of a symmetric matrix saves it a copy.
        shifted = (matrix + jnp.diag(jnp.full(len(matrix), jitter))).T
        return jax.lax.linalg.cholesky(shifted, symmetrize_input=False), jitter

    def has_failed(carry: tuple[Array, Array]) -> Array:
        factor, jitter = carry
        return ~jnp.isfinite(factor[-1, -1]) & (jitter < len(matrix))

    untried = jnp.full_like(matrix, jnp.nan), jnp.asarray(epsilon / 4, matrix.dtype)
    return jax.lax.while_loop(has_failed, attempt, untried)
