"""Adam, AdamW, Muon and L-BFGS from optax."""

import dataclasses

import jax
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from benchmarks.contestants.stepper import Stepper, first_order, jitted
from benchmarks.tasks.task import PyTree, Task


def adam(task: Task, batch_size: int | None = None) -> Stepper:
    return first_order(task, batch_size, optax.adam)


def adamw(task: Task, batch_size: int) -> Stepper:
    """AdamW with PyTorch's default decay."""
    return first_order(task, batch_size, lambda rate: optax.adamw(rate, weight_decay=0.01))


def muon(task: Task, batch_size: int, adam_fraction: float = 1.0) -> Stepper:
    """Muon, whose inner Adam runs at `adam_fraction` of the rate."""

    def at_rate(rate: Array | float) -> optax.GradientTransformation:
        return optax.contrib.muon(
            rate, adam_learning_rate=adam_fraction * rate, muon_weight_dimension_numbers=muon_axes
        )

    return first_order(task, batch_size, at_rate)


def lbfgs(task: Task, memory: int) -> Stepper:
    """L-BFGS with its zoom line search, on one flat vector so that its recursion is cheap."""
    # Its pairs of gradients must come from one objective.
    task = dataclasses.replace(task, draw=None)
    optimizer = optax.lbfgs(memory_size=memory)

    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        flat, unravel = ravel_pytree(params)

        def loss(vector: Array) -> Array:
            return task.loss(unravel(vector), batch)

        value, grad = optax.value_and_grad_from_state(loss)(flat, state=state)
        step, state = optimizer.update(grad, state, flat, value=value, grad=grad, value_fn=loss)
        return unravel(flat + step), state

    return jitted(task, None, lambda params: optimizer.init(ravel_pytree(params)[0]), update)


def muon_axes(params: PyTree) -> PyTree:
    """Orthogonalize each kernel as (fan-in, fan-out). Embeddings, heads and vectors go to Adam."""

    def axes(path: tuple, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        if leaf.ndim < 2 or getattr(path[0], "key", None) in ("embedding", "head"):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map_with_path(axes, params)
