"""Conjugate gradients, preconditioned by the matrix's diagonal blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature._core import trees
from curvature._linear.sparse.blocks import (
    FINE,
    ROUNDINGS,
    Blocks,
    add_up,
    inverse_roots,
    products,
    take,
)
from curvature._linear.sparse.direct import Solve
from curvature._solvers.cg import Status, conjugate_gradient


def factor(
    labels: np.ndarray,
    owners: Any,
    is_strict: bool,
    groups: Sequence[Blocks],
    shift: Array,
    whitened: Blocks | None = None,
) -> Solve:
    """Solve with RᵀR + diag(shift) − ZᵀZ. Neighbours with equal labels share a diagonal block."""
    size = len(shift)
    _, starts, lengths = np.unique(labels, return_index=True, return_counts=True)
    offsets, width = np.arange(size) - np.repeat(starts, lengths), lengths.max()
    least = jnp.maximum(shift, ROUNDINGS * trees.epsilon(shift))
    rows = least[:, None] * (offsets[:, None] == np.arange(width)).astype(shift.dtype)
    for sign, group in [*((1, group) for group in groups), (-1, whitened)]:
        if group and group.values.size:
            rows += sign * _diagonal_blocks(group, labels, offsets, width)
    tables = [starts[lengths == n, None] + np.arange(n) for n in np.unique(lengths)]
    roots = [inverse_roots(take(rows[:, : table.shape[1]], table)) for table in tables]
    inverses = [Blocks(products(r, r), table) for r, table in zip(roots, tables, strict=True)]
    order = np.argsort(np.concatenate([table.ravel() for table in tables]))

    def apply(vector: Array) -> Array:
        return take(jnp.concatenate([block.push(vector).ravel() for block in inverses]), order)

    def product(vector: Array) -> Array:
        if whitened is None:
            return times(groups, shift, vector)
        sums = add_up(whitened.push(vector), owners, owners.max(initial=0) + 1)
        return times(groups, shift, vector) - whitened.pull(take(sums, owners), size)

    return functools.partial(solve, product, apply, is_strict)


def times(groups: Sequence[Blocks], shift: Array, vector: Array) -> Array:
    return sum((group.pull(group.push(vector), len(vector)) for group in groups), shift * vector)


def solve(product: Solve, guess: Solve, is_strict: bool, b: Array) -> Array:
    # In float32 a gradient near the minimum is mostly rounding, under which the rest would hide.
    epsilon = trees.epsilon(b)
    rtol = epsilon**0.7 if is_strict or epsilon > FINE else 1e-3
    budget = len(b) * (10 if is_strict else 1)
    result = conjugate_gradient(product, b, preconditioner=guess, rtol=rtol, max_iterations=budget)
    worst = Status.CONVERGED if is_strict else Status.MAX_ITERATIONS
    return jnp.where(result.status <= worst, result.solution, jnp.nan)


def _diagonal_blocks(group: Blocks, labels: np.ndarray, offsets: np.ndarray, width: int) -> Array:
    """Return for each parameter its row of the Gram matrix, within its own block."""
    size, values, columns = len(labels), group.values, jnp.asarray(group.columns)
    label, offset = take(labels + 1, columns), take(offsets, columns)

    def add_slot(slot: Array, rows: Array) -> Array:
        entries = products(values[..., slot, None], values)[:, 0]
        entries = jnp.where(label == label[:, slot, None], entries, 0)
        return rows.at[columns[:, slot, None], offset].add(entries, mode="drop")

    return lax.fori_loop(0, values.shape[2], add_slot, jnp.zeros((size, width), values.dtype))
