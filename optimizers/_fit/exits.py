"""Ways off a plateau or a saddle, where the gradient vanishes and yet there is no minimum."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import trees, varying_as
from optimizers._fit.local import Exits, Local
from optimizers._fit.loops import loop
from optimizers._problems.bounds import GAP, Box

# The rungs of a ladder are powers of 4, from 1e-14 to 1e14, to cover a start in the wrong unit.
_RUNGS = 48
# Each costs a ladder of evaluations, and a large model may have thousands of unused parameters.
_MAX_PARAMETERS = 16
_ALMOST_ZERO = 1024 * GAP


class WayOut(NamedTuple):
    gains: Array
    is_plateau: Array
    is_resolved: Array
    point: Array
    cost: Array


def search_exits(
    local: Local, point: Array, is_held: Array, box: Box | None, is_wanted: Array
) -> WayOut:
    """Return the best exit. On a plateau, a parameter without effect here has one elsewhere."""
    # A slope of zero holds nothing at a bound: it may only have been lost in rounding.
    is_idle = False if box is None else (local.gradient == 0) & (box.lower < box.upper)
    exits = local.exits(~is_held | is_idle, is_wanted)
    # A parameter on a bound of zero is evaluated a gap away, so the first visit is to a point far
    # nearer. If its cost differs, the model has been that of another point.
    inward = 0 if box is None else jnp.where(box.touches(point), jnp.sign(box.upper + box.lower), 0)
    nearer = jnp.where(point == 0, jnp.finfo(point.dtype).tiny * inward, point)

    def visit(last: tuple[Array, ...]) -> tuple[Array, ...]:
        index, best, best_cost, is_flat, is_felt, is_blurred = last
        is_exit, end = index >= 0, jnp.where(index < 0, nearer, exits.point(index))
        end = end if box is None else jnp.clip(end, *box)
        cost, _ = local.arrive(end)
        best, best_cost = trees.select(is_exit & (cost < best_cost), (end, cost), (best, best_cost))
        change, is_scaled = abs(cost - local.cost), is_exit & (index < exits.scaled)
        is_flat |= is_scaled & (change <= margin)
        is_felt |= is_scaled & ~(change <= margin)
        is_blurred |= ~is_exit & (change > margin)
        return index + 1, best, best_cost, is_flat, is_felt, is_blurred

    margin = trees.epsilon(point) ** 0.5 * local.stake + 4 * (local.rounding + local.noise)
    first, no = -jnp.any(nearer != point).astype(jnp.int32), jnp.array(False)
    start: tuple[Array, ...] = first, point, local.cost, no, no, no
    _, best, cost, is_flat, is_felt, is_blurred = loop(
        lambda last: is_wanted & (last[0] < exits.total), visit, start, like=point
    )
    is_plateau = is_felt & (exits.is_dead | (exits.is_saturated & is_flat))
    is_resolved = exits.is_resolved & ~is_blurred
    return WayOut(cost < local.cost - margin, is_plateau, is_resolved, best, cost)


def by_scaling(point: Array, effects: Array, lengths: Array, is_faint: Array) -> Exits:
    """Scale, all at once and then one at a time, the parameters that have next to no effect."""
    is_zero, places = abs(point) < _ALMOST_ZERO, jnp.cumsum(is_faint.astype(jnp.int32))

    def exit_at(index: Array) -> Array:
        # Zero has no scale, so it gets a ladder about 1, and then one about the gap.
        base = jnp.where(is_zero, jnp.where(index < count, 1, GAP).astype(point.dtype), point)
        index %= jnp.maximum(count, 1)
        rung = (index % _RUNGS - _RUNGS // 2).astype(point.dtype)
        factor = 4 ** (rung + (rung >= 0).astype(point.dtype))
        return jnp.where(
            is_faint & ((index < _RUNGS) | (places == index // _RUNGS)), factor * base, point
        )

    # A derivative that dies away exponentially changes far sooner than its parameter doubles.
    is_saturated = is_faint & (effects > 0) & (lengths < abs(point) / 4)
    is_dead = is_faint & (effects == 0) & (lengths > 0)
    count = _RUNGS * jnp.where(
        places[-1] > 1, jnp.minimum(places[-1], _MAX_PARAMETERS) + 1, places[-1]
    )
    total = jnp.where(jnp.any(is_faint & is_zero), 2 * count, count)
    return Exits(total, exit_at, total, is_saturated.any(), is_dead.any(), jnp.array(True))


def and_along(
    first: Exits, point: Array, lowest: Callable[[], tuple[Array, Array]], is_wanted: Array
) -> Exits:
    """Also go either way along the direction of least curvature."""
    none = varying_as((jnp.zeros_like(point), jnp.array(True)), point)
    direction, is_resolved = lax.cond(is_wanted, lambda: varying_as(lowest(), point), lambda: none)

    def exit_at(index: Array) -> Array:
        own = index - first.total
        sign, rung = (1 - 2 * (own % 2)).astype(point.dtype), (own // 2).astype(point.dtype)
        return jnp.where(
            own < 0, first.point(index), point + sign * 4 ** (rung - _RUNGS // 4) * direction
        )

    return first._replace(total=first.total + _RUNGS, point=exit_at, is_resolved=is_resolved)
