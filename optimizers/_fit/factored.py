"""The local model of a least-squares fit whose Jacobian is factored, and its direct solve."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from curvature import Operator, Status, StoppingRule
from curvature.extend import PyTree, trees
from optimizers._fit.residuals import Residuals, column_norms
from optimizers._fit.units import Fit, Units, power_of_two
from optimizers._model import LocalModel, length
from optimizers._steps.protocol import Proposal

# Outliers keep this part of their reweighted curvature. With none, steps from afar overshoot, and
# with all of it, convergence takes half as many steps again.
CURVATURE_FLOOR = 0.1
# A step is held to the radius only while it promises this part of the cost. So the radius cannot
# make a fit look finished.
_AT_STAKE = 0.01
# A parameter whose whole effect is below this part of the residual may be small by accident.
_SLIGHT = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class FactoredModel(LocalModel):
    """A model whose products need no pass through the data.

    Attributes:
        triangle: A square R, such that the curvature is RᵀR.
        radius: How far each parameter may move in one step.
        floor: The least √λ of each parameter.
        least: The step to the least of the damped model.
    """

    triangle: Array
    radius: Array
    floor: Array
    least: Array

    @property
    def _is_exact(self) -> bool:
        return True

    def _damped(self, damping: Array) -> Self:
        """Raise λ until the step is within the radius. A wild one may gain, yet lose the way."""

        def solve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            damping, _, _ = carry
            step = self._solve(damping)
            promise = -trees.dot(self.gradient, step)
            is_wild = jnp.any(abs(step) > self.radius) & (promise > _AT_STAKE * self.value)
            raised = jnp.maximum(4 * damping, promise / trees.dot(step, step) / 1000)
            is_wild &= raised > damping
            return jnp.where(is_wild, raised, damping), step, is_wild

        start = damping, self.least, jnp.array(True)
        damping, step, _ = lax.while_loop(lambda carry: carry[2], solve, start)
        return dataclasses.replace(super()._damped(damping), least=step)

    def _restricted(self, is_free: PyTree, step: PyTree, gradient: PyTree) -> Self:
        face = super()._restricted(is_free, step, gradient)
        face = dataclasses.replace(face, triangle=jnp.where(is_free[None, :], self.triangle, 0))
        return dataclasses.replace(face, least=face._solve(self.damping))

    def _solve(self, damping: Array) -> Array:
        """By QR of R over √λ·I, which does not square the condition number."""
        roots = jnp.maximum(jnp.sqrt(damping), self.floor)
        stacked = jnp.concatenate([self.triangle, jnp.diag(jnp.where(roots > 0, roots, 1))])
        return -cho_solve((jnp.linalg.qr(stacked, mode="r"), False), self.gradient)


@dataclasses.dataclass(frozen=True)
class DirectSolve:
    """The step rule of a factored model."""

    def propose(self, model: LocalModel, memory: PyTree, stopping_rule: StoppingRule) -> Proposal:
        assert isinstance(model, FactoredModel)
        return Proposal(
            step=model.least,
            curvature=-trees.dot(model.gradient, model.least),
            memory=model.least,
            cg_iterations=jnp.int32(0),
            cg_status=jnp.int32(Status.CONVERGED),
        )


def factored_model(residuals: Residuals, point: Array, fit: Fit) -> tuple[FactoredModel, Units]:
    """Return the model in units that are measured anew, and those units."""
    cost, gradient, triangle = residuals.factored(point, CURVATURE_FLOOR)
    columns, size = column_norms(triangle), jnp.sqrt(2 * cost)
    blur = residuals.blur(triangle, point)
    peaks = jnp.maximum(abs(point), fit.peaks)
    units = _relative_units(columns, peaks, size, (blur / 2) ** 2)
    scales = units.of_params
    # A column that depends on the others adds nothing but rounding, which would steer the step.
    is_dependent = abs(jnp.diag(triangle)) <= residuals.rank_tolerance * columns
    floor = jnp.where(is_dependent, residuals.epsilon**0.25, residuals.epsilon) * columns * scales
    if fit.box is not None:
        triangle = jnp.where(fit.box.holds(point, gradient)[None, :], 0, triangle)
    triangle, gradient = triangle * scales[None, :], gradient * scales
    operator = Operator(lambda v: trees.contract(trees.contract(triangle, v), triangle), like=point)
    model = FactoredModel(
        params=point / scales,
        value=cost,
        gradient=gradient,
        operator=operator,
        triangle=triangle,
        radius=jnp.where(peaks > 0, jnp.maximum(peaks / scales, units.typical / 2), jnp.inf),
        floor=floor,
        least=jnp.zeros_like(point),
        damping=jnp.zeros_like(cost),
        inverse=None,
        value_at=lambda step: residuals.cost(point + step * scales),
        _like=point,
        _loss=cost,
        _loss_gradient_norm=length(gradient),
        # The errors of the residuals are independent, so their effects on the cost mostly cancel.
        _rounding=8 * residuals.epsilon * cost + 4 * size * blur / residuals.rows**0.5,
        _rounding_cost=lambda step: jnp.zeros_like(cost),
        _operator_anew=lambda: operator,
        _checksum=lambda: jnp.int32(0),
    )
    return model, units


def _relative_units(columns: Array, peaks: Array, size: Array, noise: Array) -> Units:
    """Measure each parameter by its own size, scaled so that the longest column of J is near 1.

    Marquardt's units, the reciprocals of the columns, would let a parameter that hardly matters
    run off to where it does not matter at all.
    """
    # Only the caller's own unit can tell whether a slight effect is an accident.
    units = jnp.maximum(peaks, jnp.fmin(1, _SLIGHT * size / columns))
    effect = jnp.max(jnp.where(peaks > 0, units * columns, 0))
    # A zero has no size, so it gets the effect of the others.
    like_others = jnp.where(effect > 0, jnp.minimum(effect, size), size) / columns
    units = jnp.where(peaks > 0, units, like_others)
    effect = jnp.where(effect > 0, effect, size)
    units = jnp.where(jnp.isfinite(units / effect) & (units > 0), units / effect, 1)
    return Units(power_of_two(units), jnp.where(effect > 0, effect, 1), noise)
