"""Bending a fit's step, so that the outputs move as the linear model said they would.

This is geodesic acceleration (Transtrum and Sethna, 2012), repeated with a secant.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import LinearMap, trees, varying_as
from optimizers._fit.local import Local
from optimizers._fit.loops import loop
from optimizers._problems.bounds import Box

# The first rounds may make things worse, since the secant needs two of them.
_BLIND_ROUNDS, _MAX_ROUNDS = 3, 5


class _Bending(NamedTuple):
    rounds: Array
    goes_on: Array
    bend: Array
    image: Array
    change: Array
    best: Array
    best_cost: Array


def bent_step(
    local: Local,
    point: Array,
    step: Array,
    solve: LinearMap,
    roots: Array,
    box: Box | None,
    goal: Array,
    is_wanted: Array,
) -> tuple[Array, Array]:
    """Return the end of a step and the cost there. It is bent only while that is above the goal."""

    def arrive(last: _Bending) -> _Bending:
        end = point + (step + last.bend) if box is None else box.moved(point, step + last.bend)
        cost, missed = local.arrive(end)
        improves = cost < last.best_cost
        best, best_cost = trees.select(improves, (end, cost), (last.best, last.best_cost))
        done = last._replace(goes_on=jnp.zeros_like(improves), best=best, best_cost=best_cost)
        if missed is None:
            return done

        def correct() -> _Bending:
            lack = solve(missed(step) + roots * (roots * last.bend))
            image, change = last.bend - lack, local.scales * lack
            turn = change - last.change
            weight = jnp.where(last.rounds > 0, jnp.sum(turn * change) / jnp.sum(turn**2), 0)
            bend = image - weight * (image - last.image)
            # A larger bend is no longer a term of higher order, and the first is only a guess.
            size = jnp.sqrt(
                jnp.sum((local.scales * bend) ** 2) / jnp.sum((local.scales * step) ** 2)
            )
            goes_on = size < jnp.where(last.rounds > 0, 1, jnp.inf)
            bend /= jnp.maximum(size, 1)
            return varying_as(
                _Bending(last.rounds + 1, goes_on, bend, image, change, best, best_cost), point
            )

        is_hopeful = last.rounds < jnp.where(improves, _MAX_ROUNDS, _BLIND_ROUNDS)
        return lax.cond(is_hopeful & (best_cost > goal), correct, lambda: varying_as(done, point))

    zeros, worst = jnp.zeros_like(step), jnp.full_like(goal, jnp.inf)
    start = _Bending(jnp.int32(0), is_wanted, zeros, zeros, zeros, point, worst)
    end = loop(lambda last: last.goes_on, arrive, start, like=point)
    return end.best, end.best_cost
