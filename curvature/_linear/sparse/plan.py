"""Choosing how to solve with a sparse Jacobian, by estimated operations and bytes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature._core import trees
from curvature._linear.protocol import balancing
from curvature._linear.sparse import direct, iterative
from curvature._linear.sparse.blocks import FINE, ROUNDINGS, BlockJacobian, add_up
from curvature._linear.sparse.direct import Direct, Solve
from curvature._linear.sparse.pairs import pairs_within
from curvature._linear.sparse.schur import Elimination, find_elimination


class Plan(NamedTuple):
    """`factor` takes `Sparse.is_strict`, the blocks and a diagonal."""

    name: str
    factor: Callable[..., Solve]
    elimination: Elimination | None = None
    is_direct: bool = False


@dataclasses.dataclass(frozen=True)
class Sparse:
    """The system JᵀJ. Where it is solved by CG, a strict solve is accurate or NaN."""

    jacobian: BlockJacobian
    plan: Plan
    is_strict: bool = False

    @functools.cached_property
    def columns(self) -> Array:
        return self.jacobian.column_norms()

    def times(self, vector: Array) -> Array:
        return self.jacobian.pull(self.jacobian.push(vector))

    @property
    def floor(self) -> float:
        """The least damping of the balanced matrix. CG on J itself can go below JᵀJ's rounding."""
        epsilon = trees.epsilon(self.columns)
        is_on_jacobian = self.plan.is_direct or not self.plan.elimination
        return epsilon**1.5 if epsilon > FINE and is_on_jacobian else ROUNDINGS * epsilon

    def factor(self, roots: Array) -> Solve:
        epsilon = trees.epsilon(roots)
        scales, roots = balancing(self.columns, jnp.maximum(roots, self.floor**0.5 * self.columns))
        groups = self.jacobian.with_columns_scaled(scales).groups
        factor = functools.partial(self.plan.factor, self.is_strict)
        if self.plan.elimination:
            factor = functools.partial(self.plan.elimination.factor, factor)
        if epsilon > FINE and self.plan.is_direct:
            # In float32, rounding JᵀJ hides directions that J still has, and CG brings them back.
            guess = factor(groups, jnp.maximum(roots**2, ROUNDINGS * epsilon))
            times = functools.partial(iterative.times, groups, roots**2)
            solve: Solve = functools.partial(iterative.solve, times, guess, self.is_strict)
        else:
            solve = factor(groups, roots**2)
        return lambda b: scales * solve(scales * b)


def plan_for(
    tables: Sequence[np.ndarray] | None, rows: Sequence[int], labels: np.ndarray, budget: float
) -> Plan:
    """Take each group's columns, unless they are traced, its blocks' rows, and CG's labels."""
    if tables is None:
        return Plan("block CG", functools.partial(iterative.factor, labels, None))
    parts = [(np.arange(len(table)), table, m) for table, m in zip(tables, rows, strict=True)]
    prefix, owners = "", None
    if elimination := find_elimination(tables, len(labels)):
        prefix, owners, labels = "Schur, then ", elimination.owners, labels[elimination.rest]
        parts = [(i, s.columns, m) for (i, _, m), s in zip(parts, elimination.shares, strict=True)]
        parts.append((owners, elimination.columns, elimination.members.shape[1]))
    if not (size := len(labels)):
        return Plan("independent blocks", lambda *_: lambda b: b, elimination, True)
    pairs = [int(n @ (n + 1)) // 2 for n in (np.bincount(own) for own, _, _ in parts)]
    assembly = sum(8 * n * m * t.shape[1] ** 2 for n, (_, t, m) in zip(pairs, parts, strict=True))
    # As many as on a square mesh. A Schur complement's entries reach across several cells.
    iterations = (2 if elimination else 10) * size**0.5 + 10
    limit = iterations * direct.INDEXED * sum(4 * t.size * m for _, t, m in parts) - assembly
    # Listing and sorting a pair takes about 64 bytes, and an entry of a run about 32.
    if limit > 0 and 64 * sum(pairs) <= budget:
        lists = {i: pairs_within(*part) for i, part in enumerate(parts) if part[1].size}
        grids = [np.broadcast_arrays(p.rows[..., None], p.columns[:, None]) for p in lists.values()]
        if grids and 32 * sum(grid[0].size for grid in grids) <= budget:
            entries = np.concatenate([np.reshape(grid, (2, -1)) for grid in grids], axis=1)
            if solver := direct.cheapest(entries[0], entries[1], size, limit, budget):
                factor = functools.partial(_assembled, solver, lists)
                return Plan(prefix + solver.name, factor, elimination, True)
    factor = functools.partial(iterative.factor, labels, owners)
    return Plan(prefix + "block CG", factor, elimination)


def _assembled(
    solver: Direct, lists: dict, _: Any, groups: list, shift: Array, whitened: Any = None
) -> Solve:
    values = [group and group.values for group in (*groups, whitened)]
    sums = [(1 if i < len(groups) else -1) * own.sums(values[i]) for i, own in lists.items()]
    entries = add_up(jnp.concatenate([*sums, shift / 2], axis=None), solver.places, solver.length)
    # An entry and its mirror image were added to one place, so the diagonal has only its half.
    return solver.factor(entries.at[solver.places[-len(shift) :]].multiply(2, unique_indices=True))
