"""One step of Hessian-free optimization, from whichever parts it is given."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from curvature import Status
from curvature.extend import PyTree, trees, validation, with_fast_convolutions
from curvature.preconditioners import Sketch
from optimizers import _regime as regimes
from optimizers._damping.protocol import AnyDampingRule, adapt
from optimizers._damping.review import Review, review_step
from optimizers._descent import state as descent
from optimizers._descent.step import DescentState
from optimizers._fit.units import Fit, Slope
from optimizers._fit.update import update_factored, update_fit
from optimizers._hyperparameters import rate_at
from optimizers._methods import Descend, Method, Solve
from optimizers._migration import migrate_state
from optimizers._model import LocalModel, length
from optimizers._objective import Objective, as_update
from optimizers._recall import Recall, no_past
from optimizers._search.protocol import LineSearch, SearchResult
from optimizers._share import FollowWhole, Guarded, share_of, share_or_whole, with_spare_room
from optimizers._state import HessianFreeInfo, HessianFreeState, LastStep, Learned, Memory
from optimizers._steps.protocol import Proposal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm:
    objective: Objective
    learning_rate: optax.ScalarOrSchedule
    init_damping: Any
    solve: Solve
    recall: Recall | None
    descend: Descend | None
    takes_shares: bool
    line_search: LineSearch
    damping_rule: AnyDampingRule

    def _step(
        self,
        model: LocalModel,
        state: HessianFreeState,
        key: Array,
        same_batch: ArrayLike | None,
        is_fit: bool,
    ) -> tuple[PyTree, HessianFreeState]:
        last = state.last_step
        rate = jnp.asarray(rate_at(self.learning_rate, state.count), state.damping.dtype)
        regime = regimes.observe(last.regime, model, last.predicted_decrease, same_batch)

        def by(method: Method) -> tuple[PyTree, HessianFreeState]:
            damped, proposal, learned = method.propose(model, state, regime, key)
            search = self.line_search.search(damped, proposal, rate)
            review = review_step(damped, proposal, search, last, regime.batch_changes)
            damping = adapt(self.damping_rule, damped.damping, review)
            damping = jnp.where(proposal._is_damped, damping, damped.damping)
            return _conclude(damped, proposal, search, review, rate, regime, damping, learned)

        # A state may come from an optimizer with another preconditioner.
        if self.recall and last.past and not is_fit and self.recall.suits(model.operator):
            return by(self.recall)
        if self.descend is None or last.descent is None or is_fit:
            return by(self.solve)
        descend = self.descend
        return regimes.solve_or_descend(
            lambda: by(self.solve),
            lambda: by(descend),
            self.solve.preconditioner,
            model.operator,
            regime,
            has_descended=descent.has_begun(last.descent),
        )

    def _step_on_share(
        self,
        whole: LocalModel,
        model_with: Callable[..., LocalModel],
        state: HessianFreeState,
        keys: Array,
        same_batch: ArrayLike | None,
    ) -> tuple[PyTree, HessianFreeState]:
        def on(model: LocalModel) -> tuple[PyTree, HessianFreeState]:
            return self._step(model, state, keys[1], same_batch, is_fit=False)

        sketch = self.solve.choose(whole.operator)
        if not isinstance(sketch, Sketch) or (share := share_of(whole, sketch, keys[0])) is None:
            return on(whole)
        try:
            model = dataclasses.replace(model_with(batch=share), _loss=whole._loss)
        except Exception:
            # The model and the loss are the user's, and may refuse another size in any way.
            return on(whole)
        guarded = dataclasses.replace(
            self,
            solve=dataclasses.replace(self.solve, preconditioner=with_spare_room(sketch, whole)),
            recall=None,
            descend=None,
            line_search=Guarded(self.line_search, whole),
            damping_rule=FollowWhole(),
        )
        return share_or_whole(
            lambda: guarded._step(model, state, keys[1], False, is_fit=False),
            # Linearizing again keeps the whole batch's activations out of the other branch.
            lambda: on(model_with()),
            whole.value,
            model.value,
            rate_at(self.learning_rate, state.count),
            state,
        )

    def init(self, params: PyTree) -> HessianFreeState:
        # optax.tree_map_params passes an empty tree, to find what is shaped like the parameters.
        is_probe = not jax.tree.leaves(params)
        params = params if is_probe else validation.checked_params(params)
        working, dtype = trees.to_real(params), trees.scalar_dtype(params)
        # The layout depends on no other part, so a checkpoint outlasts a change of those.
        preconditioner = self.solve.preconditioner

        # Every field gets a buffer of its own, so that the state can be donated.
        def zero(dtype: Any = dtype) -> Array:
            return jnp.zeros((), dtype)

        def opaque(part: Any, tree: PyTree) -> PyTree:
            return None if part is None else zero() if is_probe else part.init(tree)

        return HessianFreeState(
            count=zero(jnp.int32),
            damping=zero() if self.init_damping is None else jnp.array(self.init_damping, dtype),
            last_step=Memory(
                memory=trees.zeros_like(working),
                rate=zero(),
                predicted_decrease=zero(),
                was_exact=zero(bool),
                wins=zero(jnp.int32),
                idle_shares=zero(jnp.int32),
                regime=regimes.no_evidence(dtype),
                descent=opaque(descent if regimes.may_descend(preconditioner) else None, params),
                past=zero() if is_probe else no_past(preconditioner, working),
            ),
            preconditioner_state=opaque(preconditioner, working),
            info=HessianFreeInfo(
                zero(), zero(bool), zero(), zero(jnp.int32), zero(jnp.int32), zero(), zero()
            ),
        )

    def update(
        self,
        grads: PyTree,
        state: HessianFreeState | Fit | Slope,
        params: PyTree = None,
        *,
        same_batch: ArrayLike | None = None,
        **keywords: Any,
    ) -> tuple[PyTree, HessianFreeState | Fit | Slope]:
        """Only fits pass a `Fit` or a `Slope`, and only `least_squares` passes `residuals`."""
        if params is None:
            raise ValueError("update needs params. Call update(grads, state, params, batch=batch).")
        params = validation.checked_params(params)
        if isinstance(state.preconditioner_state, Learned):
            raise ValueError(
                "state was made with balance. Start from this optimizer's init(params)."
            )
        last = state.last_step
        if isinstance(last, LastStep) or isinstance(last.descent, DescentState):
            state = migrate_state(state, self.init(params))
        # A state restored from a checkpoint holds NumPy arrays.
        state = jax.tree.map(jnp.asarray, state)

        def step() -> tuple[PyTree, HessianFreeState | Fit | Slope]:
            if isinstance(state, Fit) and "residuals" in keywords:
                return update_factored(self, state, params, keywords["residuals"])
            # The implementation is named, so that a run does not depend on jax.config.
            key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), state.count)
            keys = jax.random.split(key)
            if isinstance(state, Fit):
                return update_fit(self, state, params, grads, keys, keywords)

            def model_with(**replaced: PyTree) -> LocalModel:
                return self.objective.local_model(params, grads, keys[0], keywords | replaced)

            model = model_with()
            if isinstance(state, Slope):
                return trees.zeros_like(params), state._replace(gradient=model.gradient)
            is_plain = all(keywords.get(name) is None for name in ("value_fn", "curvature_batch"))
            if self.takes_shares and is_plain and not jax.tree.leaves(grads):
                return self._step_on_share(model, model_with, state, keys, same_batch)
            return self._step(model, state, keys[1], same_batch, is_fit=False)

        return with_fast_convolutions(step)


def _conclude(
    model: LocalModel,
    proposal: Proposal,
    search: SearchResult,
    review: Review,
    rate: Array,
    regime: regimes.Regime,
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
    before = state.damping, last._replace(descent=None, past=None)
    damping, memory = trees.select(is_finite, (damping, memory), before)
    count = optax.safe_increment(state.count)
    memory = memory._replace(descent=last.descent, past=last.past)
    after = HessianFreeState(count, damping, memory, state.preconditioner_state, info)
    return trees.select(accepted, updates, trees.zeros_like(updates)), trees.cast_like(after, state)
