"""Symmetric matrices that are known by their products."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.closures import compiled
from curvature._core.expansion import Expansion
from curvature._core.linearize import LinearMap
from curvature._core.trees import PyTree
from curvature._core.validation import check_nonnegative, checked_like
from curvature._operators.linear_operator import LinearOperator, check_real_scalar, check_summable

OfBatch = Callable[["Operator", PyTree, ArrayLike], PyTree]
"""(a batch's operator, argument, the place of its first example) ↦ something linear in it."""


class Operator(LinearOperator):
    """A symmetric `LinearOperator`, plus a diagonal `shift` from damping.

    `Operator(fn, like=params)` wraps a function v ↦ Av, which the caller knows to be symmetric.
    Sums, scalings and shifts of `Operator`s are `Operator`s; `A @ B` is not.

    Attributes:
        like: A pytree with the shapes and dtypes of the vectors.
        shift: What damping and weight decay add to the diagonal, as one scalar for each leaf.
            A prior of `laplace` may also give an array.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> A = curvature.Operator(lambda v: v[::-1], like=jnp.zeros(2))
        >>> print((3 * A).shifted(1.0).to_dense())
        [[1. 3.]
         [3. 1.]]
    """

    _has_model = False
    """Whether `_expansion` has an answer."""
    _like_name = "params"
    _total: Array
    _weight: Array
    """The operator of a loss on one batch has these two. That loss is total / weight."""

    def __init__(self, matvec: LinearMap, *, like: PyTree) -> None:
        super().__init__(matvec, matvec, like=like, result_like=like)
        self.shift = jax.tree.map(lambda _: 0.0, like)
        if isinstance(matvec, LinearOperator):
            self._built_from(matvec)

    def __add__(self, other: LinearOperator) -> Any:
        check_summable(self, other)
        if isinstance(other, Operator):
            return _Combination([(1, self), (1, other)])
        return super().__add__(other)

    def __mul__(self, factor: ArrayLike) -> "Operator":
        check_real_scalar("The factor of an operator", factor)
        return _Combination([(factor, self)])

    @property
    def T(self) -> Self:
        """The operator itself."""
        return self

    def shifted(self, amount: ArrayLike) -> Self:
        """Return A + amount·I, without linearizing again. The amount may be negative."""
        check_real_scalar("amount", amount)
        return self._shifted(jax.tree.map(lambda _: amount, self.like))

    def damped(self, damping: ArrayLike) -> Self:
        """Return A + damping·I, without linearizing again."""
        check_nonnegative("damping", damping)
        return self.shifted(damping)

    def gram(self, vectors: Sequence[PyTree]) -> Array:
        """Return the small matrix VᵀAV of a list of a few pytrees.

        Gauss-Newton and Fisher operators spend a tangent pass on each vector, others a product.
        """
        vectors = [checked_like("vectors[i]", vector, self.like) for vector in vectors]
        shifted = trees.inner_products(vectors, [self._times_shift(v) for v in vectors])
        return self._unshifted_gram(vectors).astype(shifted.dtype) + shifted

    def sample(self, key: Array) -> PyTree:
        """Return a random vector whose covariance approximates the matrix without its shift.

        It costs one cotangent pass. The covariance is exact if the loss treats each output alone;
        otherwise the loss's Hessian is replaced by an estimate of its diagonal, which can be far
        too large. Gauss-Newton and Fisher operators on one batch can be sampled, and so can their
        sums, in which a negative factor counts as positive. `optimizers.Hessian` samples its
        Gauss-Newton part.
        """
        return trees.from_real(self._expansion().sample(key), self.like)

    def _apply(self, vector: PyTree) -> PyTree:
        product = self._unshifted_product(vector)
        return product if self._has_no_shift() else trees.add(product, self._times_shift(vector))

    def _has_no_shift(self) -> bool:
        return all(isinstance(shift, float) and shift == 0 for shift in jax.tree.leaves(self.shift))

    def _unshifted_product(self, vector: PyTree) -> PyTree:
        return checked_like("operator(v)", self._matvec(vector), vector, "v")

    def _times_shift(self, vector: PyTree) -> PyTree:
        return jax.tree.map(trees.scale, self.shift, vector)

    def _working_shift(self) -> PyTree:
        """Return the shift as arrays that broadcast against the working form."""

        def widened(shift: ArrayLike, leaf: Array) -> Array:
            array = jnp.asarray(shift, jnp.finfo(trees.widened_dtype(leaf)).dtype)
            return array[..., None] if array.ndim and trees.is_complex(leaf) else array

        return jax.tree.map(widened, self.shift, self.like)

    def _flat_shift(self) -> Array:
        zeros = trees.zeros_like(trees.to_real(self.like))
        return trees.flatten(trees.add(zeros, self._working_shift()))

    def _shifted(self, shift: PyTree) -> Self:
        shifted = copy.copy(self)
        shifted.shift = trees.add(self.shift, shift)
        return shifted

    def _unshifted_gram(self, vectors: Sequence[PyTree]) -> Array:
        return trees.inner_products(vectors, [self._matvec(vector) for vector in vectors])

    def _summands(self) -> list[tuple[ArrayLike, "Operator"]]:
        """Return the matrix without its shift as Σ factor·operator, where no operator is a sum."""
        return [(1, self)]

    def _count_batches(self) -> int:
        return 1

    def _over_batches(self, fn: OfBatch, zero: PyTree, argument: PyTree) -> PyTree:
        """Return what `fn` would give on the whole data, shaped as `zero`, in one pass over it."""
        if self._is_streamed:
            return fn(self, argument, 0)
        return compiled(lambda: fn(self, argument, 0))()

    def _for_each_batch(self, fn: Callable[["Operator"], PyTree]) -> list[PyTree]:
        """Return what `fn` gives for the operator of each batch."""
        return [compiled(lambda: fn(self))()]

    def _in_full_precision(self) -> "Operator":
        """Return the operator with its model traced under `full_precision`."""
        return self

    def _expansion(self) -> Expansion:
        """Return the Gauss-Newton structure that preconditioners are built from."""
        raise TypeError(
            "This operator is known by its products alone, and has no model to sample. Use an "
            "operator from gauss_newton or fisher on one batch, the Nystrom preconditioner, or "
            "none."
        )


class _Combination(Operator):
    """Σ factor·operator. The shifts are summed apart, where preconditioners look for them."""

    def __init__(self, terms: list[tuple[ArrayLike, Operator]]) -> None:
        def matvec(vector: PyTree) -> PyTree:
            def product(term: Operator) -> PyTree:
                return term._unshifted_product(checked_like("v", vector, term.like))

            return _sum([trees.scale(factor, product(term)) for factor, term in terms])

        self._terms = terms
        super().__init__(matvec, like=terms[0][1].like)
        self.shift = _sum([jax.tree.map(lambda x, c=c: c * x, term.shift) for c, term in terms])
        self._built_from(*(term for _, term in terms))

    def sample(self, key: Array) -> PyTree:
        keys = jax.random.split(key, len(self._terms))
        samples = [
            trees.scale(jnp.sqrt(jnp.abs(factor)), term.sample(term_key))
            for (factor, term), term_key in zip(self._terms, keys, strict=True)
        ]
        return _sum(samples)

    def _unshifted_gram(self, vectors: Sequence[PyTree]) -> Array:
        return _sum([trees.scale(c, term._unshifted_gram(vectors)) for c, term in self._terms])

    def _in_full_precision(self) -> Operator:
        exact = _Combination([(factor, term._in_full_precision()) for factor, term in self._terms])
        exact.shift = self.shift
        return exact

    def _summands(self) -> list[tuple[ArrayLike, Operator]]:
        return [(c * d, inner) for c, term in self._terms for d, inner in term._summands()]

    def _expansion(self) -> Expansion:
        # This is one term's, without its factor. Whoever needs the whole sum reads `_summands`.
        terms = (term for _, term in self._summands() if term._has_model)
        return next(terms, self._terms[0][1])._expansion()


def check_symmetric(operator: Any) -> None:
    """Refuse what cannot stand for a symmetric matrix. A plain function is taken on trust."""
    if isinstance(operator, LinearOperator) and not isinstance(operator, Operator):
        raise TypeError(
            "operator is not known to be symmetric. If it is, pass Operator(operator, "
            "like=operator.like); if not, use operator.as_scipy() with gmres, eigs or svds."
        )
    if not callable(operator):
        raise TypeError(
            f"operator is of type {type(operator).__name__}, which cannot be called. Pass an "
            "Operator, or a function such as lambda v: matrix @ v."
        )


def as_symmetric(operator: Operator | LinearMap, like: PyTree) -> Operator:
    """Return what a user passed for a symmetric matrix as an `Operator`."""
    check_symmetric(operator)
    if isinstance(operator, Operator):
        return operator
    if not jax.tree.leaves(like):
        raise ValueError(
            "operator is a plain function, whose shape is unknown. Pass like=, an array or a "
            "pytree shaped as its vectors."
        )
    return Operator(operator, like=like)


def over_batches(operator: Operator, fn: OfBatch, zero: PyTree, argument: PyTree = None) -> PyTree:
    """Add up `fn` over the terms of an operator and over their batches, as their matrices add."""
    terms = operator._summands()
    return _sum([trees.scale(c, term._over_batches(fn, zero, argument)) for c, term in terms])


def loops_for(operator: Operator | LinearMap) -> contextlib.AbstractContextManager[Any]:
    """Return the context for a solver: over a `Dataset`, JAX's loops run in Python."""
    is_streamed = isinstance(operator, Operator) and operator._is_streamed
    return jax.disable_jit() if is_streamed else contextlib.nullcontext()


def _sum(terms: list[PyTree]) -> PyTree:
    return functools.reduce(trees.add, terms)
