"""Scaling the terms of a loss of residuals, so that none of them is ignored."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import curvature
from curvature.extend import Problem, PyTree, anchored, trees, validation
from optimizers._curvatures import Function
from optimizers._state import HessianFreeState, Learned, Sizes
from optimizers._update import Algorithm

# `init` sees no outputs, so the state has room for this many terms.
_MAX_TERMS = 64
# A few directions dominate J, so a single probe can miss a term's size by a factor of 100.
_PROBES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class BalanceTerms:
    """Scale each leaf of the outputs, so that all respond equally to the parameters.

    The outputs must be residuals, which vanish at the solution, in up to 64 leaves. With nᵢ the
    mean of ‖∇r‖² over the residuals of leaf i, and n̄ the geometric mean of the nᵢ, `loss_fn` sees
    that leaf times √(n̄ / nᵢ). So the units of a term do not matter, and weights inside `loss_fn`
    still do. This follows Wang, Yu and Perdikaris (2022). It costs four tangent passes a step.

    The line search, weight decay and all of `info` but `loss` refer to the scaled objective. Where
    the residuals cannot all vanish, as with noisy data, its minimum is not that of the plain loss.

    Attributes:
        smoothing: The weight of the past in the running mean of log nᵢ.
    """

    smoothing: float = 0.9

    def __post_init__(self) -> None:
        validation.check_fraction("smoothing", self.smoothing)


@dataclasses.dataclass(frozen=True)
class Balanced:
    """An algorithm whose objective is scaled anew before each step."""

    algorithm: Algorithm
    balance: BalanceTerms

    def init(self, params: PyTree) -> HessianFreeState:
        state = self.algorithm.init(params)
        sizes = Sizes(jnp.zeros(_MAX_TERMS, state.damping.dtype), jnp.zeros(_MAX_TERMS, jnp.int32))
        return state._replace(preconditioner_state=Learned(state.preconditioner_state, sizes))

    def update(
        self, grads: PyTree, state: HessianFreeState, params: PyTree = None, **keywords: Any
    ) -> tuple[PyTree, HessianFreeState]:
        _check_call(grads, state, params, keywords)
        objective, params = self.algorithm.objective, validation.checked_params(params)
        batch, context = keywords.get("batch"), keywords.get("context")
        options = {"batch": batch, "context": context, **objective.split_options}
        inner, old = state.preconditioner_state
        old = jax.tree.map(jnp.asarray, old)
        new = self._learn(old, _log_sizes(objective.forward_fn, params, options))

        def loss_with(scales: Array | None) -> Array:
            forward_fn = _scaled(objective.forward_fn, scales)
            problem = Problem(forward_fn, anchored(objective.loss_fn, context), params, **options)
            return problem.value(problem.params).astype(new.logs.dtype)

        # New scales move the objective, which must not be taken for a new batch.
        last = state.last_step
        moved = last.regime.objective + (loss_with(_scales(new)) - loss_with(_scales(old)))
        given = last._replace(regime=last.regime._replace(objective=moved))
        scaled = dataclasses.replace(
            objective, forward_fn=_scaled(objective.forward_fn, _scales(new))
        )
        updates, after = dataclasses.replace(self.algorithm, objective=scaled).update(
            None, state._replace(last_step=given, preconditioner_state=inner), params, **keywords
        )

        assert isinstance(after, HessianFreeState)
        is_finite = after.info.cg_status != curvature.Status.NON_FINITE
        regime, sizes = trees.select(is_finite, (after.last_step.regime, new), (last.regime, old))
        return updates, after._replace(
            last_step=after.last_step._replace(regime=regime),
            preconditioner_state=Learned(after.preconditioner_state, sizes),
            info=after.info._replace(loss=loss_with(None)),
        )

    def _learn(self, old: Sizes, logs: Array) -> Sizes:
        padding = 0, _MAX_TERMS - len(logs)
        # A term that no parameter moves at present has no size.
        is_measured = jnp.pad(jnp.isfinite(logs), padding)
        counts = old.counts + is_measured.astype(jnp.int32)
        rate = 1 / jnp.maximum(counts, 1).astype(old.logs.dtype)
        change = jnp.pad(logs.astype(old.logs.dtype), padding) - old.logs
        change *= jnp.maximum(rate, 1 - self.balance.smoothing)
        return Sizes(old.logs + jnp.where(is_measured, change, 0), counts)


def _log_sizes(forward_fn: Function, params: PyTree, options: dict[str, Any]) -> Array:
    """Estimate log nᵢ. The probes are the same at every step, so that the scales can settle."""
    options = {name: value for name, value in options.items() if name != "reduction"}
    jacobian, working = curvature.jacobian(forward_fn, params, **options), trees.to_real(params)

    def root_mean_squares(key: Array) -> Array:
        probe = jax.random.normal(key, (trees.size(working),), trees.scalar_dtype(working))
        terms = jax.tree.leaves(jacobian @ trees.from_real(trees.unflatten(probe, working), params))
        if len(terms) > _MAX_TERMS:
            raise ValueError(
                f"forward_fn returned {len(terms)} leaves, but balance takes at most {_MAX_TERMS}. "
                "Concatenate the residuals of like terms."
            )
        return jnp.stack([trees.norm(term) / max(term.size, 1) ** 0.5 for term in terms])

    keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), _PROBES)
    return 2 * jnp.log(jax.vmap(trees.norm, 1)(lax.map(root_mean_squares, keys)) / _PROBES**0.5)


def _scales(sizes: Sizes) -> Array:
    is_known = sizes.counts > 0
    return jnp.where(is_known, jnp.exp((jnp.mean(sizes.logs, where=is_known) - sizes.logs) / 2), 1)


def _scaled(forward_fn: Function, scales: Array | None) -> Function:
    if scales is None:
        return forward_fn

    def scaled(*args: Any, **kwargs: Any) -> PyTree:
        leaves, structure = jax.tree.flatten(forward_fn(*args, **kwargs))
        terms = (i for i, leaf in enumerate(leaves) if validation.is_inexact(leaf))
        for term, index in enumerate(terms):
            leaves[index] = trees.scale(scales[term], jnp.asarray(leaves[index]))
        return jax.tree.unflatten(structure, leaves)

    return functools.update_wrapper(scaled, forward_fn, assigned=(), updated=())


def _check_call(grads: PyTree, state: Any, params: PyTree, keywords: dict[str, Any]) -> None:
    if params is None:
        raise ValueError("update needs params. Call update(None, state, params, batch=batch).")
    if jax.tree.leaves(grads) or keywords.get("value_fn") is not None:
        raise ValueError(
            "With balance, the objective is not the loss, so its gradient and value cannot be "
            "given. Call update(None, state, params, batch=batch), without value_fn."
        )
    if not isinstance(state, HessianFreeState):
        raise ValueError(
            "With balance, the objective changes at every step, so there is no one minimum to "
            "converge to. Call update in a loop, or leave balance out."
        )
    if not isinstance(state.preconditioner_state, Learned):
        raise ValueError(
            "state was made without balance. Start from this optimizer's init(params)."
        )
