"""A low-rank preconditioner, for problems a little too large for an exact one."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.basis import PRODUCTS_AT_ONCE, side_by_side
from curvature._core.probes import gaussian_like
from curvature._core.trees import PyTree
from curvature._core.validation import MEMORY_BUDGET, check_memory, checked_count
from curvature._operators.operator import Operator
from curvature.preconditioners._protocol import Inverse, Stateless, on_vectors_of, shifts_of

# Each product that runs beside others holds its own activations. That pays only for a model too
# small to keep the processor busy, so together their vectors have at most this many entries.
_ENTRIES_AT_ONCE = 2**21


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nystrom(Stateless):
    """Invert the top of the spectrum, found from a random sketch.

    With G ≈ UΛUᵀ of the given rank, M⁻¹ = U(Λ + λ)⁻¹Uᵀ + (I − UUᵀ) / (min Λ + λ), after Frangella,
    Tropp and Udell (2023). Building it costs `rank` products and holds about 3·`rank` copies of
    the parameters. It pays where the spectrum falls quickly, as in physics-informed networks.
    A rank that needs more than `memory_budget` bytes, by default 4 GiB, is refused.
    """

    rank: int = 128
    memory_budget: int = MEMORY_BUDGET

    def __post_init__(self) -> None:
        checked_count("rank", self.rank)

    def inverse(self, state: None, operator: Operator) -> Inverse:
        like = operator.like
        params = trees.to_real(like)
        rank = min(self.rank, trees.size(params))
        entries = 3 * rank * trees.size(params)
        check_memory(f"Nystrom(rank={rank})", entries, like, self.memory_budget, "Lower the rank")
        # Scaling each leaf by its shift turns weight decay with a mask into one uniform λ.
        shifts = shifts_of(operator)
        shift = jnp.max(trees.flatten(shifts))
        scales = jax.tree.map(lambda s: jnp.where(s > 0, jnp.sqrt(shift / s), 1), shifts)

        def rescale(vector: PyTree) -> PyTree:
            return jax.tree.map(trees.scale, scales, vector)

        def probe_and_product(key: Array) -> tuple[PyTree, PyTree]:
            probe = gaussian_like(key, params)
            product = operator._matvec(trees.from_real(rescale(probe), like))
            return probe, rescale(trees.to_real(product))

        # The implementation is named, so that a run does not depend on jax.config.
        keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), rank)
        at_once = _even_batch_size(rank, trees.size(params))
        probes, sketch = side_by_side(probe_and_product, keys, at_once)
        # With Y = GΩ the approximation is Y(ΩᵀY)⁺Yᵀ. Y is brought near 1 before it is squared.
        unit = trees.magnitude(sketch)
        sketch = trees.scale(1 / unit, sketch)
        root, _ = _whiten(sketch, sharding.automatic(_cross, probes, sketch))
        basis, values = _whiten(root, sharding.automatic(_cross, root, root))
        values = unit * values
        rest = jnp.maximum(values[0] + shift, 16 * trees.epsilon(params) * values[-1])
        rest = jnp.where(rest == 0, 1, rest)
        corrections = 1 / jnp.maximum(values + shift, rest) - 1 / rest

        def apply(residual: PyTree) -> PyTree:
            residual = rescale(residual)
            coefficients = corrections * jax.vmap(trees.dot, (0, None))(basis, residual)
            return rescale(trees.add_scaled(_mix(coefficients, basis), 1 / rest, residual))

        return Inverse(on_vectors_of(operator, apply), iterations=max(20, rank // 2))


def _even_batch_size(count: int, entries: int) -> int:
    """Return how many products to run side by side. A remainder would compile the model again."""
    sizes = range(2, PRODUCTS_AT_ONCE + 1)
    return max((n for n in sizes if count % n == 0 and n * entries <= _ENTRIES_AT_ONCE), default=1)


def _cross(lefts: PyTree, rights: PyTree) -> Array:
    """Return all inner products of two stacks of pytrees."""
    dtype = trees.scalar_dtype(lefts)

    def contract(left: Array, right: Array) -> Array:
        axes = list(range(1, left.ndim))
        return trees.contract(left, right, (axes, axes)).astype(dtype)

    return sum(jax.tree.leaves(jax.tree.map(contract, lefts, rights)), jnp.zeros((), dtype))


def _mix(coefficients: Array, stack: PyTree) -> PyTree:
    return jax.tree.map(lambda x: trees.contract(coefficients.astype(x.dtype), x), stack)


def _whiten(stack: PyTree, matrix: Array) -> tuple[PyTree, Array]:
    """Mix a stack by the pseudo-inverse root of a matrix, and return the eigenvalues, rising."""
    values, vectors = jnp.linalg.eigh(matrix)
    is_signal = values > len(values) * trees.epsilon(stack) * values[-1]
    weights = jnp.where(is_signal, lax.rsqrt(jnp.where(is_signal, values, 1)), 0)
    return _mix(weights[:, None] * vectors.T, stack), jnp.where(is_signal, values, 0)
