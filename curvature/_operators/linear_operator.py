"""Matrices of any shape that are known by their products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from jax import Array
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.basis import PRODUCTS_AT_ONCE, side_by_side
from curvature._core.closures import compiled
from curvature._core.linearize import LinearMap
from curvature._core.trees import PyTree
from curvature._core.validation import checked_count, checked_like, is_array, is_inexact

MAX_DENSE_SIZE = 16_384


def is_flat(vector: PyTree, like: PyTree) -> bool:
    """Tell whether `vector` is the flat form of a pytree shaped as `like`."""
    is_vector = is_array(vector) and vector.ndim == 1
    return is_vector and not (is_array(like) and like.shape == vector.shape)


def from_flat_real(vector: Array, like: PyTree) -> PyTree:
    return trees.from_real(trees.unflatten(vector, jax.eval_shape(trees.to_real, like)), like)


class LinearOperator:
    """A matrix from pytrees shaped as `like` to pytrees shaped as `result_like`.

    `A @ v` and `A(v)` take a pytree and return one, or take and return flat vectors in
    `ravel_pytree` order. A complex leaf counts as a pair of real ones. `A.T`, `A @ B`, `A + B`,
    `A - B` and `c * A` are operators too, whose product costs one product of each operand.

    The two functions are v ↦ Av and u ↦ Aᵀu, on pytrees. For a complex A the second is u ↦ Aᴴu.

    Attributes:
        like: A pytree with the shapes and dtypes of the vectors.
        result_like: The same for the products.
    """

    # Without this, NumPy would broadcast over an operator on the right of an array.
    __array_ufunc__ = None
    _is_streamed = False
    """Whether a product reads a `Dataset` in Python, and therefore cannot be traced."""
    _like_name = "operator.like"

    def __init__(
        self, matvec: LinearMap, transposed_matvec: LinearMap, *, like: PyTree, result_like: PyTree
    ) -> None:
        self.like, self.result_like = jax.tree.map(_as_array, (like, result_like))
        self._matvec = matvec
        self._transposed_matvec = transposed_matvec

    def __call__(self, v: PyTree) -> PyTree:
        if not is_flat(v, self.like):
            result = self._apply(checked_like("v", v, self.like, self._like_name))
            return jax.tree.map(_in_dtype_of, result, v) if _are_alike(result, v) else result
        if v.size != trees.size(self.like):
            raise ValueError(
                f"v has {v.size} entries, but {self._like_name} has {trees.size(self.like)}. Pass "
                f"a pytree like {self._like_name}, or one flat vector in ravel_pytree order."
            )
        if trees.is_complex(v) and not any(map(trees.is_complex, jax.tree.leaves(self.like))):
            raise TypeError(
                f"v is complex, but {self._like_name} is real. Pass v.real and v.imag in turn."
            )
        result = trees.flatten(self._apply(trees.unflatten(jnp.asarray(v), self.like)))
        return _in_dtype_of(result, v)

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, LinearOperator):
            return self(other)
        _check_alike("A @ B", self.like, other.result_like)
        return LinearOperator(
            lambda v: self._apply_in_own_dtypes(other._apply(v)),
            lambda u: other.T._apply_in_own_dtypes(self.T._apply(u)),
            like=other.like,
            result_like=self.result_like,
        )._built_from(self, other)

    def __add__(self, other: "LinearOperator") -> "LinearOperator":
        check_summable(self, other)
        return LinearOperator(
            lambda v: trees.add(self._apply(v), other._apply_in_own_dtypes(v)),
            lambda u: trees.add(self.T._apply(u), other.T._apply_in_own_dtypes(u)),
            like=self.like,
            result_like=self.result_like,
        )._built_from(self, other)

    def __mul__(self, factor: ArrayLike) -> "LinearOperator":
        check_real_scalar("The factor of an operator", factor)
        return LinearOperator(
            lambda v: trees.scale(factor, self._apply(v)),
            lambda u: trees.scale(factor, self.T._apply(u)),
            like=self.like,
            result_like=self.result_like,
        )._built_from(self)

    def __radd__(self, other: Any) -> Any:
        # Python's sum starts from 0.
        return self if isinstance(other, int) and other == 0 else self + other

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rmul__(self, factor: ArrayLike) -> Any:
        return self * factor

    def __truediv__(self, divisor: ArrayLike) -> Any:
        return self * (1 / divisor)

    def __neg__(self) -> Any:
        return self * -1

    @property
    def T(self) -> "LinearOperator":
        """The transpose."""
        return LinearOperator(
            self._transposed_matvec, self._matvec, like=self.result_like, result_like=self.like
        )._built_from(self)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the dense matrix."""
        return _real_size(self.result_like), _real_size(self.like)

    def shifted(self, amount: ArrayLike) -> "LinearOperator":
        """Return A + amount·I for a square A. The amount may be negative."""
        _check_alike("A + amount·I", self.like, self.result_like)
        return self + amount * LinearOperator(_same, _same, like=self.like, result_like=self.like)

    def apply_many(self, vectors: PyTree, *, at_once: int = PRODUCTS_AT_ONCE) -> PyTree:
        """Return the products with vectors that are stacked on a leading axis, stacked likewise.

        `vectors` is a pytree, or a matrix whose rows are flat vectors. `at_once` products run side
        by side, each with its own tangents in memory. Over a `Dataset`, or if the model has no
        `vmap` rule, they run in turn.
        """
        vectors = jax.tree.map(jnp.asarray, vectors)
        counts = {len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(vectors)}
        if len(counts) != 1 or 0 in counts:
            raise ValueError("vectors must hold one or more vectors, on a common leading axis.")
        return self._map(self, vectors, min(checked_count("at_once", at_once), counts.pop()))

    def to_dense(self) -> Array:
        """Return the matrix in `ravel_pytree` order, at one product for each row or column.

        It goes by the shorter side. More than 16,384² entries are refused. A complex entry takes
        two places: real, then imaginary.
        """
        rows, columns = self.shape
        if rows * columns > MAX_DENSE_SIZE**2:
            raise ValueError(
                f"to_dense is limited to {MAX_DENSE_SIZE:,}² entries, and this matrix has "
                f"{rows:,} × {columns:,}. Use products, conjugate_gradient or eigenpairs instead."
            )
        if rows < columns:
            return self.T.to_dense().T
        dtype = trees.scalar_dtype(self.like)
        return self._map(
            lambda column: self._apply_flat(jax.nn.one_hot(column, columns, dtype=dtype)),
            jnp.arange(columns),
            min(columns, PRODUCTS_AT_ONCE),
        ).T

    def as_scipy(self) -> scipy.sparse.linalg.LinearOperator:
        """Return a SciPy operator on flat real vectors, ordered as in `to_dense`.

        The product is compiled at its first use, and runs in the precision of the parameters.
        """
        matvec = self._numpy_product()
        transposed = matvec if self.T is self else self.T._numpy_product()
        dtype = trees.scalar_dtype(self.like)
        return scipy.sparse.linalg.LinearOperator(self.shape, matvec, transposed, dtype=dtype)

    def _apply(self, vector: PyTree) -> PyTree:
        """Multiply a checked, widened pytree."""
        return checked_like("matvec(v)", self._matvec(vector), self.result_like, "result_like")

    def _apply_in_own_dtypes(self, vector: PyTree) -> PyTree:
        return self._apply(checked_like("v", vector, self.like))

    def _apply_flat(self, vector: Array) -> Array:
        """Multiply a real vector ordered as in `to_dense`."""
        return trees.flatten(trees.to_real(self._apply(from_flat_real(vector, self.like))))

    def _flat_example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape[1:], trees.scalar_dtype(self.like))

    def _built_from(self, *operands: "LinearOperator") -> Any:
        self._is_streamed = any(operand._is_streamed for operand in operands)
        return self

    def _map(self, fn: Callable[[PyTree], PyTree], stacked: PyTree, at_once: int) -> PyTree:
        if not self._is_streamed:
            return side_by_side(fn, stacked, at_once)
        with jax.disable_jit():
            return jax.lax.map(fn, stacked)

    def _numpy_product(self) -> Callable[[np.ndarray], np.ndarray]:
        example = self._flat_example()

        @functools.cache
        def product() -> LinearMap:
            return self._apply_flat if self._is_streamed else compiled(self._apply_flat, example)

        def multiply(vector: np.ndarray) -> np.ndarray:
            if np.iscomplexobj(vector):
                return multiply(vector.real) + 1j * multiply(vector.imag)
            # SciPy's solvers write into what they get, so it must be a copy.
            return np.array(product()(jnp.asarray(vector.ravel(), example.dtype)))

        return multiply


def check_real_scalar(name: str, value: Any) -> None:
    is_number = is_array(value) or isinstance(value, int | float)
    if not is_number or jnp.ndim(value) != 0 or trees.is_complex(value):
        raise TypeError(
            f"{name} must be one real number, not {value!r}. For a matrix product, use @."
        )


def check_summable(left: LinearOperator, right: Any) -> None:
    if not isinstance(right, LinearOperator):
        raise TypeError(
            f"An operator can be added only to another, not to {type(right).__name__}. For "
            "A + c·I use A.shifted(c), and wrap a function in Operator(fn, like=params)."
        )
    _check_alike("A + B", left.like, right.like)
    _check_alike("A + B", left.result_like, right.result_like)


def _check_alike(expression: str, left: PyTree, right: PyTree) -> None:
    if not _are_alike(left, right):
        raise ValueError(
            f"{expression} joins vectors of shapes {jax.tree.map(jnp.shape, left)} with vectors "
            f"of shapes {jax.tree.map(jnp.shape, right)}. Use operators on the same pytrees."
        )


def _are_alike(left: PyTree, right: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return len({jax.tree.structure(left), jax.tree.structure(right)}) == 1 and all(
        jnp.shape(one) == jnp.shape(other) for one, other in pairs
    )


def _real_size(like: PyTree) -> int:
    return sum(
        trees.size(leaf) * (2 if trees.is_complex(leaf) else 1) for leaf in jax.tree.leaves(like)
    )


def _as_array(leaf: Any) -> Array:
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.asarray(leaf)


def _same(vector: PyTree) -> PyTree:
    return vector


def _in_dtype_of(result: Array, given: Any) -> Array:
    fits = is_array(given) and is_inexact(given)
    if fits and trees.is_complex(given) == trees.is_complex(result):
        return result.astype(jnp.result_type(given))
    return result
