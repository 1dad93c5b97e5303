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
        is_saturated: Whether the model has gone flat in some parameter.
    """

    total: Array
    point: Callable[[Array], Array]
    is_saturated: Array


class Local(NamedTuple):
    """The model cost + gradientᵀs + ½sᵀBs, in a unit that keeps its squares in range.

    Attributes:
        unit: The root of what the objective has been divided by.
        cost: The objective.
        gradient: Its gradient.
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
