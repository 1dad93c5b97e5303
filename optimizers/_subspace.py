"""The default step: a few CG iterations, then the best point in a small subspace."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature import Status, StoppingRule, conjugate_gradient
from curvature import _trees as trees
from curvature._trees import PyTree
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
        step, curvature = _best_combination(model, vectors, matrix)
        return Proposal(
            step=step,
            curvature=curvature,
            memory=step,
            cg_iterations=solve.iterations,
            cg_status=solve.status,
            _memory_curvature=gram[1, 1],
        )


def _iterate_once(model: LocalModel, memory: PyTree) -> Proposal:
    """`memory` is the average gradient once noise dominates, and otherwise the last step."""
    gradient, average = averaging.blend(model, memory)
    uphill = model.inverse(gradient) if model.inverse else gradient
    alignment = trees.dot(gradient, uphill)

    def follow_average() -> tuple[PyTree, Array, PyTree, Array, Pace]:
        step, curvature, pace = averaging.step_against(model, uphill, alignment)
        return step, curvature, average, jnp.nan * curvature, pace

    def use_last_step() -> tuple[PyTree, Array, PyTree, Array, Pace]:
        gram = model.operator.gram([uphill, memory])
        step, curvature = _best_combination(model, [uphill, memory], gram)
        stiffness = jnp.where(gram[0, 0] == 0, 1, jnp.abs(gram[0, 0] / alignment))
        pace = Pace(stiffness, averaging.movement(model, length(step)))
        cut = averaging.early_cut(model, pace.movement)
        step = trees.scale(cut, step)
        return step, cut**2 * curvature, step, gram[1, 1], pace

    is_averaged = averaging.is_on(model._last.noisy_steps)
    step, curvature, kept, memory_curvature, pace = lax.cond(
        is_averaged, follow_average, use_last_step
    )
    status = jnp.select(
        [~jnp.isfinite(alignment + curvature), alignment < 0, curvature < 0],
        [Status.NON_FINITE, Status.INDEFINITE_PRECONDITIONER, Status.NEGATIVE_CURVATURE],
        Status.MAX_ITERATIONS,
    )
    # With one iteration, λ shapes the step through the preconditioner.
    share = model.damping * trees.dot(uphill, uphill) / alignment
    return Proposal(
        step=step,
        curvature=curvature,
        memory=kept,
        cg_iterations=jnp.int32(1),
        cg_status=status.astype(jnp.int32),
        _memory_curvature=memory_curvature,
        _damping_share=share if model.inverse else None,
        _pace=pace,
        _is_averaged=is_averaged,
    )


def _best_combination(
    model: LocalModel, vectors: list[PyTree], matrix: Array
) -> tuple[PyTree, Array]:
    """Return the model's minimum and its curvature, leaving out zero or dependent vectors."""
    slopes = jnp.stack([trees.dot(model.gradient, vector) for vector in vectors])
    diagonal = jnp.abs(jnp.diag(matrix))
    scales = jnp.where(diagonal == 0, 0, lax.rsqrt(diagonal))
    values, axes = jnp.linalg.eigh(scales[:, None] * matrix * scales[None, :])
    is_independent = jnp.abs(values) > trees.epsilon(model.params) ** 0.5
    with jax.default_matmul_precision("highest"):
        lengths = jnp.where(is_independent, (scales * slopes) @ axes / jnp.abs(values), 0)
        weights = -scales * (axes @ lengths)
        return trees.combine(weights, vectors), weights @ matrix @ weights
