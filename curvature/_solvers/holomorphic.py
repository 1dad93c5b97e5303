"""A cheap factorization of the Gauss-Newton matrix of a holomorphic model, such as a wave function.

Its real Jacobian holds every number twice, so the complex one takes half of the work, and single
precision halves that again. For another model or loss the result is only a poor preconditioner.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from curvature._core import sharding, trees
from curvature._core.linearize import LinearMap, linearize
from curvature._core.split import Part, map_examples
from curvature._core.trees import PyTree
from curvature._operators.matrices import GaussNewtonOperator
from curvature._operators.operator import Operator

# On a unit diagonal, this outweighs the rounding of single precision.
_JITTER = 1e-5
# Woodbury's identity reads J twice in each iteration, so the sides must differ by so much.
_LEAST_GAIN = 1.5


def may_be_holomorphic(operator: Operator) -> bool:
    """Tell whether all parameters are complex, and each example has a pair as its only output."""
    is_complex = all(map(trees.is_complex, jax.tree.leaves(operator.like)))
    if not (is_complex and isinstance(operator, GaussNewtonOperator)):
        return False
    expansion = operator._expansion()
    shapes = [output.shape for output in expansion.output_shapes]
    return shapes == [(expansion.split.size, 2)] and expansion.problem.has_own_rows()


def holomorphic_inverse(operator: Operator) -> tuple[PyTree, LinearMap]:
    """Return the diagonal and an approximate inverse, both on the working form."""
    like, rows = operator.like, _rows(operator)
    shift = operator._flat_shift()[::2]
    diagonal = jnp.sum(rows.real**2 + rows.imag**2, axis=0).astype(shift.dtype) + shift

    if rows.shape[1] <= _LEAST_GAIN * len(rows):
        solve = _solver(rows, shift)
    else:
        scaled = rows.conj() * lax.rsqrt(shift).astype(rows.dtype)[None, :]
        on_outputs = _solver(scaled.T, jnp.ones(len(rows), shift.dtype))

        def solve(b: Array) -> Array:
            wide, shifts = rows.astype(b.dtype), shift.astype(b.dtype)
            inner = on_outputs(trees.contract(wide, (b / shifts).conj()).conj())
            return (b - trees.contract(inner, wide)) / shifts

    def on_pairs(residual: PyTree) -> PyTree:
        flat = trees.flatten(trees.from_real(residual, like))
        return trees.to_real(trees.unflatten(solve(flat), like))

    return trees.unflatten(jnp.repeat(diagonal, 2), trees.to_real(like)), on_pairs


def _rows(operator: Operator) -> Array:
    """Return R, for which the matrix is RᵀR*: the weighted gradients of the outputs' real parts."""
    expansion = operator._expansion()
    problem, split = expansion.problem, expansion.split

    def gradient(example: PyTree) -> Array:
        model = linearize(lambda p: problem.forward(p, example), split.varying(problem.params))
        real_part = [jnp.zeros_like(model.value[0]).at[:, 0].set(1)]
        single = jax.tree.map(lambda x: x.astype(jnp.float32), model.pull_alone(real_part))
        return trees.flatten(trees.from_real(single, problem.like))

    def of_part(part: Part) -> Array:
        piece = expansion.expand(part)
        weights = piece.loss_hessian([jnp.ones_like(piece.outputs[0])])[0][:, :1] / expansion.weight
        return jnp.sqrt(weights).astype(jnp.complex64) * map_examples(gradient, part.batch)

    return sharding.replicated(split.concatenate(of_part))


def _solver(rows: Array, shift: Array) -> LinearMap:
    """Factor RᵀR* + shift, on a unit diagonal."""
    shift = shift.astype(jnp.float32)
    scales = lax.rsqrt(jnp.sum(rows.real**2 + rows.imag**2, axis=0) + shift)
    a, b = scales[None, :] * rows.real, scales[None, :] * rows.imag
    # One real product holds both parts, since the real one is symmetric and the other is skew.
    both = trees.contract(jnp.vstack([a, b]), jnp.vstack([a - b, a + b]), (0, 0)) / 2
    matrix = lax.complex(both + both.T + jnp.diag(scales**2 * shift + _JITTER), both - both.T)
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)

    def solve(vector: Array) -> Array:
        wide = scales.astype(vector.dtype)
        unit = trees.magnitude(wide * vector).astype(vector.dtype)
        solution = cho_solve((factor, True), (wide * vector / unit).astype(factor.dtype))
        return unit * wide * solution.astype(vector.dtype)

    return solve
