"""A Kronecker-factored preconditioner that needs nothing but the shapes of the parameters."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature import _trees as trees
from curvature._operator import Operator
from curvature._trees import PyTree
from curvature._validation import checked_count
from curvature.preconditioners._diagonal import divide, running_mean
from curvature.preconditioners._protocol import Inverse, on_vectors_of, shifts_of

PerAxis = tuple[Array | None, ...]
"""A square matrix for each axis of a leaf, or None where the axis is not factored."""


class LeafState(NamedTuple):
    factors: PerAxis
    bases: PerAxis
    variances: Array


class KroneckerState(NamedTuple):
    steps: Array
    leaves: list[LeafState]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kronecker:
    """For each leaf, M = Q(D + λ)Qᵀ, where Q is a Kronecker product of one rotation per axis."""

    max_factor_size: int = 1024
    decay: float = 0.95
    refresh_every: int = 20
    iterations: int = 2

    def __post_init__(self) -> None:
        checked_count("max_factor_size", self.max_factor_size)
        checked_count("refresh_every", self.refresh_every)

    def init(self, params: PyTree) -> KroneckerState:
        leaves = jax.tree.leaves(trees.to_real(params))
        return KroneckerState(jnp.zeros((), jnp.int32), [self._init_leaf(x) for x in leaves])

    def update(self, state: KroneckerState, operator: Operator, key: Array) -> KroneckerState:
        samples = jax.tree.leaves(trees.to_real(operator.sample(key)))
        steps = state.steps

        def with_factors(leaf: LeafState, sample: Array) -> LeafState:
            products = _axis_products(sample, leaf.factors)
            return leaf._replace(factors=running_mean(leaf.factors, products, steps, self.decay))

        def with_variances(leaf: LeafState, sample: Array) -> LeafState:
            squares = _rotate(sample, leaf.bases) ** 2
            return leaf._replace(variances=running_mean(leaf.variances, squares, steps, self.decay))

        leaves = list(map(with_factors, state.leaves, samples))
        is_power_of_two = steps & (steps - 1) == 0
        is_due = jnp.where(
            steps < self.refresh_every, is_power_of_two, steps % self.refresh_every == 0
        )
        leaves = list(map(with_variances, leaves, samples))
        leaves = lax.cond(is_due, lambda old: list(map(_refresh, old)), lambda old: old, leaves)
        return KroneckerState(steps + 1, leaves)

    def inverse(self, state: KroneckerState, operator: Operator) -> Inverse:
        shifts = jax.tree.leaves(shifts_of(operator))

        def solve(vector: Array, leaf: LeafState, shift: Array) -> Array:
            scaled = divide(_rotate(vector, leaf.bases), leaf.variances + shift)
            return _rotate(scaled, leaf.bases, back=True)

        def apply(residual: PyTree) -> PyTree:
            vectors, structure = jax.tree.flatten(residual)
            return structure.unflatten(map(solve, vectors, state.leaves, shifts))

        return Inverse(on_vectors_of(operator, apply), iterations=self.iterations)

    def _init_leaf(self, leaf: Array) -> LeafState:
        def is_factored(length: int) -> bool:
            return 1 < length <= self.max_factor_size and length < leaf.size

        bases = tuple(jnp.eye(n, dtype=leaf.dtype) if is_factored(n) else None for n in leaf.shape)
        return LeafState(trees.zeros_like(bases), bases, jnp.zeros_like(leaf))


def _axis_products(sample: Array, factors: PerAxis) -> PerAxis:
    """Contract a sample with itself over all axes but one, for each factored axis."""

    def product(axis: int) -> Array:
        others = [other for other in range(sample.ndim) if other != axis]
        return jnp.tensordot(sample, sample, (others, others))

    return tuple(None if factor is None else product(axis) for axis, factor in enumerate(factors))


def _rotate(array: Array, bases: PerAxis, *, back: bool = False) -> Array:
    """Express an array in the bases of its axes or, with `back`, undo that."""
    for axis, basis in enumerate(bases):
        if basis is None:
            continue
        if axis == 0:
            array = jnp.tensordot(basis, array, (int(back), 0))
        else:
            array = jnp.moveaxis(jnp.tensordot(array, basis, (axis, int(back))), -1, axis)
    return array


def _refresh(leaf: LeafState) -> LeafState:
    """Turn the bases to the factors' eigenvectors, and carry the variances over."""
    bases = jax.tree.map(_eigenvectors, leaf.factors)
    overlaps = jax.tree.map(lambda old, new: (old.T @ new) ** 2, leaf.bases, bases)
    return LeafState(leaf.factors, bases, _rotate(leaf.variances, overlaps))


def _eigenvectors(factor: Array) -> Array:
    # Within a repeated eigenvalue, such as the zeros of the first steps, rounding would choose the
    # basis, and the step would depend on how the batch was split. A faint ramp chooses instead.
    ramp = 1e-4 * jnp.linspace(1, 2, len(factor), dtype=factor.dtype)
    return jnp.linalg.eigh(divide(factor, jnp.mean(jnp.diag(factor))) + jnp.diag(ramp))[1]
