"""Factoring JᵀHJ + λ in a basis in which squaring J does not cost its small singular values."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import jax.scipy.linalg as linalg
from jax import Array, lax

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature.preconditioners._factoring import (
    cholesky_with_least_jitter,
    from_lower_blocks,
    signs,
    symmetric_product,
    with_unit_diagonal,
)

# Takes some rows of J, the product of their H with a matrix, and their `Split.varying`.
OfRows = Callable[[Array, LinearMap, LinearMap], Array]
# Adds up such a function over all the rows.
Rows = Callable[[OfRows], Array]

# A pivot within this factor of the jitter is mostly rounding.
_TRUSTED_PIVOT = 16
# The singular values of a network's Jacobian fall by three or four decades within this many.
_DEFLATED = 96
# With fewer parameters, factoring twice costs no more than deflating.
_DEFLATES_FROM = 4 * _DEFLATED


class _Deflation(NamedTuple):
    """T = S·diag(scales), where S multiplies the orthonormal columns of `axes` by `factors`."""

    scales: Array
    axes: Array
    factors: Array

    def stretch(self, columns: Array, power: int = 1) -> Array:
        """Multiply a vector or a matrix by a power of S."""
        along = trees.contract(self.axes, columns, (0, 0))
        return columns + trees.contract(self.axes * (self.factors**power - 1)[None, :], along)

    def gram(self, rows: Array, weigh: LinearMap, varying: LinearMap) -> Array:
        scales, axes, factors = varying(self)
        along = trees.contract(rows, scales[:, None] * axes) * (factors - 1)[None, :]

        def transformed(some: slice) -> Array:
            return scales[some, None] * rows[:, some].T + trees.contract(axes[some], along.T)

        return _gram_by_blocks(len(scales), transformed, weigh)


def gram(rows: Array, weigh: LinearMap, varying: LinearMap) -> Array:
    return _gram_by_blocks(rows.shape[1], lambda some: rows[:, some].T, weigh)


def _gram_by_blocks(size: int, columns: Callable[[slice], Array], weigh: LinearMap) -> Array:
    """Return JᵀHJ, given some rows of Jᵀ at a time. Whole copies of J would double the time."""
    return from_lower_blocks(size, lambda some: (block := columns(some), weigh(block.T).T))


def factor_rows(
    total: Rows, shifts: Array, epsilon: float, is_held: bool
) -> tuple[LinearMap, Array]:
    """Return r ↦ M⁻¹r and a root of M, for M = JᵀHJ + diag(shifts).

    If J `is_held`, further passes over it are cheap, and may spare the second factorization.
    """

    def plain() -> Array:
        return total(gram) + jnp.diag(shifts)

    if not is_held or len(shifts) < _DEFLATES_FROM:
        scales, root = _factor(plain(), jnp.diag, total, shifts, epsilon)
        return lambda r: scales * linalg.cho_solve((root, True), scales * r), root / scales[:, None]

    diagonal = shifts + total(_rough_diagonal)

    def deflated() -> tuple[Array, _Deflation]:
        found = _deflation(total, shifts, diagonal, epsilon)
        damping = found.stretch(found.stretch(jnp.diag(shifts * found.scales**2)).T)
        return total(found.gram) + damping, found

    def as_it_is() -> tuple[Array, _Deflation]:
        axes = jnp.tile(jnp.zeros_like(diagonal)[:, None], (1, _DEFLATED))
        return plain(), _Deflation(jnp.ones_like(diagonal), axes, jnp.ones_like(axes[0]))

    def basis(scales: Array) -> Array:
        return scales[:, None] * deflation.stretch(jnp.diag(deflation.scales))

    def solve(residual: Array) -> Array:
        inside = scales * deflation.stretch(deflation.scales * residual)
        return deflation.scales * deflation.stretch(scales * linalg.cho_solve((root, True), inside))

    may_lose_digits = jnp.any(shifts < 4 * _TRUSTED_PIVOT * epsilon * diagonal)
    matrix, deflation = lax.cond(may_lose_digits, deflated, as_it_is)
    scales, root = _factor(matrix, basis, total, shifts, epsilon)
    return solve, deflation.stretch(root / scales[:, None], -1) / deflation.scales[:, None]


def _factor(
    matrix: Array, basis: LinearMap, total: Rows, shifts: Array, epsilon: float
) -> tuple[Array, Array]:
    """Return scales s and a Cholesky factor of BMBᵀ, for B = basis(s). `matrix` has s = 1."""
    scales, balanced = with_unit_diagonal(matrix)
    factor, jitter = cholesky_with_least_jitter(balanced, epsilon)

    def factor_again() -> Array:
        # In the basis that the first factor whitens, the small eigenvalues are large enough to
        # survive the squaring of J. This is shifted Cholesky QR (Fukaya et al., 2020).
        white = linalg.solve_triangular(factor, basis(scales), lower=True)

        def whitened(rows: Array, weigh: LinearMap, varying: LinearMap) -> Array:
            own = varying(white)
            return _gram_by_blocks(len(own), lambda some: trees.contract(own[some], rows.T), weigh)

        again = total(whitened) + symmetric_product(white * shifts[None, :], white)
        return trees.contract(factor, cholesky_with_least_jitter(again, epsilon)[0])

    has_lost_digits = jnp.min(jnp.diag(factor)) ** 2 < _TRUSTED_PIVOT * jitter
    return scales, lax.cond(has_lost_digits, factor_again, lambda: factor)


def _rough_diagonal(rows: Array, weigh: LinearMap, varying: LinearMap) -> Array:
    """It is exact if H is diagonal."""
    return jnp.sum(jnp.abs(weigh(varying(signs(len(rows), 1).astype(rows.dtype)))) * rows**2, 0)


def _deflation(total: Rows, shifts: Array, diagonal: Array, epsilon: float) -> _Deflation:
    """Shrink the strongest directions of M to the weakest of them.

    The QR factors of M times random vectors come out ordered by size, near enough for that.
    """
    scales = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))[:, None]
    probes = scales * signs(len(shifts), _DEFLATED).astype(shifts.dtype)

    def product(rows: Array, weigh: LinearMap, varying: LinearMap) -> Array:
        return trees.contract(weigh(trees.contract(rows, varying(probes))), rows, (0, 0)).T

    axes, triangle = jnp.linalg.qr(scales * (total(product) + shifts[:, None] * probes))
    sizes = jnp.abs(jnp.diag(triangle))
    weakest = jnp.maximum(sizes.min(), epsilon * sizes.max())
    return _Deflation(scales[:, 0], axes, jnp.where(sizes > weakest, jnp.sqrt(weakest / sizes), 1))
