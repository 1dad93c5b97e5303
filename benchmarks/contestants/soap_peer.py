"""SOAP (Vyas et al., 2024) from opttx."""

from types import SimpleNamespace

import jax
import opttx
from jax import Array

from benchmarks.contestants.stepper import Stepper, jitted
from benchmarks.tasks.task import PyTree, Task


def soap(
    task: Task,
    inverse_period: int,
    batch_size: int | None = None,
    draw_period: int | None = None,
    weight_decay: float = 0.0,
    longest_side: int = 10_000,
) -> Stepper:
    """opttx preconditions only matrices, so it gets each kernel as (fan-in, fan-out)."""
    like = task.init(0)

    def as_matrices(params: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]) if x.ndim > 2 else x, params)

    def as_given(matrices: PyTree) -> PyTree:
        return jax.tree.map(lambda x, model: x.reshape(model.shape), matrices, like)

    def evaluate(variables: PyTree, batch: PyTree, **unused: object) -> dict[str, Array]:
        return {"loss": task.loss(as_given(variables["params"]), batch)}

    optimizer = opttx.SOAP(
        SimpleNamespace(evaluate=evaluate),
        precond_frequency=inverse_period,
        weight_decay=weight_decay,
        max_precond_dim=longest_side,
    )

    def train_state(params: PyTree, state: PyTree) -> opttx.TrainState:
        return opttx.TrainState(step=0, params=as_matrices(params), opt_state=state, apply_fn=None)

    def update(params: PyTree, state: PyTree, batch: PyTree, rate: Array) -> tuple[PyTree, PyTree]:
        after, _ = optimizer.step(train_state(params, state), batch, {"learning_rate": rate})
        return as_given(after.params), after.opt_state

    def init(params: PyTree) -> PyTree:
        return optimizer.init(train_state(params, None)).opt_state

    return jitted(task, batch_size, init, update, draw_period=draw_period)
