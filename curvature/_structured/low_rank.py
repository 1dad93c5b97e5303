"""The top of the spectrum, from a random sketch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.basis import PRODUCTS_AT_ONCE, side_by_side
from curvature._core.closures import compiled
from curvature._core.probes import gaussian_like
from curvature._core.stacks import cross, mix
from curvature._core.trees import PyTree
from curvature._core.validation import MEMORY_BUDGET, check_memory, checked_count
from curvature._operators.operator import Operator, over_batches
from curvature._structured.form import Form, is_uniform, like_and_shift
from curvature._structured.rows import rows_form

# Each product that runs beside others holds its own activations. That pays only for a model too
# small to keep the processor busy, so together their vectors have at most this many entries.
_ENTRIES_AT_ONCE = 2**21


def low_rank(
    operator: Operator, *, key: Array, rank: int = 128, memory_budget: int = MEMORY_BUDGET
) -> Form:
    """Return the `Form` UΛUᵀ + damping·I, with Nyström's approximation of the given rank.

    It never exceeds the matrix, and equals it once `rank` reaches the matrix's own, except that
    eigenvalues below about `rank` rounding units of the largest are dropped. It costs `rank`
    products, in one pass over a `Dataset`, and holds `rank` copies of the parameters. Building it
    takes three times that, and is refused beyond `memory_budget` bytes. Without its damping the
    operator must be positive semidefinite; the form is NaN if the sketch shows that it is not.
    """
    like, shift = like_and_shift(operator)
    probes, at_once = sketch_probes("low_rank", like, key, rank, memory_budget)
    probes = _well_conditioned(probes)

    def sketch_of(term: Operator, probes: PyTree, _: ArrayLike) -> PyTree:
        products = term._map(term._unshifted_product, trees.from_real(probes, like), at_once)
        return trees.to_real(products)

    def factors(probes: PyTree, sketch: PyTree) -> tuple[PyTree, Array]:
        basis, values = nystrom(probes, sketch)
        core = jnp.linalg.eigvalsh(cross(probes, sketch))
        is_semidefinite = core[0] >= -(trees.own_epsilon(like) ** 0.5) * core[-1]
        return _orthonormal(basis, values), jnp.where(is_semidefinite, values, jnp.nan)

    sketch = over_batches(operator, sketch_of, trees.zeros_like(probes), probes)
    basis, values = compiled(factors, probes, sketch)(probes, sketch)
    return LowRankForm(like, _evened(shift), basis, values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, repr=False)
class LowRankForm(Form):
    """K = UΛUᵀ + shift. The vectors of U are stacked, and are zero where Λ is."""

    basis: PyTree
    values: Array

    def log_determinant(self) -> Array:
        count = float(self.shape[0] - len(self.values))
        return jnp.log(self.values + self._damping).sum() + count * jnp.log(self._rest)

    def trace(self) -> Array:
        return self.values.sum() + float(self.shape[0]) * self._damping

    def _product(self, vector: PyTree) -> PyTree:
        return along_basis(self.basis, self.values, 0, vector)

    def _whiten(self, vector: PyTree) -> PyTree:
        rest = lax.rsqrt(self._rest)
        return along_basis(self.basis, lax.rsqrt(self.values + self._damping) - rest, rest, vector)

    _whiten_transposed = _whiten

    def _determined(self) -> Array:
        return jnp.sum(self.values / (self.values + self._damping))

    def _shifted(self, shift: PyTree) -> Any:
        if is_uniform(shift):
            return super()._shifted(shift)
        rows = jnp.sqrt(self.values)[:, None] * jax.vmap(trees.flatten)(self.basis)
        return rows_form(self.like, rows)._shifted(trees.add(self.shift, shift))

    @property
    def _damping(self) -> Array:
        return self._shift_arrays()[0].astype(self.values.dtype)

    @property
    def _rest(self) -> Array:
        """The eigenvalue outside the basis. A full basis leaves none, and needs no damping."""
        return self._damping + (self.values[0] if len(self.values) == self.shape[0] else 0)


def sketch_probes(
    name: str, like: PyTree, key: Array, rank: int, memory_budget: int
) -> tuple[PyTree, int]:
    """Return a stack of random vectors in working form, and how many to multiply side by side."""
    params = trees.to_real(like)
    size = trees.size(params)
    rank = min(checked_count("rank", rank), size)
    check_memory(f"{name}(rank={rank})", 3 * rank * size, like, memory_budget, "Lower the rank")
    # A remainder would compile the model again.
    counts = range(2, PRODUCTS_AT_ONCE + 1)
    at_once = max((n for n in counts if rank % n == 0 and n * size <= _ENTRIES_AT_ONCE), default=1)
    keys = jax.random.split(key, rank)
    return side_by_side(lambda each: gaussian_like(each, params), keys, at_once), at_once


def nystrom(probes: PyTree, sketch: PyTree) -> tuple[PyTree, Array]:
    """Return the eigenvectors and the rising eigenvalues of Y(ΩᵀY)⁺Yᵀ, from Ω and Y = GΩ."""
    # Y is brought near 1 before it is squared.
    unit = trees.magnitude(sketch)
    sketch = trees.scale(1 / unit, sketch)
    root, _ = _by_inverse_root(sketch, cross(probes, sketch))
    basis, values = _by_inverse_root(root, cross(root, root))
    return basis, unit * values


def along_basis(basis: PyTree, weights: Array, rest: ArrayLike, vector: PyTree) -> PyTree:
    """Return (U diag(weights) Uᵀ + rest·I) v."""
    coefficients = weights * jax.vmap(trees.dot, (0, None))(basis, vector)
    return trees.add_scaled(mix(coefficients, basis), rest, vector)


def _well_conditioned(probes: PyTree) -> PyTree:
    """Orthonormalize probes that nearly fill their space, or rounding would lose some of it."""
    rank = len(jax.tree.leaves(probes)[0])
    # With four entries for each probe, the condition number of ΩᵀΩ is about 9 already.
    if trees.size(probes) > 4 * rank**2:
        return probes
    columns = jnp.linalg.qr(jax.vmap(trees.flatten, out_axes=1)(probes))[0]
    return jax.vmap(trees.unflatten, (1, 0))(columns, probes)


def _evened(shift: PyTree) -> PyTree:
    """Give all leaves the largest shift, since a vector of the basis spans them all."""
    largest = jnp.max(trees.flatten(jax.tree.map(jnp.asarray, shift)))
    return jax.tree.map(lambda _: largest, shift)


def _orthonormal(basis: PyTree, values: Array) -> PyTree:
    """Remove what rounding left of the strong vectors in the weak ones, as Gram-Schmidt would."""
    gram = cross(basis, basis) + jnp.diag(values == 0).astype(values.dtype)
    factor = jnp.linalg.cholesky(jnp.flip(gram))
    identity = jnp.eye(len(values), dtype=values.dtype)
    return mix(jnp.flip(solve_triangular(factor, identity, lower=True)), basis)


def _by_inverse_root(stack: PyTree, matrix: Array) -> tuple[PyTree, Array]:
    """Mix a stack by the pseudo-inverse root of a matrix, and return the eigenvalues, rising."""
    values, vectors = jnp.linalg.eigh(matrix)
    is_signal = values > len(values) * trees.epsilon(stack) * values[-1]
    weights = jnp.where(is_signal, lax.rsqrt(jnp.where(is_signal, values, 1)), 0)
    return mix(weights[:, None] * vectors.T, stack), jnp.where(is_signal, values, 0)
