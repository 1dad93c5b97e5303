"""Random vectors. In output space they depend on the example, not on its device or micro-batch."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import sharding
from curvature._core.division import ExampleAxes
from curvature._core.problem import Outputs, Problem
from curvature._core.split import Part, example_counts, has_examples
from curvature._core.trees import PyTree

_WORD_BITS = 32
_BY_ROW = "threefry2x32"


def example_axes(problem: Problem, outputs: Outputs | None) -> ExampleAxes:
    """Find the axis of each output that grows with the batch, from shapes alone.

    It is the first as a rule, but the second in a time-major sequence, and a policy's `log_std`
    has none. `outputs` are those of this device's whole batch, if the model has been run on it.
    """
    split = problem.split
    lengths = set(example_counts(split.batch).values())

    def outputs_of_copies(copies: int) -> Outputs:
        batch = jax.tree.map(
            lambda leaf: jnp.concatenate([leaf] * copies) if has_examples(leaf) else leaf,
            split.batch,
        )
        return problem.forward(split.varying(problem.params), batch)[0]

    outputs = outputs or jax.eval_shape(lambda: outputs_of_copies(1))
    leading: ExampleAxes = [0] * len(outputs)
    leads = [output.ndim > 0 and output.shape[0] in lengths for output in outputs]
    if not lengths or (all(leads) and not split.is_divided):
        return leading
    try:
        doubled = jax.eval_shape(lambda: outputs_of_copies(2))
        axes = [
            _grown_axis(old.shape, new.shape) for old, new in zip(outputs, doubled, strict=True)
        ]
    except Exception:
        # The model is the user's, and may refuse another batch size in any way.
        return leading
    if len(lengths) > 1:
        # Padded graphs are pooled into a number of rows that the model fixes.
        axes = [
            0 if lead and axis is None else axis for lead, axis in zip(leads, axes, strict=True)
        ]
    return leading if set(axes) == {None} else axes


def row_keys(key: Array, part: Part, rows: int) -> Array:
    """Return one key for each row of an output."""
    return _fold_in_each(key, part.row_indices(rows))


def random_signs(
    key: Array, outputs: Outputs, part: Part, *, axes: ExampleAxes, per_example: bool = False
) -> Outputs:
    """Return ±1 shaped like the outputs: independent, or equal within each example."""

    def signs_like(index: int, leaf: Array, axis: int | None) -> Array:
        shape = leaf.shape or (1,)
        owner = Part(None, 1, 0) if axis is None else part
        draw = functools.partial(_signs, leaf.shape, leaf.dtype, axis or 0, per_example)
        leaf_key = key if per_example else jax.random.fold_in(key, index)
        signs = sharding.automatic(draw, leaf_key, owner.row_indices(shape[axis or 0]), like=leaf)
        # Starting from the leaf keeps its varying axes.
        return jnp.ones_like(leaf) * signs

    return list(map(signs_like, range(len(outputs)), outputs, axes))


def gaussian_like(key: Array, tree: PyTree) -> PyTree:
    """Return standard normal numbers, shaped and sharded as a real pytree."""

    def draw(key: Array, leaves: list[Array]) -> list[Array]:
        # Adding 0·leaf tells XLA to shard the probe as the leaf is, where zeros_like would not.
        return [
            0 * leaf + jax.random.normal(leaf_key, leaf.shape, leaf.dtype)
            for leaf_key, leaf in zip(jax.random.split(key, len(leaves)), leaves, strict=True)
        ]

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, sharding.automatic(draw, key, leaves, like=leaves))


def _signs(
    shape: tuple[int, ...], dtype: jnp.dtype, axis: int, per_row: bool, key: Array, rows: Array
) -> Array:
    """Return signs whose slices along `axis` each depend on the key and their entry of `rows`."""
    rest = shape[:axis] + shape[axis + 1 :]
    rest = (1,) * len(rest) if per_row else rest
    columns = math.prod(rest)
    # Each random word gives 32 signs. A word for each sign would cost as much as a pass.
    words = jax.vmap(lambda row: jax.random.bits(row, (-(-columns // _WORD_BITS),), "uint32"))(
        _fold_in_each(key, rows)
    )
    bits = (words[:, :, None] >> jnp.arange(_WORD_BITS, dtype="uint32")[None, None]) & 1
    bits = bits.reshape(len(rows), words.shape[1] * _WORD_BITS)[:, :columns]
    signs = 1 - 2 * jnp.moveaxis(bits.reshape(len(rows), *rest), 0, axis).astype(dtype)
    return jnp.broadcast_to(signs, shape or (1,)).reshape(shape)


def _fold_in_each(key: Array, indices: Array) -> Array:
    # Under vmap, rbg draws all rows from the first key, so a row would depend on its neighbours.
    if jax.random.key_impl(key) != _BY_ROW:
        words = jax.random.key_data(key)
        key = functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl=_BY_ROW))
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def _grown_axis(old: tuple[int, ...], new: tuple[int, ...]) -> int | None:
    return next((axis for axis, (m, n) in enumerate(zip(old, new, strict=True)) if m != n), None)
