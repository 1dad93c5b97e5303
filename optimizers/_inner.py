"""Several steps of descent within one update, on slices of a batch that is larger than need be."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import PyTree, trees
from optimizers._descent.state import Learned
from optimizers._descent.update import descend
from optimizers._model import LocalModel, as_update

# A second pass shares the cost of the whole batch's gradient and search among twice the steps.
PASSES = 2
# Momentum averages the slices, so each may be well below the noise scale.
_STEPS_PER_NOISE_SCALE = 4


class Walk(NamedTuple):
    """Some steps of descent: their sum at a rate of 1, their number, and the state after them."""

    step: PyTree
    taken: Array
    learned: Learned


@dataclasses.dataclass(frozen=True)
class Slices:
    """Equal parts of a batch.

    Attributes:
        count: How many there are.
        gradient: (params, index) ↦ the objective's gradient on one, in working form.
        rate: The learning rate, at which the steps move the point of the next gradient.
        is_stuck: Whether the last update came to nothing, as the same steps would again.
    """

    count: int
    gradient: Callable[[PyTree, Array], PyTree]
    rate: Array
    is_stuck: Array


def walk(model: LocalModel, learned: Learned, is_fixed: Array, slices: Slices | None) -> Walk:
    """Step along the whole batch's gradient, and then along as many slices' as the noise allows."""

    def advance(last: Walk, gradient: PyTree, point: PyTree, with_momentum: Array) -> Walk:
        gradient, is_usable = trees.from_real(gradient, point), model._is_finite
        step, _, learned = descend(
            gradient, last.learned, point, with_momentum=with_momentum, is_usable=is_usable
        )
        return Walk(trees.add(last.step, trees.to_real(step)), last.taken + 1, learned)

    start = Walk(trees.zeros_like(model.gradient), jnp.int32(0), learned)
    if slices is None:
        return advance(start, model.gradient, model._like, ~is_fixed)

    # One loop for the first step and the others keeps a second descent out of the program.
    def on_slice(carry: tuple[Walk, Array]) -> tuple[Walk, Array]:
        last, allowed = carry
        point = trees.add(model._like, as_update(trees.scale(slices.rate, last.step), model._like))
        gradient = slices.gradient(point, learned.steps + last.taken)
        allowed, gradient = lax.cond(
            last.taken == 0,
            lambda: (_allowed(model.gradient, gradient, slices), model.gradient),
            lambda: (allowed, gradient),
        )
        return advance(last, gradient, point, ~is_fixed | (allowed > 1)), allowed

    return lax.while_loop(lambda c: c[0].taken < c[1], on_slice, (start, jnp.int32(1)))[0]


def _allowed(whole: PyTree, of_slice: PyTree, slices: Slices) -> Array:
    """Return a number of steps in proportion to the whole gradient's signal over its noise.

    That is the batch size over the gradient noise scale of McCandlish et al. (2018).
    """
    noise = trees.norm(trees.subtract(of_slice, whole))
    ratio = jnp.where(slices.is_stuck, 0, (slices.count - 1) * (trees.norm(whole) / noise) ** 2)
    steps = _STEPS_PER_NOISE_SCALE * (jnp.nan_to_num(ratio) - 1)
    return jnp.clip(steps, 1, PASSES * slices.count).astype(jnp.int32)
