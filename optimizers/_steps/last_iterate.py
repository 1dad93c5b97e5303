"""The step at which conjugate gradient ends."""

import dataclasses

import jax.numpy as jnp

from curvature import CGResult, StoppingRule
from curvature.extend import PyTree, trees
from optimizers._model import LocalModel
from optimizers._steps.protocol import Proposal


@dataclasses.dataclass(frozen=True)
class LastIterate:
    """Stands in for a step rule that is switched off."""

    def propose(self, model: LocalModel, memory: PyTree, stopping_rule: StoppingRule) -> Proposal:
        solve = model._solve(stopping_rule)
        return downhill_proposal(model, solve, solve.solution, memory)


def downhill_proposal(model: LocalModel, solve: CGResult, step: PyTree, memory: PyTree) -> Proposal:
    # Negative curvature can stop CG before it has found any way down, and would do so for good.
    is_stuck = trees.dot(model.gradient, step) >= 0
    fallback = trees.scale(-1 / jnp.where(model.damping > 0, model.damping, 1), model.gradient)
    step, memory = trees.select(is_stuck, (fallback, fallback), (step, memory))
    return Proposal(
        step=step,
        curvature=model.operator.gram([step])[0, 0],
        memory=memory,
        cg_iterations=solve.iterations,
        cg_status=solve.status,
    )
