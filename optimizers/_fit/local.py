"""A fit's objective near one point, as its steps see it."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from curvature.extend import LinearMap, System


class Exits(NamedTuple):
    """Points to try before a fit ends, since its model is blind to them.

    Attributes:
        total: How many.
        point: Gives one by its number.
        scaled: How many of the first of them scale parameters that have next to no effect.
        is_saturated: Whether the effect of one of those is dying away.
        is_dead: Whether one has no derivatives at all.
        is_resolved: False if rounding may hide a direction in which the cost falls.
    """

    total: Array
    point: Callable[[Array], Array]
    scaled: Array
    is_saturated: Array
    is_dead: Array
    is_resolved: Array


class Local(NamedTuple):
    """The model cost + gradientᵀs + ½sᵀBs, in a unit that keeps its squares in range.

    Attributes:
        unit: The root of what the objective has been divided by.
        cost: The objective.
        stake: The part of it that steps could win. A far outlier adds little to this.
        gradient: The gradient.
        system: B.
        scales: The damping is λ·diag(scales²).
        lengths: How far each parameter can move before its own derivative has changed by itself.
        rounding: Of the cost.
        noise: What rounding each parameter once would cost.
        doubt: What the rounding could be, were the cost a difference of larger terms.
        is_resolved: False if rounding may hide a direction in which the cost falls.
        arrive: point ↦ the cost there, and a map s ↦ JᵀH(the change of the outputs − Js), if any.
        exits: Takes the mask of the free parameters, and whether the exits are wanted.
    """

    unit: Array
    cost: Array
    stake: Array
    gradient: Array
    system: System
    scales: Array
    lengths: Array
    rounding: Array
    noise: Array
    doubt: Array
    is_resolved: Array
    arrive: Callable[[Array], tuple[Array, LinearMap | None]]
    exits: Callable[[Array, Array], Exits]
