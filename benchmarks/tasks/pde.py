"""Physics-informed tanh networks on the unit square, in float64, on one fixed batch."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.tasks.layers import Layer, dense, init_mlp
from benchmarks.tasks.task import Task

Field = Callable[[Array], Array]  # a point of the plane -> a scalar


def poisson(widths: Sequence[int], seconds: float) -> Task:
    """-Δu = 2π² sin(πx) sin(πy), u = 0 on the edge; 900 points inside and 120 on the edge."""

    def solution(point: Array) -> Array:
        return jnp.sin(jnp.pi * point[0]) * jnp.sin(jnp.pi * point[1])

    return _manufactured(lambda u, x: -_laplacian(u, x), solution, widths, 30, seconds)


def reaction(widths: Sequence[int], seconds: float) -> Task:
    """-Δu + u³ = f, solved by u = sin(2πx) cos(πy) + xy; 400 points inside and 80 on the edge."""

    def solution(point: Array) -> Array:
        x, y = point
        return jnp.sin(2 * jnp.pi * x) * jnp.cos(jnp.pi * y) + x * y

    return _manufactured(lambda u, x: u(x) ** 3 - _laplacian(u, x), solution, widths, 20, seconds)


def loss_fn(residuals: dict[str, Array], batch: dict[str, Array]) -> Array:
    """Return half the sum of each term's mean square."""
    return sum(jnp.mean(term**2) for term in residuals.values()) / 2


def stack_residuals(residuals: dict[str, Array]) -> Array:
    """Return the vector r whose ½‖r‖² is the loss, for least-squares solvers."""
    return jnp.concatenate([part / len(part) ** 0.5 for part in residuals.values()])


def gradients_by_point(task: Task, params: list[Layer], batch: dict[str, Array]) -> dict:
    """Return each term's rows of the Jacobian, as parameters with a leading axis of points."""

    def rows(name: str) -> list[Layer]:
        def residual(params: list[Layer], point: Array) -> Array:
            return task.forward_fn(params, batch | {name: point[None]})[name][0]

        return jax.vmap(jax.grad(residual), (None, 0))(params, batch[name])

    return {name: rows(name) for name in batch}


def network(params: list[Layer], x: Array) -> Array:
    for layer in params[:-1]:
        x = jnp.tanh(dense(layer, x))
    return dense(params[-1], x)[0]


def _laplacian(u: Field, point: Array) -> Array:
    def second_derivative(direction: Array) -> Array:
        def slope(x: Array) -> Array:
            return jax.jvp(u, (x,), (direction,))[1]

        return jax.jvp(slope, (point,), (direction,))[1]

    along_x, along_y = jnp.eye(2)
    return second_derivative(along_x) + second_derivative(along_y)


def _grid(ticks: np.ndarray) -> Array:
    return jnp.asarray(np.stack(np.meshgrid(ticks, ticks), -1).reshape(-1, 2))


def _edge(per_side: int) -> Array:
    t = np.arange(per_side) / per_side
    zero, one = np.zeros(per_side), np.ones(per_side)
    sides = [(t, zero), (one, t), (1 - t, one), (zero, 1 - t)]
    return jnp.asarray(np.concatenate([np.stack(side, -1) for side in sides]))


def _manufactured(
    operator: Callable[[Field, Array], Array],
    solution: Field,
    widths: Sequence[int],
    per_side: int,
    seconds: float,
) -> Task:
    """Build the problem whose source term and boundary values come from a known solution."""
    jax.config.update("jax_enable_x64", True)
    test_points = _grid(np.linspace(0, 1, 101))

    def forward_fn(params: list[Layer], batch: dict[str, Array]) -> dict[str, Array]:
        u = partial(network, params)
        inside = jax.vmap(lambda x: operator(u, x) - operator(solution, x))
        on_edge = jax.vmap(lambda x: u(x) - solution(x))
        return {"interior": inside(batch["interior"]), "boundary": on_edge(batch["boundary"])}

    @jax.jit
    def relative_error(params: list[Layer], points: Array) -> Array:
        exact = jax.vmap(solution)(points)
        found = jax.vmap(partial(network, params))(points)
        return jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact)

    interior = _grid(np.linspace(0, 1, per_side + 2)[1:-1])
    return Task(
        seconds=seconds,
        init=partial(init_mlp, widths),
        forward_fn=forward_fn,
        loss_fn=loss_fn,
        loss_kind="squares",
        scores=lambda params: {"error": float(relative_error(params, test_points))},
        data={"interior": interior, "boundary": _edge(per_side)},
    )
