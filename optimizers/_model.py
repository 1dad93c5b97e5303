"""The objective near the parameters, as the parts of a step see it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from curvature import CGResult, Operator, StoppingRule, conjugate_gradient
from curvature.extend import ExpandedPart, Outputs, PyTree, trees
from curvature.preconditioners import Inverse


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalModel:
    """The objective and its quadratic model q(s) = value + gradientᵀs + ½sᵀ·operator·s.

    The optimizer builds it for the step rule and the line search. All vectors are real and at least
    float32: a complex leaf has gained a last axis of length 2.

    Attributes:
        params: The parameters.
        value: The objective, with weight decay.
        gradient: Its gradient.
        operator: The curvature, with weight decay, damping and any earlier batches.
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
    # The parameters as the caller gave them.
    _like: PyTree
    _loss: Array
    _loss_gradient_norm: Array
    # The largest change in the objective that rounding alone is taken to explain.
    _rounding: Array
    # step ↦ the first-order decrease that is lost when it is added to half-precision parameters
    _rounding_cost: Callable[[PyTree], Array]
    # Linearizes again, for a branch whose activations the other steps should not have to keep.
    _operator_anew: Callable[[], Operator]
    # step ↦ the objective after it, and how it has changed each part's outputs
    _arrive: Callable[[PyTree], tuple[Array, Callable[[ExpandedPart], Outputs]]]
    _checksum: Callable[[], Array]
    # The preconditioner's estimate of the mean eigenvalue without damping, if it has one.
    _mean_curvature: Array | None = None
    # The part of `operator` that stands for earlier batches, and how many it holds in all.
    _earlier: Operator | None = None
    _batches: Array | float = 1.0
    # Whether the loss judges the outputs with no target, so that they may hold no noise.
    _has_residuals: bool = False

    @property
    def _is_exact(self) -> bool:
        return self.inverse is not None and self.inverse.exact

    @property
    def _is_finite(self) -> Array:
        return jnp.isfinite(self.value + self._loss_gradient_norm)

    def _damped(self, damping: Array) -> Self:
        return dataclasses.replace(self, operator=self.operator.damped(damping), damping=damping)

    def _solve(self, stopping_rule: StoppingRule, **options: Any) -> CGResult:
        """Run conjugate gradient towards the model's minimum."""
        options |= {"preconditioner": self.inverse, "stopping_rule": stopping_rule}
        return conjugate_gradient(self.operator, trees.scale(-1, self.gradient), **options)

    def _predicted_decrease(self, step: PyTree, curvature: Array, rate: Array | float = 1) -> Array:
        """Return q(0) − q(rate·step) without damping, given the step's damped curvature."""
        undamped = curvature - self.damping * trees.dot(step, step)
        if self._earlier is not None:
            undamped -= trees.dot(step, self._earlier(step))
        return -rate * trees.dot(self.gradient, step) - rate**2 * undamped / 2


def as_update(step: PyTree, params: PyTree) -> PyTree:
    """Return a step in working form in the dtypes of the parameters."""
    return trees.cast_like(trees.from_real(step, params), params)


def after_change(fn: Callable[..., Any], change: Callable[[PyTree], PyTree]) -> Callable[..., Any]:
    """Return `fn`, with a change to its first argument."""

    def converted(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        return fn(change(params), *args, **kwargs)

    # Errors about a missing batch are worked out from the signature.
    return functools.update_wrapper(converted, fn, assigned=(), updated=())


def length(vector: PyTree) -> Array:
    """Return the norm. `trees.norm` has a wider range, but takes twice as long to compile."""
    return jnp.sqrt(trees.dot(vector, vector))
