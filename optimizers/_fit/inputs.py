"""A fit's start and data as users give them, turned into arrays."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature.extend import PyTree, trees, validation


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one flat, real vector stands for the parameters."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, params: PyTree) -> "Layout":
        leaves, structure = jax.tree.flatten(params)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    def params(self, point: Array) -> PyTree:
        pieces = trees.unflatten(point, jax.eval_shape(trees.to_real, self.leaves))
        leaves = trees.cast_like(trees.from_real(pieces, self.leaves), self.leaves)
        return jax.tree.unflatten(self.structure, leaves)

    def argument(self, point: Array) -> PyTree:
        """Return the parameters for the user's function. A list of numbers becomes a vector."""
        params = self.params(point)
        is_list = type(params) is list and all(map(validation.is_array, params))
        is_vector = is_list and all(x.ndim == 0 for x in params)
        return jnp.stack(params) if is_vector and len({x.dtype for x in params}) == 1 else params


def flat(params: PyTree) -> Array:
    return trees.flatten(trees.to_real(params))


def as_start(params: PyTree) -> PyTree:
    """Take whole numbers for real ones. Constants stay open to inspection, also inside `jit`."""

    def as_real(leaf: Any) -> Any:
        leaf = _as_array(leaf)
        if validation.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer):
            return leaf.astype(float)
        return float(leaf) if type(leaf) is int else leaf

    return jax.tree.map(as_real, params)


def as_data(batch: PyTree) -> PyTree:
    """Return arrays for lists of numbers and for columns, and a dictionary of them for a table."""

    def convert(leaf: Any) -> PyTree:
        names = getattr(leaf, "columns", getattr(getattr(leaf, "dtype", None), "names", None))
        if names is not None:
            return {name: _as_array(leaf[name]) for name in names}
        return _as_array(np.asarray(leaf) if _is_list_of_numbers(leaf) else leaf)

    return jax.tree.map(convert, batch, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(node: Any) -> bool:
    return type(node) is list and bool(node) and all(isinstance(x, numbers.Number) for x in node)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, Array) or not hasattr(leaf, "__array__"):
        return leaf
    # A masked entry holds any number at all, and must not pass for data.
    array = np.asarray(leaf * 1.0).copy() if np.ma.is_masked(leaf) else np.asarray(leaf)
    if np.ma.is_masked(leaf):
        array[np.ma.getmaskarray(leaf)] = np.nan
    if array.dtype.kind not in "biufc":
        return array if array.dtype.kind == "V" else leaf
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    # Without float64, JAX would wrap a large integer, such as a time in nanoseconds, around.
    is_wrapped = array.dtype.kind in "iu" and (array.astype(jnp.result_type(array)) != array).any()
    return array.astype(float) if is_wrapped else array
