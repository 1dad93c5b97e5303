"""A matrix that is known by a square root."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.trees import PyTree
from curvature._operators.operator import Operator


class RootOperator(Operator):
    """weight·RRᵀ, on real vectors. R keeps the small eigenvalues that the product would lose."""

    def __init__(self, root: Array, weight: ArrayLike, *, like: PyTree) -> None:
        self.root, self.weight = root, jnp.asarray(weight)

        def matvec(vector: PyTree) -> PyTree:
            inner = self.weight * trees.contract(trees.flatten(vector), root)
            return trees.unflatten(trees.contract(root, inner), vector)

        super().__init__(matvec, like=like)
