"""One step of Hessian-free optimization, from whichever parts it is given."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from curvature import Residual, Status, StoppingRule
from curvature import _trees as trees
from curvature._convolutions import with_fast_convolutions
from curvature._trees import PyTree
from curvature._validation import check_nonnegative, checked_params
from curvature.preconditioners import Automatic, Kronecker, Preconditioner
from optimizers._curvatures import Function
from optimizers._damping import DampingRule, NoiseAware, initial_damping, keep_in_range
from optimizers._line_search import LineSearch
from optimizers._model import LocalModel, Objective, as_update, length
from optimizers._review import (
    Review,
    count_changed_batches,
    count_noisy_steps,
    predicted_decrease,
    review_step,
)
from optimizers._state import HessianFreeInfo, HessianFreeState, LastStep
from optimizers._steps import StepRule

_UNPRECONDITIONED_ITERATIONS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm:
    objective: Objective
    learning_rate: optax.ScalarOrSchedule
    init_damping: Any
    preconditioner: Preconditioner | None
    stopping_rule: StoppingRule | None
    step_rule: StepRule
    line_search: LineSearch
    damping_rule: DampingRule | Callable[[Array, Array], Array] | None

    def __post_init__(self) -> None:
        if self.init_damping is not None:
            check_nonnegative("init_damping", self.init_damping)
        if not callable(self.learning_rate):
            check_nonnegative("learning_rate", self.learning_rate)

    def init(self, params: PyTree) -> HessianFreeState:
        params = trees.to_real(checked_params(params))
        dtype = trees.scalar_dtype(params)

        # Every field gets a buffer of its own, so that the state can be donated.
        def zero(dtype: Any = dtype) -> Array:
            return jnp.zeros((), dtype)

        return HessianFreeState(
            count=zero(jnp.int32),
            damping=zero() if self.init_damping is None else jnp.array(self.init_damping, dtype),
            last_step=LastStep(
                trees.zeros_like(params), zero(), zero(), zero(), zero(jnp.int32), zero(jnp.int32)
            ),
            preconditioner_state=self.preconditioner and self.preconditioner.init(params),
            info=HessianFreeInfo(
                zero(), zero(bool), zero(), zero(jnp.int32), zero(jnp.int32), zero(), zero()
            ),
        )

    def update(
        self,
        grads: PyTree,
        state: HessianFreeState,
        params: PyTree = None,
        *,
        batch: PyTree = None,
        context: Any = None,
        curvature_batch: PyTree = None,
        value_fn: Function | None = None,
        **unused: Any,
    ) -> tuple[PyTree, HessianFreeState]:
        if params is None:
            raise ValueError("update needs params. Call update(grads, state, params, batch=batch).")
        params = checked_params(params)
        # A state restored from a checkpoint holds NumPy arrays.
        state = jax.tree.map(jnp.asarray, state)
        given = dict(batch=batch, context=context, curvature_batch=curvature_batch)
        return with_fast_convolutions(
            lambda: self._step(grads, state, params, value_fn=value_fn, **given)
        )

    def _step(
        self, grads: PyTree, state: HessianFreeState, params: PyTree, **given: Any
    ) -> tuple[PyTree, HessianFreeState]:
        matrix_key, sample_key = jax.random.split(_step_key(state.count))
        last = state.last_step

        model = self.objective.local_model(params, grads, matrix_key, **given)
        model = dataclasses.replace(
            model, noisy_steps=last.noisy_steps, last_decrease=last.predicted_decrease
        )
        model = model.damped(self._damping(model, state))
        model, preconditioner_state = self._precondition(model, state, sample_key)
        stopping_rule = self._stopping(model)
        proposal = self.step_rule.propose(model, last.memory, stopping_rule)
        rate = self._rate(state)
        search = self.line_search.search(model, proposal, rate)
        changed_batches = count_changed_batches(model, last)
        review = review_step(model, proposal, search, last, changed_batches > 0)
        damping = self._adapt(model.damping, review)

        updates = as_update(search.step, params)
        gradient_norm, step_norm = length(model.loss_gradient), length(updates)
        is_finite = (proposal.cg_status != Status.NON_FINITE) & trees.all_finite(
            (model.value, gradient_norm, proposal.curvature, step_norm)
        )
        accepted = is_finite & (search.fraction > 0)
        this_step = LastStep(
            memory=trees.select(accepted, proposal.memory, trees.zeros_like(last.memory)),
            rate=rate * search.fraction,
            predicted_decrease=predicted_decrease(model, proposal.step, proposal.curvature),
            objective=jnp.where(accepted, search.value, model.value),
            changed_batches=changed_batches,
            # A short last batch may be solved exactly, and then leaves no average in the memory.
            noisy_steps=count_noisy_steps(last.noisy_steps, review)
            * (stopping_rule.max_iterations == 1),
        )
        ratio = review.reduction_ratio
        info = HessianFreeInfo(
            loss=model.loss,
            accepted=accepted,
            reduction_ratio=jnp.where(is_finite & jnp.isfinite(ratio), ratio, 0),
            cg_iterations=proposal.cg_iterations,
            cg_status=jnp.where(is_finite, proposal.cg_status, jnp.int32(Status.NON_FINITE)),
            gradient_norm=gradient_norm,
            step_norm=jnp.where(accepted, step_norm, 0),
        )
        damping, last = trees.select(is_finite, (damping, this_step), (state.damping, last))
        count = optax.safe_increment(state.count)
        new_state = HessianFreeState(count, damping, last, preconditioner_state, info)
        updates = trees.select(accepted, updates, trees.zeros_like(updates))
        return updates, trees.cast_like(new_state, state)

    def _damping(self, model: LocalModel, state: HessianFreeState) -> Array:
        if self.init_damping is not None:
            return state.damping
        chosen = self.preconditioner
        if isinstance(chosen, Automatic):
            chosen = chosen.choose(model.operator)
        # NoiseAware lowers λ quickly, other rules may not.
        fraction = 0.1 if isinstance(self.damping_rule, NoiseAware) else 0.01
        if isinstance(self.damping_rule, NoiseAware) and isinstance(chosen, Kronecker):
            # A few heavily damped steps do a deep network lasting harm. Here λ can start below the
            # mean eigenvalue, since it leaps to a floor that the estimated curvature sets.
            fraction /= trees.size(model.params)
        return initial_damping(model, state.damping, fraction)

    def _precondition(
        self, model: LocalModel, state: HessianFreeState, key: Array
    ) -> tuple[LocalModel, PyTree]:
        preconditioner, old = self.preconditioner, state.preconditioner_state
        if preconditioner is None:
            return model, None

        def learn() -> PyTree:
            return preconditioner.update(old, model.operator, key)

        is_clean = jnp.isfinite(model.value + length(model.loss_gradient))
        if hasattr(preconditioner, "is_due"):
            new = lax.cond(is_clean & preconditioner.is_due(old, state.count), learn, lambda: old)
        else:
            new = learn()
            new = trees.select(is_clean & trees.all_finite(new), new, old)
        return dataclasses.replace(model, inverse=preconditioner.inverse(new, model.operator)), new

    def _stopping(self, model: LocalModel) -> StoppingRule:
        budget = model.inverse.iterations if model.inverse else _UNPRECONDITIONED_ITERATIONS
        return self.stopping_rule or Residual(rtol=0.0, max_iterations=budget)

    def _rate(self, state: HessianFreeState) -> Array:
        rate = (
            self.learning_rate(state.count) if callable(self.learning_rate) else self.learning_rate
        )
        return jnp.asarray(rate, state.damping.dtype)

    def _adapt(self, damping: Array, review: Review) -> Array:
        rule = self.damping_rule
        if rule is None:
            return damping
        adapted = (
            rule(damping, review.reduction_ratio)
            if callable(rule)
            else rule.update(damping, review)
        )
        return keep_in_range(jnp.asarray(adapted, damping.dtype))


def _step_key(count: Array) -> Array:
    # The implementation is named, so that a run does not depend on jax.config.
    return jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), count)
