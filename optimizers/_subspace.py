"""The default step: a few CG iterations, then the best point in a small subspace."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature import Status, StoppingRule, conjugate_gradient
from curvature import _trees as trees
from curvature._trees import PyTree
from optimizers._model import LocalModel, Proposal

# Averaging begins after this many noisy steps, and then sets in gradually. While the gradient
# changes faster than its noise, a stale one drives units into saturation.
_PATIENCE = 10
_RAMP_STEPS = 40
# `LocalModel.caution` chooses between the bold and the cautious end of the next three ranges.
# The weight of the past in the average.
_BOLD_AVERAGING, _CAUTIOUS_AVERAGING = 0.96, 0.9
# The weight of the newest gradient, on top of its place in the average. It keeps the stiff
# directions, which one step can settle, from ringing.
_BOLD_FRESHNESS, _CAUTIOUS_FRESHNESS = 0.03, 0.2
# The step, as a multiple of the best length for the average.
_BOLD_STRETCH, _CAUTIOUS_STRETCH = 1.5, 0.9
# A step of less than twice the best length for this batch still goes down on it.
_MAX_OVERSHOOT = 1.9


@dataclasses.dataclass(frozen=True)
class Subspace:
    """Start CG at zero, then minimize the damped model over a few vectors.

    They are the CG iterate, CG's next search direction and the last step, which acts as momentum
    with a coefficient that needs no tuning. That costs two tangent passes. Along negative curvature
    the model has no minimum, so the curvature's absolute value is used.

    A budget of one iteration needs no product, only the tangent passes. Once steps do little for
    the next batch, the best step on one batch mostly fits its noise. The iteration is then made
    for an average of the gradients, in place of using the last step, and costs one tangent pass.
    """

    def propose(self, model: LocalModel, memory: PyTree, stopping_rule: StoppingRule) -> Proposal:
        if stopping_rule.max_iterations == 1:
            return self._iterate_once(model, memory)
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
        return Proposal(step, curvature, step, solve.iterations, solve.status, gram[1, 1])

    def _iterate_once(self, model: LocalModel, memory: PyTree) -> Proposal:
        """`memory` is the average gradient once noise dominates, and otherwise the last step."""
        averaged_steps = (model.noisy_steps - _PATIENCE).astype(model.value.dtype)

        def between(bold: float, cautious: float) -> Array:
            return bold + model.caution * (cautious - bold)

        ramp = jnp.clip((averaged_steps - 1) / _RAMP_STEPS, 0, 1)
        past = ramp * between(_BOLD_AVERAGING, _CAUTIOUS_AVERAGING)
        freshness = between(_BOLD_FRESHNESS, _CAUTIOUS_FRESHNESS)
        stretch = between(_BOLD_STRETCH, _CAUTIOUS_STRETCH)
        lag = trees.subtract(memory, model.gradient)
        target = trees.add_scaled(model.gradient, (1 - freshness) * past, lag)
        uphill = model.inverse(target) if model.inverse else target
        alignment = trees.dot(target, uphill)

        def follow_average() -> tuple[PyTree, Array, PyTree, Array]:
            curvature = model.operator.gram([uphill])[0, 0]
            allowed = _MAX_OVERSHOOT * jnp.maximum(trees.dot(model.gradient, uphill), 0)
            length = jnp.minimum(stretch * alignment, allowed) / jnp.abs(curvature)
            length = jnp.where(curvature == 0, 0, length)
            average = trees.add_scaled(model.gradient, past, lag)
            return trees.scale(-length, uphill), length**2 * curvature, average, jnp.nan * length

        def use_last_step() -> tuple[PyTree, Array, PyTree, Array]:
            gram = model.operator.gram([uphill, memory])
            step, curvature = _best_combination(model, [uphill, memory], gram)
            return step, curvature, step, gram[1, 1]

        is_averaged = averaged_steps > 0
        step, curvature, kept, memory_curvature = lax.cond(
            is_averaged, follow_average, use_last_step
        )
        status = jnp.select(
            [~jnp.isfinite(alignment + curvature), curvature < 0, alignment < 0],
            [Status.NON_FINITE, Status.NEGATIVE_CURVATURE, Status.INDEFINITE_PRECONDITIONER],
            Status.MAX_ITERATIONS,
        )
        # With one iteration, λ shapes the step through the preconditioner.
        share = model.damping * trees.dot(uphill, uphill) / alignment
        return Proposal(
            step, curvature, kept, jnp.int32(1), status.astype(jnp.int32), memory_curvature,
            damping_share=share if model.inverse else None, is_averaged=is_averaged,
        )  # fmt: skip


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
