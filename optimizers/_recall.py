"""Remembering the curvature of earlier batches, so that a step does not undo what they settled."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from curvature.extend import FactoredInverse, PyTree, RootOperator, trees
from curvature.preconditioners import Automatic, ParameterSpace, Preconditioner
from optimizers._damping.noise_aware import restraint
from optimizers._damping.review import transfer_ratio
from optimizers._methods import Solve
from optimizers._model import LocalModel
from optimizers._regime import Regime, is_reused
from optimizers._state import HessianFreeState, Memory
from optimizers._steps.protocol import Proposal

# The matrix then takes 32 MiB of the state.
_MAX_PARAMETERS = 2048
# A step has overfitted if it leaves this many times more of a new batch than of its own.
# Old curvature blocks the long steps that win the last digits, so a span of 1 gets much more slack.
_OVERFITTED, _SLACK = 4, 250


class Past(NamedTuple):
    """The damped matrix of the last step, which holds those before it.

    Attributes:
        root: R, such that the matrix is RRᵀ.
        batches: How many batches' curvature it adds up.
        span: How many it should.
    """

    root: Array
    batches: Array
    span: Array


def no_past(preconditioner: Preconditioner | None, params: PyTree) -> Past | None:
    """Make room where a solve may be exact, and float64 shows a wish for high accuracy."""
    size, dtype = trees.size(params), trees.scalar_dtype(params)
    may_be_exact = isinstance(preconditioner, Automatic | ParameterSpace)
    if not may_be_exact or size > _MAX_PARAMETERS or dtype.itemsize < 8:
        return None
    return Past(jnp.zeros((size, size), dtype), jnp.zeros((), dtype), jnp.ones((), dtype))


@dataclasses.dataclass(frozen=True)
class Recall:
    """Solve with M ← w·M + G + λI and this batch's gradient, as recursive least squares does.

    The span 1 / (1 − w) grows while steps overfit their own batch, and is 1 on a fixed one.
    """

    solve: Solve

    def propose(
        self, model: LocalModel, state: HessianFreeState, regime: Regime, key: Array
    ) -> tuple[LocalModel, Proposal, HessianFreeState]:
        last, past = state.last_step, state.last_step.past
        is_stream = regime.batch_changes | is_reused(regime, model)
        weight = jnp.where(is_stream, 1 - 1 / past.span, 0)
        earlier, batches = RootOperator(past.root, weight, like=model.params), weight * past.batches
        model = dataclasses.replace(
            model, operator=model.operator + earlier, _earlier=earlier, _batches=1 + batches
        )
        model, proposal, state = self.solve.propose(model, state, regime, key)
        assert isinstance(model.inverse, FactoredInverse)

        rate = jnp.minimum(last.rate, 1)
        span = past.span * restraint(_surplus(model, proposal, last, rate / past.span), rate)
        span = jnp.where(is_reused(regime, model), past.span, span)
        span = jnp.where(is_stream, jnp.maximum(span, 1), 1)
        renewed = Past(model.inverse.root, 1 + batches, span)
        past = trees.select(model._is_finite & trees.all_finite(renewed), renewed, past)
        return model, proposal, state._replace(last_step=last._replace(past=past))


def _surplus(model: LocalModel, proposal: Proposal, last: Memory, usual: Array) -> Array:
    """Return by how much the last step did more for this batch than its span is meant to give.

    At the noise floor it does nothing, so the span grows in proportion to the steps.
    """
    by_model = transfer_ratio(model, proposal, last) - usual
    # The model takes a bent step for a straight one, and may credit it with far too much.
    tolerated = _OVERFITTED * _SLACK ** (last.past.span**-2)
    by_objective = jnp.log(tolerated * last.regime.objective / model.value)
    surplus = jnp.where(model.value > 0, jnp.fmin(by_model, by_objective), by_model)
    # A few points on a shock outweigh all others, and by chance would drive the span to hundreds.
    return jnp.clip(surplus, -2 * usual, 2 * usual) if model._has_residuals else surplus
