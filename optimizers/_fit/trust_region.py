"""Levenberg-Marquardt's method on one flat vector: the steps of a fit, and its verdict."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from curvature import Status
from curvature.extend import PyTree, trees
from optimizers._fit.exits import WayOut, search_exits
from optimizers._fit.gauss_newton import DOUBLE
from optimizers._fit.local import Local
from optimizers._fit.loops import RUNNING, Minimum, Watch
from optimizers._fit.tries import Outcome, Step, try_steps
from optimizers._problems.bounds import Box

# docs/fitting.md says what each of these buys.
_FIRST_DAMPING = 1e-4
_FASTEST_FALL = 0.01
# Steps go on until the next would promise the square of rtol over this, or they stop shrinking.
_MARGIN, _SLOWEST_RATE = 16, 0.8
# A stall is a minimum only if no parameter alone promises this part of the cost.
_LEVEL = 1e-6
# Steps that stop shrinking while they still promise this part have been stopped by rounding.
_UNFINISHED = 1e-5
# A stall proves little where the cost has fewer than nine digits, and the model promises this part.
_COARSE, _HIDDEN = 1e-9, 1e-3


class _Carry(NamedTuple):
    point: Array
    # The largest size that each parameter has had, which only bounds need.
    peaks: Array | None
    damping: Array
    # Of the last step, as a part of the cost.
    promise: Array
    move: Array
    status: Array


def converge(
    expand: Callable[[Array], Local],
    start: Array,
    box: Box | None,
    rtol: Array,
    watch: Watch,
    as_params: Callable[[Array], PyTree],
    first_damping: float | None = None,
) -> Minimum:
    """Step until no step gains. `expand` gives the model about a point."""

    def advance(last: _Carry) -> tuple[_Carry, PyTree, Array]:
        local, point = expand(last.point), last.point
        is_held = jnp.zeros_like(point, bool) if box is None else box.holds(point, local.gradient)
        is_finite = jnp.isfinite(local.cost + local.rounding + local.noise)
        is_finite &= jnp.all(is_held | jnp.isfinite(local.gradient))
        is_open = is_finite & (last.status == RUNNING)
        enough = rtol**2 * local.stake + local.noise
        peaks = None if last.peaks is None else jnp.maximum(abs(point), last.peaks)
        room = None if box is None or peaks is None else box.room(point, peaks)
        step = try_steps(local, point, last.damping, is_held, box, room, enough, is_open)

        # Below the rounding of the cost the gradient still shows the way, while its promise falls.
        promise = step.promise / local.stake
        rate = promise / last.promise
        is_small = promise * jnp.minimum(rate, 1) <= (rtol / _MARGIN) ** 2
        # Rounding has no direction, so steps that keep theirs are creeping over a shoulder.
        move = step.point - point
        is_creeping = _are_aligned(move, last.move, local.scales)
        is_done = is_small | ~((rate < _SLOWEST_RATE) | is_creeping)
        has_ended = (step.outcome == Outcome.STALLED) | ((step.outcome == Outcome.FAINT) & is_done)
        way_out = search_exits(local, point, is_held, box, has_ended & is_open)
        verdict = _verdict(local, step, way_out, is_held, enough, is_small)
        status = jnp.where(has_ended & ~way_out.gains, verdict, RUNNING)
        status = jnp.where(is_finite & jnp.isfinite(step.cost), status, Status.NON_FINITE).astype(
            jnp.int32
        )

        factor = jnp.clip(1 - (2 * step.ratio - 1) ** 3, jnp.clip(step.reach, _FASTEST_FALL, 1), 2)
        point, cost, damping = trees.select(
            way_out.gains,
            (way_out.point, way_out.cost, first.damping),
            (step.point, step.cost, step.damping * factor),
        )
        return (
            _Carry(point, peaks, damping, promise, move, status),
            as_params(point),
            cost * local.unit * local.unit,
        )

    one = jnp.ones((), start.dtype)
    damping = (first_damping or _FIRST_DAMPING) * one
    peaks = None if box is None else abs(start)
    first = _Carry(start, peaks, damping, one, jnp.zeros_like(start), jnp.int32(RUNNING))
    return watch.run(advance, first, box, like=start)[0]


def _are_aligned(one: Array, other: Array, scales: Array) -> Array:
    one, other = one * scales, other * scales
    return jnp.sum((one - other) ** 2) < jnp.sum(one**2) / 4


def _verdict(
    local: Local, step: Step, way_out: WayOut, is_held: Array, enough: Array, is_small: Array
) -> Array:
    """Judge a point from which no step gains."""
    stake, epsilon = local.stake, trees.epsilon(step.point)
    slack = 100 * (local.rounding + enough)
    slopes = jnp.where(is_held | (local.gradient == 0), 0, local.gradient / local.scales)
    is_level = jnp.max(slopes**2) <= _LEVEL * stake + slack + 100 * local.doubt

    has_stalled_early = local.rounding > _COARSE * stake
    has_stalled_early &= step.best_promise > _HIDDEN * stake + 100 * (enough + local.doubt)
    is_unfinished = ~is_small & (step.promise > _UNFINISHED * stake + 4 * enough + local.doubt)
    is_hidden = jnp.where(step.outcome == Outcome.STALLED, has_stalled_early, is_unfinished)
    is_hidden |= step.blurred_promise > epsilon * stake / 8 + 4 * local.noise + local.doubt
    is_hidden |= ~local.is_resolved | (~way_out.is_resolved & (epsilon > DOUBLE))
    status = jnp.where(is_hidden, Status.PRECISION_LIMIT, Status.CONVERGED)
    return jnp.where(way_out.is_plateau | ~is_level, Status.STALLED, status)
