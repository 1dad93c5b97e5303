"""The model of a loss of some outputs, with JᵀHJ for its curvature."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from curvature.extend import LinearMap, System, Triangle
from optimizers._fit import exits
from optimizers._fit.local import Local

# A pivot of the balanced triangle is null within this many rounding units, and weak below this
# many roots of one.
NULL, WEAK = 8, 10
# Parameters whose effects are this many times that of their sum lose their digits to each other.
_CANCELLING = 100
_SMALL_PART = 1e-4
DOUBLE = 2.0**-52


class Linear(NamedTuple):
    """What some kind of Jacobian J gives, with the loss's gradient u and curvature H.

    Attributes:
        system: JᵀHJ.
        gradient: Jᵀu.
        pulls: |J|ᵀ|u|, the gradient without cancellation, or zeros if it is not known.
        bends: The same for each parameter's own second derivative.
        missed: (change of the outputs, s) ↦ JᵀH(change − Js), or None to take straight steps.
        rows: How many outputs are not exactly zero with all their derivatives.
    """

    system: System
    gradient: Array
    pulls: Array
    bends: Array
    missed: Callable[[Array, Array], Array] | None
    rows: Array


def local_model(
    linear: Linear,
    point: Array,
    outputs: Array,
    cost: Array,
    unit: Array,
    evaluate: Callable[[Array], tuple[Array, Array]],
    epsilon: float,
    rounding: Array,
    stake: Array | None = None,
) -> Local:
    """`evaluate` gives the outputs and the cost at a point. `rounding` is that of the outputs."""
    stake = abs(cost) if stake is None else stake
    columns, size = linear.system.columns, jnp.sqrt(2 * stake)
    lengths = jnp.where(linear.bends > 0, linear.pulls / linear.bends, jnp.inf)
    # Where the loss is saturated H vanishes, and only the slope tells how much a parameter matters.
    effects = jnp.maximum(columns, jnp.where(size > 0, linear.pulls / size, 0))
    # Marquardt's scales alone would let a parameter that hardly matters yet run off.
    scales = jnp.maximum(effects, jnp.sqrt(linear.bends))
    blur = epsilon * jnp.linalg.norm(columns * point)
    noise = blur**2 / 2

    def arrive(end: Array) -> tuple[Array, LinearMap | None]:
        moved, cost = evaluate(end)
        missed = linear.missed
        return cost, missed and (lambda step: missed(moved - outputs, step))

    # As with the centre of a narrow peak far from zero, the nearest number may be a poor fit.
    is_sharp = _CANCELLING * lengths < abs(point)
    is_coarse = (
        jnp.sum(jnp.where(is_sharp, epsilon * columns * point, 0) ** 2) > _SMALL_PART * stake
    )
    is_coarse &= (cost != 0) & (epsilon > DOUBLE)
    is_faint = (effects == 0) | (effects * lengths <= epsilon**0.5 * size)
    return Local(
        unit=unit,
        cost=cost,
        stake=stake,
        gradient=linear.gradient,
        system=linear.system,
        scales=scales,
        lengths=lengths,
        # The errors of the outputs are independent, so their effects on the cost mostly cancel.
        rounding=8 * epsilon * abs(cost) + rounding + 2 * size * blur / len(outputs) ** 0.5,
        noise=noise,
        doubt=jnp.zeros_like(noise),
        is_resolved=_is_resolved(linear, point, stake, noise, epsilon) & ~is_coarse,
        arrive=arrive,
        exits=lambda is_free, _: exits.by_scaling(
            point, effects, lengths, is_faint & is_free & (stake > 4 * noise)
        ),
    )


def _is_resolved(linear: Linear, point: Array, stake: Array, noise: Array, epsilon: float) -> Array:
    """Tell an ill-conditioned J, whose pivots fall by degrees, from one with redundant columns."""
    system, is_single = linear.system, epsilon > DOUBLE
    if not (is_single or isinstance(system, Triangle)):
        return jnp.array(True)
    together = epsilon**2 * abs(jnp.sum(point * system.times(point)))
    is_drowned = (noise > _SMALL_PART * stake) & (noise > _CANCELLING**2 * together) & (stake > 0)
    if not isinstance(system, Triangle):
        return ~is_drowned
    pivots = jnp.where(system.columns > 0, abs(jnp.diag(system.matrix)) / system.columns, 1)
    # In float32 a pivot of under two digits already leaves the sign of a slope to rounding.
    is_null = pivots <= (_CANCELLING if is_single else NULL) * epsilon
    is_weak = pivots < WEAK * epsilon**0.5
    # In float32, a model far from its solution often has columns that merely round to the same.
    # Then even a cost as small as the parameters' rounding proves nothing, unless J has full rank.
    is_left = (stake > 16 * noise) | (is_single & (stake > 0) & (jnp.sum(~is_null) < linear.rows))
    may_hide = is_null.any() & (jnp.any(is_weak & ~is_null) | is_single) & is_left
    return ~((is_weak.any() & is_drowned) | may_hide)
