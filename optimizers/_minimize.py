"""Fits on a fixed batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from curvature import Status
from curvature import _trees as trees
from curvature._trees import PyTree
from curvature._validation import check_nonnegative, checked_count, checked_params
from optimizers._state import HessianFreeState

_SETTLED_STEPS = 2
# Beyond this multiple of the λ that last made progress, a step is short because λ is large.
_DAMPING_SLACK = 1e3
_NON_FINITE_STEPS = 3


class FitResult(NamedTuple):
    """The outcome of `minimize`.

    Attributes:
        params: The last parameters.
        state: The optimizer's last state.
        status: A `curvature.Status`: `CONVERGED`, `MAX_ITERATIONS` if `max_steps` ran out, or
            `NON_FINITE` if the loss or its derivatives are NaN or ∞ at `params`.
        steps: The number of updates.
    """

    params: PyTree
    state: PyTree
    status: Array
    steps: Array


class _Carry(NamedTuple):
    params: PyTree
    state: PyTree
    steps: Array
    settled_steps: Array
    non_finite_steps: Array
    productive_damping: Array


def minimize(
    optimizer: optax.GradientTransformationExtraArgs,
    params: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    max_steps: int = 1000,
    rtol: ArrayLike | None = None,
) -> FitResult:
    """Run a Hessian-free optimizer on one batch until it has converged, as one compiled loop.

    The fit has converged after two steps that each moved the parameters by less than `rtol` of
    their norm and lowered the loss by less than `rtol` of itself. A step does not count if it was
    refused, or was short only because of the damping or a learning rate of zero. The minimum is a
    local one.

    Args:
        optimizer: `hessian_free` or `martens_hessian_free`, alone or inside optax's wrappers.
        params: The starting point.
        batch: The data, passed to every update.
        context: Passed to every update.
        max_steps: The budget.
        rtol: The default is the square root of the rounding unit: 1.5e-8 in float64.
    """
    params = checked_params(params)
    max_steps = checked_count("max_steps", max_steps)
    tolerance = trees.epsilon(params) ** 0.5 if rtol is None else rtol
    check_nonnegative("rtol", tolerance)

    def advance(carry: _Carry) -> _Carry:
        updates, state = optimizer.update(
            None, carry.state, carry.params, batch=batch, context=context
        )
        before, after = _own_state(carry.state), _own_state(state)
        info = after.info
        is_short = info.step_norm <= tolerance * trees.norm(carry.params)
        decrease = before.info.loss - info.loss
        is_small = is_short & (decrease <= tolerance * jnp.abs(info.loss))
        # A step that λ holds back grows as λ falls.
        is_free = (
            (info.step_norm <= before.info.step_norm)
            & (before.damping <= _DAMPING_SLACK * carry.productive_damping)
            & (after.last_step.rate > 0)
        )
        settles = info.accepted & is_small & is_free
        progresses = info.accepted & ~is_small
        is_non_finite = info.cg_status == Status.NON_FINITE
        return _Carry(
            params=optax.apply_updates(carry.params, updates),
            state=state,
            steps=carry.steps + 1,
            settled_steps=jnp.where(progresses, 0, carry.settled_steps + settles.astype(jnp.int32)),
            non_finite_steps=jnp.where(is_non_finite, carry.non_finite_steps + 1, 0),
            productive_damping=jnp.where(
                progresses | (carry.steps == 0), after.damping, carry.productive_damping
            ),
        )

    def goes_on(carry: _Carry) -> Array:
        is_open = (carry.settled_steps < _SETTLED_STEPS) & (
            carry.non_finite_steps < _NON_FINITE_STEPS
        )
        return is_open & (carry.steps < max_steps)

    state, zero = optimizer.init(params), jnp.int32(0)
    start = _Carry(params, state, zero, zero, zero, _own_state(state).damping)
    end = lax.while_loop(goes_on, advance, start)
    status = jnp.where(end.settled_steps < _SETTLED_STEPS, Status.MAX_ITERATIONS, Status.CONVERGED)
    status = jnp.where(end.non_finite_steps > 0, Status.NON_FINITE, status)
    return FitResult(end.params, end.state, status.astype(jnp.int32), end.steps)


def _own_state(state: PyTree) -> HessianFreeState:
    def is_ours(node: Any) -> bool:
        return isinstance(node, HessianFreeState)

    found = [node for node in jax.tree.leaves(state, is_leaf=is_ours) if is_ours(node)]
    if len(found) != 1:
        raise TypeError("optimizer must hold exactly one hessian_free or martens_hessian_free.")
    return found[0]
