"""A low-rank preconditioner, for problems a little too large for an exact one."""

import dataclasses

import jax
import jax.numpy as jnp

from curvature._core import trees
from curvature._core.basis import side_by_side
from curvature._core.trees import PyTree
from curvature._core.validation import MEMORY_BUDGET, checked_count
from curvature._operators.operator import Operator
from curvature._structured.low_rank import along_basis, nystrom, sketch_probes
from curvature.preconditioners._protocol import Inverse, Stateless, on_vectors_of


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
        # Scaling each leaf by its shift turns weight decay with a mask into one uniform λ.
        shifts = operator._working_shift()
        shift = jnp.max(trees.flatten(shifts))
        scales = jax.tree.map(lambda s: jnp.where(s > 0, jnp.sqrt(shift / s), 1), shifts)

        def rescale(vector: PyTree) -> PyTree:
            return jax.tree.map(trees.scale, scales, vector)

        def product(probe: PyTree) -> PyTree:
            return rescale(trees.to_real(operator._matvec(trees.from_real(rescale(probe), like))))

        # The implementation is named, so that a run does not depend on jax.config.
        key = jax.random.key(0, impl="threefry2x32")
        probes, at_once = sketch_probes("Nystrom", like, key, self.rank, self.memory_budget)
        basis, values = nystrom(probes, side_by_side(product, probes, at_once))
        rest = jnp.maximum(values[0] + shift, 16 * trees.epsilon(like) * values[-1])
        rest = jnp.where(rest == 0, 1, rest)
        corrections = 1 / jnp.maximum(values + shift, rest) - 1 / rest

        def apply(residual: PyTree) -> PyTree:
            return rescale(along_basis(basis, corrections, 1 / rest, rescale(residual)))

        return Inverse(on_vectors_of(operator, apply), iterations=max(20, len(values) // 2))
