"""SciPy's `least_squares` on a task's fixed points, paused between its steps."""

import queue
import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy import optimize

from benchmarks.contestants.stepper import Carry, Stepper, one_by_one
from benchmarks.tasks.pde import stack_residuals
from benchmarks.tasks.task import PyTree, Source, Task

# SciPy accepts no tolerance below the rounding unit.
_NEVER = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 10**9}


class PausedFit:
    """A fit in a thread of its own, which waits whenever it is about to ask for a Jacobian."""

    def __init__(self, residuals: Callable, jacobian: Callable, start: Array, **options: object):
        self._permits: queue.Queue = queue.Queue()
        self._points: queue.Queue = queue.Queue()

        def after_a_pause(point: np.ndarray) -> np.ndarray:
            self._points.put(point.copy())
            self._permits.get()
            return np.array(jacobian(point))

        def fit(point: np.ndarray) -> None:
            try:
                while True:
                    point = optimize.least_squares(
                        lambda x: np.array(residuals(x)), point, after_a_pause, **options, **_NEVER
                    ).x
            except Exception as error:
                self._points.put(error)

        threading.Thread(target=fit, args=[np.array(start)], daemon=True).start()
        self._next_point()

    def step(self) -> np.ndarray:
        self._permits.put(None)
        return self._next_point()

    def _next_point(self) -> np.ndarray:
        if isinstance(point := self._points.get(), Exception):
            raise point
        return point


def least_squares(task: Task, method: str, scaling: str) -> Stepper:
    """Give SciPy compiled residuals, and a Jacobian that is taken one point at a time like ours.

    The method "lm" needs at least as many residuals as parameters, so it gets rows of zeros.
    """
    like, unravel = ravel_pytree(task.init(0))
    count = sum(len(points) for points in task.data.values())
    padding = 0, max(len(like) - count, 0) if method == "lm" else 0

    @jax.jit
    def residuals(flat: Array) -> Array:
        terms = task.forward_fn(unravel(flat), task.data)
        return jnp.pad(stack_residuals({name: terms[name] for name in task.data}), padding)

    @jax.jit
    def jacobian(flat: Array) -> Array:
        def rows(name: str) -> Array:
            def residual(flat: Array, point: Array) -> Array:
                return task.forward_fn(unravel(flat), task.data | {name: point[None]})[name][0]

            return jax.vmap(jax.grad(residual), (None, 0))(flat, task.data[name])

        return jnp.pad(stack_residuals({name: rows(name) for name in task.data}), (padding, (0, 0)))

    def init(params: PyTree, source: Source) -> Carry:
        options = {"method": method, "x_scale": {"none": 1.0, "jacobian": "jac"}[scaling]}
        return Carry(params, PausedFit(residuals, jacobian, ravel_pytree(params)[0], **options), 0)

    as_params = jax.jit(unravel)

    def step(carry: Carry, source: Source, rate: float) -> Carry:
        return Carry(as_params(carry.state.step()), carry.state, carry.step + 1)

    return Stepper(init, one_by_one(step))
