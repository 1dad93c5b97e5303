"""Random vectors in output space that depend on the example, not on its device or micro-batch."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from curvature._problem import Outputs
from curvature._split import Part

_WORD_BITS = 32


def row_keys(key: Array, part: Part, rows: int) -> Array:
    """Return one key for each row of an output."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, part.row_indices(rows))


def random_signs(key: Array, outputs: Outputs, part: Part, *, per_example: bool = False) -> Outputs:
    """Return ±1 shaped like the outputs: independent, or equal within each example."""

    def signs_like(leaf_key: Array, leaf: Array) -> Array:
        rows = leaf.shape[0] if leaf.ndim else 1
        columns = 1 if per_example else math.prod(leaf.shape[1:])
        # Each random word gives 32 signs. A word for each sign would cost as much as a pass.
        words = jax.vmap(lambda row: jax.random.bits(row, (-(-columns // _WORD_BITS),), "uint32"))(
            row_keys(leaf_key, part, rows)
        )
        bits = (words[:, :, None] >> jnp.arange(_WORD_BITS, dtype="uint32")[None, None]) & 1
        shape = leaf.shape[:1] + (1,) * (leaf.ndim - 1) if per_example else leaf.shape
        bits = bits.reshape(rows, words.shape[1] * _WORD_BITS)[:, :columns].reshape(shape)
        # Starting from the leaf keeps its sharding and its varying axes.
        return jnp.ones_like(leaf) - 2 * bits.astype(leaf.dtype)

    return [
        signs_like(key if per_example else jax.random.fold_in(key, index), leaf)
        for index, leaf in enumerate(outputs)
    ]
