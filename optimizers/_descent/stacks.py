"""Small leaves of one shape, joined as the layers of one leaf.

A kernel for each would cost more to compile and to start than to run.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature.extend import PyTree, trees
from optimizers._descent.layout import Layout, layout_of


class Stacks(NamedTuple):
    """The leaves of a tree that have entries, in groups.

    Attributes:
        members: For each stack, the layouts of its leaves by their index.
    """

    members: list[dict[int, Layout]]

    @classmethod
    def of(cls, tree: PyTree) -> "Stacks":
        groups: dict[Hashable, dict[int, Layout]] = {}
        for index, leaf in enumerate(jax.tree.leaves(tree)):
            if leaf.size:
                layout = layout_of(leaf.shape)
                # Leaves on a mesh may be sharded in different ways.
                joins = leaf.size <= trees.SMALL_LEAF and jax.typeof(leaf).sharding.mesh.empty
                key = (layout.rows, layout.columns, trees.widened_dtype(leaf)) if joins else index
                groups.setdefault(key, {})[index] = layout
        return cls(list(groups.values()))

    @property
    def layouts(self) -> tuple[Layout, ...]:
        def joined(first: Layout, *rest: Layout) -> Layout:
            layers = sum(layout.view[0] for layout in (first, *rest))
            return first._replace(layers=(layers,)) if rest else first

        return tuple(joined(*stack.values()) for stack in self.members)

    @property
    def order(self) -> np.ndarray:
        """For each layer of the stacks, its place among the layers of the leaves."""
        owners = [i for stack in self.members for i, x in stack.items() for _ in range(x.view[0])]
        return np.argsort(np.argsort(owners, kind="stable"))

    def gather(self, tree: PyTree) -> list[Array]:
        leaves = jax.tree.leaves(trees.widen(tree))

        def joined(stack: dict[int, Layout]) -> Array:
            if len(stack) == 1:
                return leaves[min(stack)]
            pieces = ((leaves[index], len(layout.layers)) for index, layout in stack.items())
            return jnp.concatenate([x.reshape(-1, *x.shape[lead:]) for x, lead in pieces])

        return list(map(joined, self.members))

    def scatter(self, arrays: list[Array], like: PyTree) -> PyTree:
        """Undo `gather`."""
        leaves, structure = jax.tree.flatten(like)
        for stack, array in zip(self.members, arrays, strict=True):
            counts = [layout.view[0] for layout in stack.values()]
            pieces = lax.split(array, counts) if len(stack) > 1 else [array]
            for index, piece in zip(stack, pieces, strict=True):
                leaves[index] = piece.reshape(leaves[index].shape)
        return jax.tree.unflatten(structure, leaves)
