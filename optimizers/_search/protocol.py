"""What a line search is, and what it returns."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import PyTree, trees
from optimizers._model import LocalModel
from optimizers._steps.protocol import Proposal


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The outcome of a line search.

    Attributes:
        step: What is added to the parameters, learning rate included.
        fraction: The part of the learning rate that the search kept; 0 refuses the step.
        value: The objective after `step`.
        trial_rate: The multiple of the proposed step by which ρ, and so the damping, is judged.
            With 1, a small learning rate does not flatter the model.
        trial_value: The objective there.
    """

    step: PyTree
    fraction: Array
    value: Array
    trial_rate: Array
    trial_value: Array
    # How hard it was to bend the trial, from 0 to 1.
    _effort: Array | float = 0.0


class LineSearch(Protocol):
    """Decides how much of a proposed step is taken."""

    def search(self, model: LocalModel, proposal: Proposal, learning_rate: Array) -> SearchResult:
        """Return the step to take. `model.value_at` tries one, by a forward pass."""


class NoSearch:
    """Stands in for a line search that is switched off."""

    def search(self, model: LocalModel, proposal: Proposal, learning_rate: Array) -> SearchResult:
        step = trees.scale(learning_rate, proposal.step)
        value, rate = model.value_at(step), jnp.where(proposal._is_damped, 1, learning_rate)
        trial = lax.cond(
            rate == learning_rate, lambda: value, lambda: model.value_at(proposal.step)
        )
        whole = jnp.ones_like(learning_rate)
        return SearchResult(
            step=step, fraction=whole, value=value, trial_rate=rate, trial_value=trial
        )
