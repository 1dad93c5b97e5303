"""Shocks, fast waves and false solutions, with soft conditions and new points at every step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import optimizers
from benchmarks.tasks import reference_solutions
from benchmarks.tasks.layers import Layer, init_mlp
from benchmarks.tasks.pde import loss_fn, network
from benchmarks.tasks.task import Task

Field = Callable[[Array, Array], Array]  # (t, x) -> a scalar; t is a second length in Helmholtz
Residual = Callable[[Field, Array, Array], Array]

# The recipe, which is the same for all equations and contestants.
WIDTH, LAYERS, POINTS = 20, 4, 2500
_POINTS_ON_SIDES = 500
# Features that start out sharper than usual, and spread over the rectangle, fit sooner.
_FIRST_KERNEL, _FIRST_BIAS = 3.0, 1.5
# Later layers that start out weaker leave a smoother fit, whose last digits come sooner.
_HIDDEN_KERNEL, _LAST_KERNEL = 0.7, 0.1
# Where a term holds: sides of the rectangle, each an axis and an end of it. No side means inside.
_START, _END, _LEFT, _RIGHT = (0, 0), (0, 1), (1, 0), (1, 1)


class Term(NamedTuple):
    residual: Residual
    sides: Sequence[tuple[int, int]] = ()


class Equation(NamedTuple):
    """A problem on a rectangle.

    Attributes:
        span: The range of t.
        walls: The range of x.
        terms: The equation and its conditions, by name.
        solution: Maps ticks along t and along x to the true values on their grid.
        is_wrapped: Whether the network sees x as an angle, and so is periodic.
    """

    span: tuple[float, float]
    walls: tuple[float, float]
    terms: dict[str, Term]
    solution: Callable[[np.ndarray, np.ndarray], np.ndarray]
    is_wrapped: bool = False


def d_t(u: Field, order: int = 1) -> Field:
    if order == 0:
        return u
    return lambda t, x: jax.jvp(lambda t: d_t(u, order - 1)(t, x), (t,), (jnp.ones_like(t),))[1]


def d_x(u: Field, order: int = 1) -> Field:
    return lambda t, x: d_t(lambda x, t: u(t, x), order)(x, t)


def _zero_on(*sides: tuple[int, int]) -> Term:
    return Term(lambda u, t, x: u(t, x), sides)


def _starts_as(profile: Callable[[Array], Array]) -> Term:
    return Term(lambda u, t, x: u(t, x) - profile(x), [_START])


def _burgers(u: Field, t: Array, x: Array) -> Array:
    return d_t(u)(t, x) + u(t, x) * d_x(u)(t, x) - 0.01 / np.pi * d_x(u, 2)(t, x)


def _allen_cahn(u: Field, t: Array, x: Array) -> Array:
    return d_t(u)(t, x) - 1e-4 * d_x(u, 2)(t, x) - 5 * u(t, x) + 5 * u(t, x) ** 3


def _kdv(u: Field, t: Array, x: Array) -> Array:
    return d_t(u)(t, x) + u(t, x) * d_x(u)(t, x) + 0.022**2 * d_x(u, 3)(t, x)


def _helmholtz(u: Field, y: Array, x: Array) -> Array:
    source = (1 - 17 * np.pi**2) * jnp.sin(np.pi * x) * jnp.sin(4 * np.pi * y)
    return d_t(u, 2)(y, x) + d_x(u, 2)(y, x) + u(y, x) - source


def _standing_waves(t: np.ndarray, x: np.ndarray) -> np.ndarray:
    slow = np.outer(np.cos(2 * np.pi * t), np.sin(np.pi * x))
    return slow + np.outer(np.cos(8 * np.pi * t), np.sin(4 * np.pi * x)) / 2


EQUATIONS = {
    "burgers": Equation(
        (0, 1),
        (-1, 1),
        {
            "interior": Term(_burgers),
            "start": _starts_as(lambda x: -jnp.sin(np.pi * x)),
            "walls": _zero_on(_LEFT, _RIGHT),
        },
        reference_solutions.burgers,
    ),
    "convection": Equation(
        (0, 1),
        (0, 2 * np.pi),
        {
            "interior": Term(lambda u, t, x: d_t(u)(t, x) + 40 * d_x(u)(t, x)),
            "start": _starts_as(jnp.sin),
            "periodic": Term(lambda u, t, x: u(t, x + 2 * np.pi) - u(t, x), [_LEFT]),
        },
        lambda t, x: np.sin(x[None, :] - 40 * t[:, None]),
    ),
    "wave": Equation(
        (0, 1),
        (0, 1),
        {
            "interior": Term(lambda u, t, x: d_t(u, 2)(t, x) - 4 * d_x(u, 2)(t, x)),
            "start": _starts_as(lambda x: jnp.sin(np.pi * x) + jnp.sin(4 * np.pi * x) / 2),
            "at_rest": Term(lambda u, t, x: d_t(u)(t, x), [_START]),
            "walls": _zero_on(_LEFT, _RIGHT),
        },
        _standing_waves,
    ),
    "helmholtz": Equation(
        (-1, 1),
        (-1, 1),
        {"interior": Term(_helmholtz), "walls": _zero_on(_START, _END, _LEFT, _RIGHT)},
        lambda y, x: np.outer(np.sin(4 * np.pi * y), np.sin(np.pi * x)),
    ),
    "allen_cahn": Equation(
        (0, 1),
        (-1, 1),
        {
            "interior": Term(_allen_cahn),
            "start": _starts_as(lambda x: x**2 * jnp.cos(np.pi * x)),
        },
        reference_solutions.allen_cahn,
        is_wrapped=True,
    ),
    "kdv": Equation(
        (0, 1),
        (-1, 1),
        {
            "interior": Term(_kdv),
            "start": _starts_as(lambda x: jnp.cos(np.pi * x)),
        },
        reference_solutions.kdv,
        is_wrapped=True,
    ),
}


def _scaled(x: Array, low: float, high: float) -> Array:
    return (2 * x - (low + high)) / (high - low)


def build(
    equation: Equation,
    hidden: Sequence[int] = LAYERS * (WIDTH,),
    points: int = POINTS,
    is_plain: bool = False,
    float64: bool = True,
) -> Task:
    """Return the task of a tanh network whose inputs are scaled to [−1, 1].

    Each step draws `points` inside by `optimizers.collocation_points`, each a row of t, x and its
    weight. If the task `is_plain`, the points are uniform and independent, and the network starts
    as any other does.
    """
    jax.config.update("jax_enable_x64", float64)
    low, high = np.transpose([equation.span, equation.walls]).astype(float)
    ticks = np.linspace(*equation.span, 101), np.linspace(*equation.walls, 257)
    grid, truth = np.meshgrid(*ticks, indexing="ij"), equation.solution(*ticks)

    def field(params: list[Layer], t: Array, x: Array) -> Array:
        t, x = _scaled(t, *equation.span), _scaled(x, *equation.walls)
        inputs = [t, jnp.cos(np.pi * x), jnp.sin(np.pi * x)] if equation.is_wrapped else [t, x]
        return network(params, jnp.stack(inputs))

    def init(seed: int) -> list[Layer]:
        layers = init_mlp((3 if equation.is_wrapped else 2, *hidden, 1), seed)
        if is_plain:
            return layers
        gains = _FIRST_KERNEL, *(len(hidden) - 1) * [_HIDDEN_KERNEL], _LAST_KERNEL
        for layer, gain in zip(layers, gains, strict=True):
            layer["kernel"] *= gain
        layers[0]["bias"] += _FIRST_BIAS * np.random.default_rng([seed, 1]).normal(size=hidden[0])
        return layers

    def residuals(term: Term, params: list[Layer], points: Array) -> Array:
        t, x, weights = points.T
        return weights * jax.vmap(partial(term.residual, partial(field, params)))(t, x)

    def drawn(key: Array, count: int, low: np.ndarray, high: np.ndarray, **options: Any) -> Array:
        if is_plain:
            return jnp.c_[low + (high - low) * jax.random.uniform(key, (count, 2)), jnp.ones(count)]
        return jnp.c_[optimizers.collocation_points(key, count, low, high, **options)]

    def on_side(key: Array, axis: int, end: int) -> Array:
        count = _POINTS_ON_SIDES // sum(len(term.sides) for term in equation.terms.values())
        corners = np.array([low, high])
        corners[:, axis] = corners[end, axis]
        return drawn(key, count, *corners)

    def inside(key: Array, params: list[Layer]) -> Array:
        def unweighted(params: list[Layer], points: Array) -> Array:
            return residuals(
                equation.terms["interior"], params, jnp.c_[points, jnp.ones(len(points))]
            )

        return drawn(key, points, low, high, residual_fn=unweighted, params=params)

    def draw(key: Array, params: list[Layer]) -> dict[str, Array]:
        keys = iter(jax.random.split(key, 8))
        return {
            name: jnp.concatenate(
                [on_side(next(keys), *side) for side in term.sides] or [inside(next(keys), params)]
            )
            for name, term in equation.terms.items()
        }

    def forward_fn(params: list[Layer], batch: dict[str, Array]) -> dict[str, Array]:
        return {name: residuals(term, params, batch[name]) for name, term in equation.terms.items()}

    @jax.jit
    def relative_error(params: list[Layer]) -> Array:
        found = jnp.vectorize(partial(field, params))(*grid)
        return jnp.linalg.norm(found - truth) / np.linalg.norm(truth)

    return Task(
        seconds=120,
        slice_seconds=5,
        init=init,
        forward_fn=forward_fn,
        loss_fn=loss_fn,
        loss_kind="squares",
        scores=lambda params: {"error": float(relative_error(params))},
        data=jax.jit(draw)(jax.random.key(0), init(0)),
        draw=draw,
    )
