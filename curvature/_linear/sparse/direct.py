"""Cholesky factorizations of a matrix given entry by entry: dense, banded or sparse.

A matrix is passed as a vector of sums, one for each place of its upper triangle.
"""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import qdldl
import threadpoolctl
from jax import Array, lax
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spilu

Solve = Callable[[Array], Array]
# What an operation costs, as a multiple of one in a large matrix product. Measured on a CPU.
INDEXED, _BANDED, _HOST_CALL, _THREADS = 20, 2, 2e7, 5e8


class Direct(NamedTuple):
    name: str
    places: np.ndarray  # Where each given entry, then each of the diagonal, is added
    length: int  # The number of places, which also stands for nowhere
    factor: Callable[[Array], Solve]


def cheapest(rows: Any, columns: Any, size: int, limit: float, budget: float) -> Direct | None:
    """Return a factorization within `limit` operations and `budget` bytes, if there is one."""

    def factor(entries: Array) -> Solve:
        lower = lax.linalg.cholesky(entries.reshape(size, size), symmetrize_input=False)
        return lambda b: jax.scipy.linalg.cho_solve((lower, True), b)

    low, high = (np.append(f(rows, columns), np.arange(size)) for f in (np.minimum, np.maximum))
    keys = np.where(high < size, high * size + low, size**2)
    dense = size**3 / 3 + 10 * INDEXED * size**2 if 24 * size**2 <= budget else math.inf
    # From this size on OpenBLAS wakes its threads, which then spin and take the cores from XLA's.
    waking = _THREADS if size >= 128 and jax.default_backend() == "cpu" else 0
    if min(dense + waking, limit) > _HOST_CALL and 64 * len(keys) <= budget:
        distinct, places = np.unique(keys, return_inverse=True)
        high, low = np.divmod(distinct[distinct < size**2], size)
        upper = sparse.csc_matrix((np.ones(len(low)), (low, high)), (size, size))
        if host := _on_host(upper, low, high, min(dense + waking, limit) - _HOST_CALL, budget):
            return Direct(host.name, places.astype(np.int32), len(low), host.factor)
    return Direct("dense Cholesky", keys, size**2, factor) if dense <= limit else None


def _on_host(upper: Any, low: Any, high: Any, limit: float, budget: float) -> "_Host | None":
    pattern, size = (upper + upper.T).tocsc(), upper.shape[0]
    orders = np.arange(size), np.argsort(reverse_cuthill_mckee(pattern, symmetric_mode=True))
    position = min(orders, key=lambda position: np.abs(position[high] - position[low]).max())
    band = float(np.abs(position[high] - position[low]).max() + 1)
    banded = band * (_BANDED * band * (size - 2 * band / 3) + 10 * INDEXED * size)
    banded = banded if 8 * size * band <= budget else math.inf
    if _factor_fits(pattern, min(banded, limit) / INDEXED, budget / 32):
        return _Host("sparse Cholesky", _qdldl(upper))
    return _Host("banded Cholesky", _banded(position, low, high)) if banded < limit else None


def _factor_fits(pattern: sparse.csc_matrix, work: float, entries: float) -> bool:
    """Count the factor's entries under minimum degree, without forming it. Stop at either limit.

    qdldl orders and allocates in one call, so it cannot be asked beforehand.
    """
    # Nearly full columns go last, as in AMD. They would make the ordering quadratic.
    is_full = np.diff(pattern.indptr) > 10 * math.sqrt(pattern.shape[0])
    order = np.flatnonzero(~is_full)
    if len(order):
        dominant = pattern[order][:, order] + sparse.identity(len(order)) * pattern.shape[0] ** 2
        options = {"SymmetricMode": True, "DiagPivotThresh": 0.0}
        # An incomplete factorization that drops everything leaves only the order.
        dropped = spilu(dominant.tocsc(), 1.0, 1.0, permc_spec="MMD_AT_PLUS_A", options=options)
        order = order[np.argsort(dropped.perm_c)]
    order = np.append(order, np.flatnonzero(is_full))
    lower = sparse.tril(pattern[order][:, order], -1, format="csc")
    inherited: dict[int, set[int]] = {}
    for column, own in enumerate(np.split(lower.indices, lower.indptr[1:-1])):
        below = inherited.pop(column, set())
        below.update(own.tolist())
        below.discard(column)
        work, entries = work - len(below) * (len(below) + 10), entries - len(below)
        if work < 0 or entries < 0:
            return False
        if below:
            small, large = sorted((below, inherited.get(parent := min(below), set())), key=len)
            large |= small
            inherited[parent] = large
    return True


class _Host:
    """Solves in float64. Each call is given its matrix, so it is pure; the last factor is kept."""

    def __init__(self, name: str, refactor: Callable[[np.ndarray], Callable | None]) -> None:
        self.name, self._refactor, self._lock = name, refactor, threading.Lock()
        self._entries, self._solve = np.zeros(0), cast(Callable | None, None)

    def factor(self, entries: Array) -> Solve:
        def solve(b: Array) -> Array:
            # As bytes, since `jax.enable_x64` does not reach the thread on which a callback runs.
            arrays = [lax.bitcast_convert_type(x, jnp.uint8) for x in (entries, b)]
            like = jax.ShapeDtypeStruct(arrays[1].shape, jnp.uint8)
            result = jax.pure_callback(self._call, like, *arrays, vmap_method="expand_dims")
            return lax.bitcast_convert_type(result, b.dtype)

        return solve

    def _call(self, *arrays: Array) -> np.ndarray:
        dtype = np.dtype(f"f{arrays[0].shape[-1]}")
        entries, b = (np.ascontiguousarray(array).view(dtype)[..., 0] for array in arrays)
        batch = np.broadcast_shapes(entries.shape[:-1], b.shape[:-1])
        entries, b = (np.broadcast_to(x, (*batch, x.shape[-1])) for x in (entries, b))
        solutions = np.full((*b.shape, 1), np.nan, dtype)
        with self._lock:
            for i in np.ndindex(batch):
                if not np.array_equal(entries[i], self._entries):
                    self._solve, self._entries = None, entries[i].astype(float)
                    if np.isfinite(self._entries).all():
                        self._solve = self._refactor(self._entries)
                if self._solve:
                    solutions[i] = self._solve(b[i].astype(float))[:, None]
        return solutions.view(np.uint8)


def _qdldl(upper: sparse.csc_matrix) -> Callable:
    solvers: list[Any] = []

    def refactor(entries: np.ndarray) -> Callable | None:
        if not solvers:
            # This orders the matrix, and would raise at a pivot of zero.
            dominant = upper + len(entries) * sparse.eye(*upper.shape)
            solvers.append(qdldl.Solver(dominant, upper=True))
        solvers[0].update(sparse.csc_matrix((entries, upper.indices, upper.indptr)), upper=True)
        return solvers[0].solve if np.all(solvers[0].factors()[1] > 0) else None

    return refactor


def _banded(position: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> Callable:
    order, libraries = np.argsort(position), threadpoolctl.ThreadpoolController()
    places = abs(position[rows] - position[columns]), np.minimum(position[rows], position[columns])
    band = np.empty((places[0].max() + 1, len(order)), order="F")

    def refactor(entries: np.ndarray) -> Callable | None:
        band.fill(0)
        band[places] = entries
        # On a busy machine, threads that wait for each other make this a hundred times slower.
        with libraries.limit(limits=1, user_api="blas"):
            root, failure = lapack.dpbtrf(band, lower=True, overwrite_ab=True)
        return None if failure else lambda b: lapack.dpbtrs(root, b[order], lower=True)[0][position]

    return refactor
