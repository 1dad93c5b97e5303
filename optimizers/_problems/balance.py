"""Scaling the terms of a loss of residuals, so that none of them is ignored."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import curvature
from curvature.extend import (
    Expansion,
    GaussNewtonOperator,
    PyTree,
    expansion_of,
    held_jacobian,
    reading,
    signs,
    trees,
    validation,
)
from optimizers._curvatures import Function, GaussNewton
from optimizers._objective import Objective
from optimizers._problems.units import Stepped
from optimizers._state import HessianFreeState, Learned, Sizes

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


def first_sizes(dtype: jnp.dtype) -> Sizes:
    return Sizes(jnp.zeros(_MAX_TERMS, dtype), jnp.zeros(_MAX_TERMS, jnp.int32))


def on_balanced(
    balance: BalanceTerms,
    step: Callable[[Objective, HessianFreeState], Stepped],
    objective: Objective,
    params: PyTree,
    state: HessianFreeState,
    solver: object,
) -> Stepped:
    """Scale the terms anew, and step on that objective."""
    inner, old = state.preconditioner_state
    operator: curvature.Operator = GaussNewtonOperator(objective.problem(params))
    is_shared = objective.curvature == GaussNewton() and objective.curvature_batch is None
    jacobian = held_jacobian(operator, solver) if is_shared else None
    expansion = expansion_of(operator if jacobian is None else reading(operator, jacobian))
    new = _learn(balance, old, _log_sizes(expansion))

    def scaled(scales: Array) -> Objective:
        return dataclasses.replace(objective, forward_fn=_scaled(objective.forward_fn, scales))

    def loss_with(scales: Array) -> Array:
        problem = scaled(scales).problem(params)
        return problem.value(problem.params).astype(new.logs.dtype)

    # The model runs once for all three.
    plain, before, now = jax.vmap(loss_with)(
        jnp.stack([jnp.ones_like(new.logs), _scales(old), _scales(new)])
    )
    # New scales move the objective, which must not be taken for a new batch.
    last = state.last_step
    # A step that has overfitted left far less than this batch has, and that moves in proportion.
    part = jnp.where(before > 0, jnp.clip(last.regime.objective / before, 0, 1), 1)
    moved = last.regime.objective + part * (now - before)
    given = last._replace(regime=last.regime._replace(objective=moved))
    balanced = scaled(_scales(new))
    if jacobian is not None:
        rows = [
            jnp.full(leaf.size, x)
            for leaf, x in zip(expansion.output_shapes, _scales(new), strict=False)
        ]
        balanced = dataclasses.replace(balanced, jacobian=trees.flatten(rows)[:, None] * jacobian)
    updates, after, gradient = step(
        balanced, state._replace(last_step=given, preconditioner_state=inner)
    )
    is_finite = after.info.cg_status != curvature.Status.NON_FINITE
    regime, sizes = trees.select(is_finite, (after.last_step.regime, new), (last.regime, old))
    after = after._replace(
        last_step=after.last_step._replace(regime=regime),
        preconditioner_state=Learned(after.preconditioner_state, sizes),
        info=after.info._replace(loss=plain),
    )
    return updates, after, gradient


def _learn(balance: BalanceTerms, old: Sizes, logs: Array) -> Sizes:
    padding = 0, _MAX_TERMS - len(logs)
    # A term that no parameter moves at present has no size.
    is_measured = jnp.pad(jnp.isfinite(logs), padding)
    counts = old.counts + is_measured.astype(jnp.int32)
    rate = 1 / jnp.maximum(counts, 1).astype(old.logs.dtype)
    change = jnp.pad(logs.astype(old.logs.dtype), padding) - old.logs
    change *= jnp.maximum(rate, 1 - balance.smoothing)
    return Sizes(old.logs + jnp.where(is_measured, change, 0), counts)


def _log_sizes(expansion: Expansion) -> Array:
    """Estimate log nᵢ. The probes are the same at every step, so that the scales can settle."""
    shapes, params, split = expansion.output_shapes, expansion.problem.params, expansion.split
    if len(shapes) > _MAX_TERMS:
        raise ValueError(
            f"forward_fn returned {len(shapes)} leaves, but balance takes at most {_MAX_TERMS}. "
            "Concatenate the residuals of like terms."
        )
    dtype = trees.scalar_dtype(params)

    def squares(probe: Array) -> Array:
        tangent = split.varying(trees.unflatten(probe, params))
        return expansion.sum(
            lambda piece: jnp.stack([jnp.sum(x**2, dtype=dtype) for x in piece.push(tangent)])
        )

    totals = lax.map(squares, signs(_PROBES, trees.size(params)).astype(dtype)).mean(axis=0)
    return jnp.log(
        totals / jnp.array([max(leaf.size, 1) * split.devices for leaf in shapes], dtype)
    )


def _scales(sizes: Sizes) -> Array:
    is_known = sizes.counts > 0
    return jnp.where(is_known, jnp.exp((jnp.mean(sizes.logs, where=is_known) - sizes.logs) / 2), 1)


def _scaled(forward_fn: Function, scales: Array) -> Function:
    def scaled(*args: Any, **kwargs: Any) -> PyTree:
        leaves, structure = jax.tree.flatten(forward_fn(*args, **kwargs))
        terms = (i for i, leaf in enumerate(leaves) if validation.is_inexact(leaf))
        for term, index in enumerate(terms):
            leaves[index] = trees.scale(scales[term], jnp.asarray(leaves[index]))
        return jax.tree.unflatten(structure, leaves)

    return functools.update_wrapper(scaled, forward_fn, assigned=(), updated=())


def check_call(
    balance: BalanceTerms | None, grads: PyTree, state: HessianFreeState, keywords: dict[str, Any]
) -> None:
    if balance and (jax.tree.leaves(grads) or keywords.get("value_fn") is not None):
        raise ValueError(
            "With balance, the objective is not the loss, so its gradient and value cannot be "
            "given. Call update(None, state, params, batch=batch), without value_fn."
        )
    if isinstance(state.preconditioner_state, Learned) == (balance is None):
        made = "without" if balance else "with"
        raise ValueError(
            f"state was made {made} balance. Start from this optimizer's init(params)."
        )
