"""Gauss-Newton methods from somax, which takes squared error and softmax cross-entropy only."""

from functools import partial

import jax
import jax.numpy as jnp
import somax
from jax import Array

from benchmarks.contestants.stepper import Stepper, jitted
from benchmarks.tasks.pde import stack_residuals
from benchmarks.tasks.task import PyTree, Task

_KEY = jax.random.PRNGKey(0)  # required by `step`, though neither method draws from it


def sgn(task: Task, batch_size: int, damping: float, cg_iterations: int) -> Stepper:
    """Stochastic Gauss-Newton by CG, at a constant damping, for softmax cross-entropy."""

    def predict(params: PyTree, x: Array) -> Array:
        logits = task.forward_fn(params, {"x": x})
        return logits.reshape(-1, logits.shape[-1])

    method = partial(somax.sgn_ce, predict_fn=predict, lam0=damping, maxiter=cg_iterations)

    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        flat = {"x": batch["x"], "y": batch["y"].reshape(-1)}
        return method(learning_rate=rate).step(params, flat, state, _KEY)[:2]

    return jitted(task, batch_size, method().init, update)


def egn(task: Task, damping: float) -> Stepper:
    """Exact Gauss-Newton in output space, with trust-region damping that starts at `damping`."""

    def predict(params: PyTree, points: PyTree) -> Array:
        residuals = stack_residuals(task.forward_fn(params, points))
        return residuals * len(residuals) ** 0.5  # somax takes the mean

    method = somax.egn_mse(predict_fn=predict, lam_policy="trust_region", lam0=damping)

    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        targets = jnp.zeros(sum(len(points) for points in batch.values()))
        return method.step(params, {"x": batch, "y": targets}, state, _KEY)[:2]

    return jitted(task, None, method.init, update)
