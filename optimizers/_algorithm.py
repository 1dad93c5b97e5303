"""One step of Hessian-free optimization, from whichever parts it is given."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from curvature import Residual, Status, StoppingRule
from curvature._core import trees
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.trees import PyTree
from curvature._core.validation import check_nonnegative, checked_params
from curvature.preconditioners import Preconditioner
from optimizers._curvatures import Function
from optimizers._damping import AnyDampingRule, adapt, initial_damping
from optimizers._line_search import Armijo, NoSearch
from optimizers._model import LocalModel, Proposal, length
from optimizers._objective import Objective, as_update
from optimizers._review import Review, remember_step, review_step
from optimizers._state import HessianFreeInfo, HessianFreeState, LastStep, Pace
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
    line_search: Armijo | NoSearch
    damping_rule: AnyDampingRule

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
                memory=trees.zeros_like(params),
                rate=zero(),
                predicted_decrease=zero(),
                was_exact=zero(bool),
                objective=zero(),
                changed_batches=zero(jnp.int32),
                noisy_steps=zero(jnp.int32),
                pace=Pace(zero(), zero()),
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

        model = self.objective.local_model(params, grads, state.last_step, matrix_key, **given)
        preconditioner_state = self._learn(model, state, sample_key)
        model = self._damp_and_precondition(model, state.damping, preconditioner_state)
        proposal = self.step_rule.propose(model, state.last_step.memory, self._stopping(model))
        search = self.line_search._search(model, proposal, self._rate(state))
        review = review_step(model, proposal, search)
        damping = adapt(self.damping_rule, model.damping, review)
        last_step = remember_step(model, proposal, search, review)

        updates = as_update(search.step, params)
        info = _describe(model, proposal, review, updates)
        # A batch that is not finite leaves no trace but in `count` and `info`.
        damping, last_step = trees.select(
            info.cg_status == Status.NON_FINITE,
            (state.damping, state.last_step),
            (damping, last_step),
        )
        count = optax.safe_increment(state.count)
        new_state = HessianFreeState(count, damping, last_step, preconditioner_state, info)
        updates = trees.select(info.accepted, updates, trees.zeros_like(updates))
        return updates, trees.cast_like(new_state, state)

    def _learn(self, model: LocalModel, state: HessianFreeState, key: Array) -> PyTree:
        """Return the preconditioner's state, once it has seen this step's curvature."""
        preconditioner, old = self.preconditioner, state.preconditioner_state
        if preconditioner is None:
            return None

        def learn() -> PyTree:
            return preconditioner.update(old, model.operator.damped(state.damping), key)

        is_clean = jnp.isfinite(model.value + model._loss_gradient_norm)
        if hasattr(preconditioner, "is_due"):
            return lax.cond(is_clean & preconditioner.is_due(old, state.count), learn, lambda: old)
        new = learn()
        return trees.select(is_clean & trees.all_finite(new), new, old)

    def _damp_and_precondition(
        self, model: LocalModel, damping: Array, learned: PyTree
    ) -> LocalModel:
        preconditioner = self.preconditioner
        if preconditioner is not None and hasattr(preconditioner, "mean_curvature"):
            mean = preconditioner.mean_curvature(learned, model.operator)
            model = dataclasses.replace(model, _mean_curvature=mean)
        if self.init_damping is None:
            damping = initial_damping(model, damping, self.damping_rule)
        operator = model.operator.damped(damping)
        inverse = None if preconditioner is None else preconditioner.inverse(learned, operator)
        return dataclasses.replace(model, operator=operator, damping=damping, inverse=inverse)

    def _stopping(self, model: LocalModel) -> StoppingRule:
        budget = model.inverse.iterations if model.inverse else _UNPRECONDITIONED_ITERATIONS
        return self.stopping_rule or Residual(rtol=0.0, max_iterations=budget)

    def _rate(self, state: HessianFreeState) -> Array:
        rate = (
            self.learning_rate(state.count) if callable(self.learning_rate) else self.learning_rate
        )
        return jnp.asarray(rate, state.damping.dtype)


def _describe(
    model: LocalModel, proposal: Proposal, review: Review, updates: PyTree
) -> HessianFreeInfo:
    step_norm, ratio = length(updates), review.reduction_ratio
    is_finite = (proposal.cg_status != Status.NON_FINITE) & trees.all_finite(
        (model.value, model._loss_gradient_norm, proposal.curvature, step_norm)
    )
    accepted = is_finite & (review.search_fraction > 0)
    return HessianFreeInfo(
        loss=model._loss,
        accepted=accepted,
        reduction_ratio=jnp.where(is_finite & jnp.isfinite(ratio), ratio, 0),
        cg_iterations=proposal.cg_iterations,
        cg_status=jnp.where(is_finite, proposal.cg_status, jnp.int32(Status.NON_FINITE)),
        gradient_norm=model._loss_gradient_norm,
        step_norm=jnp.where(accepted, step_norm, 0),
    )


def _step_key(count: Array) -> Array:
    # The implementation is named, so that a run does not depend on jax.config.
    return jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), count)
