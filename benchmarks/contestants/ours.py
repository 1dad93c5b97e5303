"""This library's optimizers, with their defaults."""

import jax.numpy as jnp
import optax
from jax import Array

import optimizers
from benchmarks.contestants.stepper import Stepper, first_order, jitted
from benchmarks.tasks.task import PyTree, Task


def kronecker_descent(task: Task, batch_size: int) -> Stepper:
    return first_order(task, batch_size, optimizers.kronecker_descent)


def hessian_free(task: Task, batch_size: int | None = None) -> Stepper:
    return _stepper(task, batch_size, optimizers.hessian_free(task.forward_fn, task.loss_fn))


def hessian_free_decay(task: Task, batch_size: int | None = None) -> Stepper:
    factory = optax.inject_hyperparams(
        optimizers.hessian_free, static_args=("forward_fn", "loss_fn", "axis_name")
    )
    optimizer = factory(task.forward_fn, task.loss_fn, learning_rate=1.0, axis_name=task.axis_name)
    return _stepper(task, batch_size, optimizer)


def hessian_free_balanced(task: Task) -> Stepper:
    balance = optimizers.BalanceTerms()
    optimizer = optimizers.hessian_free(task.forward_fn, task.loss_fn, balance=balance)
    return _stepper(task, None, optimizer)


def martens(task: Task, batch_size: int | None = None, damping: float | None = None) -> Stepper:
    optimizer = optimizers.martens_hessian_free(task.forward_fn, task.loss_fn, init_damping=damping)
    return _stepper(task, batch_size, optimizer)


def _stepper(
    task: Task, batch_size: int | None, optimizer: optax.GradientTransformationExtraArgs
) -> Stepper:
    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        if hasattr(state, "hyperparams"):
            dtype = jnp.result_type(state.hyperparams["learning_rate"])
            state.hyperparams["learning_rate"] = jnp.asarray(rate, dtype)
        updates, state = optimizer.update(None, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    return jitted(task, batch_size, optimizer.init, update, has_long_steps=task.draw is not None)
