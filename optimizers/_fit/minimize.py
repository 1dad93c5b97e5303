"""Running an optimizer until it has converged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from curvature import Status
from curvature.extend import PyTree, trees, validation
from optimizers._damping.protocol import keep_in_range
from optimizers._state import HessianFreeState

_STALLED_STEPS = 2
# A stall that the undamped model does not confirm is λ's doing, so λ is cut by this factor.
_DAMPING_CUT = 1e-3
_NON_FINITE_STEPS = 3
# About what a well-conditioned least-squares fit takes at one CG iteration a step.
_QUICK_STEPS = 20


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
    first_loss: Array
    steps: Array
    stalled_steps: Array
    non_finite_steps: Array
    converged: Array
    damping_factor: Array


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

    After two steps that each moved the parameters by less than `rtol` of their norm and lowered the
    loss by less than `rtol` of itself, a step without damping is tried and thrown away. The fit has
    converged if that step is accepted and, before any shortening or learning rate, is as short or
    promises as little. The minimum is a local one.

    If CG runs out of iterations with a preconditioner that is not exact, that step can miss most of
    the decrease. It must then be of rounding size, or be lost in the loss's rounding after a quick
    fit that at least halved the loss. A slow or restarted fit can thus end in `MAX_ITERATIONS` at
    its minimum. Very flat directions can still hide below the rounding, so use float64 or an exact
    preconditioner for an ill-conditioned fit.

    >>> import jax.numpy as jnp
    >>> import optimizers
    >>> optimizer = optimizers.hessian_free(lambda x: x**2, lambda square: (square - 2) ** 2)
    >>> print(f"{optimizers.minimize(optimizer, jnp.array(1.0)).params:.4f}")
    1.4142

    Args:
        optimizer: `hessian_free` or `martens_hessian_free`, alone or inside optax's wrappers.
        params: The starting point.
        batch: The data, passed to every update.
        context: Passed to every update.
        max_steps: The budget.
        rtol: The default is the square root of the rounding unit: 1.5e-8 in float64.
    """
    params = validation.checked_params(params)
    max_steps = validation.checked_count("max_steps", max_steps)
    epsilon = trees.epsilon(params)
    tolerance = epsilon**0.5 if rtol is None else rtol
    validation.check_nonnegative("rtol", tolerance)

    def advance(carry: _Carry) -> _Carry:
        # Trials share the loop with steps, which keeps a second update out of the compiled code.
        is_trial = carry.stalled_steps >= _STALLED_STEPS
        before = _own_state(carry.state)
        least = keep_in_range(jnp.full_like(before.damping, jnp.finfo(before.damping.dtype).tiny))
        given = _with_damping(carry.state, jnp.where(is_trial, least, before.damping))
        updates, state = optimizer.update(
            None,
            given,
            carry.params,
            batch=batch,
            context=context,
            same_batch=True,
            _fit_damping_factor=carry.damping_factor,
        )
        info, last_step = _own_state(state).info, _own_state(state).last_step

        size = trees.norm(carry.params)
        short, little = tolerance * size, tolerance * jnp.abs(info.loss)
        stalls = (info.step_norm <= short) & (before.info.loss - info.loss <= little)
        margin = _margin(_own_state(state), carry, epsilon)
        is_final = info.step_norm < last_step.rate * jnp.maximum(margin * short, epsilon * size)
        is_final |= last_step.predicted_decrease <= margin * little
        is_non_finite = info.cg_status == Status.NON_FINITE
        after_step = carry._replace(
            params=optax.apply_updates(carry.params, updates),
            state=state,
            damping_factor=one,
            first_loss=jnp.where(carry.steps == 0, info.loss, carry.first_loss),
            steps=carry.steps + 1,
            stalled_steps=jnp.where(stalls & ~is_non_finite, carry.stalled_steps + 1, 0),
            non_finite_steps=jnp.where(is_non_finite, carry.non_finite_steps + 1, 0),
        )
        after_trial = carry._replace(
            damping_factor=_DAMPING_CUT * one,
            stalled_steps=jnp.int32(0),
            converged=info.accepted & is_final,
        )
        return trees.select(is_trial, after_trial, after_step)

    def goes_on(carry: _Carry) -> Array:
        is_open = ~carry.converged & (carry.non_finite_steps < _NON_FINITE_STEPS)
        return is_open & (carry.steps < max_steps)

    zero, state = jnp.int32(0), optimizer.init(params)
    no_loss = _own_state(state).info.loss
    one = jnp.ones_like(no_loss)
    start = _Carry(params, state, no_loss, zero, zero, zero, jnp.array(False), one)
    end = lax.while_loop(goes_on, advance, start)
    status = jnp.where(end.converged, Status.CONVERGED, Status.MAX_ITERATIONS)
    status = jnp.where(end.non_finite_steps > 0, Status.NON_FINITE, status)
    return FitResult(end.params, end.state, status.astype(jnp.int32), end.steps)


def _margin(after_trial: HessianFreeState, fit: _Carry, epsilon: float) -> Array:
    """Return the part of the tolerance that a trial may use.

    A solve that was cut short may find as little as 1/κ of what is left, and κ can be as large as
    1/ε. But a loss that is small beside the outputs drowns in their rounding long before that, so
    trials miss their promise. The only sign of a small κ is then that the fit was quick, and that
    it came from afar: one that starts in a crawl stalls at once.
    """
    trial = after_trial.info
    is_rough = (trial.cg_status == Status.MAX_ITERATIONS) & ~after_trial.last_step.was_exact
    came_far = fit.first_loss - trial.loss > jnp.abs(trial.loss)
    quickness = jnp.where(came_far, _QUICK_STEPS / fit.steps.astype(trial.loss.dtype), 0)
    if_drowned = jnp.clip(quickness**4, epsilon, 0.1)
    return jnp.where(is_rough, jnp.where(trial.reduction_ratio < 1 / 4, if_drowned, epsilon), 1)


def _is_ours(node: Any) -> bool:
    return isinstance(node, HessianFreeState)


def _with_damping(state: PyTree, damping: Array) -> PyTree:
    return jax.tree.map(
        lambda node: node._replace(damping=damping) if _is_ours(node) else node,
        state,
        is_leaf=_is_ours,
    )


def _own_state(state: PyTree) -> HessianFreeState:
    found = [node for node in jax.tree.leaves(state, is_leaf=_is_ours) if _is_ours(node)]
    if len(found) != 1:
        raise TypeError("optimizer must hold exactly one hessian_free or martens_hessian_free.")
    return found[0]
