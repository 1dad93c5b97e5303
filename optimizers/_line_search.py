"""How much of a proposed step is taken."""

import dataclasses
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from curvature import _trees as trees
from curvature._trees import PyTree
from curvature._validation import checked_count
from optimizers._model import LocalModel


class SearchResult(NamedTuple):
    """The outcome of a line search. The update is `rate` times `step`.

    Attributes:
        step: The proposed step, or the search's correction of it.
        rate: The learning rate, shortened by the search.
        accepted: False if no length was good enough; the update is then zero.
        whole_step_value: The objective after all of `step`, from which the damping is judged.
        value: The objective after the update.
    """

    step: PyTree
    rate: Array
    accepted: Array
    whole_step_value: Array
    value: Array


class LineSearch(Protocol):
    """Decides how far to go."""

    def search(self, model: LocalModel, step: PyTree, learning_rate: Array) -> SearchResult: ...


class _Trials(NamedTuple):
    failures: Array
    rate: Array
    accepted: Array
    whole_step_value: Array
    value: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Armijo:
    """Shorten the update until the objective falls by `sufficient_decrease` of its slope."""

    sufficient_decrease: float = 0.01
    shrink: float = 0.5
    max_tries: int = 30
    corrections: int = 4

    def __post_init__(self) -> None:
        checked_count("max_tries", self.max_tries)
        checked_count("corrections", self.corrections, minimum=0)
        if not 0 < self.shrink < 1:
            raise ValueError(f"shrink is {self.shrink}. Pass a number between 0 and 1.")

    def search(self, model: LocalModel, step: PyTree, learning_rate: Array) -> SearchResult:
        slope = jnp.minimum(trees.dot(model.gradient, step), 0)
        if self.corrections and model.inverse is not None and model.inverse.exact:
            step = _follow_the_bend(model, step, self.corrections)

        # The first round tries the whole step, which serves as a try only at a learning rate of 1.
        # One loop for both keeps a second copy of the model out of the compiled step.
        def attempt(trials: _Trials) -> _Trials:
            is_first = trials.failures < 0
            rate = jnp.where(
                is_first, 1, learning_rate * self.shrink ** trials.failures.astype(slope.dtype)
            )
            value = model.value_at(trees.scale(rate, step))
            is_try = ~is_first | (learning_rate == 1)
            bound = model.value + self.sufficient_decrease * rate * slope + model.rounding
            return _Trials(
                failures=jnp.maximum(trials.failures, 0) + is_try.astype(jnp.int32),
                rate=rate,
                accepted=is_try & jnp.isfinite(value) & (value <= bound),
                whole_step_value=jnp.where(is_first, value, trials.whole_step_value),
                value=value,
            )

        def goes_on(trials: _Trials) -> Array:
            is_usable = jnp.isfinite(model.value + slope)
            return is_usable & ~trials.accepted & (trials.failures < self.max_tries)

        start = _Trials(jnp.int32(-1), learning_rate, jnp.array(False), model.value, model.value)
        end = lax.while_loop(goes_on, attempt, start)
        return SearchResult(step, end.rate, end.accepted, end.whole_step_value, end.value)


def take_every_step(model: LocalModel, step: PyTree, learning_rate: Array) -> SearchResult:
    """Stand in for a line search that is switched off."""
    value = model.value_at(step)
    return SearchResult(step, learning_rate, jnp.array(True), value, value)


def _follow_the_bend(model: LocalModel, straight: PyTree, rounds: int) -> PyTree:
    """Correct a step so that the outputs move as the linear model said that they would."""
    inverse, expansion = model.inverse, model.operator._expansion()
    assert inverse is not None
    limit = 0.5 * trees.norm(straight)

    def correct(carry: tuple) -> tuple:
        count, candidate, best, best_value, _ = carry
        value = model.value_at(candidate)
        improves = (value < best_value) | (count == 0)
        best, best_value = trees.select(improves, (candidate, value), (best, best_value))
        correction = inverse(expansion.bend(candidate))
        goes_on = improves & (trees.norm(correction) <= limit) & (count < rounds)
        return count + 1, trees.subtract(straight, correction), best, best_value, goes_on

    start = jnp.int32(0), straight, straight, model.value, jnp.array(True)
    return lax.while_loop(lambda carry: carry[-1], correct, start)[2]
