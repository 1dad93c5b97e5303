"""A Jacobian held as one small dense block for each of many groups of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# A sum this short is written out, which XLA fuses into one loop.
_UNROLLED = 8
# The damping, in rounding units, at which a singular matrix with a unit diagonal can be factored.
ROUNDINGS = 32
# A rounding unit below this leaves enough digits after the condition number is squared.
FINE = 1e-10


def held_once(indices: Any) -> Array:
    """XLA would otherwise compile a copy of a constant table into each of its uses."""
    return lax.optimization_barrier(jnp.asarray(indices, jnp.int32))


def take(table: Any, indices: Any) -> Array:
    """Return rows of a table. The index just past its end stands for zeros."""
    padded = jnp.pad(table, [(0, 1)] + [(0, 0)] * (table.ndim - 1))
    return padded.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_up(values: Array, indices: Any, length: int) -> Array:
    """The transpose of `take`."""
    sums = jnp.zeros((length + 1, *values.shape[indices.ndim :]), values.dtype)
    return sums.at[indices].add(values, mode="promise_in_bounds", wrap_negative_indices=False)[:-1]


def products(left: Array, right: Array) -> Array:
    """Return leftᵀ right for each of a stack of small matrices."""
    if not 0 < left.shape[1] <= _UNROLLED:
        return jnp.einsum("nki,nkj->nij", left, right, precision=lax.Precision.HIGHEST)
    first, *rest = (left[:, k, :, None] * right[:, k, None, :] for k in range(left.shape[1]))
    return sum(rest, first)


def inverse_roots(matrices: Array) -> Array:
    """Return L⁻¹ for each LLᵀ of a stack, at once. LAPACK would be called for each in turn."""
    size = matrices.shape[-1]
    order = jnp.arange(size)[None, :, None]

    def eliminate(j: Array, both: Array) -> Array:
        row = both[:, j] * lax.rsqrt(both[:, j, j])[:, None]
        below = both - row[:, :size, None] * row[:, None, :]
        return jnp.where(order > j, below, jnp.where(order == j, row[:, None, :], both))

    identities = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), matrices.shape)
    return lax.fori_loop(0, size, eliminate, jnp.concatenate([matrices, identities], 2))[..., size:]


class Blocks(NamedTuple):
    values: Array
    """(blocks, rows, slots)"""
    columns: Any
    """(blocks, slots), distinct in each block. The number of columns stands for an empty slot."""

    def push(self, vector: Array) -> Array:
        return products(self.values.mT, take(vector, self.columns)[..., None])[..., 0]

    def pull(self, rows: Array, size: int) -> Array:
        return add_up(products(self.values, rows[..., None])[..., 0], self.columns, size)


class Layout(NamedTuple):
    """How an array of residuals is cut into blocks: one for each index along `axes`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def cut(self, array: Array) -> Array:
        moved = jnp.moveaxis(array.reshape(self.shape), self.axes, range(len(self.axes)))
        return moved.reshape(math.prod(moved.shape[: len(self.axes)]), -1)


class BlockJacobian(NamedTuple):
    groups: Sequence[Blocks]
    layouts: Sequence[Layout]
    size: int

    def push(self, vector: Array) -> Array:
        rows = [group.push(vector) for group in self.groups]
        return jax.linear_transpose(self.cut, jnp.concatenate(rows, axis=None))(rows)[0]

    def pull(self, residuals: Array) -> Array:
        pairs = zip(self.groups, self.cut(residuals), strict=True)
        return jax.tree.reduce(jnp.add, [group.pull(rows, self.size) for group, rows in pairs])

    def with_rows_scaled(self, factors: Array) -> "BlockJacobian":
        pairs = zip(self.groups, self.cut(factors), strict=True)
        return self._replace(groups=[Blocks(g.values * f[..., None], g.columns) for g, f in pairs])

    def map(self, fn: Callable[[Array], Array]) -> "BlockJacobian":
        return self._replace(groups=[Blocks(fn(g.values), g.columns) for g in self.groups])

    def with_columns_scaled(self, factors: Array) -> "BlockJacobian":
        scaled = [g.values * take(factors, g.columns)[:, None] for g in self.groups]
        return self._replace(groups=list(map(Blocks, scaled, (g.columns for g in self.groups))))

    def column_norms(self) -> Array:
        ones = jnp.ones(sum(math.prod(x.shape) for x in self.layouts), self.groups[0].values.dtype)
        if ones.dtype == jnp.float64:
            return jnp.sqrt(self.map(jnp.square).pull(ones))
        # The squares of a column in units of 1e20 would leave the range of float32.
        sums = self.map(abs).pull(ones)
        shares = self.with_columns_scaled(1 / jnp.where(sums > 0, sums, 1))
        return sums * jnp.sqrt(shares.map(jnp.square).pull(ones))

    def usual_norms(self) -> Array:
        """Return the columns' norms, were each slot always as large as its geometric mean."""

        def pooled(values: Array) -> Array:
            squares = jnp.mean(values**2, axis=1, keepdims=True)
            logs = jnp.mean(jnp.log(squares), axis=0, keepdims=True, where=squares > 0)
            return jnp.broadcast_to(jnp.nan_to_num(jnp.exp(logs / 2), posinf=0), values.shape)

        return self.map(pooled).column_norms()

    def cut(self, residuals: Array) -> list[Array]:
        parts = lax.split(residuals, [math.prod(layout.shape) for layout in self.layouts])
        return list(map(Layout.cut, self.layouts, parts))
