"""How much of a proposed step is taken."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvature import _trees as trees
from curvature._trees import PyTree
from curvature._validation import check_fraction, checked_count
from optimizers._model import LocalModel, Proposal


class SearchResult(NamedTuple):
    """The outcome of a line search.

    Attributes:
        step: What is added to the parameters, learning rate included.
        fraction: The part of the learning rate that the search kept; 0 refuses the step.
        rate: The multiple of the proposed step that is taken.
        value: The objective after `step`.
        trial_rate: The multiple of the proposed step from which the damping is judged.
        trial_value: The objective there.
    """

    step: PyTree
    fraction: Array
    rate: Array
    value: Array
    trial_rate: Array
    trial_value: Array


class _Trials(NamedTuple):
    failures: Array
    fraction: Array
    accepted: Array
    value: Array
    trial_value: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Armijo:
    """Shorten the update s until f(θ + s) ≤ f(θ) + sufficient_decrease·gᵀs, up to rounding.

    A try costs a forward pass. With an exact preconditioner the search follows a curve, bent so
    that the outputs move as the linear model said they would. That is the geodesic acceleration
    of Transtrum and Sethna (2012), by finite differences and repeated. It allows far longer steps
    along curved valleys, for about two gradients a round.

    Attributes:
        sufficient_decrease: The fraction of the slope that a step must realize.
        shrink: The factor between tries.
        max_tries: After this many, the step is refused.
        corrections: The most rounds of bending; 0 searches along a straight line.
    """

    sufficient_decrease: float = 0.01
    shrink: float = 0.5
    max_tries: int = 30
    corrections: int = 4

    def __post_init__(self) -> None:
        checked_count("max_tries", self.max_tries)
        checked_count("corrections", self.corrections, minimum=0)
        check_fraction("sufficient_decrease", self.sufficient_decrease)
        if not 0 < self.shrink < 1:
            raise ValueError(f"shrink is {self.shrink}. Pass a number between 0 and 1.")

    def _search(self, model: LocalModel, proposal: Proposal, learning_rate: Array) -> SearchResult:
        slope = jnp.minimum(trees.dot(model.gradient, proposal.step), 0)
        # Judging an averaged step after the learning rate saves a forward pass, but a much shorter
        # step would lose its curvature in rounding.
        trial_rate = jnp.where(proposal._is_averaged & (learning_rate > 0.1), learning_rate, 1)
        bend = None
        if self.corrections and model.inverse is not None and model.inverse.exact:
            bend = _find_bend(model, proposal.step, self.corrections)

        def path(rate: Array) -> PyTree:
            straight = trees.scale(rate, proposal.step)
            return straight if bend is None else trees.add_scaled(straight, rate**2, bend)

        # The first round is the trial, which counts as a try only if it is at the learning rate.
        # One loop for both keeps a second copy of the model out of the compiled step.
        def attempt(trials: _Trials) -> _Trials:
            is_trial = trials.failures < 0
            failures = jnp.maximum(trials.failures, 0)
            fraction = self.shrink ** failures.astype(slope.dtype)
            rate = jnp.where(is_trial, trial_rate, learning_rate * fraction)
            value = model.value_at(path(rate))
            is_try = ~is_trial | (trial_rate == learning_rate)
            return _Trials(
                failures=failures + is_try.astype(jnp.int32),
                fraction=fraction,
                accepted=is_try & jnp.isfinite(value) & (value <= ceiling + rate * required_slope),
                value=value,
                trial_value=jnp.where(is_trial, value, trials.trial_value),
            )

        def goes_on(trials: _Trials) -> Array:
            is_usable = jnp.isfinite(model.value + slope)
            return is_usable & ~trials.accepted & (trials.failures < self.max_tries)

        ceiling, required_slope = model.value + model._rounding, self.sufficient_decrease * slope
        start = _Trials(jnp.int32(-1), learning_rate, jnp.array(False), model.value, model.value)
        end = lax.while_loop(goes_on, attempt, start)
        fraction = jnp.where(end.accepted, end.fraction, 0)
        rate = learning_rate * fraction
        return SearchResult(path(rate), fraction, rate, end.value, trial_rate, end.trial_value)


class NoSearch:
    """Stands in for a line search that is switched off."""

    def _search(self, model: LocalModel, proposal: Proposal, learning_rate: Array) -> SearchResult:
        one, step = jnp.ones_like(learning_rate), trees.scale(learning_rate, proposal.step)
        whole = model.value_at(proposal.step)
        value = lax.cond(learning_rate == 1, lambda: whole, lambda: model.value_at(step))
        return SearchResult(step, one, learning_rate, value, one, whole)


class _Bending(NamedTuple):
    rounds: Array
    candidate: PyTree
    best: PyTree
    best_value: Array
    goes_on: Array


def _find_bend(model: LocalModel, step: PyTree, max_rounds: int) -> PyTree:
    """Return the correction after which the outputs have moved by J·step, as nearly as can be."""
    inverse, expansion = model.inverse, model.operator._expansion()
    assert inverse is not None
    # A larger correction is no longer a higher-order term, and cannot be trusted.
    limit = trees.norm(step) / 2

    def correct(last: _Bending) -> _Bending:
        bent = trees.add(step, last.candidate)
        value = model.value_at(bent)
        improves = (value < last.best_value) | (last.rounds == 0)
        best, best_value = trees.select(
            improves, (last.candidate, value), (last.best, last.best_value)
        )
        candidate = trees.scale(-1, inverse(expansion.bend(bent)))
        goes_on = improves & (trees.norm(candidate) <= limit) & (last.rounds < max_rounds)
        return _Bending(last.rounds + 1, candidate, best, best_value, goes_on)

    zero = trees.zeros_like(step)
    start = _Bending(jnp.int32(0), zero, zero, model.value, jnp.array(True))
    return lax.while_loop(lambda last: last.goes_on, correct, start).best
