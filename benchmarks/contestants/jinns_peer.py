"""The energy natural gradient (Müller and Zeinhofer, 2023) from jinns."""

from types import SimpleNamespace

import jax
import optax
from jax import Array
from jinns.optimizers import vanilla_ngd
from jinns.parameters import Params

from benchmarks.contestants.stepper import Stepper, jitted
from benchmarks.tasks.pde import gradients_by_point
from benchmarks.tasks.task import PyTree, Task


def natural_gradient(task: Task, damping: float) -> Stepper:
    """jinns wants an axis for the equations of a system, and its own container of parameters."""
    search = optax.scale_by_backtracking_linesearch(max_backtracking_steps=15)
    optimizer = vanilla_ngd(gram_reg=damping, linesearch=search)

    def as_system(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[:, None], tree)

    def residuals(params: Params, batch: PyTree) -> PyTree:
        return as_system(task.forward_fn(params.nn_params, batch))

    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        rows = as_system(gradients_by_point(task, params, batch))
        samples = (
            residuals(Params(params), batch),
            {name: Params(term) for name, term in rows.items()},
            {name: len(points) ** -0.5 for name, points in batch.items()},
        )
        loss, value = SimpleNamespace(evaluate_per_sample=residuals), 2 * task.loss(params, batch)
        updates, state = optimizer.update(samples, state, Params(params), loss, batch, value)
        return optax.apply_updates(params, updates.nn_params), state

    return jitted(task, None, lambda p: optimizer.init(Params(p)), update, has_long_steps=True)
