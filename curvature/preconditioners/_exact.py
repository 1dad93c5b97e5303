"""Exact inverses, for problems with few parameters or few outputs."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
from jax import Array

from curvature._core import trees
from curvature._core.expansion import ExpandedPart, Expansion
from curvature._core.linearize import LinearMap
from curvature._core.problem import Outputs
from curvature._core.split import Part
from curvature._core.trees import PyTree
from curvature._operators.linear_operator import MAX_DENSE_SIZE
from curvature._operators.matrices import GaussNewtonOperator
from curvature._operators.operator import Operator
from curvature.preconditioners._jacobian import jacobian_of, output_shapes, weigh
from curvature.preconditioners._protocol import Inverse, Stateless, on_vectors_of, shifts_of

# With this few parameters, a product for each is cheaper than compiling a Jacobian.
FEW_PARAMETERS = 32
MAX_JACOBIAN_ENTRIES = MAX_DENSE_SIZE**2
# The first iteration solves the system, and the others remove the factorization's rounding.
_ITERATIONS = 3

# A vector u like the outputs, given part by part. Like a part's loss, it is not yet averaged.
Cotangents = Callable[[ExpandedPart], Outputs]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OutputInverse(Inverse):
    solve_pulled: Callable[[Cotangents], PyTree]


def solve_pulled(inverse: Inverse, expansion: Expansion, cotangents: Cotangents) -> PyTree:
    """Return M⁻¹Jᵀu, for the inverse of an operator on real parameters.

    Woodbury's identity on the vector Jᵀu would lose as many digits as ‖G‖/λ has. CG can win them
    back, but a single solve cannot, so `OutputSpace` starts from u.
    """
    if isinstance(inverse, _OutputInverse):
        return inverse.solve_pulled(cotangents)
    return inverse(expansion.mean(lambda piece: piece.pull(cotangents(piece))))


@dataclasses.dataclass(frozen=True)
class ParameterSpace(Stateless):
    """M = JᵀHJ + λ itself, by Cholesky factorization.

    For p parameters and m outputs it takes about 2mp² + p³/3 operations and 2mp + 2p² numbers,
    where m counts one micro-batch. More than 16,384 parameters are refused.
    """

    def inverse(self, state: None, operator: Operator) -> Inverse:
        expansion = operator._expansion()
        problem = expansion.problem
        size = trees.size(problem.params)
        _refuse_if_large("ParameterSpace", size, "parameters", size)

        def matrix_of_part(piece: ExpandedPart) -> Array:
            _refuse_if_large("ParameterSpace", size, "parameters", trees.size(piece.outputs))
            jacobian = jacobian_of(expansion, piece)
            return jacobian.T @ weigh(expansion, piece, jacobian)

        if size <= FEW_PARAMETERS:
            matrix = Operator(expansion.product, like=problem.params).to_dense()
        else:
            matrix = expansion.sum(matrix_of_part)
        matrix += jnp.diag(_flat_shift(operator))
        # On a unit diagonal, rounding harms each parameter in proportion to its own scale.
        diagonal = jnp.diag(matrix)
        scales = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
        balanced = scales[:, None] * matrix * scales[None, :]
        factor = _cholesky_with_least_jitter(balanced, trees.epsilon(problem.params))
        return _inverse(operator, lambda r: scales * linalg.cho_solve((factor, True), scales * r))


@dataclasses.dataclass(frozen=True)
class OutputSpace(Stateless):
    """M = JᵀHJ + λ itself, inverted as (I − Jᵀ(HJJᵀ + λ)⁻¹HJ) / λ by Woodbury's identity.

    For p parameters and m outputs in the whole batch it takes at most 2m²p + 2m³/3 operations and
    2mp + 2m² numbers. More than 16,384 outputs, or 2²⁸ entries in J, are refused.
    """

    def inverse(self, state: None, operator: Operator) -> Inverse:
        expansion = operator._expansion()
        problem = expansion.problem
        rows = trees.size(output_shapes(problem)) * problem.split.devices
        _refuse_if_large("OutputSpace", rows, "outputs", trees.size(problem.params))
        # Scaling J's columns by the shift turns weight decay with a mask into one uniform λ.
        shifts = _flat_shift(operator)
        shift = shifts.max()
        # Far smaller shifts would drown the other columns in rounding, and are left to CG.
        shifts = jnp.maximum(shifts, trees.epsilon(problem.params) ** 0.3 * shift)
        scales = jnp.where(shifts > 0, jnp.sqrt(shift / shifts), 1)
        jacobian, kernel, project = _woodbury_terms(expansion, scales)

        # The identity subtracts nearly equal numbers, so λ must stay above the rounding of G.
        shift = jnp.maximum(shift, 16 * trees.epsilon(problem.params) * jnp.abs(jnp.trace(kernel)))
        shift = jnp.where(shift == 0, 1, shift)
        factors = linalg.lu_factor(kernel / shift + jnp.eye(len(kernel), dtype=kernel.dtype))

        def solve(residual: Array) -> Array:
            scaled = scales * residual / shift
            return scales * (scaled - linalg.lu_solve(factors, project(scaled) / shift) @ jacobian)

        def solve_from_outputs(cotangents: Cotangents) -> PyTree:
            # M⁻¹Jᵀ = Jᵀ(HJJᵀ + λ)⁻¹, which subtracts nothing and reads J once.
            flat = problem.split.concatenate(
                lambda part: trees.flatten(cotangents(expansion.expand(part)))
            )
            right_side = (flat / expansion.weight).astype(kernel.dtype) / shift
            solution = scales * (linalg.lu_solve(factors, right_side) @ jacobian)
            return trees.unflatten(solution, problem.params)

        return _OutputInverse(**vars(_inverse(operator, solve)), solve_pulled=solve_from_outputs)


def _woodbury_terms(expansion: Expansion, scales: Array) -> tuple[Array, Array, LinearMap]:
    """Return J with its columns scaled, HJJᵀ, and the map r ↦ HJr."""
    split = expansion.split
    if not split.is_divided:
        # With all of H at hand, it is applied to the symmetric JJᵀ, and HJ is never formed.
        piece = expansion.expand(split.whole())
        jacobian = jacobian_of(expansion, piece) * scales[None, :]
        kernel = weigh(expansion, piece, _times_own_transpose(jacobian))
        return jacobian, kernel, lambda r: weigh(expansion, piece, jacobian @ r[:, None])[:, 0]

    def both_jacobians(part: Part) -> tuple[Array, Array]:
        piece = expansion.expand(part)
        jacobian = jacobian_of(expansion, piece) * scales[None, :]
        return jacobian, weigh(expansion, piece, jacobian)

    jacobian, weighted = split.concatenate(both_jacobians)
    return jacobian, weighted @ jacobian.T, lambda r: weighted @ r


def _times_own_transpose(matrix: Array) -> Array:
    """Return MMᵀ from its lower blocks, since XLA makes no use of the symmetry."""
    strips = jnp.array_split(matrix, min(4, -(-len(matrix) // 128)))
    indices = range(len(strips))
    lower = {(i, j): strips[i] @ strips[j].T for i in indices for j in range(i + 1)}
    return jnp.block([[lower[i, j] if j <= i else lower[j, i].T for j in indices] for i in indices])


def _cholesky_with_least_jitter(matrix: Array, epsilon: float) -> Array:
    """Factor a matrix of unit diagonal that rounding may have made slightly indefinite."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        jitter, _ = carry
        return 16 * jitter, jnp.linalg.cholesky(matrix + jitter * identity)

    def has_failed(carry: tuple[Array, Array]) -> Array:
        jitter, factor = carry
        return ~trees.all_finite(factor) & (jitter < 16 * len(matrix))

    start = jnp.asarray(4 * epsilon, matrix.dtype), jnp.full_like(matrix, jnp.nan)
    return jax.lax.while_loop(has_failed, attempt, start)[1]


def _flat_shift(operator: Operator) -> Array:
    working = trees.to_real(operator.like)
    return trees.flatten(trees.add(trees.zeros_like(working), shifts_of(operator)))


def _inverse(operator: Operator, solve: LinearMap) -> Inverse:
    apply = on_vectors_of(operator, lambda r: trees.unflatten(solve(trees.flatten(r)), r))
    if isinstance(operator, GaussNewtonOperator):
        return Inverse(apply, iterations=_ITERATIONS, exact=True)
    return Inverse(apply)


def _refuse_if_large(name: str, size: int, what: str, other_size: int) -> None:
    if size > MAX_DENSE_SIZE or size * other_size > MAX_JACOBIAN_ENTRIES:
        raise ValueError(
            f"{name} is limited to {MAX_DENSE_SIZE:,} {what} and to {MAX_JACOBIAN_ENTRIES:,} "
            f"entries in a matrix, but this problem needs {size:,} × {other_size:,}. Use the "
            "Kronecker or Nystrom preconditioner."
        )
