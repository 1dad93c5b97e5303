"""SciPy's `least_squares`, paused between its steps."""

import itertools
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
from benchmarks.tasks.pde import gradients_by_point, stack_residuals
from benchmarks.tasks.task import PyTree, Source, Task

# SciPy accepts no tolerance below the rounding unit.
_NEVER = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


class PausedFit:
    """Fits in a thread of their own, which waits whenever it is about to ask for a Jacobian.

    Each fit starts where the last one ended, on the batch that `draw(index, point)` returns.
    """

    def __init__(
        self,
        residuals: Callable,
        jacobian: Callable,
        draw: Callable,
        start: Array,
        **options: object,
    ):
        self._permits: queue.Queue = queue.Queue()
        self._points: queue.Queue = queue.Queue()

        def after_a_pause(point: np.ndarray, batch: PyTree) -> np.ndarray:
            self._points.put(point.copy())
            self._permits.get()
            return np.array(jacobian(point, batch))

        def fit(point: np.ndarray) -> None:
            try:
                for index in itertools.count():
                    point = optimize.least_squares(
                        lambda x, batch: np.array(residuals(x, batch)),
                        point,
                        after_a_pause,
                        args=[draw(index, point)],
                        **options,
                        **_NEVER,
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


def least_squares(task: Task, method: str, scaling: str, draw_period: int = 10**9) -> Stepper:
    """Give SciPy compiled residuals, and a Jacobian that is taken one point at a time like ours.

    It gets new points after `draw_period` evaluations. The method "lm" needs at least as many
    residuals as parameters, so it gets rows of zeros.
    """
    like, unravel = ravel_pytree(task.init(0))
    count = sum(len(points) for points in task.data.values())
    padding = 0, max(len(like) - count, 0) if method == "lm" else 0

    @jax.jit
    def residuals(flat: Array, batch: PyTree) -> Array:
        terms = task.forward_fn(unravel(flat), batch)
        return jnp.pad(stack_residuals({name: terms[name] for name in batch}), padding)

    @jax.jit
    def jacobian(flat: Array, batch: PyTree) -> Array:
        flatten = jax.vmap(lambda gradient: ravel_pytree(gradient)[0])
        terms = gradients_by_point(task, unravel(flat), batch)
        rows = stack_residuals({name: flatten(terms[name]) for name in batch})
        return jnp.pad(rows, (padding, (0, 0)))

    @jax.jit
    def draw(index: Array, flat: Array) -> PyTree:
        return task.data if task.draw is None else task.draw(jax.random.key(index), unravel(flat))

    def init(params: PyTree, source: Source) -> Carry:
        scale = {"none": 1.0, "jacobian": "jac"}[scaling]
        options = {"method": method, "x_scale": scale, "max_nfev": draw_period}
        fit = PausedFit(residuals, jacobian, draw, ravel_pytree(params)[0], **options)
        return Carry(params, fit, 0)

    as_params = jax.jit(unravel)

    def step(carry: Carry, source: Source, rate: float) -> Carry:
        return Carry(as_params(carry.state.step()), carry.state, carry.step + 1)

    return Stepper(init, one_by_one(step))
