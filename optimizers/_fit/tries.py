"""The dampings that one step of a fit tries."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from curvature.extend import trees
from optimizers._fit.bends import bent_step
from optimizers._fit.gauss_newton import DOUBLE
from optimizers._fit.local import Local
from optimizers._fit.loops import loop
from optimizers._problems.bounds import Box

# In `Local.lengths`. A longer step may gain, and yet land where its parameter no longer matters,
# or take a width through zero.
_RADIUS = 2
# A step is taken if it gains the first part of what was predicted, and bent below the second.
_LEAST_RATIO, _GOOD_RATIO = 0.01, 0.75
_MAX_GROWTH = 16
# Enough to raise λ through the range of float64.
_MAX_TRIES = 300


class Outcome(enum.IntEnum):
    TRYING = 0
    GAINED = 1
    FAINT = 2
    """Even the undamped step promises less than the cost can show."""
    STALLED = 3
    """No step gained, from the undamped one to one whose promise was faint."""


class Step(NamedTuple):
    """The last try.

    Attributes:
        outcome: An `Outcome`.
        point: Where the step ends.
        cost: The cost there.
        ratio: Of its gain to that which the model predicted.
        reach: Its length over the radius.
        damping: λ.
        promise: The model's gain if no further bound were in the way.
        blurred_promise: That of a step which only the floor of the solver's damping held back.
        best_promise: The largest such gain of any try.
        growth: By about how much the next refusal shortens the step.
        has_dropped: Whether λ has been zero.
        is_pinned: The parameters that this λ has driven into a bound.
        pins: Their steps.
        tries: How many there have been.
    """

    outcome: Array
    point: Array
    cost: Array
    ratio: Array
    reach: Array
    damping: Array
    promise: Array
    blurred_promise: Array
    best_promise: Array
    growth: Array
    has_dropped: Array
    is_pinned: Array
    pins: Array
    tries: Array


def try_steps(
    local: Local,
    point: Array,
    damping: Array,
    is_held: Array,
    box: Box | None,
    room: Box | None,
    enough: Array,
    is_open: Array,
) -> Step:
    """Raise λ until a step gains. One that promises too little is tried again without damping.

    A step that leaves the `room` within the bounds is solved again, with those entries pinned.
    """
    gradient = jnp.where(is_held, 0, local.gradient)

    def attempt(last: Step) -> Step:
        roots = jnp.sqrt(last.damping) * local.scales
        solve = local.system.factor(jnp.where(is_held | last.is_pinned, jnp.inf, roots))
        pushed = gradient if room is None else gradient + local.system.times(last.pins)
        free = -solve(pushed)
        step, slope = last.pins + free, -jnp.sum(pushed * free)
        # At the least of the damped model, the undamped one's gain needs no product.
        predicted = (slope + jnp.sum((roots * free) ** 2 - (gradient + pushed) * last.pins)) / 2
        promise = jnp.where(last.is_pinned.any(), last.promise, predicted)
        is_faint = abs(promise) <= local.rounding + enough
        is_final = is_faint & (last.damping == 0)

        allowed = step if room is None else jnp.clip(step, *room)
        is_cut = abs(allowed - step) > 0
        is_blocked = is_cut.any() & ~is_faint
        reach = jnp.max(jnp.where(step == 0, 0, abs(step) / local.lengths)) / _RADIUS
        is_tried = (reach <= 1) & ~is_blocked
        goal = jnp.where(is_faint, jnp.inf, local.cost - _GOOD_RATIO * predicted + local.rounding)
        end, cost = bent_step(local, point, step, solve, roots, box, goal, is_tried)

        gain = local.cost - cost
        is_harmless = is_tried & (gain >= -local.rounding)
        has_landed = False if box is None else (box.touches(end) & ~box.touches(point)).any()
        # The cost may be too coarse to show the last steps to a minimum of zero.
        is_unseen = (cost == 0) & (local.cost == 0) & (end != point).any()
        gains = (
            is_harmless
            & ~is_faint
            & (has_landed | is_unseen | (gain > _LEAST_RATIO * abs(predicted)))
        )
        has_stalled = (is_faint & last.has_dropped) | (last.tries >= _MAX_TRIES)
        outcome = jnp.where(has_stalled, Outcome.STALLED, Outcome.TRYING)
        # If less damping has failed, a gain as faint as the promise before it is the last.
        is_last = last.has_dropped & (gain <= 2 * enough) & ~(has_landed | is_unseen)
        gained = jnp.where(is_last, Outcome.STALLED, Outcome.GAINED)
        outcome = jnp.where(is_final, Outcome.FAINT, jnp.where(gains, gained, outcome))

        curvature = abs(slope) / jnp.sum((local.scales * free) ** 2)
        raised = _raised(
            last.damping, curvature, jnp.where(reach > 1, 1.25 * reach - 1, last.growth)
        )
        is_kept = is_blocked | (outcome != Outcome.TRYING)
        # The faint step that ends a stall is mostly rounding, and the first is better.
        moves = gains | (is_faint & is_harmless & ~last.has_dropped)
        is_blurred = jnp.array(False)
        if trees.epsilon(point) > DOUBLE:
            is_blurred = (last.damping == 0) & (
                jnp.sum(free * local.system.times(free)) < slope / 2
            )
        is_pinned = is_blocked & (last.is_pinned | is_cut)
        return Step(
            outcome=outcome.astype(jnp.int32),
            point=jnp.where(moves, end, last.point),
            cost=jnp.where(moves, cost, last.cost),
            ratio=jnp.where(predicted > local.rounding, gain / predicted, 1),
            reach=reach,
            damping=jnp.where(is_kept, last.damping, jnp.where(is_faint, 0, raised)),
            promise=promise,
            blurred_promise=jnp.where(is_blurred, promise, last.blurred_promise),
            best_promise=jnp.fmax(last.best_promise, promise),
            growth=jnp.where(is_tried, jnp.minimum(2 * last.growth, _MAX_GROWTH), last.growth),
            has_dropped=last.has_dropped | (last.damping == 0),
            is_pinned=is_pinned,
            pins=jnp.where(is_pinned, allowed, 0),
            tries=last.tries + 1,
        )

    zero, none = jnp.zeros_like(local.cost), jnp.int32(0)
    start = Step(
        *(
            none,
            point,
            local.cost,
            zero,
            zero,
            damping,
            zero,
            zero,
            zero,
            zero + 1,
            jnp.array(False),
        ),
        *(jnp.zeros_like(is_held), jnp.zeros_like(point), none),
    )
    return loop(lambda last: is_open & (last.outcome == Outcome.TRYING), attempt, start, like=point)


def _raised(damping: Array, curvature: Array, shortening: Array) -> Array:
    """Adding k times a step's own damped curvature to λ shortens it about k + 1 times."""
    raised = damping + jnp.minimum(shortening, 1e4) * jnp.fmax(curvature, damping)
    # A matrix that is not positive definite gives no step to judge by.
    blindly = jnp.maximum(4 * damping, jnp.sqrt(damping + trees.epsilon(damping) ** 2) / 32)
    return jnp.where((curvature > 0) & (raised < jnp.inf), raised, blindly)
