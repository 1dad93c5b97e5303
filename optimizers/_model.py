"""What a step rule is given, and what it returns."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from curvature import Operator
from curvature._core import trees
from curvature._core.trees import PyTree
from curvature.preconditioners import Inverse
from optimizers._state import LastStep, Pace

_MAX_CHANGED_BATCHES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalModel:
    """The objective and its quadratic model q(s) = value + gradientᵀs + ½sᵀ·operator·s.

    The optimizer builds it for the step rule. All vectors are real and at least float32: a complex
    leaf has gained a last axis of length 2.

    Attributes:
        params: The parameters.
        value: The objective, with weight decay.
        gradient: Its gradient.
        operator: The curvature, with weight decay and damping.
        damping: λ.
        inverse: The preconditioner's approximate inverse of `operator`, or None.
        value_at: step ↦ the objective after that step, by one forward pass.
    """

    params: PyTree
    value: Array
    gradient: PyTree
    operator: Operator
    damping: Array
    inverse: Inverse | None
    value_at: Callable[[PyTree], Array]
    _loss: Array
    _loss_gradient_norm: Array
    _last: LastStep
    # step ↦ the first-order decrease that is lost when it is added to half-precision parameters
    _rounding_cost: Callable[[PyTree], Array]
    # The preconditioner's estimate of the mean eigenvalue without damping, if it has one.
    _mean_curvature: Array | None = None

    @property
    def _is_exact(self) -> bool:
        return self.inverse is not None and self.inverse.exact

    @property
    def _rounding(self) -> Array:
        """The largest change in the objective that rounding alone is taken to explain."""
        from_params = length(jax.tree.map(jnp.multiply, self.gradient, self.params))
        return 8 * trees.epsilon(self.params) * (jnp.abs(self.value) + from_params)

    @property
    def _changed_batches(self) -> Array:
        """Count the steps whose objective did not start where the last one ended.

        An agreement only halves the count, since two batches may agree by chance.
        """
        last = self._last
        tolerance = self._rounding + jnp.abs(last.predicted_decrease) / 100
        has_changed = (jnp.abs(self.value - last.objective) > tolerance) & (last.objective != 0)
        raised = jnp.minimum(last.changed_batches + 1, _MAX_CHANGED_BATCHES)
        return jnp.where(has_changed, raised, last.changed_batches // 2)

    def _predicted_decrease(self, step: PyTree, curvature: Array, rate: Array | float = 1) -> Array:
        """Return q(0) − q(rate·step) without damping, given the step's damped curvature."""
        undamped = curvature - self.damping * trees.dot(step, step)
        return -rate * trees.dot(self.gradient, step) - rate**2 * undamped / 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Proposal:
    """A step that a step rule has chosen.

    Attributes:
        step: The step, before the line search and the learning rate.
        curvature: stepᵀ·operator·step, damping included.
        memory: A vector like the parameters, which the rule gets back at the next step.
        cg_iterations: The number of CG iterations spent.
        cg_status: The `curvature.Status` with which they ended.
    """

    step: PyTree
    curvature: Array
    memory: PyTree
    cg_iterations: Array
    cg_status: Array
    # The last step's curvature on this batch, where that step is the memory; NaN if unknown.
    _memory_curvature: Array | None = None
    # Replaces λ‖step‖² / curvature as the damping's share.
    _damping_share: Array | None = None
    # None where the rule never averages.
    _pace: Pace | None = None
    # The step follows an average of gradients, and its curvature is an estimate.
    _is_averaged: Array | bool = False


def length(vector: PyTree) -> Array:
    """Return the norm. `trees.norm` has a wider range, but takes twice as long to compile."""
    return jnp.sqrt(trees.dot(vector, vector))
