"""Exact inverses, for problems with few parameters or few outputs."""

import copy
import dataclasses
import functools

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
from jax import Array
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.expansion import ExpandedPart, Expansion, OfPart
from curvature._core.linearize import LinearMap
from curvature._core.split import Part
from curvature._core.trees import PyTree
from curvature._operators.linear_operator import MAX_DENSE_SIZE
from curvature._operators.matrices import GaussNewtonOperator
from curvature._operators.operator import Operator
from curvature._operators.root import RootOperator
from curvature.preconditioners._factoring import (
    cholesky_with_least_jitter,
    symmetric_product,
    with_unit_diagonal,
)
from curvature.preconditioners._from_outputs import OutputInverse
from curvature.preconditioners._jacobian import jacobian_of, weigh
from curvature.preconditioners._protocol import Inverse, Stateless, on_vectors_of
from curvature.preconditioners._whitening import OfRows, Rows, factor_rows, gram

# With this few parameters, a product for each is cheaper than compiling a Jacobian.
FEW_PARAMETERS = 32
MAX_JACOBIAN_ENTRIES = MAX_DENSE_SIZE**2
# The first iteration solves the system, and the others remove the factorization's rounding.
_ITERATIONS = 3
# After a solve, the default line search holds at most this many vectors to bend its path.
BENDING_VECTORS = 34


@dataclasses.dataclass(frozen=True, kw_only=True)
class FactoredInverse(Inverse):
    # M = root·rootᵀ, on flat real vectors.
    root: Array


def held_jacobian(operator: Operator, chosen: object) -> Array | None:
    """Return J, if the chosen preconditioner forms all of it anyway."""
    is_exact = isinstance(chosen, ParameterSpace | OutputSpace)
    if not is_exact or type(operator) is not GaussNewtonOperator or not _has_jacobian(operator):
        return None
    expansion = operator._expansion()
    split, parameters = expansion.split, trees.size(expansion.problem.params)
    outputs = trees.size(expansion.output_shapes)
    if isinstance(chosen, ParameterSpace):
        is_refused = not can_factor(parameters, outputs)
    else:
        is_refused = not can_factor(outputs * split.devices, parameters)
    if is_refused or split.microbatch_size:
        return None
    return jacobian_of(expansion, expansion.expand(split.whole()))


def reading(operator: Operator, jacobian: Array) -> Operator:
    """Return the operator with passes that read its J.

    They are faster than passes through the model, and each pass is one more copy of it to compile.
    """
    assert isinstance(operator, GaussNewtonOperator)
    dense = copy.copy(operator)
    dense._hold(operator._expansion().reading(jacobian))
    return dense


@dataclasses.dataclass(frozen=True)
class ParameterSpace(Stateless):
    """M = JᵀHJ + λ itself, by Cholesky factorization.

    For p parameters and m outputs it takes about mp² + p³/3 operations and 2mp + 2p² numbers,
    where m counts one micro-batch. More than 16,384 parameters are refused. Multiples and sums of
    operators are inverted whole, at p products for a term that has no model.

    If p > 32 and M is singular to rounding, a second factorization against J itself wins back the
    digits, so that they are lost as κ(J) and not as κ(J)². That takes twice the work again, and
    mp + 2p² more numbers. From 384 parameters on, and without micro-batches, shrinking J's 96
    strongest directions beforehand mostly spares it, for about 400mp operations.
    """

    def inverse(self, state: None, operator: Operator) -> Inverse:
        params = operator._expansion().problem.params
        _refuse_if_large("ParameterSpace", trees.size(params), "parameters", trees.size(params))
        factors, terms = zip(*operator._summands(), strict=True)
        shifts, rows = operator._flat_shift(), list(map(_rows_of, terms))

        def total(fn: OfRows) -> Array:
            return functools.reduce(jnp.add, map(trees.scale, factors, (r(fn) for r in rows if r)))

        is_signed = _has_negative((factors, operator.shift))
        if all(rows) and not is_signed:
            expansions = (term._expansion() for term in terms if term._has_model)
            is_held = not any(expansion.split.microbatch_size for expansion in expansions)
            solve, root = factor_rows(total, shifts, trees.epsilon(params), is_held)
            return FactoredInverse(**vars(_inverse(operator, solve)), root=root)

        grams = (r(gram) if r else _gram_by_products(t) for r, t in zip(rows, terms, strict=True))
        matrix = sum(map(trees.scale, factors, grams), jnp.diag(shifts))
        scales, balanced = with_unit_diagonal(matrix)
        if is_signed:
            # The caller may mean an indefinite matrix, which jitter would turn into another.
            lu = linalg.lu_factor(balanced)
            return _inverse(operator, lambda r: scales * linalg.lu_solve(lu, scales * r))
        root, _ = cholesky_with_least_jitter(balanced, trees.epsilon(params))
        inverse = _inverse(operator, lambda r: scales * linalg.cho_solve((root, True), scales * r))
        return FactoredInverse(**vars(inverse), root=root / scales[:, None])


def _has_jacobian(term: Operator) -> bool:
    return term._has_model and trees.size(trees.to_real(term.like)) > FEW_PARAMETERS


def _gram_by_products(term: Operator) -> Array:
    """Return the matrix without its shift, or its Gauss-Newton part if it has a model."""
    if not term._has_model:
        return Operator(term._unshifted_product, like=term.like).to_dense()
    expansion = term._expansion()
    return Operator(expansion.product, like=expansion.problem.params).to_dense()


def _rows_of(term: Operator) -> Rows | None:
    if isinstance(term, RootOperator):

        def of_root(fn: OfRows) -> Array:
            def value() -> Array:
                return fn(term.root.T, lambda columns: term.weight * columns, lambda tree: tree)

            return jax.lax.cond(
                term.weight > 0, value, lambda: jnp.zeros_like(jax.eval_shape(value))
            )

        return of_root
    if not _has_jacobian(term):
        return None
    expansion = term._expansion()
    split, size = expansion.split, trees.size(expansion.problem.params)

    def checked_jacobian(piece: ExpandedPart) -> Array:
        _refuse_if_large("ParameterSpace", size, "parameters", trees.size(piece.outputs))
        return jacobian_of(expansion, piece)

    held = None if split.microbatch_size else checked_jacobian(expansion.expand(split.whole()))

    def of_part(fn: OfRows, piece: ExpandedPart) -> Array:
        jacobian = checked_jacobian(piece) if held is None else held
        return fn(jacobian, functools.partial(weigh, expansion, piece), split.varying)

    return lambda fn: expansion.sum(functools.partial(of_part, fn))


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
        rows = sum(trees.size(e.output_shapes) * e.split.devices for _, e in terms)
        _refuse_if_large("OutputSpace", rows, "outputs", trees.size(problem.params))
        shift, scales = uniform_shift(operator)
        jacobian, kernel, project = _woodbury_terms(terms, scales)
        shift = above_rounding(shift, kernel, problem.params)
        factors = linalg.lu_factor(kernel / shift + jnp.eye(len(kernel), dtype=kernel.dtype))

        def solve(residual: Array) -> Array:
            scaled = scales * residual / shift
            in_outputs = linalg.lu_solve(factors, project(scales * scaled) / shift)
            return scales * (scaled - scales * trees.contract(in_outputs, jacobian))

        if len(terms) > 1:
            return _inverse(operator, solve)

        def solve_from_outputs(cotangents: OfPart) -> PyTree:
            # M⁻¹Jᵀ = Jᵀ(HJJᵀ + λ)⁻¹, which subtracts nothing and reads J once.
            flat = problem.split.concatenate(
                lambda part: trees.flatten(cotangents(expansion.expand(part)))
            )
            right_side = (flat / expansion.weight).astype(kernel.dtype) / shift
            solution = scales**2 * trees.contract(linalg.lu_solve(factors, right_side), jacobian)
            return trees.unflatten(solution, problem.params)

        return OutputInverse(**vars(_inverse(operator, solve)), solve_pulled=solve_from_outputs)


def uniform_shift(operator: Operator) -> tuple[Array, Array]:
    """Return one λ, and the scales of J's columns with which it stands for a shift by leaf."""
    shifts = operator._flat_shift()
    shift = shifts.max()
    # Far smaller shifts would drown the other columns in rounding, and are left to CG.
    shifts = jnp.maximum(shifts, trees.epsilon(operator.like) ** 0.3 * shift)
    return shift, jnp.where(shifts > 0, jnp.sqrt(shift / shifts), 1)


def above_rounding(shift: Array, kernel: Array, params: PyTree) -> Array:
    """Woodbury's identity subtracts nearly equal numbers, so λ must stay above G's rounding."""
    shift = jnp.maximum(shift, 16 * trees.epsilon(params) * jnp.abs(jnp.trace(kernel)))
    return jnp.where(shift == 0, 1, shift)


def _woodbury_terms(
    terms: list[tuple[ArrayLike, Expansion]], scales: Array
) -> tuple[Array, Array, LinearMap]:
    """Return J, HJS²Jᵀ for the scales S, and the map r ↦ HJr. A sum stacks its terms' J."""
    factor, expansion = terms[0]
    if len(terms) == 1 and not expansion.split.is_divided:
        # With all of H at hand, it is applied to the symmetric JJᵀ, and HJ is never formed.
        piece = expansion.expand(expansion.split.whole())
        jacobian = jacobian_of(expansion, piece)
        scaled = jacobian * scales[None, :]

        def times_hessian(columns: Array) -> Array:
            return trees.scale(factor, weigh(expansion, piece, columns))

        kernel = times_hessian(symmetric_product(scaled, scaled))
        return jacobian, kernel, lambda r: times_hessian(trees.contract(jacobian, r[:, None]))[:, 0]

    def both_jacobians(factor: ArrayLike, expansion: Expansion, part: Part) -> tuple[Array, Array]:
        piece = expansion.expand(part)
        jacobian = jacobian_of(expansion, piece)
        return jacobian, trees.scale(factor, weigh(expansion, piece, jacobian))

    blocks = [e.split.concatenate(functools.partial(both_jacobians, c, e)) for c, e in terms]
    jacobian, weighted = map(jnp.concatenate, zip(*blocks, strict=True))
    kernel = trees.contract(weighted, (jacobian * scales[None, :] ** 2).T)
    return jacobian, kernel, lambda r: trees.contract(weighted, r)


def _has_negative(scalars: PyTree) -> bool:
    """A traced number cannot be inspected, and is taken to be positive."""
    known = (x for x in jax.tree.leaves(scalars) if not isinstance(x, jax.core.Tracer))
    return any(float(x) < 0 for x in known)


def _inverse(operator: Operator, solve: LinearMap) -> Inverse:
    apply = on_vectors_of(operator, lambda r: trees.unflatten(solve(trees.flatten(r)), r))
    has_root = any(isinstance(term, RootOperator) for _, term in operator._summands())
    if isinstance(operator, GaussNewtonOperator) or has_root:
        return Inverse(apply, iterations=_ITERATIONS, exact=True)
    return Inverse(apply)


def can_factor(size: int, other_size: int) -> bool:
    return size <= MAX_DENSE_SIZE and size * other_size <= MAX_JACOBIAN_ENTRIES


def _refuse_if_large(name: str, size: int, what: str, other_size: int) -> None:
    if not can_factor(size, other_size):
        raise ValueError(
            f"{name} is limited to {MAX_DENSE_SIZE:,} {what} and to {MAX_JACOBIAN_ENTRIES:,} "
            f"entries in a matrix, but this problem needs {size:,} × {other_size:,}. Use the "
            "Kronecker, Nystrom or Sketch preconditioner."
        )
