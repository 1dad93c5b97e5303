"""The default step: a few CG iterations, then the best point in a small subspace."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature import Status, StoppingRule, conjugate_gradient
from curvature._core import trees
from curvature._core.trees import PyTree
from optimizers import _averaging as averaging
from optimizers._model import LocalModel, Proposal, length
from optimizers._state import Pace


@dataclasses.dataclass(frozen=True)
class Subspace:
    """Start CG at zero, then minimize the damped model over a few vectors.

    They are the CG iterate, CG's next search direction and the last step, which acts as momentum
    with a coefficient that needs no tuning. That costs two tangent passes. Along negative curvature
    the model has no minimum, so the curvature's absolute value is used.

    A budget of one iteration needs no product, only the tangent passes. Once steps do little for
    the next batch, the best step on one batch mostly fits its noise. The iteration is then made
    for an average of the gradients, in place of using the last step, and costs no pass at all.
    """

    def propose(self, model: LocalModel, memory: PyTree, stopping_rule: StoppingRule) -> Proposal:
        if stopping_rule.max_iterations == 1:
            return _iterate_once(model, memory)
        descent = trees.scale(-1, model.gradient)
        solve = conjugate_gradient(
            model.operator, descent, preconditioner=model.inverse, stopping_rule=stopping_rule
        )
        # Its length is arbitrary, and its square could leave the range of float32.
        direction = trees.scale(1 / trees.magnitude(solve.direction), solve.direction)
        vectors = [solve.solution, direction, memory]
        # Ax = b − r, so the iterate's row of the small matrix takes no pass.
        image = trees.subtract(descent, solve.residual)
        row = jnp.stack([trees.dot(image, vector) for vector in vectors])
        gram = model.operator.gram(vectors[1:])
        matrix = jnp.block([[row[None, :]], [row[1:, None], gram]])
        slopes = jnp.stack([trees.dot(model.gradient, vector) for vector in vectors])
        weights = _best_weights(model, slopes, matrix)
        step = trees.combine(weights, vectors)
        return Proposal(
            step=step,
            curvature=_quadratic_form(matrix, weights),
            memory=step,
            cg_iterations=solve.iterations,
            cg_status=solve.status,
            _memory_curvature=gram[1, 1],
        )


class _Choice(NamedTuple):
    """A step, as weights of M⁻¹g and of the last step."""

    weights: Array
    curvature: Array
    memory_curvature: Array
    pace: Pace


def _iterate_once(model: LocalModel, memory: PyTree) -> Proposal:
    """`memory` is the average gradient once noise dominates, and otherwise the last step."""
    gradient, average = averaging.blend(model, memory)
    uphill = model.inverse(gradient) if model.inverse else gradient
    vectors = [uphill, memory]
    alignment, slope = trees.dot(gradient, uphill), trees.dot(model.gradient, uphill)
    uphill_length, limit = length(uphill), averaging.longest_step(model)

    # The branches return only scalars: whatever else passes through is copied, and compiled twice.
    def follow_average() -> _Choice:
        multiple, pace = averaging.multiple_of_average(model, slope, uphill_length, limit)
        curvature = multiple**2 * pace.stiffness * alignment
        return _Choice(jnp.stack([-multiple, 0 * multiple]), curvature, jnp.nan * slope, pace)

    def use_last_step() -> _Choice:
        gram = model.operator.gram(vectors)
        weights = _best_weights(model, jnp.stack([slope, trees.dot(model.gradient, memory)]), gram)
        stiffness = jnp.where(gram[0, 0] == 0, 1, jnp.abs(gram[0, 0] / alignment))
        step_length = _quadratic_form(trees.inner_products(vectors, vectors), weights)
        excess = averaging.movement(jnp.sqrt(jnp.abs(step_length)), limit)
        weights *= averaging.early_cut(model, excess)
        return _Choice(weights, _quadratic_form(gram, weights), gram[1, 1], Pace(stiffness, excess))

    is_averaged = averaging.is_on(model._last.noisy_steps)
    weights, curvature, memory_curvature, pace = lax.cond(
        is_averaged, follow_average, use_last_step
    )
    step = trees.combine(weights, vectors)
    status = jnp.select(
        [~jnp.isfinite(alignment + curvature), alignment < 0, curvature < 0],
        [Status.NON_FINITE, Status.INDEFINITE_PRECONDITIONER, Status.NEGATIVE_CURVATURE],
        Status.MAX_ITERATIONS,
    )
    # With one iteration, λ shapes the step through the preconditioner.
    share = model.damping * uphill_length**2 / alignment
    return Proposal(
        step=step,
        curvature=curvature,
        memory=trees.select(is_averaged, average, step),
        cg_iterations=jnp.int32(1),
        cg_status=status.astype(jnp.int32),
        _memory_curvature=memory_curvature,
        _damping_share=share if model.inverse else None,
        _pace=pace,
        _is_averaged=is_averaged,
    )


def _best_weights(model: LocalModel, slopes: Array, matrix: Array) -> Array:
    """Minimize the model over a few vectors, leaving out those that are zero or dependent."""
    diagonal = jnp.abs(jnp.diag(matrix))
    scales = jnp.where(diagonal == 0, 0, lax.rsqrt(diagonal))
    values, axes = jnp.linalg.eigh(scales[:, None] * matrix * scales[None, :])
    is_independent = jnp.abs(values) > trees.epsilon(model.params) ** 0.5
    with jax.default_matmul_precision("highest"):
        lengths = jnp.where(is_independent, (scales * slopes) @ axes / jnp.abs(values), 0)
        return -scales * (axes @ lengths)


def _quadratic_form(matrix: Array, weights: Array) -> Array:
    return jnp.sum(weights[:, None] * matrix * weights[None, :])
