"""A matrix RᵀR with fewer rows than parameters, which is factored on the side of the rows."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from curvature._core import sharding, trees
from curvature._core.trees import PyTree
from curvature._structured.form import Form, is_uniform
from curvature.preconditioners._factoring import symmetric_product

# Past this many rounding units in the root of K's condition number, a variance lacks two digits.
_MAX_ROUNDING = 0.02


def rows_form(like: PyTree, rows: Array) -> "RowsForm":
    """Return RᵀR, whose rows are flat and real. It has no inverse until it is shifted."""
    zero = jax.tree.map(lambda _: np.zeros((), rows.dtype), like)
    rows, kernel, factor = sharding.automatic(_unshifted, rows)
    return RowsForm(like, zero, rows, kernel, factor, True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, repr=False)
class RowsForm(Form):
    """K = RᵀR + D. With B = RD^-½ and LLᵀ = BBᵀ + I, it is whitened by I − Bᵀ(L + I)⁻ᵀL⁻¹B.

    Woodbury's identity would lose digits as the condition number of K, and this as its root. For
    that the rows are kept nearly orthogonal, so that each is rounded in proportion to its length.

    Attributes:
        kernel: RRᵀ while D is a multiple of the identity, and then BBᵀ.
    """

    rows: Array
    kernel: Array
    factor: Array
    has_one_shift: bool = dataclasses.field(metadata={"static": True})

    def log_determinant(self) -> Array:
        return 2 * jnp.log(jnp.diag(self.factor)).sum() + jnp.log(self._flat_shift()).sum()

    def trace(self) -> Array:
        return jnp.sum(self.rows**2) + self._flat_shift().sum()

    def _product(self, vector: PyTree) -> PyTree:
        inner = trees.contract(self.rows, trees.flatten(vector))
        return trees.unflatten(trees.contract(inner, self.rows), vector)

    def _whiten(self, vector: PyTree) -> PyTree:
        scales = lax.rsqrt(self._flat_shift())
        scaled = scales * trees.flatten(vector)
        inner = trees.contract(self.rows, scales * scaled)
        inner = solve_triangular(self.factor, inner, lower=True)
        inner = solve_triangular(_plus_identity(self.factor), inner, 1, lower=True)
        return trees.unflatten(scaled - scales * trees.contract(inner, self.rows), vector)

    def _whiten_transposed(self, vector: PyTree) -> PyTree:
        scales, flat = lax.rsqrt(self._flat_shift()), trees.flatten(vector)
        inner = trees.contract(self.rows, scales * flat)
        inner = solve_triangular(_plus_identity(self.factor), inner, lower=True)
        inner = solve_triangular(self.factor, inner, 1, lower=True)
        return trees.unflatten(scales * (flat - scales * trees.contract(inner, self.rows)), vector)

    def _variance_along(self, vector: PyTree) -> Array:
        # It is the least of ‖c‖² + ‖D^-½v − Bᵀc‖², so the rounding of c counts only as its square.
        shift, flat = self._flat_shift(), trees.flatten(vector)
        inner = cho_solve((self.factor, True), trees.contract(self.rows, flat / shift))
        return jnp.sum(inner**2) + jnp.sum((flat - trees.contract(inner, self.rows)) ** 2 / shift)

    def _determined(self) -> Array:
        identity = jnp.eye(len(self.factor), dtype=self.factor.dtype)
        inverse = solve_triangular(self.factor, identity, lower=True)
        # Row i of L⁻¹ has the squared length 1 less its part of the count, which may be tiny.
        below = jnp.sum(jnp.tril(self.factor, -1) ** 2, axis=1)
        own = (jnp.diag(self._scaled_kernel()) - below) / jnp.diag(self.factor) ** 2
        return own.sum() - jnp.sum(jnp.tril(inverse, -1) ** 2)

    def _shifted(self, shift: PyTree) -> Self:
        form = super()._shifted(shift)
        if not (self.has_one_shift and is_uniform(shift)):
            scales = lax.rsqrt(form._flat_shift())
            rows, kernel = sharding.automatic(_orthogonalized, self.rows, scales)
            form = dataclasses.replace(form, rows=rows, kernel=kernel, has_one_shift=False)
        factor = sharding.automatic(jnp.linalg.cholesky, _plus_identity(form._scaled_kernel()))
        is_sound = trees.epsilon(factor) * jnp.diag(factor).max() < _MAX_ROUNDING
        return dataclasses.replace(form, factor=factor * jnp.where(is_sound, 1, jnp.nan))

    @jax.jit
    def _scaled(self, factor: Array) -> Self:
        """Return the form with a multiple of RᵀR, to be factored by the next shift."""
        return dataclasses.replace(
            self, rows=jnp.sqrt(factor) * self.rows, kernel=factor * self.kernel
        )

    def _scaled_kernel(self) -> Array:
        return self.kernel / self._flat_shift()[0] if self.has_one_shift else self.kernel


def _plus_identity(matrix: Array) -> Array:
    return matrix + jnp.eye(len(matrix), dtype=matrix.dtype)


@jax.jit
def _unshifted(rows: Array) -> tuple[Array, Array, Array]:
    rows, kernel = _orthogonalized(rows, jnp.ones_like(rows[0]))
    return rows, kernel, jnp.nan * lax.stop_gradient(kernel)


@jax.jit
def _orthogonalized(rows: Array, scales: Array) -> tuple[Array, Array]:
    """Rotate R, which leaves RᵀR as it is, so that RS has a nearly diagonal Gram matrix."""

    def gram(rows: Array) -> Array:
        return symmetric_product(rows * scales[None, :], rows * scales[None, :])

    first = lax.stop_gradient(gram(rows))
    vectors = jnp.linalg.eigh(first / trees.magnitude(first))[1]
    rows = trees.contract(vectors[:, ::-1].T, rows)
    return rows, gram(rows)
