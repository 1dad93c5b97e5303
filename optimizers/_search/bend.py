"""The curve along which the outputs move as the linear model said they would."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import (
    FactoredInverse,
    PyTree,
    bend_increment,
    trees,
)
from optimizers._model import LocalModel
from optimizers._search.anderson import Secants, extrapolate, no_secants
from optimizers._steps.protocol import Proposal

# Bending ends once a round changes the objective by less than this part of what is at stake.
_NEGLIGIBLE_GAIN = 0.01
# The way to the best bend often leads through worse ones. This many in a row are tolerated.
_MAX_SETBACKS = 4
# The rounding of Jᵀu, divided by a tiny λ, can outgrow the step. So a correction larger than
# this part of the step is refined, which shrinks that error by about εκ(J) each time.
_ROUGH = 0.01
_MAX_SOLVES = 4
# A bend that takes this many is seldom found for a step twice as long.
_MANY_ROUNDS = 20


class Bend(NamedTuple):
    """A correction, the objective after it, and how hard it was to find, from 0 to 1."""

    correction: PyTree
    value: Array
    effort: Array


class _Measurement(NamedTuple):
    solves: Array
    value: Array
    image: Array
    is_rough: Array


class _Bending(NamedTuple):
    rounds: Array
    setbacks: Array
    secants: Secants
    candidate: Array
    best: Array
    best_value: Array
    goes_on: Array


def find_bend(
    model: LocalModel, proposal: Proposal, rate: Array, guess: PyTree, max_rounds: int
) -> Bend:
    """Return the correction after which the outputs have moved by J·step.

    The step is `rate` times the proposed one, and the correction is as near as can be found to the
    root of c ↦ JᵀH(f(θ + step + c) − f(θ) − J·step) + λc.
    """
    step, inverse = trees.scale(rate, proposal.step), model.inverse
    assert inverse is not None
    promised = jnp.abs(model._predicted_decrease(proposal.step, proposal.curvature, rate))
    flat_step = trees.flatten(step)
    # A larger correction is no longer a higher-order term, and cannot be trusted.
    limit = trees.norm(flat_step)
    # Solves from the outputs have no such error, and with earlier batches refining may diverge.
    refines = isinstance(inverse, FactoredInverse) & (model._batches < 2)

    def measure(candidate: Array) -> _Measurement:
        value, change = model._arrive(trees.unflatten(flat_step + candidate, step))

        def refine(last: _Measurement) -> _Measurement:
            parts = flat_step - (last.image - candidate), last.image
            lack = bend_increment(
                inverse, model.operator, change, *(trees.unflatten(x, step) for x in parts)
            )
            # The earlier batches in M would miss as this one does.
            lack = model._batches * trees.flatten(lack)
            is_rough = (last.solves + 1 < _MAX_SOLVES) & (trees.norm(lack) > _ROUGH * limit)
            is_rough &= refines
            return _Measurement(last.solves + 1, value, last.image + lack, is_rough)

        start = _Measurement(jnp.int32(0), value, candidate, jnp.array(True))
        return lax.while_loop(lambda last: last.is_rough, refine, start)

    def correct(last: _Bending) -> _Bending:
        _, value, image, _ = measure(last.candidate)
        improves = (value < last.best_value) | (last.rounds == 0)
        best, best_value = trees.select(
            improves, (last.candidate, value), (last.best, last.best_value)
        )
        setbacks = jnp.where(improves, 0, last.setbacks + 1)
        # Near a zero of the objective, what is left matters more than what was gained.
        negligible = _NEGLIGIBLE_GAIN * jnp.minimum(promised, jnp.abs(value)) + model._rounding
        has_settled = (last.rounds > 0) & (jnp.abs(value - last.best_value) <= negligible)
        secants, candidate = extrapolate(last.secants, last.rounds, last.candidate, image)
        goes_on = (last.rounds < max_rounds) & (setbacks <= _MAX_SETBACKS) & ~has_settled
        goes_on &= trees.norm(candidate) <= limit
        return _Bending(last.rounds + 1, setbacks, secants, candidate, best, best_value, goes_on)

    first, none = trees.flatten(guess), jnp.int32(0)
    secants = no_secants(flat_step)
    start = _Bending(none, none, secants, first, first, model.value, jnp.array(True))
    end = lax.while_loop(lambda last: last.goes_on, correct, start)
    # It takes two rounds to see that there is nothing to correct.
    effort = jnp.clip((end.rounds - 2).astype(rate.dtype) / _MANY_ROUNDS, 0, 1)
    return Bend(trees.unflatten(end.best, step), end.best_value, effort)
