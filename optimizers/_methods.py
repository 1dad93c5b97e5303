"""The two ways to a proposed step: solving the damped model, and Kronecker descent."""

import dataclasses
from typing import Protocol

import jax.numpy as jnp
from jax import Array, lax

from curvature import Residual, StoppingRule
from curvature.extend import PyTree, trees
from curvature.preconditioners import Preconditioner
from optimizers._damping.first import FirstDamping
from optimizers._inner import Slices, walk
from optimizers._model import LocalModel
from optimizers._regime import Regime
from optimizers._state import HessianFreeState
from optimizers._steps.protocol import Proposal, StepRule
from optimizers._steps.subspace import InPlane, best_in_plane, proposal_in_plane

_UNPRECONDITIONED_ITERATIONS = 30


class Method(Protocol):
    def propose(
        self, model: LocalModel, state: HessianFreeState, regime: Regime, key: Array
    ) -> tuple[LocalModel, Proposal, HessianFreeState]:
        """Return the damped model, a step, and the state with this method's own part renewed."""


@dataclasses.dataclass(frozen=True)
class Solve:
    """Update the preconditioner, and let the step rule run conjugate gradient with it."""

    preconditioner: Preconditioner | None
    stopping_rule: StoppingRule | None
    step_rule: StepRule
    first_damping: FirstDamping

    def propose(
        self, model: LocalModel, state: HessianFreeState, regime: Regime, key: Array
    ) -> tuple[LocalModel, Proposal, HessianFreeState]:
        preconditioner, budget = self.preconditioner, _UNPRECONDITIONED_ITERATIONS
        learned = self._learn(model, state, key)
        # The protocol makes this method and `is_due` optional.
        if preconditioner is not None and hasattr(preconditioner, "mean_curvature"):
            mean = preconditioner.mean_curvature(learned, model.operator)
            model = dataclasses.replace(model, _mean_curvature=mean)
        model = model._damped(self.first_damping.fill_in(model, state.damping))
        if preconditioner is not None:
            inverse = preconditioner.inverse(learned, model.operator)
            model, budget = dataclasses.replace(model, inverse=inverse), inverse.iterations
        stopping_rule = self.stopping_rule or Residual(rtol=0.0, max_iterations=budget)
        proposal = self.step_rule.propose(model, state.last_step.memory, stopping_rule)
        return model, proposal, state._replace(preconditioner_state=learned)

    def _learn(self, model: LocalModel, state: HessianFreeState, key: Array) -> PyTree:
        preconditioner, old = self.preconditioner, state.preconditioner_state
        if preconditioner is None:
            return None

        def learn() -> PyTree:
            return preconditioner.update(old, model.operator.damped(state.damping), key)

        if hasattr(preconditioner, "is_due"):
            is_due = model._is_finite & preconditioner.is_due(old, state.count)
            return lax.cond(is_due, learn, lambda: old)
        if (new := learn()) is old:
            return old
        return trees.select(model._is_finite & trees.all_finite(new), new, old)


@dataclasses.dataclass(frozen=True)
class Descend:
    """Take steps of `kronecker_descent`: one, or more if the batch has slices to spare.

    A single one on a fixed batch is combined with the last step, to minimize the damped model.
    """

    first_damping: FirstDamping
    slices: Slices | None

    def propose(
        self, model: LocalModel, state: HessianFreeState, regime: Regime, key: Array
    ) -> tuple[LocalModel, Proposal, HessianFreeState]:
        last = state.last_step
        step, count, learned = walk(model, last.descent, regime.is_fixed, self.slices)
        vectors, is_measured = [step, last.memory], regime.is_fixed & (count == 1)
        # With no estimate of the curvature, the first λ comes from the slope alone.
        unknown = dataclasses.replace(model, _mean_curvature=jnp.zeros_like(model.value))
        model = model._damped(self.first_damping.fill_in(unknown, state.damping))

        def as_it_is() -> InPlane:
            # Momentum that points uphill on this batch waits for the next one.
            weight = (trees.dot(model.gradient, vectors[0]) < 0).astype(model.value.dtype)
            damped = weight * model.damping * trees.dot(vectors[0], vectors[0])
            return InPlane(jnp.stack([weight, 0 * weight]), damped, 0 * weight)

        def measured() -> InPlane:
            operator = model._operator_anew().damped(model.damping)
            return best_in_plane(dataclasses.replace(model, operator=operator), vectors)

        # The branches return only scalars: whatever else passes through is copied.
        choice = lax.cond(is_measured, measured, as_it_is)
        proposal = proposal_in_plane(choice, vectors)
        proposal = dataclasses.replace(proposal, cg_iterations=count, _is_damped=is_measured)
        return model, proposal, state._replace(last_step=last._replace(descent=learned))
