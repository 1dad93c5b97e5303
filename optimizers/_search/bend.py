"""The curve along which the outputs move as the linear model said they would."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import (
    ExpandedPart,
    Expansion,
    Outputs,
    PyTree,
    expansion_of,
    solve_miss,
    trees,
)
from optimizers._model import LocalModel, masked
from optimizers._search.anderson import Secants, extrapolate, no_secants
from optimizers._steps.protocol import Proposal

# Bending ends once a round changes the objective by less than this part of what is at stake.
_NEGLIGIBLE_GAIN = 0.01
# The way to the best bend often leads through worse ones. This many in a row are tolerated.
_MAX_SETBACKS = 2


class _Bending(NamedTuple):
    rounds: Array
    setbacks: Array
    secants: Secants
    candidate: Array
    best: Array
    best_value: Array
    goes_on: Array


def find_bend(model: LocalModel, proposal: Proposal, max_rounds: int) -> PyTree:
    """Return the correction after which the outputs have moved by J·step, as nearly as can be.

    It is the fixed point of c ↦ −M⁻¹JᵀH(f(θ + step + c) − f(θ) − J·(step + c)).
    """
    step, inverse, expansion = proposal.step, model.inverse, expansion_of(model.operator)
    assert inverse is not None
    promised = jnp.abs(model._predicted_decrease(step, proposal.curvature))
    flat_step = trees.flatten(step)
    # A larger correction is no longer a higher-order term, and cannot be trusted.
    limit = trees.norm(flat_step) / 2

    def correct(last: _Bending) -> _Bending:
        bent = trees.unflatten(flat_step + last.candidate, step)
        value = model.value_at(bent)
        improves = (value < last.best_value) | (last.rounds == 0)
        best, best_value = trees.select(
            improves, (last.candidate, value), (last.best, last.best_value)
        )
        setbacks = jnp.where(improves, 0, last.setbacks + 1)
        # Near a zero of the objective, what is left matters more than what was gained.
        negligible = _NEGLIGIBLE_GAIN * jnp.minimum(promised, jnp.abs(value)) + model._rounding
        has_settled = (last.rounds > 0) & (jnp.abs(value - last.best_value) <= negligible)

        missed = solve_miss(inverse, expansion, partial(_change, expansion, bent), bent)
        if proposal._is_free is not None:
            missed = masked(proposal._is_free, missed)
        # The earlier batches in M would miss as this one does.
        image = -model._batches * trees.flatten(missed)
        secants, candidate = extrapolate(last.secants, last.rounds, last.candidate, image)
        goes_on = (last.rounds < max_rounds) & (setbacks <= _MAX_SETBACKS) & ~has_settled
        goes_on &= trees.norm(candidate) <= limit
        return _Bending(last.rounds + 1, setbacks, secants, candidate, best, best_value, goes_on)

    zero, none = jnp.zeros_like(flat_step), jnp.int32(0)
    secants = no_secants(flat_step, max_rounds + 1)
    start = _Bending(none, none, secants, zero, zero, model.value, jnp.array(True))
    end = lax.while_loop(lambda last: last.goes_on, correct, start)
    return trees.unflatten(end.best, step)


def _change(expansion: Expansion, step: PyTree, piece: ExpandedPart) -> Outputs:
    """Return f(θ + step) − f(θ) on a part of the batch."""
    problem = expansion.problem
    moved = expansion.split.varying(trees.add(problem.params, step))
    outputs, _ = problem.forward(moved, piece.part.batch)
    # A logit masked with −∞ has not moved, although the difference is NaN.
    return jax.tree.map(
        lambda new, old: jnp.where(new == old, 0, new - old), outputs, piece.outputs
    )
