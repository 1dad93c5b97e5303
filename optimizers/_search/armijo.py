"""Backtracking until the objective falls."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import can_bend, trees, validation
from optimizers._model import LocalModel
from optimizers._search.bend import Bend, find_bend
from optimizers._search.protocol import SearchResult
from optimizers._steps.protocol import Proposal


class _Trials(NamedTuple):
    failures: Array
    fraction: Array
    accepted: Array
    bend: Bend
    trial_value: Array
    trial_effort: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Armijo:
    """Shorten the update s until f(θ + s) ≤ f(θ) + sufficient_decrease·gᵀs, up to rounding.

    A straight try costs a forward pass. With `Sketch` or an exact preconditioner each try is bent,
    so that the outputs move as the linear model said. That is the geodesic acceleration of
    Transtrum and Sethna (2012), by finite differences, repeated with Anderson acceleration until
    the objective settles. It allows far longer steps along curved valleys. A round reuses the
    step's factorization, and costs about two gradients, or up to four times that while its
    correction is large. The bend holds about 16 vectors like the parameters.

    Attributes:
        sufficient_decrease: The fraction of the slope that a step must realize.
        shrink: The factor between tries.
        max_tries: After this many, the step is refused.
        corrections: The most rounds of bending in a try; 0 searches along a straight line.
    """

    sufficient_decrease: float = 0.01
    shrink: float = 0.5
    max_tries: int = 30
    corrections: int = 16

    def __post_init__(self) -> None:
        validation.checked_count("max_tries", self.max_tries)
        validation.checked_count("corrections", self.corrections, minimum=0)
        validation.check_fraction("sufficient_decrease", self.sufficient_decrease)
        if not 0 < self.shrink < 1:
            raise ValueError(f"shrink is {self.shrink}. Pass a number between 0 and 1.")

    def search(self, model: LocalModel, proposal: Proposal, learning_rate: Array) -> SearchResult:
        slope = jnp.minimum(trees.dot(model.gradient, proposal.step), 0)
        # Only the damping needs the whole step tried, which costs as much as a try.
        trial_rate = jnp.where(proposal._is_damped, 1, learning_rate)
        bends = self.corrections > 0 and can_bend(model.inverse)

        def arrive(rate: Array, last: Bend) -> Bend:
            """Take and return the correction per squared rate."""
            if not bends:
                return last._replace(value=model.value_at(trees.scale(rate, proposal.step)))
            # A bend that was not found for a long step often can be for a shorter one.
            guess = trees.scale(rate**2, last.correction)
            bend = find_bend(model, proposal, rate, guess, self.corrections)
            per_square = jnp.where(rate**2 > 0, rate**-2, 0)
            return bend._replace(correction=trees.scale(per_square, bend.correction))

        # The first round is the trial, which counts as a try only if it is at the learning rate.
        # One loop for both keeps a second copy of the model out of the compiled step.
        def attempt(trials: _Trials) -> _Trials:
            is_trial = trials.failures < 0
            failures = jnp.maximum(trials.failures, 0)
            fraction = self.shrink ** failures.astype(slope.dtype)
            rate = jnp.where(is_trial, trial_rate, learning_rate * fraction)
            bend = arrive(rate, trials.bend)
            value = bend.value
            is_try = ~is_trial | (trial_rate == learning_rate)
            return _Trials(
                failures=failures + is_try.astype(jnp.int32),
                fraction=fraction,
                accepted=is_try & jnp.isfinite(value) & (value <= ceiling + rate * required_slope),
                bend=bend,
                trial_value=jnp.where(is_trial, value, trials.trial_value),
                trial_effort=jnp.where(is_trial, bend.effort, trials.trial_effort),
            )

        def goes_on(trials: _Trials) -> Array:
            is_usable = jnp.isfinite(model.value + slope)
            return is_usable & ~trials.accepted & (trials.failures < self.max_tries)

        ceiling, required_slope = model.value + model._rounding, self.sufficient_decrease * slope
        idle = jnp.zeros_like(learning_rate)
        none = Bend(trees.zeros_like(proposal.step) if bends else None, model.value, idle)
        start = _Trials(jnp.int32(-1), learning_rate, jnp.array(False), none, model.value, idle)
        end = lax.while_loop(goes_on, attempt, start)
        fraction = jnp.where(end.accepted, end.fraction, 0)
        rate = learning_rate * fraction
        step = trees.scale(rate, proposal.step)
        return SearchResult(
            step=trees.add_scaled(step, rate**2, end.bend.correction) if bends else step,
            fraction=fraction,
            value=end.bend.value,
            trial_rate=trial_rate,
            trial_value=end.trial_value,
            _effort=end.trial_effort,
        )
