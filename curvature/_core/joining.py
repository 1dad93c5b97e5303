"""Between the outputs of the parts of a batch and those of the whole, which every device holds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import sharding
from curvature._core.division import ExampleAxes
from curvature._core.split import Part, Split, has_examples


def whole_batch(split: Split) -> Part:
    """Return the examples of all devices as one part."""
    leaves, structure = jax.tree.flatten(split.batch)
    if split.axes:
        leaves = [split.varying(split.gather(x)) if has_examples(x) else x for x in leaves]
    return Part(jax.tree.unflatten(structure, leaves), split.size * split.devices, 0)


def joined(split: Split, axes: ExampleAxes, fn: Callable[[Part], list[Array]]) -> list[Array]:
    """Join what `fn` gives for all parts. What the examples share is the first part's."""

    def as_rows(part: Part) -> list[Array]:
        pairs = zip(fn(part), axes, strict=False)
        return [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]

    pairs = zip(split.varying(split.concatenate(as_rows)), axes, strict=False)
    return [x[0] if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in pairs]


def rows_of(whole: list[Array], axes: ExampleAxes, part: Part, like: list[Array]) -> list[Array]:
    """Return a part's rows of a cotangent. What the examples share goes to the first part."""

    def rows(leaf: Array, axis: int | None, model: Array) -> Array:
        if axis is None:
            return jnp.where(part.is_first, leaf, 0)
        return jnp.take(leaf, part.row_indices(model.shape[axis]), axis, mode="clip")

    return sharding.like(list(map(rows, sharding.replicated(whole), axes, like)), like)


def padded(rows: list[Array], axes: ExampleAxes, part: Part, like: list[Array]) -> list[Array]:
    """The transpose of `rows_of`."""

    def pad(leaf: Array, axis: int | None, model: Array) -> Array:
        if axis is None:
            return jnp.where(part.is_first, leaf, 0)
        places = (slice(None),) * axis + (part.row_indices(leaf.shape[axis]),)
        return jnp.zeros_like(model).at[places].set(leaf)

    return list(map(pad, sharding.replicated(rows), axes, like))
