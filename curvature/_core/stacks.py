"""Algebra on stacks: pytrees whose leaves hold several vectors along a new leading axis."""

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import sharding, trees
from curvature._core.trees import PyTree


def cross(lefts: PyTree, rights: PyTree) -> Array:
    """Return all inner products of two stacks."""
    dtype = trees.scalar_dtype(lefts)

    def contract(left: Array, right: Array) -> Array:
        axes = list(range(1, left.ndim))
        return trees.contract(left, right, (axes, axes)).astype(dtype)

    def total(lefts: PyTree, rights: PyTree) -> Array:
        return sum(jax.tree.leaves(jax.tree.map(contract, lefts, rights)), jnp.zeros((), dtype))

    return sharding.automatic(total, lefts, rights)


def dot_each(stack: PyTree, vector: PyTree) -> Array:
    return cross(stack, jax.tree.map(lambda leaf: leaf[None], vector))[:, 0]


def mix(coefficients: Array, stack: PyTree) -> PyTree:
    """Return the combination of a stack's vectors, or a stack of them for a matrix."""
    return jax.tree.map(lambda x: trees.contract(coefficients.astype(x.dtype), x), stack)
