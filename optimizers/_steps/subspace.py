"""The default step: a few CG iterations, then the best point in a small subspace."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature import Status, StoppingRule
from curvature.extend import PyTree, further_directions, solve_gradient, trees, validation
from optimizers._model import LocalModel
from optimizers._steps.protocol import Proposal

# With a fixed momentum, steps add up to this multiple of the best one for a single batch.
_STRETCH = 1.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subspace:
    """Start CG at zero, then minimize the damped model over a few vectors.

    They are the CG iterate, CG's next search direction and the last step, which acts as momentum
    with a coefficient that needs no tuning. That costs two tangent passes. Along negative curvature
    the model has no minimum, so the curvature's absolute value is used.

    A budget of one iteration needs no product, only the tangent passes. With `Sketch`, a more
    strongly damped solution then takes the place of the next search direction.

    Attributes:
        momentum: A fixed weight for the last step, dropped where the step would go uphill. It
            averages many batches, which is slower unless their noise hides what is to be learned.
            It needs a budget of one iteration.
    """

    momentum: float | None = None

    def __post_init__(self) -> None:
        if self.momentum is not None:
            validation.check_fraction("momentum", self.momentum)

    def propose(self, model: LocalModel, memory: PyTree, stopping_rule: StoppingRule) -> Proposal:
        if stopping_rule.max_iterations == 1:
            return _iterate_once(model, memory, self.momentum)
        if self.momentum is not None:
            raise ValueError(
                f"momentum needs a budget of one CG iteration, not {stopping_rule.max_iterations}. "
                "Pass preconditioner=Kronecker(), or leave momentum out."
            )
        solve = model._solve(stopping_rule)
        # Its length is arbitrary, and its square could leave the range of float32.
        direction = trees.scale(1 / trees.magnitude(solve.direction), solve.direction)
        vectors = [solve.solution, direction, memory]
        # Ax = b − r, so the iterate's row of the small matrix takes no pass.
        image = trees.scale(-1, trees.add(model.gradient, solve.residual))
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


def _iterate_once(model: LocalModel, memory: PyTree, momentum: float | None) -> Proposal:
    uphill = solve_gradient(model.inverse, model.gradient) if model.inverse else model.gradient
    vectors = [uphill, memory]
    if momentum is None:
        vectors += further_directions(model.inverse, model.gradient)
    proposal = proposal_in_plane(best_in_plane(model, vectors, momentum), vectors)
    alignment = trees.dot(model.gradient, uphill)
    # With one iteration, λ shapes the step through the preconditioner.
    share = model.damping * trees.dot(uphill, uphill) / alignment
    return dataclasses.replace(
        proposal,
        cg_status=jnp.where(alignment < 0, Status.INDEFINITE_PRECONDITIONER, proposal.cg_status),
        _damping_share=share if model.inverse else None,
    )


class InPlane(NamedTuple):
    """A step, as weights of a direction, of the last step and of any further directions."""

    weights: Array
    curvature: Array
    memory_curvature: Array


def best_in_plane(
    model: LocalModel, vectors: list[PyTree], momentum: float | None = None
) -> InPlane:
    """Minimize the damped model over a direction, the last step and any others, at a pass each."""
    gram = model.operator.gram(vectors)
    slopes = jnp.stack([trees.dot(model.gradient, vector) for vector in vectors])
    if momentum is None:
        weights = _best_weights(model, slopes, gram)
    else:
        fresh = (1 - momentum) * _STRETCH * _best_weights(model, slopes[:1], gram[:1, :1])[0]
        goes_down = fresh * slopes[0] + momentum * slopes[1] < 0
        weights = jnp.stack([fresh, momentum * goes_down.astype(fresh.dtype)])
    return InPlane(weights, _quadratic_form(gram, weights), gram[1, 1])


def proposal_in_plane(choice: InPlane, vectors: list[PyTree]) -> Proposal:
    step = trees.combine(choice.weights, vectors)
    status = jnp.select(
        [~jnp.isfinite(choice.curvature), choice.curvature < 0],
        [Status.NON_FINITE, Status.NEGATIVE_CURVATURE],
        Status.MAX_ITERATIONS,
    )
    return Proposal(
        step=step,
        curvature=choice.curvature,
        memory=step,
        cg_iterations=jnp.int32(1),
        cg_status=status.astype(jnp.int32),
        _memory_curvature=choice.memory_curvature,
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
