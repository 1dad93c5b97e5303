"""Eliminating independent blocks of parameters, such as the points of a bundle adjustment.

With J = [E R] and EᵀE + D = LLᵀ block diagonal, Z = L⁻¹EᵀR leaves the system RᵀR + D − ZᵀZ.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature._linear.sparse.blocks import Blocks, add_up, held_once, inverse_roots, products, take
from curvature._linear.sparse.direct import Solve
from curvature._linear.sparse.pairs import kinds_of

Slot = tuple[int, int]  # A group, and one of its slots


class Share(NamedTuple):
    """What a group has of E and of R."""

    eliminated: np.ndarray  # Its slot for each place of an eliminated block
    owners: np.ndarray  # The eliminated block that each of its blocks reads
    kept: np.ndarray  # Its other slots
    columns: np.ndarray  # Theirs, numbered as in the reduced system


class Elimination(NamedTuple):
    size: int
    members: np.ndarray  # The parameters of each eliminated block
    rest: np.ndarray
    shares: list[Share]
    links: np.ndarray  # The block of Z that each block of J adds to
    owners: np.ndarray  # For each block of Z, the eliminated block whose rows it has
    columns: np.ndarray

    def spread(self, values: Array) -> Array:
        """Return a vector with these values at the members, and zeros elsewhere."""
        return add_up(values, held_once(self.members), self.size)

    def sums(self, groups: Sequence[Array]) -> Array:
        """Add up the rows that read each eliminated block."""
        owners = np.concatenate([share.owners for share in self.shares])
        return add_up(jnp.concatenate([x.sum(axis=1) for x in groups]), owners, len(self.members))

    def factor(self, factor_rest: Callable, groups: Sequence[Blocks], shift: Array) -> Solve:
        count, (links, slots) = len(self.members), self.columns.shape
        # A place that no parameter takes has a 1 on the diagonal.
        gram, couplings, kept = jax.vmap(jnp.diag)(jnp.append(shift, 1)[self.members]), [], []
        for group, share in zip(groups, self.shares, strict=True):
            own, other = (_slots(group.values, x) for x in (share.eliminated, share.kept))
            kept.append(Blocks(other, share.columns))
            gram += add_up(products(own, own), share.owners, count)
            couplings.append(products(own, _slots(other, np.arange(slots))))
        coupling = add_up(jnp.concatenate(couplings), self.links, links)
        inverses = inverse_roots(gram)
        whitened = Blocks(
            products(take(inverses, self.owners).mT, coupling), held_once(self.columns)
        )
        solve_rest = factor_rest(kept, shift[self.rest], whitened)
        order = np.argsort(np.append(self.members, self.rest), kind="stable")[: len(shift)]

        def solve(b: Array) -> Array:
            own = products(inverses.mT, take(b, self.members)[..., None])[..., 0]
            rest = solve_rest(b[self.rest] - whitened.pull(take(own, self.owners), len(self.rest)))
            own -= add_up(whitened.push(rest), self.owners, count)
            return take(jnp.append(products(inverses, own[..., None]), rest), order)

        return solve


def _slots(values: Array, slots: np.ndarray) -> Array:
    if len(slots) and np.all(np.diff(slots) == 1) and slots[-1] < values.shape[2]:
        return values[..., slots[0] : slots[-1] + 1]
    return jnp.pad(values, [(0, 0), (0, 0), (0, 1)])[..., np.minimum(slots, values.shape[2])]


def find_elimination(tables: Sequence[np.ndarray], size: int) -> Elimination | None:
    """Return independent blocks, if they hold most parameters, from each group's columns."""
    # An eliminated block is named after its first parameter. `size` stands for none.
    home, owners = np.full(size + 1, size), [np.full(len(table), size) for table in tables]
    taken: list[tuple[np.ndarray, dict[int, int]]] = []
    for columns, family in _families(tables, size):
        # Each family takes a place in every block, so a small one would add mostly padding.
        if len(dict(family)) < len(family) or (taken and 4 * len(columns) < len(taken[0][0])):
            continue
        trial, read = home.copy(), {group: tables[group][:, slot] for group, slot in family}
        trial[columns] = columns
        for group, own in read.items():
            is_known = (owners[group] < size) & (own < size)
            trial[own[is_known]] = owners[group][is_known]
        grown = {g: np.where(own < size, trial[own], owners[g]) for g, own in read.items()}
        is_apart = all(np.all((owners[g] == size) | (owners[g] == grown[g])) for g in read)
        if is_apart and len(np.unique(trial[columns])) == len(columns):
            taken.append((columns, dict(family)))
            home, owners = trial, [grown.get(g, own) for g, own in enumerate(owners)]
    rest = np.flatnonzero(home[:-1] == size)
    if 2 * len(rest) > size:
        return None
    names, number = np.unique(home, return_inverse=True)
    members = np.full((len(names) - 1, len(taken)), size)
    for place, (columns, _) in enumerate(taken):
        members[number[columns], place] = columns
    renumbered, shares = np.searchsorted(rest, np.arange(size + 1)).astype(np.int32), []
    for group, table in enumerate(tables):
        eliminated = np.array([slots.get(group, table.shape[1]) for _, slots in taken])
        kept = np.setdiff1d(np.arange(table.shape[1]), eliminated)
        shares.append(Share(eliminated, number[owners[group]], kept, renumbered[table[:, kept]]))
    return Elimination(size, members, rest, shares, *_links(shares, len(members), len(rest)))


def _families(tables: Sequence[np.ndarray], size: int) -> list[tuple[np.ndarray, list[Slot]]]:
    """Return the sets of slots that read the same parameters, with those, the largest first."""
    label = np.full(size + 1, -1)
    families: dict[int, list[Slot]] = {}
    slots = [(group, slot) for group, table in enumerate(tables) for slot in range(table.shape[1])]
    for name, (group, slot) in enumerate(slots):
        columns = tables[group][:, slot]
        met = np.flatnonzero(np.bincount(label[columns] + 1)[1:]).tolist()
        families[name] = [(group, slot), *(other for old in met for other in families.pop(old))]
        label[np.isin(label, met)] = label[columns[columns < size]] = name
    found = [(np.flatnonzero(label == name), family) for name, family in families.items()]
    return sorted(found, key=lambda pair: -len(pair[0]))


def _links(shares: list[Share], count: int, size: int) -> tuple[np.ndarray, ...]:
    """Give Z one block for each eliminated block and each set of columns that it meets."""
    slots = max(len(share.kept) * (share.owners.min() < count) for share in shares)
    tables = [np.pad(s.columns, [(0, 0), (0, slots)], constant_values=size) for s in shares]
    table, kinds = kinds_of(np.concatenate([table[:, :slots] for table in tables]))
    keys = np.concatenate([share.owners for share in shares]) * len(table) + kinds
    keys, links = np.unique(keys, return_inverse=True)
    owners, kinds = np.divmod(keys[keys < count * len(table)], len(table))
    return np.minimum(links, len(owners)).astype(np.int32), owners.astype(np.int32), table[kinds]
