"""K-FAC from kfac-jax, which adapts its own damping, rate and momentum."""

import itertools
import warnings

import jax
import kfac_jax
from jax import Array

from benchmarks.contestants.stepper import Carry, Stepper, one_by_one
from benchmarks.tasks.task import PyTree, Source, Task

_BURN_IN_STEPS = 5

# kfac-jax donates the batch, for which XLA has no use.
warnings.filterwarnings("ignore", "Some donated buffers were not usable")


def kfac(task: Task, batch_size: int, damping: float, inverse_period: int) -> Stepper:
    """`damping` is the first value only. kfac-jax compiles its own step, and forbids `jit`."""

    def loss(params: PyTree, batch: PyTree) -> Array:
        logits = task.forward_fn(params, batch)
        if task.loss_kind == "sigmoid":
            kfac_jax.register_sigmoid_cross_entropy_loss(logits, batch["x"])
        else:
            kfac_jax.register_softmax_cross_entropy_loss(logits, batch["y"])
        return task.loss_fn(logits, batch)

    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(loss),
        l2_reg=0.0,
        use_adaptive_learning_rate=True,
        use_adaptive_momentum=True,
        use_adaptive_damping=True,
        initial_damping=damping,
        inverse_update_period=inverse_period,
        num_burnin_steps=_BURN_IN_STEPS,
    )
    sample = jax.jit(lambda source, step: task.sample(source, step, batch_size))
    key = jax.jit(jax.random.PRNGKey)

    def init(params: PyTree, source: Source) -> Carry:
        return Carry(params, optimizer.init(params, key(0), sample(source, 0)), 0)

    def step(carry: Carry, source: Source, rate: float) -> Carry:
        # The first step draws the batches of the burn-in too.
        first = carry.step + _BURN_IN_STEPS if carry.step else 0
        batches = (sample(source, index) for index in itertools.count(first))
        params, state, _ = optimizer.step(
            carry.params, carry.state, key(carry.step), batches, global_step_int=carry.step
        )
        return Carry(params, state, carry.step + 1)

    # Every fifth step adapts the damping, and is compiled apart.
    return Stepper(init, one_by_one(step), compile_steps=6)
