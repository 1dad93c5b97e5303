"""The matrix itself, with its Cholesky factor."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from curvature._core import sharding, trees
from curvature._core.precision import full_precision
from curvature._core.trees import PyTree
from curvature._operators.linear_operator import MAX_DENSE_SIZE
from curvature._operators.operator import Operator, over_batches
from curvature._structured.form import Form, like_and_shift

# A pivot that keeps fewer than this many rounding units of its diagonal entry is mostly noise.
_LEAST_PIVOT = 16


@full_precision()
def dense_form(operator: Operator, *, key: Array | None = None) -> Form:
    """Return the exact matrix of an operator as a `Form`. More than 16,384 rows are refused.

    For p rows it costs p products, in one pass over a `Dataset`, and holds 2p² numbers. Each new
    damping costs a Cholesky factorization, which fails if the damping is lost in the rounding of a
    singular matrix. The model's products run in full precision. `key` is not used: it lets all four
    forms be called alike.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> A = curvature.Operator(lambda v: jnp.array([3.0, 15.0]) * v, like=jnp.zeros(2))
        >>> print(curvature.dense_form(A).damped(1.0).solve(jnp.ones(2)))
        [0.25   0.0625]
    """
    like, shift = like_and_shift(operator)
    size = operator.shape[0]
    if size > MAX_DENSE_SIZE:
        raise ValueError(
            f"dense_form is limited to {MAX_DENSE_SIZE:,} parameters, and this operator has "
            f"{size:,}. Use kronecker or low_rank, or build the operator on fewer parameters, such "
            "as those of the last layer."
        )

    def matrix_of(term: Operator, *_: object) -> Array:
        return Operator(term._unshifted_product, like=like)._built_from(term).to_dense()

    matrix = over_batches(
        operator._in_full_precision(), matrix_of, jnp.zeros((size, size), trees.scalar_dtype(like))
    )
    return DenseForm(like, shift, (matrix + matrix.T) / 2, None)._factored()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, repr=False)
class DenseForm(Form):
    """K = matrix + shift = LLᵀ. Unlike eigenvectors, L is as accurate in any units."""

    matrix: Array
    factor: PyTree

    def log_determinant(self) -> Array:
        return 2 * jnp.log(jnp.diag(self.factor)).sum()

    def trace(self) -> Array:
        return jnp.trace(self.matrix) + self._flat_shift().sum()

    def _product(self, vector: PyTree) -> PyTree:
        return trees.unflatten(trees.contract(self.matrix, trees.flatten(vector)), vector)

    def _whiten(self, vector: PyTree, trans: int = 0) -> PyTree:
        solved = solve_triangular(self.factor, trees.flatten(vector), trans, lower=True)
        return trees.unflatten(solved, vector)

    def _whiten_transposed(self, vector: PyTree) -> PyTree:
        return self._whiten(vector, trans=1)

    def _determined(self) -> Array:
        return jnp.trace(cho_solve((self.factor, True), self.matrix))

    def _shifted(self, shift: PyTree) -> Self:
        return super()._shifted(shift)._factored()

    def _factored(self) -> Self:
        factor = sharding.automatic(_cholesky, self.matrix, self._flat_shift())
        return dataclasses.replace(self, factor=factor)


@jax.jit
def _cholesky(matrix: Array, shift: Array) -> Array:
    shifted = matrix + jnp.diag(shift)
    factor = jnp.linalg.cholesky(shifted)
    is_sound = jnp.diag(factor) ** 2 > _LEAST_PIVOT * trees.epsilon(matrix) * jnp.diag(shifted)
    return factor * jnp.where(is_sound.all(), 1, jnp.nan)
