"""One step of Hessian-free optimization, by whichever method and parts it is given."""

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array

from curvature import Status
from curvature.extend import PyTree, trees
from optimizers._damping.first import FirstDamping
from optimizers._damping.protocol import AnyDampingRule, adapt
from optimizers._damping.review import Review, review_step
from optimizers._methods import Method
from optimizers._model import LocalModel, as_update, length
from optimizers._regime import Regime
from optimizers._search.protocol import LineSearch, SearchResult
from optimizers._state import HessianFreeInfo, HessianFreeState, Memory
from optimizers._steps.protocol import Proposal


@dataclasses.dataclass(frozen=True)
class Step:
    method: Method
    line_search: LineSearch
    damping_rule: AnyDampingRule
    first_damping: FirstDamping

    def take(
        self, model: LocalModel, state: HessianFreeState, regime: Regime, rate: Array, key: Array
    ) -> tuple[PyTree, HessianFreeState]:
        model, proposal, learned = self.method.propose(model, state, regime, key)
        search = self.line_search.search(model, proposal, rate)
        review = review_step(model, proposal, search, state.last_step, regime)
        damping = adapt(self.damping_rule, model.damping, review)
        damping = jnp.where(proposal._is_damped, damping, model.damping)
        is_rash = self.first_damping.is_rash(model, state.damping, review.reduction_ratio)
        is_rash &= proposal._is_damped
        damping = jnp.where(is_rash, model.damping / self.first_damping.fraction, damping)
        search = dataclasses.replace(search, fraction=jnp.where(is_rash, 0, search.fraction))
        return _conclude(model, proposal, search, review, rate, regime, damping, learned)


def _conclude(
    model: LocalModel,
    proposal: Proposal,
    search: SearchResult,
    review: Review,
    rate: Array,
    regime: Regime,
    damping: Array,
    state: HessianFreeState,
) -> tuple[PyTree, HessianFreeState]:
    """Return the update and the next state. NaN or ∞ leaves no trace but in `count` and `info`."""
    updates, last = as_update(search.step, model._like), state.last_step
    step_norm, ratio = length(updates), review.reduction_ratio
    is_finite = model._is_finite & jnp.isfinite(proposal.curvature + step_norm)
    is_finite &= proposal.cg_status != Status.NON_FINITE
    accepted = is_finite & (search.fraction > 0)
    info = HessianFreeInfo(
        loss=model._loss,
        accepted=accepted,
        reduction_ratio=jnp.where(is_finite & jnp.isfinite(ratio), ratio, 0),
        cg_iterations=proposal.cg_iterations,
        cg_status=jnp.where(is_finite, proposal.cg_status, jnp.int32(Status.NON_FINITE)),
        gradient_norm=model._loss_gradient_norm,
        step_norm=jnp.where(accepted, step_norm, 0),
    )
    memory = Memory(
        memory=trees.select(accepted, proposal.memory, trees.zeros_like(last.memory)),
        rate=rate * search.fraction,
        predicted_decrease=model._predicted_decrease(proposal.step, proposal.curvature),
        was_exact=jnp.array(model._is_exact),
        wins=jnp.asarray(review._wins),
        idle_shares=last.idle_shares,
        regime=regime._replace(objective=jnp.where(accepted, search.value, model.value)),
        descent=None,
        past=None,
    )
    # The methods keep their own states clean, which saves a pass over them here.
    before = state.damping, last._replace(descent=None, past=None, slopes=None)
    damping, memory = trees.select(is_finite, (damping, memory), before)
    count = optax.safe_increment(state.count)
    memory = memory._replace(descent=last.descent, past=last.past, slopes=last.slopes)
    after = HessianFreeState(count, damping, memory, state.preconditioner_state, info)
    return trees.select(accepted, updates, trees.zeros_like(updates)), trees.cast_like(after, state)
