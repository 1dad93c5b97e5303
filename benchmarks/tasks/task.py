"""What a task gives to a contestant, and how its batches are drawn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PyTree = Any

# Batches repeat after this many examples, which is more than any contestant sees in its time.
_ORDER_LENGTH = 4_000_000


class Source(NamedTuple):
    """The data, and their order or else the seed; an argument of each compiled step."""

    data: PyTree
    order: Array


@dataclass(frozen=True)
class Task:
    """A problem to race on.

    Attributes:
        seconds: The time budget, without compilation and scoring.
        slice_seconds: About how long a contestant runs before it is scored, and the next one runs.
        init: Maps a seed to parameters.
        forward_fn: Maps parameters and a batch to outputs.
        loss_fn: Maps outputs and a batch to a scalar, convex in the outputs.
        loss_kind: Names that loss, for the peers that have to be told.
        scores: Maps parameters to named scores, lower being better. Sweeps minimize the first.
        data: All training data.
        num_examples: How many examples batches are drawn from; 0 where `data` is the one batch.
        convolutional: Whether the model has convolutions, which are slow in compiled loops.
        gather: Maps `data` and example indices to a batch.
        draw: Maps a key and the parameters to a batch like `data`, if each step gets new points.
        axis_name: The `pmap` axis over which each batch is split, if any.
    """

    seconds: float
    init: Callable[[int], PyTree]
    forward_fn: Callable[[PyTree, PyTree], PyTree]
    loss_fn: Callable[[PyTree, PyTree], Array]
    loss_kind: Literal["sigmoid", "softmax", "squares"]
    scores: Callable[[PyTree], dict[str, float]]
    data: PyTree
    slice_seconds: float = 1
    num_examples: int = 0
    convolutional: bool = False
    gather: Callable[[PyTree, Array], PyTree] = lambda data, rows: jax.tree.map(
        lambda leaf: leaf[rows], data
    )
    draw: Callable[[Array, PyTree], PyTree] | None = None
    axis_name: str | None = None

    def loss(self, params: PyTree, batch: PyTree) -> Array:
        """Return the loss on this device's examples. Its gradient is the mean over devices."""

        @jax.custom_gradient
        def shared(params: PyTree) -> PyTree:
            return params, lambda grads: (jax.lax.pmean(grads, self.axis_name),)

        params = shared(params) if self.axis_name else params
        return self.loss_fn(self.forward_fn(params, batch), batch)

    def source(self, seed: int) -> Source:
        """Shuffle each epoch ahead of time, so that drawing a batch costs one gather."""
        if not self.num_examples:
            return Source(self.data, jnp.full(1, seed, jnp.int32))
        rng = np.random.default_rng(seed)
        epochs = range(_ORDER_LENGTH // self.num_examples)
        order = np.concatenate([rng.permutation(self.num_examples) for _ in epochs])
        return Source(self.data, jnp.asarray(order, jnp.int32))

    def sample(self, source: Source, step: Array, batch_size: int | None) -> PyTree:
        """Return the batch of one step, or all the data where `batch_size` is None."""
        if batch_size is None:
            return source.data
        start = step % (len(source.order) // batch_size) * batch_size
        rows = jax.lax.dynamic_slice_in_dim(source.order, start, batch_size)
        if self.axis_name:
            devices = jax.lax.axis_size(self.axis_name)
            rows = rows.reshape(devices, -1)[jax.lax.axis_index(self.axis_name)]
        return self.gather(source.data, rows)
