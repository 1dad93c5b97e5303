"""The one way to split a batch: over micro-batches, and over the devices of a named axis."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.basis import side_by_side
from curvature._core.trees import PyTree
from curvature._core.validation import checked_count, is_array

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


def map_examples(
    fn: Callable[[PyTree], PyTree], tree: PyTree, at_once: int | None = None
) -> PyTree:
    """Stack what `fn` returns for each example of a tree, which it gets as a batch of one."""
    leaves, structure = jax.tree.flatten(tree)

    def on_example(example: dict[int, Array]) -> PyTree:
        merged = [example[i][None] if i in example else leaf for i, leaf in enumerate(leaves)]
        return fn(jax.tree.unflatten(structure, merged))

    examples = {index: leaf for index, leaf in enumerate(leaves) if has_examples(leaf)}
    # A loop cannot run along an axis that Explicit axes shard, nor vmap if only some leaves are.
    if at_once or len({sharding.shard_count(leaf, 0) for leaf in examples.values()}) > 1:
        examples = sharding.replicated(examples)
    return side_by_side(on_example, examples, at_once)


def varying_as(tree: PyTree, models: PyTree) -> PyTree:
    """Mark values as each device's own, along all `shard_map` axes over which a model varies."""
    axes = frozenset().union(*(varying_axes(x) for x in jax.tree.leaves(models) if is_array(x)))
    return jax.tree.map(lambda leaf: marked_varying(leaf, axes), tree)


class Part(NamedTuple):
    """Examples that the model sees together, and their place in the whole batch.

    They are `runs` equally long runs of neighbours. The first begins at `start`, and each other
    one `spacing` examples after the one before.
    """

    batch: PyTree
    size: int
    start: Array | int
    runs: int = 1
    spacing: int = 0

    @property
    def is_first(self) -> Array | bool:
        """True for just one of all the parts on all devices."""
        return self.start == 0

    def row_indices(self, rows: int) -> Array:
        """Number the rows of an output so that a row's number does not depend on the split."""
        row = jnp.arange(rows, dtype=jnp.int32)
        if rows % self.size:
            # These rows belong to no example, so all that matters is that the parts differ.
            return self.start * rows + row
        per_example, per_run = rows // self.size, max(rows // self.runs, 1)
        if self.runs > 1:
            row = row // per_run * (self.spacing * per_example) + row % per_run
        return self.start * per_example + row


class Split:
    """A batch, and how it is divided."""

    def __init__(self, batch: PyTree, microbatch_size: int | None, axis_name: AxisName) -> None:
        self.batch = jax.tree.map(_as_jax_array, batch)
        self.axes: tuple[Hashable, ...] = ()
        if axis_name is not None:
            self.axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        self.devices = _count_devices(self.axes)
        self._tracked_axes = [a for a in self.axes if a in varying_axes(lax.axis_index(a))]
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

    @property
    def is_divided(self) -> bool:
        return self.devices > 1 or self.microbatch_size is not None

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
        return self.gather(rows)

    def gather(self, rows: PyTree) -> PyTree:
        """Join the rows of all devices."""
        if not self.axes:
            return rows

        # Unlike all_gather, a sum is typed as replicated under shard_map.
        def pad(local: Array) -> Array:
            is_mine = jnp.arange(self.devices) == self._device()
            is_mine = jnp.expand_dims(is_mine, range(1, local.ndim + 1))
            spread = jnp.where(is_mine, local[None], jnp.zeros((), local.dtype))
            return spread.reshape(self.devices * math.prod(local.shape[:1]), *local.shape[1:])

        def is_key(leaf: Array) -> bool:
            return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)

        def restored(whole: Array, local: Array) -> Array:
            if is_key(local):
                return jax.random.wrap_key_data(whole, impl=jax.random.key_impl(local))
            return whole.astype(local.dtype)

        numbers = jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, rows)
        return jax.tree.map(restored, self.sum_over_devices(jax.tree.map(pad, numbers)), rows)

    def sum_over_devices(self, tree: PyTree) -> PyTree:
        return lax.psum(self.varying(tree), self.axes) if self.axes else tree

    def varying(self, tree: PyTree) -> PyTree:
        """Mark values as each device's own.

        Under `shard_map(check_vma=True)` a transpose sums over devices whatever is not so marked,
        and our own sum would then count it again.
        """
        return jax.tree.map(lambda leaf: marked_varying(leaf, self._tracked_axes), tree)

    def check_covers(self, loss: Array, params: PyTree) -> None:
        """Refuse a loss that differs along an axis over which JAX, not we, would sum."""
        unnamed = varying_axes(loss).difference(
            self.axes, *map(varying_axes, jax.tree.leaves(params))
        )
        if unnamed:
            axes = (*self.axes, *sorted(unnamed, key=str))
            raise ValueError(
                "The loss differs between the devices of a shard_map axis that axis_name leaves "
                "out, so the result would be too large by their number. Pass "
                f"axis_name={axes[0] if len(axes) == 1 else axes!r}."
            )

    def _device(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def _visit(self, fn: Callable[[Part], tuple[PyTree, PyTree]]) -> tuple[PyTree, PyTree]:
        """Sum the first result of `fn` and join the second, over this device's parts."""
        whole = self.whole()
        if self.microbatch_size is None:
            return fn(whole)
        runs = _count_runs(self.batch, self.size, self.microbatch_size)
        spacing, length = self.size // runs, max(self.microbatch_size // runs, 1)

        def visit(start: Array | int, length: int) -> tuple[PyTree, PyTree]:
            # Slicing in the loop, where stacking would copy, keeps memory free of the batch size.
            batch = jax.tree.map(lambda leaf: _slice(leaf, start, length, runs), self.batch)
            return self.varying(fn(Part(batch, runs * length, whole.start + start, runs, spacing)))

        # With jit, the trace that gives the shapes serves the loop too. Unless it is inlined, an
        # eager call compiles the batch into the program as a constant.
        visit_full = jax.jit(lambda start: visit(start, length), inline=True)

        def accumulate(total: PyTree, start: Array) -> tuple[PyTree, PyTree]:
            term, rows = visit_full(start)
            return trees.add(total, term), rows

        remainder = spacing % length
        starts = jnp.arange(0, spacing - remainder, length, dtype=jnp.int32)
        zero = jax.tree.map(zeros_of_type, visit_full.trace(starts[0]).out_avals[0])
        total, stacks = lax.scan(accumulate, zero, starts)
        stacks = [stacks]
        if remainder:
            term, last_rows = visit(spacing - remainder, remainder)
            total = trees.add(total, term)
            stacks.append(jax.tree.map(lambda rows: rows[None], last_rows))
        return total, jax.tree.map(lambda *stacks: _join(stacks, runs), *stacks)


def interleaved_slice(batch: PyTree, index: Array, count: int) -> PyTree:
    """Return every `count`-th example, so that a sorted or a sharded batch gives a fair part.

    The index counts on from pass to pass, and each pass leaves out another remainder.
    """
    size = max(example_counts(batch).values())
    (runs, left), (passes, index) = divmod(size, count), divmod(index, count)
    if left:
        shift = passes % size * left
        batch = jax.tree.map(
            lambda x: jnp.roll(x, shift, 0)[:-left] if has_examples(x) else x, batch
        )
    return jax.tree.map(lambda leaf: _slice(leaf, index, 1, runs), batch)


def _count_runs(batch: PyTree, size: int, microbatch_size: int) -> int:
    """Return from how many equal blocks of the batch a micro-batch draws.

    Under jit with a sharded batch, neighbours lie on one device. A micro-batch of neighbours would
    make XLA gather the batch, so it takes a run from each device's block instead.
    """
    leaves = [leaf for leaf in jax.tree.leaves(batch) if has_examples(leaf)]
    explicit = math.lcm(*(sharding.shard_count(leaf, 0) for leaf in leaves))
    auto = math.gcd(size // explicit, max(map(sharding.auto_device_count, leaves)))
    fitting = (n for n in range(2, auto + 1) if auto % n == 0 and explicit * n <= microbatch_size)
    return explicit * max(fitting, default=1)


def _slice(leaf: Any, start: Array | int, length: int, runs: int) -> Any:
    if not has_examples(leaf):
        return leaf
    if runs == 1:
        return lax.dynamic_slice_in_dim(leaf, start, length)

    def from_each_block(leaf: Array, start: Array) -> Array:
        blocks = leaf.reshape(runs, len(leaf) // runs, *leaf.shape[1:])
        taken = lax.dynamic_slice_in_dim(blocks, start, length, axis=1)
        return taken.reshape(runs * length, *leaf.shape[1:])

    return sharding.automatic(from_each_block, leaf, start, like=leaf)


def _join(stacks: Sequence[Array], runs: int) -> Array:
    """Put rows that are stacked by part back into the order of the batch."""
    if any(stack.shape[1] % runs for stack in stacks):
        runs = 1
    blocks = [
        stack.reshape(len(stack), runs, stack.shape[1] // runs, *stack.shape[2:])
        for stack in sharding.replicated(stacks)
    ]
    by_run = [lax.collapse(block.swapaxes(0, 1), 1, 3) for block in blocks]
    return lax.collapse(jnp.concatenate(by_run, axis=1), 0, 2)


def zeros_of_type(aval: jax.core.ShapedArray) -> Array:
    """Return zeros with the sharding and the varying axes that a loop carry must keep."""
    model = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=aval.sharding)
    zeros = sharding.like(jnp.zeros(aval.shape, aval.dtype), model)
    return marked_varying(zeros, aval.manual_axis_type.varying)


def marked_varying(leaf: Array, axes: Iterable[Hashable]) -> Array:
    missing = tuple(axis for axis in axes if axis not in varying_axes(leaf))
    return lax.pcast(leaf, missing, to="varying") if missing else leaf


def _as_jax_array(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return jnp.asarray(leaf) if is_numeric else leaf


def varying_axes(value: Array) -> frozenset[Hashable]:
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
