"""Symmetric matrices that are known by their products."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from jax import Array
from jax.typing import ArrayLike

from curvature import _trees as trees
from curvature._expansion import Expansion
from curvature._linearize import LinearMap
from curvature._trees import PyTree
from curvature._validation import check_nonnegative, checked_like, is_array, is_inexact

MAX_DENSE_SIZE = 16_384
# Products that run side by side when many are needed; each holds a set of activations.
PRODUCTS_AT_ONCE = 16


def is_flat(vector: PyTree, like: PyTree) -> bool:
    """Tell whether `vector` is the flat form of a pytree shaped as `like`."""
    is_vector = is_array(vector) and vector.ndim == 1
    return is_vector and not (is_array(like) and like.shape == vector.shape)


class Operator:
    """A symmetric matrix on pytrees shaped as `like`, plus a diagonal `shift` from damping.

    `A @ v` and `A(v)` take a pytree shaped as `like`, or one flat vector in `ravel_pytree` order,
    and return the same form. A complex leaf counts as a pair of real ones.

    Attributes:
        like: A pytree with the shapes and dtypes of the vectors.
        shift: What damping and weight decay add to the diagonal, as one scalar for each leaf.
    """

    # Without this, NumPy would broadcast over an operator on the right of an array.
    __array_ufunc__ = None

    def __init__(self, matvec: LinearMap, *, like: PyTree) -> None:
        self.like = like
        self.shift = jax.tree.map(lambda _: 0.0, like)
        self._matvec = matvec

    def __call__(self, v: PyTree) -> PyTree:
        if is_flat(v, self.like):
            if v.size != trees.size(self.like):
                raise ValueError(
                    f"v has {v.size} entries, but params has {trees.size(self.like)}. Pass a "
                    "pytree like params, or one flat vector in ravel_pytree order."
                )
            if trees.is_complex(v) and not any(map(trees.is_complex, jax.tree.leaves(self.like))):
                raise TypeError("v is complex, but params is real. Pass v.real and v.imag in turn.")
            result = trees.flatten(self._apply(trees.unflatten(jnp.asarray(v), self.like)))
        else:
            result = self._apply(checked_like("v", v, self.like))
        return jax.tree.map(_in_dtype_of, result, v)

    def __matmul__(self, v: PyTree) -> PyTree:
        return self(v)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the dense matrix."""
        size = sum(
            leaf.size * (2 if trees.is_complex(leaf) else 1) for leaf in jax.tree.leaves(self.like)
        )
        return size, size

    def damped(self, damping: ArrayLike) -> Self:
        """Return A + damping·I, without linearizing again."""
        check_nonnegative("damping", damping)
        return self._shifted(jax.tree.map(lambda _: damping, self.like))

    def gram(self, vectors: Sequence[PyTree]) -> Array:
        """Return the small matrix VᵀAV of a few vectors.

        Gauss-Newton and Fisher operators spend a tangent pass on each vector, others a product.
        """
        vectors = [checked_like("vectors[i]", vector, self.like) for vector in vectors]
        shifted = trees.inner_products(vectors, [self._times_shift(v) for v in vectors])
        return self._unshifted_gram(vectors).astype(shifted.dtype) + shifted

    def sample(self, key: Array) -> PyTree:
        """Return a random vector whose covariance approximates the matrix without its shift.

        It costs one cotangent pass. The covariance is exact if the loss treats each output alone;
        otherwise the loss's Hessian is replaced by an estimate of its diagonal. A Hessian
        operator samples its Gauss-Newton part.
        """
        return trees.from_real(self._expansion().sample(key), self.like)

    def to_dense(self) -> Array:
        """Return the matrix in `ravel_pytree` order, at one product for each row.

        More than 16,384 rows are refused. A complex entry takes two rows: real, then imaginary.
        """
        size = self.shape[0]
        if size > MAX_DENSE_SIZE:
            raise ValueError(
                f"to_dense is limited to {MAX_DENSE_SIZE:,} rows, and this matrix has {size:,}. "
                "Use products, conjugate_gradient or eigenpairs instead."
            )
        dtype = trees.scalar_dtype(self.like)
        return jax.lax.map(
            lambda row: self._apply_flat(jax.nn.one_hot(row, size, dtype=dtype)),
            jnp.arange(size),
            batch_size=min(size, PRODUCTS_AT_ONCE),
        ).T

    def as_scipy(self) -> scipy.sparse.linalg.LinearOperator:
        """Return a SciPy operator on flat vectors, ordered as in `to_dense`."""
        dtype = trees.scalar_dtype(self.like)
        product = jax.jit(self._apply_flat)

        def matvec(vector: np.ndarray) -> np.ndarray:
            return np.array(product(jnp.asarray(vector.ravel(), dtype)))

        return scipy.sparse.linalg.LinearOperator(self.shape, matvec, matvec, dtype=dtype)

    def _apply(self, vector: PyTree) -> PyTree:
        """Multiply a checked, widened pytree."""
        return trees.add(trees.cast_like(self._matvec(vector), vector), self._times_shift(vector))

    def _apply_flat(self, vector: Array) -> Array:
        """Multiply a real vector ordered as in `to_dense`."""
        pairs = trees.unflatten(vector, jax.eval_shape(trees.to_real, self.like))
        return trees.flatten(trees.to_real(self._apply(trees.from_real(pairs, self.like))))

    def _times_shift(self, vector: PyTree) -> PyTree:
        return jax.tree.map(trees.scale, self.shift, vector)

    def _shifted(self, shift: PyTree) -> Self:
        shifted = copy.copy(self)
        shifted.shift = trees.add(self.shift, shift)
        return shifted

    def _unshifted_gram(self, vectors: Sequence[PyTree]) -> Array:
        return trees.inner_products(vectors, [self._matvec(vector) for vector in vectors])

    def _expansion(self) -> Expansion:
        """Return the Gauss-Newton structure that preconditioners are built from."""
        raise TypeError(
            "This operator is known by its products alone, and has no model to sample. Use an "
            "operator from gauss_newton, fisher or hessian, or the Nystrom preconditioner."
        )


def _in_dtype_of(result: Array, given: Any) -> Array:
    fits = is_array(given) and is_inexact(given)
    if fits and trees.is_complex(given) == trees.is_complex(result):
        return result.astype(jnp.result_type(given))
    return result
