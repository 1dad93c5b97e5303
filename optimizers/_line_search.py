"""How much of a proposed step is taken."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import trees
from curvature._core.expansion import ExpandedPart, Expansion
from curvature._core.problem import Outputs
from curvature._core.trees import PyTree
from curvature._core.validation import check_fraction, checked_count
from curvature.preconditioners._exact import Cotangents, solve_pulled
from optimizers._anderson import Secants, extrapolate, no_secants
from optimizers._model import LocalModel, Proposal

# Bending ends once a round changes the objective by less than this part of what is at stake.
_NEGLIGIBLE_GAIN = 0.01
# The way to the best bend often leads through worse ones. This many in a row are tolerated.
_MAX_SETBACKS = 2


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
    of Transtrum and Sethna (2012), by finite differences, repeated with Anderson acceleration until
    the objective settles. It allows far longer steps along curved valleys. A round costs about two
    gradients and reuses the step's factorization. However few rounds run, the bend holds
    2·(corrections + 1) vectors like the parameters.

    Attributes:
        sufficient_decrease: The fraction of the slope that a step must realize.
        shrink: The factor between tries.
        max_tries: After this many, the step is refused.
        corrections: The most rounds of bending; 0 searches along a straight line.
    """

    sufficient_decrease: float = 0.01
    shrink: float = 0.5
    max_tries: int = 30
    corrections: int = 16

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
        if self.corrections and model._is_exact:
            bend = _find_bend(model, proposal, self.corrections)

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
    setbacks: Array
    secants: Secants
    candidate: Array
    best: Array
    best_value: Array
    goes_on: Array


def _find_bend(model: LocalModel, proposal: Proposal, max_rounds: int) -> PyTree:
    """Return the correction after which the outputs have moved by J·step, as nearly as can be.

    It is the fixed point of c ↦ −M⁻¹JᵀH(f(θ + step + c) − f(θ) − J·(step + c)).
    """
    step, inverse, expansion = proposal.step, model.inverse, model.operator._expansion()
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

        missed = solve_pulled(inverse, expansion, _miss_of_linear_model(expansion, bent))
        image = -trees.flatten(missed)
        secants, candidate = extrapolate(last.secants, last.rounds, last.candidate, image)
        goes_on = (last.rounds < max_rounds) & (setbacks <= _MAX_SETBACKS) & ~has_settled
        goes_on &= trees.norm(candidate) <= limit
        return _Bending(last.rounds + 1, setbacks, secants, candidate, best, best_value, goes_on)

    zero, none = jnp.zeros_like(flat_step), jnp.int32(0)
    secants = no_secants(flat_step, max_rounds + 1)
    start = _Bending(none, none, secants, zero, zero, model.value, jnp.array(True))
    end = lax.while_loop(lambda last: last.goes_on, correct, start)
    return trees.unflatten(end.best, step)


def _miss_of_linear_model(expansion: Expansion, step: PyTree) -> Cotangents:
    """Return H(f(θ + step) − f(θ) − J·step), as a function of the part of the batch."""
    problem = expansion.problem
    step, moved = expansion.split.varying((step, trees.add(problem.params, step)))

    def miss(piece: ExpandedPart) -> Outputs:
        outputs, _ = problem.forward(moved, piece.part.batch)
        # A logit masked with −∞ has not moved, although the difference is NaN.
        change = jax.tree.map(
            lambda new, old: jnp.where(new == old, 0, new - old), outputs, piece.outputs
        )
        return piece.loss_hessian(trees.subtract(change, piece.push(step)))

    return miss
