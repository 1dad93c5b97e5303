"""Summing the products of many pairs of blocks, which is how a matrix is assembled."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature._linear.sparse.blocks import products

# Pairs that land on the same entries are multiplied together, up to this many rows at a time.
_CHUNK_ROWS = 96
# What is gathered at one time stays in the cache.
_BATCH_ENTRIES = 2**17


def kinds_of(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of a table, and which of them each row is."""
    # Sorting by a 64-bit hash is many times faster than comparing rows.
    weights = np.random.default_rng(0).integers(2**63, size=columns.shape[1])
    _, first, kinds = np.unique(columns @ weights, return_index=True, return_inverse=True)
    assert np.array_equal(columns[first][kinds], columns)
    return columns[first], kinds


def _ranks(counts: np.ndarray) -> np.ndarray:
    """Return 0, ..., count − 1 for each count in turn."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


class Pairs(NamedTuple):
    """Pairs of blocks in chunks. The chunks of one run add to the same entries of the matrix."""

    batches: tuple[np.ndarray, ...] | None  # Left, right and run; None if each block is a run
    rows: np.ndarray
    columns: np.ndarray

    def sums(self, values: Array) -> Array:
        """Return Σ leftᵀ right for each run, halved where the transpose is in the same run."""
        halves = np.where(np.all(self.rows == self.columns, axis=1), 0.5, 1)[:, None, None]
        if self.batches is None:
            return products(values, values) / 2
        padded, slots = jnp.concatenate([values, jnp.zeros_like(values[:1])]), values.shape[2]

        def add(sums: Array, batch: Any) -> tuple[Array, None]:
            left, right = (padded[i].reshape(len(i), -1, slots) for i in batch[:2])
            return sums.at[batch[2]].add(products(left, right)), None

        start = jnp.zeros_like(values, shape=(len(self.rows), slots, slots))
        return lax.scan(add, start, self.batches)[0] * halves.astype(values.dtype)


def pairs_within(owners: np.ndarray, columns: np.ndarray, rows: int) -> Pairs:
    """Pair each block with itself and with the later ones of its owner. Owners must be sorted."""
    table, kinds = kinds_of(columns)
    partners = np.searchsorted(owners, owners, side="right") - np.arange(len(owners))
    left = np.repeat(np.arange(len(owners)), partners)
    right = left + _ranks(partners)
    keys = kinds[left] * len(table) + kinds[right]
    order = np.argsort(keys, kind="stable")
    keys, counts = np.unique(keys[order], return_counts=True)
    length = int(np.clip(counts.mean() / 2, 1, max(_CHUNK_ROWS // rows, 1)))
    if length == 1 and len(left) == len(owners):
        return Pairs(None, columns, columns)
    chunks = -(-counts // length)
    batch = min(_BATCH_ENTRIES // (length * rows * columns.shape[1]) + 1, chunks.sum())
    chunks[-1] += -chunks.sum() % batch
    places = np.repeat((np.cumsum(chunks) - chunks) * length, counts) + _ranks(counts)
    chunked = np.full((2, chunks.sum() * length), len(owners), np.int32)
    chunked[:, places] = left[order], right[order]
    runs = np.repeat(np.arange(len(keys), dtype=np.int32), chunks).reshape(-1, batch)
    return Pairs(
        (*chunked.reshape(2, -1, batch, length), runs), *table[np.array(divmod(keys, len(table)))]
    )
