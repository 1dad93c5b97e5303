"""Operators over more data than one batch can hold."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature._core import sharding, trees
from curvature._core.closures import compiled, compiled_by_shape
from curvature._core.precision import full_precision
from curvature._core.problem import AnchoredLoss, Reduction
from curvature._core.split import Part, example_counts
from curvature._core.trees import PyTree
from curvature._core.validation import checked_params, is_array
from curvature._operators.operator import OfBatch, Operator

# Two passes whose losses differ by more than this saw different data, not different rounding.
_PASS_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Batches of any sizes, to pass as `batch=` where one batch cannot hold the data.

    The operator is that of all the examples together. Each product reads every batch and
    linearizes it again, with one compilation for each shape of batch. It runs in Python, so it
    cannot be used under `jit`, `vmap` or `grad`. If the loss is a mean, a batch's leaves must keep
    the proportions of their lengths; otherwise return (total, weight).

    Attributes:
        batches: Anything that yields the same examples each time that it is iterated, such as a
            list or a data loader. Shuffling is fine, except for `sampled_fisher` and for models
            that couple examples.
        progress: Whether to show a bar during each pass. It needs tqdm.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> data = curvature.Dataset([jnp.array([1.0, 2.0]), jnp.array([6.0])])
        >>> print(curvature.hvp(lambda w, x: jnp.mean(x) * w**2 / 2, 1.0, 1.0, batch=data))
        3.0
    """

    batches: Iterable[PyTree]
    _: dataclasses.KW_ONLY
    progress: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.batches, Iterator):
            raise TypeError(
                "batches is a one-shot iterator, but every product reads it again. Pass a list, "
                "or an object whose __iter__ starts over, such as a data loader."
            )
        # A pair (x, y) would be read as two batches.
        is_tuple = isinstance(self.batches, tuple) and all(map(is_array, self.batches))
        if is_tuple or isinstance(self.batches, Mapping) or is_array(self.batches):
            raise TypeError("batches is a single batch. Pass it as batch=, or pass a list of them.")
        if self.progress:
            progress_bar()

    def _read(self) -> Iterator[PyTree]:
        batches = self.batches
        if self.progress:
            batches = progress_bar()(batches, desc="product", unit="batch", leave=False)
        is_empty = True
        for batch in batches:
            is_empty = False
            yield jax.tree.map_with_path(_as_array, batch)
        if is_empty:
            raise ValueError("The Dataset gave no batches. Its __iter__ must start over.")


def joined_over(batch: PyTree, fn: Callable[[PyTree], PyTree]) -> PyTree:
    """Return `fn(batch)` or, for a `Dataset`, join the rows that `fn` gives for its batches."""
    if not isinstance(batch, Dataset):
        return fn(batch)
    results = []
    for each in batch._read():
        # Waiting for each batch keeps the device's queue from holding them all.
        results.append(sharding.replicated(jax.block_until_ready(fn(each))))
        lengths = set(example_counts(each).values())
        for rows in jax.tree.leaves(results[-1]):
            if not rows.ndim or len(rows) not in lengths:
                raise ValueError(
                    f"An output of shape {rows.shape} has no row for each example, so those of a "
                    "Dataset's batches cannot be joined. Broadcast it to the examples."
                )
    return jax.tree.map(lambda *rows: jnp.concatenate(rows), *results)


def check_keeps_order(batch: PyTree, line: str) -> None:
    if isinstance(batch, Dataset):
        first, again = (jax.tree.leaves(next(batch._read(), None)) for _ in range(2))
        if not all(map(functools.partial(jnp.array_equal, equal_nan=True), first, again)):
            raise ValueError(
                f"The Dataset began with another batch when it was read again, so {line} of the "
                "values would belong to no example. Switch off shuffling and augmentation."
            )


class _Sums(NamedTuple):
    value: PyTree
    total: Array
    absolute_total: Array
    weight: Array


_Steps = dict[Hashable, Callable[..., _Sums]]
"""What adds a batch to the sums, compiled for each shape of batch."""


class DatasetOperator(Operator):
    """The mean of the batches' operators, weighted as their losses are; or the sum."""

    _is_streamed = True

    def __init__(
        self,
        dataset: Dataset,
        operator_of: Callable[[AnchoredLoss, PyTree], Operator],
        loss: AnchoredLoss,
        params: PyTree,
        reduction: Reduction,
    ) -> None:
        first_pass: list[_Sums] = []
        first_lengths: dict[str, int] = {}

        def add_batch(
            fn: OfBatch, sums: _Sums, argument: PyTree, batch: PyTree, start: Array
        ) -> _Sums:
            results = []

            def placed_loss(outputs: PyTree, anchor: PyTree, part: Part) -> Any:
                # Random draws follow an example's place in the whole data set.
                placed = part._replace(size=_count(part.batch), start=start + part.start)
                results.append(loss(outputs, anchor, placed))
                return results[-1]

            operator = operator_of(placed_loss, batch)
            total, weight = operator._total, operator._weight
            value = trees.scale(weight, fn(operator, argument, start))
            # A batch that is all padding has the matrix 0 / 0.
            value = trees.select(weight == 0, trees.zeros_like(value), value)
            is_scalar = not isinstance(results[0], tuple | list)
            if is_scalar and reduction == "sum":
                weight = jnp.where(start == 0, weight, 0)
            elif is_scalar:
                if not first_lengths:
                    first_lengths.update(example_counts(batch))
                _check_same_proportions(first_lengths, example_counts(batch))
            added = trees.add(sums, _Sums(value, total, jnp.abs(total), weight))
            return trees.cast_like(added, sums)

        def one_pass(fn: OfBatch, steps: _Steps, value: PyTree, argument: PyTree) -> PyTree:
            zero = jnp.zeros((), trees.scalar_dtype(value))
            _refuse_tracers(argument, zero)
            sums, start = _Sums(value, zero, zero, zero), 0
            # A solver switches jit off to run its loop in Python.
            with jax.disable_jit(False):
                for batch in dataset._read():
                    arguments = sums, argument, batch, np.int32(start)
                    leaves, structure = jax.tree.flatten(batch)
                    shape = structure, *map(jax.typeof, leaves)
                    if shape not in steps:
                        steps[shape] = compiled(functools.partial(add_batch, fn), *arguments)
                    # Waiting for the batch before keeps the device's queue from holding them all.
                    jax.block_until_ready(sums)
                    sums = steps[shape](*arguments)
                    start += _count(batch)
            if not first_pass:
                first_pass.append(sums._replace(value=None))
            _check_same_data(first_pass[0], sums)
            return trees.scale(1 / sums.weight, sums.value)

        self._dataset, self._one_pass = dataset, one_pass
        self._operator_of = functools.partial(operator_of, loss)
        super().__init__(self._new_product(), like=checked_params(params))
        _refuse_tracers(self.like)

    def _new_product(self) -> Callable[[PyTree], PyTree]:
        multiply = functools.partial(self._one_pass, lambda operator, v, _: operator._apply(v), {})
        return lambda vector: multiply(trees.zeros_like(vector), vector)

    def _in_full_precision(self) -> Operator:
        exact = copy.copy(self)
        exact._matvec = full_precision()(self._new_product())
        return exact

    def _for_each_batch(self, fn: Callable[[Operator], PyTree]) -> list[PyTree]:
        of_batch = compiled_by_shape(lambda batch: fn(self._operator_of(batch)))
        return list(map(of_batch, self._dataset._read()))

    def _count_batches(self) -> int:
        return sum(1 for _ in self._dataset._read())

    def _over_batches(self, fn: OfBatch, zero: PyTree, argument: PyTree) -> PyTree:
        return self._one_pass(fn, {}, zero, argument)


def _count(batch: PyTree) -> int:
    return next((count for count in example_counts(batch).values() if count), 1)


def _as_array(path: jax.tree_util.KeyPath, leaf: Any) -> Array:
    try:
        # Going through NumPy admits the tensors of other libraries' loaders.
        return leaf if isinstance(leaf, Array) else jnp.asarray(np.asarray(leaf))
    except TypeError as error:
        raise TypeError(
            f"batch{jax.tree_util.keystr(path)} holds no numbers, but every leaf of a Dataset's "
            "batches is traced. Leave it out of them."
        ) from error


def _refuse_tracers(*values: PyTree) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        raise TypeError(
            "An operator over a Dataset reads its batches in Python, so it cannot be traced. Use "
            "it outside jit, vmap and grad, and give solvers the operator itself, not a function "
            "that calls it. For data that fits in memory, pass one batch and microbatch_size."
        )


def _check_same_proportions(first: dict[str, int], last: dict[str, int]) -> None:
    """A mean has one weight, which suits all the leaves only if they grow together."""

    def proportions(lengths: dict[str, int]) -> dict[str, int]:
        return {name: n // math.gcd(*lengths.values()) for name, n in lengths.items()}

    one, other = proportions(first), proportions(last)
    if any(one[name] != other[name] for name in one.keys() & other.keys()):
        raise ValueError(
            f"One batch of the Dataset has leaves of the lengths {first}, and another {last}, so "
            "it is not clear what their means should be weighted by. Move shared arrays into "
            "context, or return (total, weight) from loss_fn, or give the likelihood weights=."
        )


def _check_same_data(first: _Sums, last: _Sums) -> None:
    losses = [float(sums.total) for sums in (first, last)]
    weights = [float(sums.weight) for sums in (first, last)]
    loss_moved = abs(losses[0] - losses[1]) > _PASS_TOLERANCE * float(first.absolute_total)
    if loss_moved or abs(weights[0] - weights[1]) > _PASS_TOLERANCE * weights[0]:
        raise ValueError(
            f"Two passes over the Dataset gave different matrices (total loss {losses[0]:.6g}, "
            f"then {losses[1]:.6g}; weight {weights[0]:g}, then {weights[1]:g}). Switch off "
            "augmentation and shuffling, or store one pass with list(batches)."
        )


def progress_bar() -> Callable[..., Any]:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm. Run: pip install tqdm") from error
    return tqdm
