"""The optax side of `hessian_free`: its state, and the way from `update`'s arguments to a step."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from curvature.extend import Batches, PyTree, trees, validation, with_fast_convolutions
from curvature.preconditioners import Automatic, Sketch
from optimizers import _regime as regimes
from optimizers._damping.first import FirstDamping
from optimizers._descent import state as descent
from optimizers._descent.step import DescentState
from optimizers._hyperparameters import rate_at
from optimizers._inner import Slices
from optimizers._methods import Descend, Method, Solve
from optimizers._migration import migrate_state
from optimizers._model import LocalModel
from optimizers._objective import Objective
from optimizers._plan import Parts, Plan, plan_of
from optimizers._problems import units
from optimizers._problems.balance import BalanceTerms, check_call, first_sizes, on_balanced
from optimizers._recall import Recall, no_past
from optimizers._search.protocol import NoSearch
from optimizers._share import FollowWhole, Guarded, share_of, share_or_whole, with_spare_room
from optimizers._state import HessianFreeInfo, HessianFreeState, LastStep, Learned, Memory
from optimizers._step import Step
from optimizers._steps.last_iterate import LastIterate

Update = tuple[PyTree, HessianFreeState]


class Call(NamedTuple):
    """An optimizer, and the objective that one call of its `update` has defined."""

    optimizer: "HessianFree"
    objective: Objective


# `minimize` and `explain` reach the optimizer through any wrappers by this, while they trace it.
# It returns the objective on a fixed batch to step on, or None for no step.
interceptor = contextvars.ContextVar[Callable[[Call], Objective | None] | None](
    "interceptor", default=None
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class HessianFree:
    objective: Objective
    parts: Parts
    learning_rate: optax.ScalarOrSchedule
    init_damping: Any
    first_damping: FirstDamping
    balance: BalanceTerms | None

    def init(self, params: PyTree) -> HessianFreeState:
        # optax.tree_map_params passes an empty tree, to find what is shaped like the parameters.
        is_probe = not jax.tree.leaves(params)
        params = params if is_probe else validation.checked_params(params)
        working, dtype = trees.to_real(params), trees.scalar_dtype(params)
        preconditioner = self.parts.preconditioner

        # Every field gets a buffer of its own, so that the state can be donated.
        def zero(dtype: Any = dtype) -> Array:
            return jnp.zeros((), dtype)

        def opaque(init: Callable[..., PyTree], *args: PyTree) -> PyTree:
            return zero() if is_probe else init(*args)

        learns = preconditioner is not None and not self.parts.never_learns
        learned = opaque(preconditioner.init, working) if learns and preconditioner else None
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
                descent=opaque(descent.init, params) if self.parts.has_descent else None,
                past=opaque(no_past, preconditioner, working),
                slopes=opaque(units.no_slopes, preconditioner, working),
            ),
            preconditioner_state=Learned(learned, first_sizes(dtype)) if self.balance else learned,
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
        same_batch: ArrayLike | None = None,
        **keywords: Any,
    ) -> Update:
        if params is None:
            raise ValueError("update needs params. Call update(grads, state, params, batch=batch).")
        params = validation.checked_params(params)
        check_call(self.balance, grads, state, keywords)
        objective = self.objective.called_with(params, grads, keywords)
        if (intercept := interceptor.get()) is None:
            return self._update(objective, params, state, same_batch)
        # The model may hold an optimizer of its own.
        interceptor.set(None)
        with jax.disable_jit(False):
            if (changed := intercept(Call(self, objective))) is None:
                return trees.zeros_like(params), state
            return self._update(changed, params, state, same_batch=True)

    def _update(
        self,
        objective: Objective,
        params: PyTree,
        state: HessianFreeState,
        same_batch: ArrayLike | None,
    ) -> Update:
        last = state.last_step
        if isinstance(last, LastStep) or isinstance(last.descent, DescentState):
            state = migrate_state(state, self.init(params))
        # A state restored from a checkpoint holds NumPy arrays.
        state = jax.tree.map(jnp.asarray, state)
        plan = self.plan(objective, params, same_batch)

        def step(objective: Objective, params: PyTree, state: HessianFreeState) -> units.Stepped:
            stepping = functools.partial(self._step, plan, same_batch, params)
            if self.balance is None:
                return stepping(objective, state)
            return on_balanced(self.balance, stepping, objective, params, state, plan.dense_solver)

        def on_any() -> Update:
            if not plan.is_flat:
                return step(objective, params, state)[:2]
            # Weight decay and a λ that was given have their meaning in the caller's units.
            may_rescale = self.init_damping is None and objective.decay is None
            return units.on_flat(step, objective, params, state, may_rescale)

        return with_fast_convolutions(on_any)

    def plan(self, objective: Objective, params: PyTree, same_batch: ArrayLike | None) -> Plan:
        batches: Batches = "unknown"
        if isinstance(same_batch, bool):
            batches = "fixed" if same_batch else "stream"
        plan = plan_of(self.parts, objective.shapes(params), batches, params)
        can_slice = plan.slices > 1 and objective.can_slice(plan.slices, params)
        return plan if can_slice else dataclasses.replace(plan, slices=1)

    def _step(
        self,
        plan: Plan,
        same_batch: ArrayLike | None,
        params: PyTree,
        objective: Objective,
        state: HessianFreeState,
    ) -> units.Stepped:
        # The implementation is named, so that a run does not depend on jax.config.
        keys = jax.random.split(
            jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), state.count)
        )
        rate = jnp.asarray(rate_at(self.learning_rate, state.count), state.damping.dtype)
        parts, last, solver = self.parts, state.last_step, plan.choice.solver
        if isinstance(parts.preconditioner, Automatic) and parts.asks_for_solves:
            # Another curvature may have other shapes than the model, so its operator decides.
            solver = parts.preconditioner
            if state.preconditioner_state is None:
                state = state._replace(preconditioner_state=solver.init(trees.to_real(params)))
        solve = Solve(
            solver, parts.stopping_rule, parts.step_rule or LastIterate(), self.first_damping
        )
        line_search = parts.line_search or NoSearch()

        def on(model: LocalModel) -> Update:
            regime = regimes.observe(last.regime, model, last.predicted_decrease, same_batch)

            def by(method: Method) -> Callable[[], Update]:
                step = Step(method, line_search, parts.damping_rule, self.first_damping)
                return functools.partial(step.take, model, state, regime, rate, keys[1])

            # A state may come from an optimizer with another preconditioner.
            solving = by(Recall(solve) if plan.recalls and last.past else solve)
            if not plan.descends or last.descent is None:
                return solving()
            gradient = functools.partial(objective.gradient_on_slice, plan.slices)
            is_stuck = last.regime.has_last & (last.rate * last.predicted_decrease == 0)
            slices = Slices(plan.slices, gradient, rate, is_stuck) if plan.slices > 1 else None
            descending = by(Descend(self.first_damping, slices))
            return lax.cond(regime.is_stream, descending, solving) if plan.solves else descending()

        def model_on(objective: Objective) -> LocalModel:
            model = objective.local_model(params, keys[0], plan.dense_solver)
            return dataclasses.replace(model, _has_residuals=plan.shapes.has_residuals)

        whole = model_on(objective)
        batch = (
            share_of(whole, solver, keys[0])
            if plan.takes_shares and objective.is_plain_mean
            else None
        )
        try:
            share = None if batch is None else model_on(dataclasses.replace(objective, batch=batch))
        except Exception:
            # The model and the loss are the user's, and may refuse another size in any way.
            share = None
        if share is None:
            return *on(whole), whole.gradient
        assert isinstance(solver, Sketch)
        share = dataclasses.replace(share, _loss=whole._loss)
        roomy = dataclasses.replace(solve, preconditioner=with_spare_room(solver, whole))
        guarded = Step(roomy, Guarded(line_search, whole), FollowWhole(), self.first_damping)
        regime = regimes.observe(last.regime, share, last.predicted_decrease, False)
        update = share_or_whole(
            lambda: guarded.take(share, state, regime, rate, keys[1]),
            # Linearizing again keeps the whole batch's activations out of the other branch.
            lambda: on(model_on(objective)),
            whole.value,
            share.value,
            rate,
            state,
        )
        return *update, share.gradient


def call_within(optimizer: Any, params: PyTree, **keywords: Any) -> Call:
    """Return the one `hessian_free` inside any wrappers, and the objective that they give it."""
    calls: list[Call] = []
    state = optimizer.init(params)
    if sum(map(is_own, jax.tree.leaves(state, is_leaf=is_own))) == 1:
        intercepted(calls.append, lambda: optimizer.update(None, state, params, **keywords))
    if len(calls) != 1:
        raise TypeError("optimizer must hold exactly one hessian_free or martens_hessian_free.")
    return calls[0]


def intercepted(intercept: Callable[[Call], Objective | None], update: Callable[[], Any]) -> Any:
    context = contextvars.copy_context()
    context.run(interceptor.set, intercept)
    # A wrapper's jit would keep this trace for its ordinary calls.
    with jax.disable_jit():
        return context.run(update)


def is_own(node: Any) -> bool:
    return isinstance(node, HessianFreeState)
