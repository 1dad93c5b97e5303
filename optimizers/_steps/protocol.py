"""What a step rule is, and what it returns."""

import dataclasses
from typing import Protocol

import jax
from jax import Array

from curvature import StoppingRule
from curvature.extend import PyTree
from optimizers._model import LocalModel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Proposal:
    """A step that a step rule has chosen.

    Attributes:
        step: The step, before the line search and the learning rate.
        curvature: stepᵀ·operator·step, damping included.
        memory: A vector like the parameters, which the rule gets back at the next step.
        cg_iterations: The number of CG iterations spent.
        cg_status: The `curvature.Status` with which they ended.
    """

    step: PyTree
    curvature: Array
    memory: PyTree
    cg_iterations: Array
    cg_status: Array
    # The last step's curvature on this batch, from a rule whose memory is that step.
    _memory_curvature: Array | None = None
    # Replaces λ‖step‖² / curvature as the damping's share.
    _damping_share: Array | None = None
    # Whether λ shaped the step. If not, the step says nothing about λ.
    _is_damped: Array | bool = True


class StepRule(Protocol):
    """Solves the damped model approximately, and proposes a step."""

    def propose(self, model: LocalModel, memory: PyTree, stopping_rule: StoppingRule) -> Proposal:
        """Return a step. `memory` is the last proposal's, but zero at first and after a refusal."""
