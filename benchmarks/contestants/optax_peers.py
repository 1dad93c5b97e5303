"""Adam, AdamW, Muon and L-BFGS from optax."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from benchmarks.contestants.stepper import Stepper, first_order, jitted
from benchmarks.tasks.task import PyTree, Task


def adam(task: Task, batch_size: int | None = None) -> Stepper:
    return first_order(task, batch_size, optax.adam)


def adamw(task: Task, batch_size: int, weight_decay: float = 0.01) -> Stepper:
    """AdamW, by default with PyTorch's decay. Vectors do not decay."""
    at_rate = functools.partial(optax.adamw, weight_decay=weight_decay, mask=_is_matrix)
    return first_order(task, batch_size, at_rate)


def muon(
    task: Task, batch_size: int, adam_fraction: float = 1.0, weight_decay: float = 0.0
) -> Stepper:
    """Muon, whose inner AdamW runs at `adam_fraction` of the rate."""

    def at_rate(rate: Array | float) -> optax.GradientTransformation:
        return optax.contrib.muon(
            rate,
            weight_decay=weight_decay,
            adam_learning_rate=adam_fraction * rate,
            adam_weight_decay=weight_decay,
            muon_weight_dimension_numbers=muon_axes,
        )

    return first_order(task, batch_size, at_rate)


def lbfgs(task: Task, memory: int) -> Stepper:
    """L-BFGS with its zoom line search, on one flat vector so that its recursion is cheap."""
    optimizer = optax.lbfgs(memory_size=memory)

    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        flat, unravel = ravel_pytree(params)
        step, state = _lbfgs_step(optimizer, lambda x: task.loss(unravel(x), batch), flat, state)
        return unravel(flat + step), state

    return jitted(task, None, lambda params: optimizer.init(ravel_pytree(params)[0]), update)


def adam_then_lbfgs(task: Task, adam_steps: int, memory: int, draw_period: int) -> Stepper:
    """The usual recipe for a physics-informed network, with new points at intervals."""
    second = optax.lbfgs(memory_size=memory)

    def init(params: PyTree) -> PyTree:
        flat, _ = ravel_pytree(params)
        return jnp.int32(0), task.data, optax.adam(1.0).init(flat), second.init(flat)

    def update(params: PyTree, state: PyTree, _: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        (count, batch, moments, pairs), (flat, unravel) = state, ravel_pytree(params)

        def loss_on(batch: PyTree) -> Callable[[Array], Array]:
            return lambda x: task.loss(unravel(x), batch)

        def draw() -> tuple[PyTree, PyTree]:
            batch = task.draw(jax.random.key(count), params)
            # Both gradients of a pair must come from one objective, and no value may be reused.
            before = jax.grad(loss_on(batch))(optax.tree.get(pairs, "params"))
            return batch, optax.tree.set(pairs, updates=before, value=jnp.full((), jnp.inf, float))

        batch, pairs = lax.cond(count % draw_period == 0, draw, lambda: (batch, pairs))

        def by_adam() -> tuple[Array, PyTree, PyTree]:
            return *optax.adam(rate).update(jax.grad(loss_on(batch))(flat), moments), pairs

        def by_lbfgs() -> tuple[Array, PyTree, PyTree]:
            step, renewed = _lbfgs_step(second, loss_on(batch), flat, pairs)
            return step, moments, renewed

        step, *states = lax.cond(count < adam_steps, by_adam, by_lbfgs)
        return unravel(flat + step), (count + 1, batch, *states)

    return jitted(dataclasses.replace(task, draw=None), None, init, update)


def _lbfgs_step(
    optimizer: optax.GradientTransformationExtraArgs, loss: Callable, flat: Array, state: PyTree
) -> tuple[Array, PyTree]:
    value, grad = optax.value_and_grad_from_state(loss)(flat, state=state)
    return optimizer.update(grad, state, flat, value=value, grad=grad, value_fn=loss)


def _is_matrix(params: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def muon_axes(params: PyTree) -> PyTree:
    """Orthogonalize each kernel as (fan-in, fan-out). Embeddings, heads and vectors go to Adam."""

    def axes(path: tuple, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        if leaf.ndim < 2 or any(getattr(k, "key", None) in ("embedding", "head") for k in path[:1]):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map_with_path(axes, params)
