"""The energy natural gradient (Müller and Zeinhofer, 2023) from jinns."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jinns.optimizers import vanilla_ngd
from jinns.parameters import Params

from benchmarks.contestants.stepper import Stepper, jitted
from benchmarks.tasks.pde import gradients_by_point
from benchmarks.tasks.task import PyTree, Task

_NEWEST_WEIGHT = 0.1


def natural_gradient(task: Task, damping: float) -> Stepper:
    """jinns wants an axis for the equations of a system, and its own container of parameters.

    The terms are scaled by the rule of `BalanceTerms`, from the rows that jinns needs anyway.
    """
    search = optax.scale_by_backtracking_linesearch(max_backtracking_steps=15)
    optimizer = vanilla_ngd(gram_reg=damping, linesearch=search)

    def init(params: PyTree) -> PyTree:
        return optimizer.init(Params(params)), jnp.zeros(len(task.data)), jnp.zeros(())

    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        (inner, logs, count), rows = state, gradients_by_point(task, params, batch)
        sizes = [optax.tree.norm(rows[name], squared=True) / len(batch[name]) for name in batch]
        logs += jnp.maximum(1 / (count + 1), _NEWEST_WEIGHT) * (jnp.log(jnp.stack(sizes)) - logs)
        scales = dict(zip(batch, jnp.exp((logs.mean() - logs) / 2), strict=True))

        def as_system(terms: dict[str, PyTree]) -> PyTree:
            return {
                name: jax.tree.map(lambda leaf, scale=scale: scale * leaf[:, None], terms[name])
                for name, scale in scales.items()
            }

        def residuals(params: Params, batch: PyTree) -> PyTree:
            return as_system(task.forward_fn(params.nn_params, batch))

        samples = (
            first := residuals(Params(params), batch),
            {name: Params(term) for name, term in as_system(rows).items()},
            {name: len(points) ** -0.5 for name, points in batch.items()},
        )
        loss, value = SimpleNamespace(evaluate_per_sample=residuals), 2 * task.loss_fn(first, batch)
        updates, inner = optimizer.update(samples, inner, Params(params), loss, batch, value)
        return optax.apply_updates(params, updates.nn_params), (inner, logs, count + 1)

    return jitted(task, None, init, update, has_long_steps=True)
