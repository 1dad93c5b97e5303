"""Extreme eigenpairs, by thick-restart Lanczos (Wu and Simon, 2000).

matfree's Lanczos runs a fixed number of steps and stores them all. Here memory is bounded, the
search stops when it has converged, and it goes on to look for repeated eigenvalues.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._core.trees import PyTree, contract
from curvature._core.validation import MEMORY_BUDGET, check_memory, check_nonnegative, checked_count
from curvature._operators.linear_operator import from_flat_real
from curvature._operators.operator import Operator, as_symmetric
from curvature._solvers.derivatives import Pairs, differentiable_pairs
from curvature._solvers.flat import FlatProduct, run_flat

# A residual this many rounding units of ‖A‖ is what a product's own rounding leaves.
_ROUNDING_UNITS = 100
# The search aims below the tolerance, since its residuals are estimates.
_MARGIN = 0.5
# The chance that a random start is so nearly orthogonal to an eigenvector as to hide it.
_MISS_PROBABILITY = 1e-3
# Nineteen times in twenty, a unit vector has a smaller product than this with random signs.
_USUAL_SHARE = 2
# The default budget allows so many vectors of any size, as training itself holds a dozen or more.
_FEW_VECTORS = 64


class Eigenpairs(NamedTuple):
    """The outcome of `eigenpairs`. Each field is stacked on a leading axis, the most extreme first.

    Attributes:
        values: The eigenvalues, with repeated ones repeated.
        vectors: Orthonormal eigenvectors, as a pytree like the operator's vectors.
        residual_norms: ‖Av − λv‖, from fresh products. An eigenvalue lies this close to λ.
        converged: Whether the residual is within the tolerance, and the search has ruled out that
            a more extreme pair is missing. Where it is false, the pair is only an approximation.
    """

    values: Array
    vectors: PyTree
    residual_norms: Array
    converged: Array


def eigenpairs(
    operator: Operator | LinearMap,
    k: int = 1,
    *,
    key: Array,
    which: Literal["largest", "smallest"] = "largest",
    like: PyTree = None,
    rtol: ArrayLike | None = None,
    max_products: int = 1000,
    basis_size: int | None = None,
    memory_budget: int | None = None,
) -> Eigenpairs:
    """Return the k algebraically largest or smallest eigenvalues of a symmetric A, with vectors.

    Well separated eigenvalues take a few dozen products. The low end of a network's spectrum is
    crowded, and can take thousands: check `converged`. The search holds about 1.5·`basis_size` + k
    flat vectors.

    Values and vectors have derivatives of any order, in both modes. A value's first is vᵀ·dA·v,
    which at a repeated value is right wherever one exists, and else a subgradient. All others take
    a solve for each pair, and are NaN unless all pairs have converged. Where a repeated value
    leaves a vector without one, reverse mode raises and forward mode gives NaN.

    Args:
        operator: An `Operator`, or a function v ↦ Av.
        k: How many pairs.
        key: Draws the starting vectors.
        which: The end of the spectrum.
        like: For a function, a pytree shaped as its vectors.
        rtol: A pair has converged when ‖Av − λv‖ ≤ rtol·|λ| + 100ε·‖A‖, where ε is the rounding
            unit. The default is √ε. Half-precision models need about 0.03.
        max_products: The budget of the search. The residuals take k more products.
        basis_size: The most Lanczos vectors that are held, at least k + 2. The default is
            2k + 12. Fewer save memory and cost products.
        memory_budget: A search that needs more bytes is refused. The default is 4 GiB, or 64
            vectors if that is more.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> d = jnp.array([1.0, 5.0, -7.0, 5.0, 2.0])
        >>> pairs = curvature.eigenpairs(lambda v: d * v, k=3, key=jax.random.key(0), like=d)
        >>> print(pairs.values.round(3), pairs.converged.all())
        [5. 5. 2.] True
    """
    matrix = as_symmetric(operator, like)
    size, k = matrix.shape[0], checked_count("k", k)
    if k > size:
        raise ValueError(f"k is {k}, but the matrix has {size} rows. Ask for at most {size} pairs.")
    if which not in ("largest", "smallest"):
        raise ValueError(f'which is {which!r}. Pass "largest" or "smallest".')
    epsilon = trees.epsilon(matrix.like)
    rtol = epsilon**0.5 if rtol is None else rtol
    check_nonnegative("rtol", rtol)
    basis_size = 2 * k + 12 if basis_size is None else basis_size
    lanczos = _Lanczos(
        k=k,
        size=size,
        capacity=min(checked_count("basis_size", basis_size, minimum=min(k + 2, size)), size),
        max_products=checked_count("max_products", max_products, minimum=k),
        rtol=rtol,
        epsilon=epsilon,
        dtype=trees.scalar_dtype(matrix.like),
    )
    if memory_budget is None:
        memory_budget = max(MEMORY_BUDGET, _FEW_VECTORS * size * lanczos.dtype.itemsize)
    entries, remedy = (3 * lanczos.capacity // 2 + k) * size, "Lower k or basis_size"
    check_memory(f"eigenpairs(k={k})", entries, matrix.like, memory_budget, remedy)
    sign = 1 if which == "largest" else -1

    def algorithm(product: FlatProduct, key: Array) -> Eigenpairs:
        constant = lax.stop_gradient(product)
        search = lanczos.search(lambda vector: sign * constant(vector), key)

        def measure(row: Array) -> tuple[Array, Array, Array]:
            vector = search.basis[row] / trees.norm(search.basis[row])
            image = constant(vector)
            value = trees.dot(vector, image)
            return vector, value, trees.norm(image - value * vector)

        vectors, values, residuals = lax.map(measure, jnp.arange(k))
        tolerances = lanczos.tolerances(values, search.norm)
        is_accurate = jnp.cumsum(~(residuals <= tolerances)) == 0
        # Whatever copies are missing, they cannot displace the most extreme value.
        is_extreme = search.is_first_settled & (jnp.abs(values - values[0]) <= tolerances)
        converged = is_accurate & (search.is_complete | is_extreme)
        resolutions = residuals + lanczos.tolerances(jnp.zeros_like(values), search.norm)
        resolutions = jnp.where(converged.all(), resolutions, jnp.inf)
        found = Pairs(values, vectors, resolutions, search.norm, jnp.asarray(rtol, values.dtype))
        values, vectors = differentiable_pairs(sign, lanczos.max_products, product, found)
        vectors = lax.map(lambda vector: from_flat_real(vector, matrix.like), vectors)
        return Eigenpairs(values, vectors, residuals, converged)

    return run_flat(algorithm, matrix, key)


class _Search(NamedTuple):
    """An orthonormal basis V with AV = VT + next·couplingᵀ, and what it has shown so far.

    One Lanczos run sees one copy of each eigenvalue. So when k pairs have converged they are
    locked, and a new run starts at random in their complement. It either finds a copy that was
    missed, or rules one out: if a unit eigenvector of the eigenvalue `suspect` has the component c
    along the start, it has the components c·`growth` along V, so c ≤ 1/‖growth‖, while a random
    start has c ≈ 1/√n (van Dorsselaer, Hochstenbach and van der Vorst, 2000).

    An eigenvalue with m copies takes √m times the usual share of the start, and so has a small
    residual before a single eigenvalue just beyond it shows. `shares` measures that, and such a
    pair must converge further by the same factor.
    """

    basis: Array
    filled: Array
    projected: Array
    """T"""
    next: Array
    coupling: Array
    norm: Array
    """The largest ‖Av‖ so far."""
    products: Array
    locked: Array
    suspect: Array
    growth: Array
    next_growth: Array
    start_signs: Array
    """Where this run's start is positive, which stands for the start in less memory."""
    shares: Array
    """Vᵀ·signs, which is about ±1 along a simple eigenvector."""
    is_run_over: Array
    is_first_settled: Array
    is_complete: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Lanczos:
    k: int
    size: int
    capacity: int
    max_products: int
    rtol: ArrayLike
    epsilon: float
    dtype: jnp.dtype

    def tolerances(self, values: Array, norm: Array) -> Array:
        return self.rtol * jnp.abs(values) + _ROUNDING_UNITS * self.epsilon * norm

    def search(self, product: FlatProduct, key: Array) -> _Search:
        """Return a search whose first k basis vectors are the best found for the largest pairs."""

        def can_go_on(search: _Search) -> Array:
            is_sound = jnp.isfinite(search.norm)
            return is_sound & ~search.is_complete & (search.products < self.max_products)

        def can_extend(search: _Search) -> Array:
            return can_go_on(search) & ~search.is_run_over & (search.filled < self.capacity)

        def cycle(search: _Search) -> _Search:
            run_key = jax.random.fold_in(key, search.products)
            start, signs = lax.cond(
                search.is_run_over,
                lambda: self._start(search, run_key),
                lambda: (search.next, search.start_signs),
            )
            is_over = jnp.zeros_like(search.is_run_over)
            search = search._replace(next=start, start_signs=signs, is_run_over=is_over)
            search = lax.while_loop(can_extend, lambda s: self._extend(s, product), search)
            return self._restart(search)

        def zeros(*shape: int) -> Array:
            return jnp.zeros(shape, self.dtype)

        empty = _Search(
            basis=zeros(self.capacity, self.size),
            filled=jnp.int32(0),
            projected=zeros(self.capacity, self.capacity),
            next=zeros(self.size),
            coupling=zeros(self.capacity),
            norm=zeros(),
            products=jnp.int32(0),
            locked=zeros(self.k) - jnp.inf,
            suspect=zeros(),
            growth=zeros(self.capacity),
            next_growth=zeros(),
            start_signs=jnp.zeros(self.size, bool),
            shares=zeros(self.capacity),
            is_run_over=jnp.array(True),
            is_first_settled=jnp.array(False),
            is_complete=jnp.array(False),
        )
        return lax.while_loop(can_go_on, cycle, empty)

    def _start(self, search: _Search, key: Array) -> tuple[Array, Array]:
        noise = jax.random.normal(key, (self.size,), self.dtype)
        vector, _, length = _orthogonalize(noise, search.basis, search.filled)
        return vector / length, noise > 0

    def _extend(self, search: _Search, product: FlatProduct) -> _Search:
        """Add one vector to the basis, and judge the result."""
        row, vector = search.filled, search.next
        basis = lax.dynamic_update_index_in_dim(search.basis, vector, row, 0)
        image = product(vector)
        # Taking out the two large components first leaves one pass over the basis, not two.
        before = jnp.maximum(row - 1, 0)
        diagonal, beside = trees.dot(vector, image), search.coupling[before]
        image = image - diagonal * vector - beside * basis[before]
        image, column, length = _orthogonalize(image, basis, row + 1)
        column = column.at[row].add(diagonal).at[before].add(beside)
        norm = jnp.maximum(search.norm, jnp.hypot(trees.norm(column), length))
        is_invariant = length <= self.epsilon * norm
        divisor = jnp.where(is_invariant, jnp.inf, length)
        growth = search.growth.at[row].set(search.next_growth)
        search = search._replace(
            basis=basis,
            filled=row + 1,
            projected=search.projected.at[row].set(column).at[:, row].set(column),
            next=image / divisor,
            coupling=jnp.zeros_like(column).at[row].set(length),
            norm=norm,
            products=search.products + 1,
            growth=growth,
            next_growth=(search.suspect * growth[row] - trees.dot(column, growth)) / divisor,
            shares=search.shares.at[row].set(jnp.where(search.start_signs, vector, -vector).sum()),
        )
        return self._judge(search, is_invariant)

    def _judge(self, search: _Search, is_invariant: Array) -> _Search:
        values, rotation = self._ritz_pairs(search)
        values, residuals = values[: self.k], jnp.abs(contract(search.coupling, rotation))[: self.k]
        tolerances = self.tolerances(values, search.norm)
        shares = jnp.abs(contract(search.shares, rotation))[: self.k]
        targets = _MARGIN * tolerances / jnp.maximum(shares / _USUAL_SHARE, 1)
        is_accurate = residuals <= jnp.maximum(targets, self.epsilon * search.norm)
        is_settled = (search.filled >= self.k) & jnp.all(is_accurate)
        has_news = jnp.any(values > search.locked + tolerances)
        could_displace = values > values[-1] + tolerances
        growth = jnp.hypot(jnp.linalg.norm(search.growth), search.next_growth)
        is_ruled_out = is_invariant | (growth >= math.sqrt(self.size) / _MISS_PROBABILITY)
        is_complete = is_settled & (~jnp.any(could_displace) | (~has_news & is_ruled_out))
        return search._replace(
            is_run_over=is_invariant | (is_settled & has_news),
            is_first_settled=is_accurate[0],
            is_complete=is_complete | (search.filled == self.size),
        )

    def _restart(self, search: _Search) -> _Search:
        """Shrink the basis to its best Ritz vectors. After a finished run, lock the first k."""
        values, rotation = self._ritz_pairs(search)
        most = max(self.k, min((self.capacity + self.k) // 2, self.capacity - 1))
        is_over = search.is_run_over
        filled = jnp.minimum(search.filled, jnp.where(is_over, self.k, most)).astype(jnp.int32)
        is_kept = jnp.arange(self.capacity) < filled
        rotation = jnp.where(is_kept[None, :], rotation, 0)
        best = jnp.where(is_kept, values, -jnp.inf)[: self.k]
        could_displace = best > best[-1] + self.tolerances(best, search.norm)
        suspect = jnp.min(jnp.where(could_displace, best, best[0]))
        return search._replace(
            basis=search.basis.at[:most].set(contract(rotation[:, :most].T, search.basis)),
            filled=filled,
            projected=jnp.diag(jnp.where(is_kept, values, 0)),
            coupling=jnp.where(is_over, 0, contract(search.coupling, rotation)),
            locked=jnp.where(is_over, best, search.locked),
            suspect=jnp.where(is_over, suspect, search.suspect),
            growth=jnp.where(is_over, 0, contract(search.growth, rotation)),
            next_growth=jnp.where(is_over, 1, search.next_growth),
            shares=jnp.where(is_over, 0, contract(search.shares, rotation)),
        )

    def _ritz_pairs(self, search: _Search) -> tuple[Array, Array]:
        """Return the eigenpairs of T, largest first, with its unused rows sorted to the end."""
        bound = jnp.max(jnp.sum(jnp.abs(search.projected), axis=0))
        low = -jnp.where(bound > 0, 2 * bound, 1)
        unused = jnp.diag(jnp.where(jnp.arange(self.capacity) < search.filled, 0, low))
        values, vectors = jnp.linalg.eigh(search.projected + unused)
        return values[::-1], vectors[:, ::-1]


def _orthogonalize(vector: Array, basis: Array, filled: Array) -> tuple[Array, Array, Array]:
    """Return the part outside the first rows of the basis, the components inside, and its norm.

    A pass that removes much leaves its rounding behind, so it is repeated (Daniel, Gragg, Kaufman
    and Stewart, 1976). What survives no pass was in the span, and gets the norm zero.
    """
    is_filled = jnp.arange(len(basis)) < filled

    def project(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        vector, components, _, _, passes = carry
        found = jnp.where(is_filled, contract(basis, vector), 0)
        vector = vector - contract(found, basis)
        length = trees.norm(vector)
        return vector, components + found, length, trees.norm(found) > length / 100, passes + 1

    zero = jnp.zeros((), vector.dtype)
    nothing = jnp.zeros(len(basis), vector.dtype)
    start: tuple[Array, ...] = vector, nothing, zero, jnp.array(True), jnp.int32(0)
    vector, components, length, is_in_span, _ = lax.while_loop(
        lambda carry: carry[3] & (carry[4] < 4), project, start
    )
    return vector, components, jnp.where(is_in_span, 0, length)
