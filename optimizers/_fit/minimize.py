"""Running an optimizer until it has converged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from curvature import Status
from curvature.extend import PyTree, compiled, trees, validation
from optimizers._damping.protocol import keep_in_range
from optimizers._fit.bounds import Bounds, Box, checked_box
from optimizers._fit.implicit import with_derivatives, without_derivatives
from optimizers._fit.units import Fit, Slope, begin
from optimizers._objective import as_update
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
            `NON_FINITE` if the loss or its derivatives are NaN or ∞ at `params`. That is also the
            status, with NaN parameters, of a start outside bounds that were traced.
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
    is_cornered: Array
    converged: Array


def minimize(
    optimizer: optax.GradientTransformationExtraArgs,
    params: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    bounds: Bounds | None = None,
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

    `params` can be differentiated in either mode, with respect to the batch, the bounds and all
    that the functions close over, by the implicit function theorem with the full Hessian. The
    derivatives are NaN unless the fit has converged. The state counts as a constant.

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
        bounds: `(lower, upper)`, each None, a scalar or a prefix tree of `params`. Equal bounds fix
            a parameter. The model is never evaluated outside them.
        max_steps: The budget.
        rtol: The default is the square root of the rounding unit: 1.5e-8 in float64.
    """
    start = validation.checked_params(params)
    box, keywords = checked_box(bounds, params), {"batch": batch, "context": context}

    def fitted() -> FitResult:
        fit = converge(optimizer, start, box, max_steps, rtol, keywords)

        def gradient(point: PyTree) -> PyTree:
            query = _with_own(fit.state, Slope(_own(fit.state), point))
            _, answer = optimizer.update(None, query, as_update(point, start), **keywords)
            return _own(answer).gradient

        point = with_derivatives(trees.to_real(fit.params), gradient, box, fit.status)
        return fit._replace(params=as_update(point, start))

    return compiled(fitted)()


def converge(
    optimizer: optax.GradientTransformationExtraArgs,
    params: PyTree,
    box: Box | None,
    max_steps: int,
    rtol: ArrayLike | None,
    keywords: dict[str, Any],
) -> FitResult:
    """The loop of `minimize` and `least_squares`. Its result has no derivatives."""
    max_steps = validation.checked_count("max_steps", max_steps)
    epsilon = trees.epsilon(params)
    tolerance = epsilon**0.5 if rtol is None else rtol
    validation.check_nonnegative("rtol", tolerance)

    def moved(params: PyTree, updates: PyTree) -> PyTree:
        if box is None:
            return optax.apply_updates(params, updates)
        return as_update(box.moved(trees.to_real(params), trees.to_real(updates)), params)

    def advance(carry: _Carry) -> _Carry:
        # Trials and measurements share the loop with steps, which keeps a second update out of the
        # compiled code.
        is_trial, before = carry.stalled_steps >= _STALLED_STEPS, _own(carry.state)
        damping = before.state.damping
        least = keep_in_range(jnp.full_like(damping, jnp.finfo(damping.dtype).tiny))
        given = before.state._replace(damping=jnp.where(is_trial, least, damping))
        given = _with_own(carry.state, before._replace(state=given))
        updates, state = optimizer.update(None, given, carry.params, **keywords)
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
        # Where the curvature is singular at a minimum, an undamped step promises much for good. But
        # the loss is then level, and even a slight step overshoots.
        is_level = is_solved & (fit.tilt <= near * jnp.abs(info.loss))
        overshoots = info.accepted & (info.reduction_ratio < 0) & (fit.reach <= near)
        is_cornered = is_level & (gain <= little) & (overshoots | carry.is_cornered)
        after_step = carry._replace(
            params=moved(carry.params, updates),
            state=_with_own(state, fit._replace(measures=measures, damping_factor=one)),
            first_loss=jnp.where(carry.steps == 0, info.loss, carry.first_loss),
            least_loss=jnp.fmin(carry.least_loss, info.loss),
            steps=carry.steps + 1,
            stalled_steps=stalled_steps,
            non_finite_steps=jnp.where(is_non_finite, carry.non_finite_steps + 1, 0),
            is_cornered=is_cornered,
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
        converged = jnp.where(info.accepted, is_final, is_refusal_idle)
        converged |= carry.is_cornered & is_level & (fit.fall <= little + fit.units.noise)
        after_trial = carry._replace(
            params=trees.select(converged, _settled(carry.params, fit, near), carry.params),
            state=_with_own(carry.state, before._replace(damping_factor=_DAMPING_CUT * one)),
            stalled_steps=jnp.int32(0),
            converged=converged,
        )
        measured = before._replace(units=fit.units, measures=jnp.array(False))
        after_measuring = carry._replace(state=_with_own(carry.state, measured))
        after_update = trees.select(is_trial, after_trial, after_step)
        return trees.select(fit.measures, after_measuring, after_update)

    def goes_on(carry: _Carry) -> Array:
        is_open = ~carry.converged & (carry.non_finite_steps < _NON_FINITE_STEPS)
        return is_open & (carry.steps < max_steps)

    def run() -> FitResult:
        is_valid = jnp.array(True) if box is None else box.contains(trees.to_real(params))
        failures = jnp.int32(jnp.where(is_valid, 0, _NON_FINITE_STEPS))
        zero, no, own = jnp.int32(0), jnp.array(False), _with_own(state, begin(first, box))
        start = _Carry(params, own, 0 * one, jnp.inf * one, zero, zero, failures, no, no)
        end = lax.while_loop(goes_on, advance, start)
        status = jnp.where(end.converged, Status.CONVERGED, Status.MAX_ITERATIONS)
        status = jnp.where(end.non_finite_steps > 0, Status.NON_FINITE, status)
        return FitResult(
            params=jax.tree.map(lambda x: jnp.where(is_valid, x, jnp.nan), end.params),
            state=_with_own(end.state, _with_past(_own(end.state).state, past)),
            status=status.astype(jnp.int32),
            steps=end.steps,
        )

    state = optimizer.init(params)
    # A fit has no earlier batches, so their matrix is kept out of the loop.
    first, past = _with_past(_own(state), None), _own(state).last_step.past
    one = jnp.ones_like(first.damping)
    return without_derivatives(run)


def _with_past(state: HessianFreeState, past: PyTree) -> HessianFreeState:
    return state._replace(last_step=state.last_step._replace(past=past))


def _settled(params: PyTree, trial: Fit, near: Array) -> PyTree:
    """Put on its bound what a trial puts there from nearby. Shortened steps never get there."""
    if trial.box is None:
        return params
    point, step = trees.to_real(params), trial.state.last_step.memory
    target = trial.box.moved(point, step)

    def settled(x: Array, target: Array, is_on_bound: Array, peak: Array) -> Array:
        return jnp.where(is_on_bound & (abs(target - x) <= near * peak), target, x)

    point = jax.tree.map(settled, point, target, trial.box.touches(target), trial.peaks)
    return as_update(point, params)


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
    return isinstance(node, HessianFreeState | Fit | Slope)


def _with_own(state: PyTree, own: HessianFreeState | Fit | Slope) -> PyTree:
    return jax.tree.map(lambda node: own if _is_ours(node) else node, state, is_leaf=_is_ours)


def _own(state: PyTree) -> Any:
    found = [node for node in jax.tree.leaves(state, is_leaf=_is_ours) if _is_ours(node)]
    if len(found) != 1:
        raise TypeError("optimizer must hold exactly one hessian_free or martens_hessian_free.")
    return found[0]
