"""The inverse of an operator, differentiated implicitly."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._core.precision import full_precision
from curvature._core.trees import PyTree
from curvature._core.validation import checked_like
from curvature._operators.operator import Operator, as_symmetric, loops_for
from curvature._solvers import units
from curvature._solvers.cg import Status, checked_preconditioner, conjugate_gradient
from curvature._solvers.direct import Direct, direct_solver
from curvature._solvers.holomorphic import holomorphic_inverse, may_be_holomorphic
from curvature._solvers.implicit import solve_implicitly
from curvature._solvers.stopping import Residual
from curvature.preconditioners._exact import held_jacobian, reading

# A solution that rounding moves by more than this fraction has fewer than two digits.
_MAX_CORRECTION = 0.01
# Forming this many rows takes about as many products as finding the units and iterating.
_MAX_FACTORED_SIZE = 64
# Few solves take fewer products than this, so a factorization that costs no more is made at once.
_FEW_PRODUCTS = 100
# Factors in single precision that need more iterations than this are not those of the matrix.
_FEW_ITERATIONS = 30
# Complex numbers, single precision and a single pass for each example each save about half.
_HOLOMORPHIC_GAIN = 8


def inverse(
    operator: Operator | LinearMap,
    *,
    like: PyTree = None,
    preconditioner: LinearMap | None = None,
    max_iterations: int = 1000,
    rtol: ArrayLike = 1e-5,
) -> Operator:
    """Return the operator b ↦ A⁻¹b for a positive definite A, such as `G.damped(1e-3)`.

    Each product is a solve by `conjugate_gradient`, judged in the units in which A has a diagonal
    near 1. Finding those takes 32 products. Without a preconditioner, exact factors serve as one
    for a matrix of up to 64 rows, and for a Gauss-Newton or Fisher matrix whose Jacobian and
    smaller side fit in 512 MiB. Where those would take long, CG first gets as long without them.

    A solve that fails is tried once more, with the diagonal as the preconditioner. If that fails
    too, or if rounding leaves fewer than two digits, the result is NaN: add damping, precondition,
    or use float64. A model's products run in full precision.

    Derivatives with respect to b, and to whatever A was built from, follow from
    d(A⁻¹b) = A⁻¹(db − dA·A⁻¹b): they cost one more solve, and keep none of the iterations. An
    operator over a `Dataset` cannot be differentiated.

    Args:
        operator: An `Operator`, or a function v ↦ Av.
        like: For a function, a pytree shaped as its vectors.
        preconditioner: A `Form` M ≈ A, or a positive definite function r ↦ M⁻¹r on pytrees.
        max_iterations: The budget of each run of CG.
        rtol: A solve has converged when ‖b − Ax‖ ≤ rtol·‖b‖, in those units.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> solve = lambda a: curvature.inverse(lambda v: a * v, like=1.0) @ jnp.array(1.0)
        >>> print(*jax.jit(jax.value_and_grad(solve))(2.0))  # 1/a and −1/a²
        0.5 -0.25
    """
    matrix = as_symmetric(operator, like)._in_full_precision()
    preconditioner = checked_preconditioner(preconditioner)
    rule = Residual(rtol=rtol, max_iterations=max_iterations)

    # A complex operator is symmetric only as a matrix on real and imaginary parts.
    def on_pairs(fn: LinearMap, name: str) -> LinearMap:
        like = matrix.like
        return lambda x: trees.to_real(checked_like(name, fn(trees.from_real(x, like)), like))

    product = on_pairs(matrix._apply, "operator(v)")
    precondition = preconditioner and on_pairs(preconditioner, "preconditioner(r)")

    is_small = matrix.shape[0] <= min(_MAX_FACTORED_SIZE, rule.max_iterations)
    direct = None if preconditioner or is_small else direct_solver(matrix)

    def limited(iterations: int) -> Residual:
        return dataclasses.replace(rule, max_iterations=min(iterations, rule.max_iterations))

    @full_precision()
    def by_factors(direct: Direct, b: PyTree) -> PyTree:
        jacobian = held_jacobian(matrix, direct.solver)
        dense = matrix if jacobian is None else reading(matrix, jacobian)
        exact = on_pairs(direct.solver.inverse(None, dense), "preconditioner(r)")
        return _solve(on_pairs(dense._apply, "operator(v)"), b, exact, rule)

    @full_precision()
    def as_holomorphic(b: PyTree) -> PyTree:
        diagonal, nearly_exact = holomorphic_inverse(matrix)
        return _solve(product, b, nearly_exact, limited(_FEW_ITERATIONS), 1, diagonal)

    def solve(b: PyTree) -> PyTree:
        if direct is None:
            with loops_for(matrix):
                return _solve(product, b, precondition, rule)
        ways: list[LinearMap] = [functools.partial(by_factors, direct)]
        cost = direct.products
        if may_be_holomorphic(matrix):
            ways, cost = [as_holomorphic, *ways], cost // _HOLOMORPHIC_GAIN
        if cost > _FEW_PRODUCTS:
            # CG gets the time of the factorization, so both take at most twice that of the better.
            ways.insert(0, lambda b: _solve(product, b, None, limited(cost), attempts=1))
        x = ways[0](b)
        for way in ways[1:]:
            x = lax.cond(trees.all_finite(x), lambda x, _: x, lambda _, b, way=way: way(b), x, b)
        return x

    def matvec(b: PyTree) -> PyTree:
        b = trees.to_real(b)
        pairs = solve(b) if matrix._is_streamed else solve_implicitly(product, b, solve)
        return trees.from_real(pairs, matrix.like)

    return Operator(matvec, like=matrix.like)._built_from(matrix)


class _Carry(NamedTuple):
    solution: PyTree
    is_refining: Array
    failures: Array
    is_solved: Array


def _prepare(
    product: LinearMap, b: PyTree, given: LinearMap | None, budget: int, diagonal: PyTree
) -> tuple[PyTree, PyTree, LinearMap]:
    """Return S, 1 for the rows that are zero, and the first preconditioner to try on SAS."""
    if given or trees.size(b) > min(_MAX_FACTORED_SIZE, budget):
        if diagonal is None:
            scales, is_empty = units.estimated_scales(product, b)
        else:
            scales, is_empty = units.from_sizes(diagonal)
        # New units scatter the cluster of eigenvalues that damping makes, so they are undone.
        undone = jax.tree.map(jnp.reciprocal, scales)
        undone = trees.scale(1 / trees.norm(undone), undone)
        return scales, is_empty, units.rescaled(given or (lambda r: r), undone)

    def column(index: Array) -> Array:
        one_hot = jnp.zeros_like(trees.flatten(b)).at[index].set(1)
        return trees.flatten(product(trees.unflatten(one_hot, b)))

    dense = lax.map(column, jnp.arange(trees.size(b)))
    scales, is_empty = units.from_sizes(jnp.diag(dense))
    factor = jnp.linalg.cholesky(scales[:, None] * dense * scales[None, :])
    # A pivot of rounding size would fill the null space with noise, which plain CG leaves empty.
    factor = jnp.where(jnp.diag(factor).min() ** 2 > 100 * trees.epsilon(b), factor, jnp.nan)

    def substitute(residual: PyTree) -> PyTree:
        return trees.unflatten(cho_solve((factor, True), trees.flatten(residual)), b)

    return trees.unflatten(scales, b), trees.unflatten(is_empty, b), substitute


def _solve(
    product: LinearMap,
    b: PyTree,
    given: LinearMap | None,
    rule: Residual,
    attempts: int = 2,
    diagonal: PyTree = None,
) -> PyTree:
    """Solve (SAS)y = Sb for x = Sy, and then once more for what a fresh product finds missing."""
    scales, is_empty, first_choice = _prepare(product, b, given, rule.max_iterations, diagonal)
    is_singular = trees.norm(trees.multiply(is_empty, b)) > 0
    scaled, b = units.rescaled(product, scales), trees.multiply(scales, b)
    target = jnp.maximum(rule.rtol, trees.epsilon(b)) * trees.norm(b)

    def improve(carry: _Carry) -> _Carry:
        residual = trees.subtract(b, scaled(carry.solution))
        missing = trees.norm(residual)
        result = conjugate_gradient(
            scaled,
            residual,
            preconditioner=lambda r: trees.select(carry.failures == 0, first_choice(r), r),
            max_iterations=rule.max_iterations,
            rtol=jnp.where(missing > target, target / missing, 1),
        )
        solution = trees.add(carry.solution, result.solution)
        allowed = jnp.maximum(rule.rtol, _MAX_CORRECTION) * trees.norm(solution)
        is_converged = result.status == Status.CONVERGED
        is_solved = is_converged & (trees.norm(result.solution) <= allowed)
        is_kept = is_solved | (is_converged & ~carry.is_refining)
        solution = trees.select(is_kept, solution, trees.zeros_like(b))
        return _Carry(solution, is_kept, carry.failures + (~is_kept).astype(jnp.int32), is_solved)

    no = jnp.zeros_like(target, bool)
    start = _Carry(trees.zeros_like(b), no, no.astype(jnp.int32), no)
    end = lax.while_loop(lambda c: ~c.is_solved & (c.failures < attempts), improve, start)
    solution = trees.multiply(scales, end.solution)
    is_right = end.is_solved & ~is_singular & trees.all_finite(solution)
    return trees.scale(jnp.where(is_right, 1, jnp.nan), solution)
