"""Levenberg-Marquardt from optimistix, one step at a time."""

from collections.abc import Callable

import equinox as eqx
import jax
import lineax
import optimistix
from jax import Array

from benchmarks.contestants.stepper import Stepper, jitted
from benchmarks.tasks.pde import stack_residuals
from benchmarks.tasks.task import PyTree, Task

LINEAR_SOLVERS = {"qr": lineax.QR(), "cholesky": lineax.Normal(lineax.Cholesky())}


class LevenbergMarquardt:
    """Steps without ever stopping. The state is a list of arrays, so that `jit` can carry it."""

    def __init__(self, residuals: Callable[[PyTree, PyTree], Array], linear_solver: str) -> None:
        self._fn = lambda params, batch: (residuals(params, batch), None)
        self._solver = optimistix.LevenbergMarquardt(
            rtol=0.0, atol=0.0, linear_solver=LINEAR_SOLVERS[linear_solver]
        )

    def init(self, params: PyTree, batch: PyTree) -> list[Array]:
        return jax.tree.leaves(self._first_state(params, batch)[0])

    def step(self, params: PyTree, leaves: list[Array], batch: PyTree) -> tuple[PyTree, PyTree]:
        arrays, static = self._first_state(params, batch)
        state = eqx.combine(jax.tree.unflatten(jax.tree.structure(arrays), leaves), static)
        params, state, _ = self._solver.step(self._fn, params, batch, {}, state, frozenset())
        return params, jax.tree.leaves(eqx.filter(state, eqx.is_array))

    def _first_state(self, params: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        shapes = jax.eval_shape(self._fn, params, batch)
        state = self._solver.init(self._fn, params, batch, {}, *shapes, frozenset())
        return eqx.partition(state, eqx.is_array)


def levenberg_marquardt(task: Task, linear_solver: str) -> Stepper:
    solver = LevenbergMarquardt(
        lambda params, batch: stack_residuals(task.forward_fn(params, batch)), linear_solver
    )
    return jitted(
        task,
        None,
        lambda params: solver.init(params, task.data),
        lambda params, state, batch, _: solver.step(params, state, batch),
    )
