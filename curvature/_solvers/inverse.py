"""The inverse of an operator, differentiated implicitly."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._core.trees import PyTree
from curvature._operators.operator import Operator, as_symmetric
from curvature._solvers.cg import Status, conjugate_gradient
from curvature._solvers.stopping import Residual


def inverse(
    operator: Operator | LinearMap,
    *,
    like: PyTree = None,
    preconditioner: LinearMap | None = None,
    max_iterations: int = 1000,
    rtol: ArrayLike = 1e-5,
) -> Operator:
    """Return the operator b ↦ A⁻¹b for a positive definite A, such as `G.damped(1e-3)`.

    Each product is a solve by `conjugate_gradient`. A solve that does not converge gives NaN;
    `conjugate_gradient` with the same arguments tells why. Derivatives with respect to b, and to
    whatever A was built from, follow from d(A⁻¹b) = A⁻¹(db − dA·A⁻¹b): they cost one more solve,
    and keep none of the iterations. An operator over a `Dataset` cannot be differentiated.

    Args:
        operator: An `Operator`, or a function v ↦ Av.
        like: For a function, a pytree shaped as its vectors.
        preconditioner: A positive definite function r ↦ M⁻¹r with M ≈ A, on pytrees.
        max_iterations: The budget of each solve.
        rtol: A solve has converged when ‖b − Ax‖ ≤ rtol·‖b‖.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> solve = lambda a: curvature.inverse(lambda v: a * v, like=1.0) @ jnp.array(1.0)
        >>> print(*jax.jit(jax.value_and_grad(solve))(2.0))  # 1/a and −1/a²
        0.5 -0.25
    """
    matrix = as_symmetric(operator, like)
    rule = Residual(rtol=rtol, max_iterations=max_iterations)

    def solve(b: PyTree) -> PyTree:
        result = conjugate_gradient(matrix, b, preconditioner=preconditioner, stopping_rule=rule)
        is_solved = result.status == Status.CONVERGED
        return jax.tree.map(lambda x: jnp.where(is_solved, x, jnp.nan), result.solution)

    # A complex operator is symmetric only as a matrix on real and imaginary parts.
    def on_pairs(fn: LinearMap) -> LinearMap:
        return lambda pairs: trees.to_real(fn(trees.from_real(pairs, matrix.like)))

    def solve_implicitly(b: PyTree) -> PyTree:
        pairs = jax.lax.custom_linear_solve(
            on_pairs(matrix._apply),
            trees.to_real(b),
            lambda _, right_side: on_pairs(solve)(right_side),
            symmetric=True,
        )
        return trees.from_real(pairs, matrix.like)

    matvec = solve if matrix._is_streamed else solve_implicitly
    return Operator(matvec, like=matrix.like)._built_from(matrix)
