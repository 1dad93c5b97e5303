"""Pytrees as lists of plain arrays, and as flat NumPy vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvature._core.trees import PyTree

Arrays = list[np.ndarray]


class Layout:
    """The names and shapes of the leaves that make up a flat vector."""

    def __init__(self, names: Sequence[str], leaves: Sequence[Any]) -> None:
        self.names = list(names)
        self._shapes = [leaf.shape for leaf in leaves]
        self.sizes = [math.prod(shape) for shape in self._shapes]
        self.size = sum(self.sizes)
        ends = np.cumsum(self.sizes)
        self.slices = [slice(end - size, end) for end, size in zip(ends, self.sizes, strict=True)]

    def split(self, vector: np.ndarray) -> Arrays:
        return [vector[at].reshape(to) for at, to in zip(self.slices, self._shapes, strict=True)]

    def only(self, leaf: int, vector: np.ndarray) -> np.ndarray:
        """Return the vector with all other leaves zero."""
        result = np.zeros_like(vector)
        result[self.slices[leaf]] = vector[self.slices[leaf]]
        return result

    def where(self, flags: np.ndarray) -> list[str]:
        """Name the leaves that have a flag set."""
        return [name for name, at in zip(self.names, self.slices, strict=True) if flags[at].any()]


def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def rms(values: np.ndarray) -> float:
    """Return the root mean square of the finite values, or zero if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(np.abs(finite) ** 2))) if finite.size else 0.0


def leaf_names(root: str, tree: PyTree, wanted: Callable[[Any], bool]) -> list[str]:
    leaves = jax.tree.leaves_with_path(tree)
    return [root + jax.tree_util.keystr(path) for path, leaf in leaves if wanted(leaf)]


def take_apart(
    tree: PyTree, wanted: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence[Any]], PyTree]]:
    """Return the wanted leaves, keys as their data, and a function that puts others in place."""
    leaves, structure = jax.tree.flatten(tree)
    places = [index for index, leaf in enumerate(leaves) if wanted(leaf)]
    key_types = {
        index: jax.random.key_impl(leaves[index])
        for index in places
        if jnp.issubdtype(leaves[index].dtype, jax.dtypes.prng_key)
    }
    rest = [None if wanted(leaf) else leaf for leaf in leaves]

    def assemble(arrays: Sequence[Any]) -> PyTree:
        filled = list(rest)
        for index, array in zip(places, arrays, strict=True):
            impl = key_types.get(index)
            filled[index] = array if impl is None else jax.random.wrap_key_data(array, impl=impl)
        return jax.tree.unflatten(structure, filled)

    taken = [jax.random.key_data(leaves[i]) if i in key_types else leaves[i] for i in places]
    return taken, assemble
