"""The one way to split a batch: over micro-batches, and over the devices of a named axis."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature import _trees as trees
from curvature._trees import PyTree
from curvature._validation import checked_count, is_array

AxisName = Hashable | tuple[Hashable, ...] | None


def has_examples(leaf: Any) -> bool:
    """Tell the leaves that are split from those, such as scalars, that all parts share."""
    return is_array(leaf) and leaf.ndim > 0


def example_counts(batch: PyTree) -> dict[str, int]:
    return {
        "batch" + jax.tree_util.keystr(path): leaf.shape[0]
        for path, leaf in jax.tree.leaves_with_path(batch)
        if has_examples(leaf)
    }


class Part(NamedTuple):
    """Examples that the model sees together, and their place in the whole batch."""

    batch: PyTree
    size: int
    start: Array | int

    def row_indices(self, rows: int) -> Array:
        """Number the rows of an output so that a row's number does not depend on the split."""
        # An output that does not grow with the batch gets numbers that no other part has.
        stride = rows // self.size if rows % self.size == 0 else rows
        return self.start * stride + jnp.arange(rows, dtype=jnp.int32)


class Split:
    """A batch, and how it is divided."""

    def __init__(self, batch: PyTree, microbatch_size: int | None, axis_name: AxisName) -> None:
        self.batch = jax.tree.map(_as_jax_array, batch)
        self.axes: tuple[Hashable, ...] = ()
        if axis_name is not None:
            self.axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        self.devices = _count_devices(self.axes)
        counts = example_counts(self.batch)
        if counts and not any(counts.values()):
            raise ValueError(
                f"batch is empty: {next(iter(counts))} has no examples. Skip empty batches."
            )
        self.size = next((count for count in counts.values() if count), 1)
        self.microbatch_size: int | None = None
        if microbatch_size is not None:
            microbatch_size = checked_count("microbatch_size", microbatch_size)
            _check_splittable(counts)
            self.microbatch_size = microbatch_size if microbatch_size < self.size else None

    def whole(self) -> Part:
        """Return this device's examples as one part."""
        if self.microbatch_size is None:
            # A device is then the unit of the split, which also suits groups of unequal length.
            return Part(self.batch, 1, self._device())
        return Part(self.batch, self.size, self._device() * self.size)

    def sum(self, fn: Callable[[Part], PyTree]) -> PyTree:
        """Sum `fn` over all parts on all devices, with one all-reduce."""
        total, _ = self._visit(lambda part: (fn(part), None))
        return self.sum_over_devices(total)

    def concatenate(self, fn: Callable[[Part], PyTree]) -> PyTree:
        """Join the rows that `fn` gives for all parts on all devices."""
        _, rows = self._visit(lambda part: (None, fn(part)))
        if not self.axes:
            return rows

        # Unlike all_gather, a sum is typed as replicated under shard_map.
        def pad(local: Array) -> Array:
            is_mine = jnp.arange(self.devices) == self._device()
            spread = jnp.where(jnp.expand_dims(is_mine, range(1, local.ndim + 1)), local[None], 0)
            return spread.reshape(-1, *local.shape[1:])

        return self.sum_over_devices(jax.tree.map(pad, rows))

    def sum_over_devices(self, tree: PyTree) -> PyTree:
        return lax.psum(self.varying(tree), self.axes) if self.axes else tree

    def varying(self, tree: PyTree) -> PyTree:
        """Mark values as each device's own.

        Under `shard_map(check_vma=True)` a transpose sums over devices whatever is not so marked,
        and our own sum would then count it again.
        """
        tracked = [axis for axis in self.axes if axis in _varying_axes(lax.axis_index(axis))]

        def mark(leaf: Array) -> Array:
            missing = tuple(axis for axis in tracked if axis not in _varying_axes(leaf))
            return lax.pcast(leaf, missing, to="varying") if missing else leaf

        return jax.tree.map(mark, tree)

    def _device(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def _visit(self, fn: Callable[[Part], tuple[PyTree, PyTree]]) -> tuple[PyTree, PyTree]:
        """Sum the first result of `fn` and join the second, over this device's parts."""
        whole, size = self.whole(), self.microbatch_size
        if size is None:
            return fn(whole)

        def visit(start: Array | int, length: int) -> tuple[PyTree, PyTree]:
            # Slicing in the loop, where reshaping would copy, keeps memory free of the batch size.
            batch = jax.tree.map(lambda leaf: _slice(leaf, start, length), self.batch)
            return self.varying(fn(Part(batch, length, whole.start + start)))

        def accumulate(total: PyTree, start: Array) -> tuple[PyTree, PyTree]:
            term, rows = visit(start, size)
            return trees.add(total, term), rows

        remainder = self.size % size
        starts = jnp.arange(0, self.size - remainder, size, dtype=jnp.int32)
        zero = trees.zeros_like(jax.eval_shape(lambda: visit(starts[0], size)[0]))
        total, stacks = lax.scan(accumulate, self.varying(zero), starts)
        rows = jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:]), stacks)
        if remainder:
            term, last_rows = visit(self.size - remainder, remainder)
            total = trees.add(total, term)
            rows = jax.tree.map(lambda *both: jnp.concatenate(both), rows, last_rows)
        return total, rows


def _as_jax_array(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return jnp.asarray(leaf) if is_numeric else leaf


def _slice(leaf: Any, start: Array | int, length: int) -> Any:
    return lax.dynamic_slice_in_dim(leaf, start, length) if has_examples(leaf) else leaf


def _varying_axes(value: Array) -> frozenset[Hashable]:
    return jax.typeof(value).manual_axis_type.varying


def _count_devices(axes: tuple[Hashable, ...]) -> int:
    try:
        return lax.axis_size(axes) if axes else 1
    except NameError as error:
        raise ValueError(
            f"axis_name {axes} is not bound. Call this inside pmap, shard_map or vmap with that "
            "axis name. Under jit with sharded arrays, leave axis_name out."
        ) from error


def _check_splittable(counts: dict[str, int]) -> None:
    if not counts:
        raise ValueError(
            "microbatch_size needs a batch with examples along a leading axis. Pass batch=, or "
            "leave microbatch_size out."
        )
    if len(set(counts.values())) > 1:
        lengths = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(
            f"microbatch_size needs one common length on the leading axis, but {lengths}. Stack "
            "the examples on a common leading axis and move shared arrays into context, or leave "
            "microbatch_size out."
        )
