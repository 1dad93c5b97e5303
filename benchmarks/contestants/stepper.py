"""The one shape to which every optimizer is adapted."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.tasks.task import PyTree, Source, Task


class Carry(NamedTuple):
    params: PyTree
    state: PyTree
    step: Array | int
    # The points in use, if they last for several steps.
    batch: PyTree = None


class Stepper(NamedTuple):
    """An optimizer bound to a task.

    Attributes:
        init: Maps parameters and data to the first carry.
        advance: Maps a carry, which it may consume, the data, a rate and a number of steps to the
            carry after those steps.
        compile_steps: After this many steps, everything has been compiled.
    """

    init: Callable[[PyTree, Source], Carry]
    advance: Callable[[Carry, Source, float, int], Carry]
    compile_steps: int = 1


def one_by_one(
    step: Callable[[Carry, Source, float], Carry],
) -> Callable[[Carry, Source, float, int], Carry]:
    """Dispatch each step from Python, without waiting for the one before."""

    def advance(carry: Carry, source: Source, rate: float, count: int) -> Carry:
        for _ in range(count):
            carry = step(carry, source, rate)
        return carry

    return advance


def jitted(
    task: Task,
    batch_size: int | None,
    init: Callable[[PyTree], PyTree],
    update: Callable[[PyTree, PyTree, PyTree, Array], tuple[PyTree, PyTree]],
    has_long_steps: bool = False,
    draw_period: int | None = None,
) -> Stepper:
    """Compile `update(params, state, batch, rate) -> params, state` with the batch's sampling."""

    def first_carry(params: PyTree, source: Source) -> Carry:
        # Copies, since a buffer can be donated only once. Strong types, or step 2 compiles anew.
        carry = Carry(params, init(params), jnp.int32(0), task.data if draw_period else None)
        return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), carry)

    def step(carry: Carry, source: Source, rate: Array) -> Carry:
        def draw() -> PyTree:
            if task.draw is None:
                return task.sample(source, carry.step, batch_size)
            key = jax.random.fold_in(jax.random.key(source.order[0]), carry.step)
            return task.draw(key, carry.params)

        kept = None
        if draw_period:
            kept = jax.lax.cond(carry.step % draw_period == 0, draw, lambda: carry.batch)
        batch = draw() if kept is None else kept
        return Carry(*update(carry.params, carry.state, batch, rate), carry.step + 1, kept)

    def loop(carry: Carry, source: Source, rate: Array, count: Array) -> Carry:
        return jax.lax.fori_loop(0, count, lambda _, c: step(c, source, rate), carry)

    if task.axis_name:
        axes = {"in_axes": (None, None, None, 0), "out_axes": None, "donate_argnums": 0}
        mapped = jax.pmap(lambda *args: step(*args[:-1]), task.axis_name, **axes)
        devices = jnp.arange(jax.device_count())
        return Stepper(first_carry, one_by_one(lambda *args: mapped(*args, devices)), 2)
    # A compiled loop makes small steps up to twice as fast, but XLA's CPU backend runs the
    # gradient of a convolution about nine times slower inside one, and shares less work there.
    if task.convolutional or has_long_steps:
        return Stepper(first_carry, one_by_one(jax.jit(step, donate_argnums=0)), compile_steps=2)
    return Stepper(first_carry, jax.jit(loop, donate_argnums=0))


def first_order(
    task: Task, batch_size: int | None, at_rate: Callable[..., optax.GradientTransformation]
) -> Stepper:
    """Adapt an optax transformation of gradients, which `at_rate` builds for a learning rate."""

    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        updates, state = at_rate(rate).update(jax.grad(task.loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return jitted(task, batch_size, at_rate(1.0).init, update)
