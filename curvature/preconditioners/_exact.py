"""Exact inverses, for problems with few parameters or few outputs."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
from jax import Array
from jax.typing import ArrayLike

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
    where m counts one micro-batch. More than 16,384 parameters are refused. Multiples and sums of
    operators are inverted whole, at p products for a term that has no model.
    """

    def inverse(self, state: None, operator: Operator) -> Inverse:
        params = operator._expansion().problem.params
        _refuse_if_large("ParameterSpace", trees.size(params), "parameters", trees.size(params))
        factors, terms = zip(*operator._summands(), strict=True)
        matrix = sum(map(trees.scale, factors, map(_matrix_of, terms)))
        matrix += jnp.diag(_flat_shift(operator))
        # On a unit diagonal, rounding harms each parameter in proportion to its own scale.
        diagonal = jnp.abs(jnp.diag(matrix))
        scales = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
        balanced = scales[:, None] * matrix * scales[None, :]
        if _has_negative((factors, operator.shift)):
            # The caller may mean an indefinite matrix, which jitter would turn into another.
            lu = linalg.lu_factor(balanced)
            return _inverse(operator, lambda r: scales * linalg.lu_solve(lu, scales * r))
        factor = _cholesky_with_least_jitter(balanced, trees.epsilon(params))
        return _inverse(operator, lambda r: scales * linalg.cho_solve((factor, True), scales * r))


def _matrix_of(term: Operator) -> Array:
    """Return the matrix without its shift, or its Gauss-Newton part if it has a model."""
    if not term._has_model:
        return Operator(term._unshifted_product, like=term.like).to_dense()
    expansion = term._expansion()
    size = trees.size(expansion.problem.params)
    if size <= FEW_PARAMETERS:
        return Operator(expansion.product, like=expansion.problem.params).to_dense()

    def matrix_of_part(piece: ExpandedPart) -> Array:
        _refuse_if_large("ParameterSpace", size, "parameters", trees.size(piece.outputs))
        jacobian = jacobian_of(expansion, piece)
        return trees.contract(jacobian.T, weigh(expansion, piece, jacobian))

    return expansion.sum(matrix_of_part)


@dataclasses.dataclass(frozen=True)
class OutputSpace(Stateless):
    """M = JᵀHJ + λ itself, inverted as (I − Jᵀ(HJJᵀ + λ)⁻¹HJ) / λ by Woodbury's identity.

    For p parameters and m outputs in the whole batch it takes at most 2m²p + 2m³/3 operations and
    2mp + 2m² numbers. More than 16,384 outputs, or 2²⁸ entries in J, are refused. In a sum of
    operators m counts the outputs of all terms. A term without a model, or a negative shift, has
    no such identity, and is left to `ParameterSpace`.
    """

    def inverse(self, state: None, operator: Operator) -> Inverse:
        summands = operator._summands()
        if _has_negative(operator.shift) or not all(term._has_model for _, term in summands):
            return ParameterSpace().inverse(None, operator)
        terms = [(factor, term._expansion()) for factor, term in summands]
        expansion = terms[0][1]
        problem = expansion.problem
        rows = sum(trees.size(output_shapes(e.problem)) * e.split.devices for _, e in terms)
        _refuse_if_large("OutputSpace", rows, "outputs", trees.size(problem.params))
        # Scaling J's columns by the shift turns weight decay with a mask into one uniform λ.
        shifts = _flat_shift(operator)
        shift = shifts.max()
        # Far smaller shifts would drown the other columns in rounding, and are left to CG.
        shifts = jnp.maximum(shifts, trees.epsilon(problem.params) ** 0.3 * shift)
        scales = jnp.where(shifts > 0, jnp.sqrt(shift / shifts), 1)
        jacobian, kernel, project = _woodbury_terms(terms, scales)

        # The identity subtracts nearly equal numbers, so λ must stay above the rounding of G.
        shift = jnp.maximum(shift, 16 * trees.epsilon(problem.params) * jnp.abs(jnp.trace(kernel)))
        shift = jnp.where(shift == 0, 1, shift)
        factors = linalg.lu_factor(kernel / shift + jnp.eye(len(kernel), dtype=kernel.dtype))

        def solve(residual: Array) -> Array:
            scaled = scales * residual / shift
            in_outputs = linalg.lu_solve(factors, project(scaled) / shift)
            return scales * (scaled - trees.contract(in_outputs, jacobian))

        if len(terms) > 1:
            return _inverse(operator, solve)

        def solve_from_outputs(cotangents: Cotangents) -> PyTree:
            # M⁻¹Jᵀ = Jᵀ(HJJᵀ + λ)⁻¹, which subtracts nothing and reads J once.
            flat = problem.split.concatenate(
                lambda part: trees.flatten(cotangents(expansion.expand(part)))
            )
            right_side = (flat / expansion.weight).astype(kernel.dtype) / shift
            solution = scales * trees.contract(linalg.lu_solve(factors, right_side), jacobian)
            return trees.unflatten(solution, problem.params)

        return _OutputInverse(**vars(_inverse(operator, solve)), solve_pulled=solve_from_outputs)


def _woodbury_terms(
    terms: list[tuple[ArrayLike, Expansion]], scales: Array
) -> tuple[Array, Array, LinearMap]:
    """Return J with its columns scaled, HJJᵀ, and the map r ↦ HJr. A sum stacks its terms' J."""
    factor, expansion = terms[0]
    if len(terms) == 1 and not expansion.split.is_divided:
        # With all of H at hand, it is applied to the symmetric JJᵀ, and HJ is never formed.
        piece = expansion.expand(expansion.split.whole())
        jacobian = jacobian_of(expansion, piece) * scales[None, :]

        def times_hessian(columns: Array) -> Array:
            return trees.scale(factor, weigh(expansion, piece, columns))

        kernel = times_hessian(_times_own_transpose(jacobian))
        return jacobian, kernel, lambda r: times_hessian(trees.contract(jacobian, r[:, None]))[:, 0]

    def both_jacobians(factor: ArrayLike, expansion: Expansion, part: Part) -> tuple[Array, Array]:
        piece = expansion.expand(part)
        jacobian = jacobian_of(expansion, piece) * scales[None, :]
        return jacobian, trees.scale(factor, weigh(expansion, piece, jacobian))

    blocks = [e.split.concatenate(functools.partial(both_jacobians, c, e)) for c, e in terms]
    jacobian, weighted = map(jnp.concatenate, zip(*blocks, strict=True))
    return jacobian, trees.contract(weighted, jacobian.T), lambda r: trees.contract(weighted, r)


def _times_own_transpose(matrix: Array) -> Array:
    """Return MMᵀ from its lower blocks, since XLA makes no use of the symmetry."""
    strips = jnp.array_split(matrix, min(4, -(-len(matrix) // 128)))
    indices = range(len(strips))
    lower = {(i, j): trees.contract(strips[i], strips[j].T) for i in indices for j in range(i + 1)}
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


def _has_negative(scalars: PyTree) -> bool:
    """A traced number cannot be inspected, and is taken to be positive."""
    known = (x for x in jax.tree.leaves(scalars) if not isinstance(x, jax.core.Tracer))
    return any(float(x) < 0 for x in known)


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
