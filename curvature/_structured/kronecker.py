"""A diagonal in a basis that is a Kronecker product over the axes of each leaf."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.trees import PyTree
from curvature._core.validation import MEMORY_BUDGET, check_memory, checked_count
from curvature._operators.operator import Operator
from curvature._structured.form import Form, like_and_shift
from curvature._structured.samples import expected

PerAxis = tuple[Array | None, ...]
"""A square matrix for each axis of a leaf, or None where the axis is not factored."""


def kronecker(
    operator: Operator,
    *,
    key: Array,
    num_samples: int = 256,
    max_factor_size: int = 4096,
    memory_budget: int = MEMORY_BUDGET,
) -> Form:
    """Return the `Form` QDQᵀ + damping·I, where for each leaf Q is a Kronecker product.

    It needs no known layers, only random vectors whose covariance is the matrix. Along each axis of
    a leaf, their eigenvectors give a factor of Q. D is the variance of fresh ones in that basis, as
    in EKFAC (George et al., 2018). Coupling between leaves is ignored.

    An a × b leaf holds a² + b² + 2ab numbers, and a solve costs 2ab(a + b) multiply-adds.

    Args:
        operator: A Gauss-Newton or Fisher operator, or a sum of them.
        key: For the samples.
        num_samples: How many are drawn for Q, and again for D, whose entries are then right to
            about √(2 / `num_samples`). Each costs a cotangent pass. The batches of a `Dataset`
            share the number, as do the micro-batches of 2,048 examples or more.
        max_factor_size: Longer axes are not rotated. Nor is an axis that is longer than
            `num_samples` times the product of its leaf's other axes.
        memory_budget: Factors that need more bytes than this are refused.
    """
    like, shift = like_and_shift(operator)
    count = checked_count("num_samples", num_samples)
    longest = checked_count("max_factor_size", max_factor_size)
    leaves = jax.tree.leaves(trees.to_real(like))

    def is_factored(length: int, leaf: Array) -> bool:
        # A factor needs as many columns from the samples as it has rows.
        return 1 < length <= longest and length**2 <= count * leaf.size

    entries = sum(3 * n**2 for leaf in leaves for n in leaf.shape if is_factored(n, leaf))
    check_memory("kronecker", entries, like, memory_budget, "Lower max_factor_size")
    bases = [
        tuple(jnp.zeros((n, n), leaf.dtype) if is_factored(n, leaf) else None for n in leaf.shape)
        for leaf in leaves
    ]

    def covariances(stacks: list[Array], _: None) -> list[PerAxis]:
        return [
            tuple(None if f is None else axis_covariance(stack, i) for i, f in enumerate(each, 1))
            for stack, each in zip(stacks, bases, strict=True)
        ]

    def squares(stacks: list[Array], bases: list[PerAxis]) -> list[Array]:
        pairs = zip(stacks, bases, strict=True)
        return [jnp.sum(rotate(stack, (None, *each)) ** 2, axis=0) for stack, each in pairs]

    bases_key, values_key = jax.random.split(key)
    if entries:
        factors = expected(covariances, bases, None, operator, bases_key, count)
        bases = jax.tree.map(_eigenvectors, factors)
    values = expected(squares, trees.zeros_like(leaves), bases, operator, values_key, count)
    return KroneckerForm(like, shift, bases, values)


def diagonal_form(operator: Operator, *, key: Array, num_samples: int = 256) -> Form:
    """Return the diagonal of a Gauss-Newton or Fisher operator, with its damping, as a `Form`.

    It is `kronecker` with no axis rotated, at half of the samples. Unlike the estimate of
    `diagonal` it is never negative, and each entry is right to about √(2 / `num_samples`).
    """
    return kronecker(operator, key=key, num_samples=num_samples, max_factor_size=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, repr=False)
class KroneckerForm(Form):
    """K = Q diag(values + shift) Qᵀ, with an entry of each list for each leaf."""

    bases: list[PerAxis]
    values: list[Array]

    def log_determinant(self) -> Array:
        return self._sum(lambda values, shift: jnp.log(values + shift))

    def trace(self) -> Array:
        return self._sum(jnp.add)

    def _product(self, vector: PyTree) -> PyTree:
        return self._rotate(_times(self.values, self._rotate(vector)), back=True)

    def _whiten(self, vector: PyTree) -> PyTree:
        return _times(self._inverse_roots(), self._rotate(vector))

    def _whiten_transposed(self, vector: PyTree) -> PyTree:
        return self._rotate(_times(self._inverse_roots(), vector), back=True)

    def _determined(self) -> Array:
        return self._sum(lambda values, shift: values / (values + shift))

    def _shifted(self, shift: PyTree) -> Self:
        for each, bases in zip(jax.tree.leaves(shift), self.bases, strict=True):
            if jnp.ndim(each) and any(basis is not None for basis in bases):
                raise ValueError(
                    "The Kronecker form rotates a leaf's entries, so it takes one prior_precision "
                    "for each leaf. For one for each parameter, leave form out, or use another."
                )
        return super()._shifted(shift)

    def _inverse_roots(self) -> list[Array]:
        return jax.tree.map(lax.rsqrt, trees.add(self.values, self._shift_arrays()))

    def _rotate(self, vector: PyTree, *, back: bool = False) -> PyTree:
        leaves, structure = jax.tree.flatten(vector)
        rotated = map(functools.partial(rotate, back=back), leaves, self.bases)
        return jax.tree.unflatten(structure, rotated)

    def _sum(self, fn: Callable[[Array, Array], Array]) -> Array:
        return trees.flatten(list(map(jnp.sum, map(fn, self.values, self._shift_arrays())))).sum()


def other_axes(array: Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(array.ndim) if other != axis)


def axis_covariance(array: Array, axis: int) -> Array:
    others = other_axes(array, axis)
    return sharding.along(axis, lambda x: trees.contract(x, x, (others, others)), array)


def rotate(array: Array, bases: PerAxis, *, back: bool = False) -> Array:
    """Express an array in the bases of its axes or, with `back`, undo that."""

    def rotate_axis(axis: int, array: Array, basis: Array) -> Array:
        if axis == 0 and not back and array.size < len(basis) ** 2 / 8:
            # XLA's CPU backend is slow to multiply by a transpose, so the small operand takes it.
            moved = lax.optimization_barrier(jnp.moveaxis(array, 0, -1))
            return jnp.moveaxis(lax.optimization_barrier(trees.contract(moved, basis)), -1, 0)
        if axis == 0:
            return trees.contract(basis, array, (int(back), 0))
        return jnp.moveaxis(trees.contract(array, basis, (axis, int(back))), -1, axis)

    for axis, basis in enumerate(bases):
        if basis is not None:
            rotation = functools.partial(rotate_axis, axis)
            array = sharding.along(axis, rotation, array, basis, like=array)
    return array


def _times(leaves: list[Array], vector: PyTree) -> PyTree:
    return trees.multiply(jax.tree.unflatten(jax.tree.structure(vector), leaves), vector)


@jax.jit
def _eigenvectors(factor: Array) -> Array:
    vectors = jnp.linalg.eigh(factor / trees.magnitude(factor))[1]
    # Rounding chooses the signs, and a draw from the form would depend on how the batch was split.
    return jnp.where((vectors.max(axis=0) >= -vectors.min(axis=0))[None], vectors, -vectors)
