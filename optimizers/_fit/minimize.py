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
from optimizers._fit.units import Fit, begin
from optimizers._state import HessianFreeState

_STALLED_STEPS = 2
# A stall that the undamped model does not confirm is λ's doing, so λ is cut by this factor.
_DAMPING_CUT = 1e-3
_NON_FINITE_STEPS = 3
# A model's outputs are taken to be off by up to four roundings, and the loss squares that.
_NOISE_MARGIN = 16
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
    least_loss: Array
    steps: Array
    stalled_steps: Array
    non_finite_steps: Array
    converged: Array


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
    loss by less than `rtol` of itself, or were lost in rounding, a step without damping is tried
    and thrown away. The fit has converged if that step promises as little, or is short and gains
    as little. The minimum is a local one.

    Each parameter is measured in a unit of its own, taken from its size and its effect on the
    outputs, so the units of the parameters, the data and the loss do not matter. The state's λ
    refers to those units. With more than 32 parameters, `init_damping` or a preconditioner that is
    not exact, only what lies beyond a factor of 1,000 is rescaled. Nothing is rescaled with weight
    decay, a fixed `init_damping`, half precision or a part of your own.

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
        # Trials and measurements share the loop with steps, which keeps a second update out of the
        # compiled code.
        is_trial, before = carry.stalled_steps >= _STALLED_STEPS, _own(carry.state)
        damping = before.state.damping
        least = keep_in_range(jnp.full_like(damping, jnp.finfo(damping.dtype).tiny))
        given = before.state._replace(damping=jnp.where(is_trial, least, damping))
        given = _with_own(carry.state, before._replace(state=given))
        updates, state = optimizer.update(None, given, carry.params, batch=batch, context=context)
        fit = _own(state)
        info, last = fit.state.info, fit.state.last_step
        little, margin = tolerance * jnp.abs(info.loss), _margin(fit.state, carry, epsilon)
        is_solved = margin == 1

        # Over a step this slight the model must hold, so only noise can keep it from a gain.
        near = jnp.sqrt(tolerance)
        is_noise = is_solved & (last.predicted_decrease <= _NOISE_MARGIN * fit.units.noise)
        gain = jnp.where(carry.steps == 0, 0, carry.least_loss - info.loss)
        stalls = ((fit.length <= tolerance) | is_noise) & (gain <= little)
        stalls |= is_solved & (fit.reach <= near) & (gain <= 0)
        is_non_finite = info.cg_status == Status.NON_FINITE
        stalled_steps = jnp.where(stalls & ~is_non_finite, carry.stalled_steps + 1, 0)
        # The fit may have left the scales at which it began.
        measures = is_non_finite | (stalled_steps >= _STALLED_STEPS)
        after_step = carry._replace(
            params=optax.apply_updates(carry.params, updates),
            state=_with_own(state, fit._replace(measures=measures, damping_factor=one)),
            first_loss=jnp.where(carry.steps == 0, info.loss, carry.first_loss),
            least_loss=jnp.fmin(carry.least_loss, info.loss),
            steps=carry.steps + 1,
            stalled_steps=stalled_steps,
            non_finite_steps=jnp.where(is_non_finite, carry.non_finite_steps + 1, 0),
        )

        is_short = fit.length < last.rate * jnp.maximum(margin * tolerance, epsilon)
        is_short = jnp.where(is_solved, (fit.reach < last.rate * near) | is_noise, is_short)
        promises_little = last.predicted_decrease <= margin * little
        is_final = promises_little | (
            is_short & (fit.fall <= last.rate * (little + fit.units.noise))
        )
        # Two evaluations of the loss at one point may be compiled to round differently, and the
        # line search may then refuse every step.
        is_refusal_idle = is_solved & ~is_non_finite & (promises_little | is_noise)
        after_trial = carry._replace(
            state=_with_own(carry.state, before._replace(damping_factor=_DAMPING_CUT * one)),
            stalled_steps=jnp.int32(0),
            converged=jnp.where(info.accepted, is_final, is_refusal_idle),
        )
        measured = before._replace(units=fit.units, measures=jnp.array(False))
        after_measuring = carry._replace(state=_with_own(carry.state, measured))
        after_update = trees.select(is_trial, after_trial, after_step)
        return trees.select(before.measures, after_measuring, after_update)

    def goes_on(carry: _Carry) -> Array:
        is_open = ~carry.converged & (carry.non_finite_steps < _NON_FINITE_STEPS)
        return is_open & (carry.steps < max_steps)

    zero, state = jnp.int32(0), optimizer.init(params)
    one = jnp.ones_like(_own(state).damping)
    state = _with_own(state, begin(_own(state)))
    start = _Carry(params, state, 0 * one, jnp.inf * one, zero, zero, zero, jnp.array(False))
    end = lax.while_loop(goes_on, advance, start)
    status = jnp.where(end.converged, Status.CONVERGED, Status.MAX_ITERATIONS)
    status = jnp.where(end.non_finite_steps > 0, Status.NON_FINITE, status)
    state = _with_own(end.state, _own(end.state).state)
    return FitResult(end.params, state, status.astype(jnp.int32), end.steps)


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
    return isinstance(node, HessianFreeState | Fit)


def _with_own(state: PyTree, own: HessianFreeState | Fit) -> PyTree:
    return jax.tree.map(lambda node: own if _is_ours(node) else node, state, is_leaf=_is_ours)


def _own(state: PyTree) -> Any:
    found = [node for node in jax.tree.leaves(state, is_leaf=_is_ours) if _is_ours(node)]
    if len(found) != 1:
        raise TypeError("optimizer must hold exactly one hessian_free or martens_hessian_free.")
    return found[0]
