"""A step of Kronecker descent, from gradients alone."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature.extend import PyTree, sharding, trees, varying_axes
from optimizers._descent import factors, lengths, sizes
from optimizers._descent.layers import Layers
from optimizers._descent.layout import Layout
from optimizers._descent.sizes import mean_absolute, mean_square, size_of
from optimizers._descent.stacks import Stacks
from optimizers._descent.state import Learned, OfLayers

# docs/descent.md says what each of these buys.
_RATE = 0.023
_WARM_UP_STEPS = 10
# The rate is steady for this many times the root of the number of parameters, within bounds.
_STEADY_PER_ROOT, _LEAST_STEADY_STEPS, _MOST_STEADY_STEPS = 2.0, 60, 300
_MOMENTUM = 0.88
_EAGER_STEPS, _LEARNING_PERIOD = 40, 4
_SQUARES_FORGETTING, _TRAVEL_FORGETTING = 20.0, 3.0


class _Clock(NamedTuple):
    """What depends on the number of steps alone.

    Attributes:
        age: The number of finite gradients, this one included.
        fall: The part of `rate` that falls with the age.
        rate: The step's root mean square, in lengths.
        squares_weight: Of this step in running mean squares.
        recall: The part of the earlier travel that is kept.
        is_due: Whether the factors learn.
    """

    age: Array
    fall: Array
    rate: Array
    squares_weight: Array
    recall: Array
    is_due: Array


def descend(
    gradient: PyTree,
    state: Learned,
    params: PyTree = None,
    *,
    with_momentum: Array | bool = True,
    is_usable: Array | bool = True,
) -> tuple[PyTree, Array, Learned]:
    """Return the step at a learning rate of 1, whether the gradient was finite, and the state.

    A gradient with NaN or ∞, or one that is not `is_usable`, gives a zero step and leaves the state
    as it was.
    """
    gradient, stacks = trees.widen(gradient), Stacks.of(gradient)
    small = jax.tree.map(lambda array: array[stacks.order], state.layers)
    stacked = Learned._make((state.steps, *map(stacks.gather, state[1:-1]), small))
    arrays = stacks.gather(gradient), stacked, None if params is None else stacks.gather(params)
    steps, is_finite, stacked = sharding.automatic(
        functools.partial(_descend, stacks.layouts),
        *arrays,
        jnp.asarray(with_momentum),
        jnp.asarray(is_usable),
        like=(arrays[0], jnp.array(True), stacked),
    )
    small = jax.tree.map(lambda array: array[np.argsort(stacks.order)], stacked.layers)
    state = Learned._make((stacked.steps, *map(stacks.scatter, stacked[1:-1], state[1:-1]), small))
    return stacks.scatter(steps, gradient), is_finite, state


# Compiled even where the caller's step is not, or each call would compile the branches anew.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def _descend(
    layouts: tuple[Layout, ...],
    leaves: list[Array],
    state: Learned,
    params: list[Array] | None,
    with_momentum: Array,
    is_usable: Array,
) -> tuple[list[Array], Array, Learned]:
    layers, old = Layers.of(layouts, leaves, varying_axes(state.steps)), state.layers
    gradients = layers.matrices(leaves)
    size = layers.join(map(size_of, gradients))
    is_finite = is_usable & jnp.all(jnp.isfinite(size))
    steps = state.steps + is_finite.astype(jnp.int32)
    clock = _clock(steps, trees.size(leaves), layers.dtype)
    is_sample = is_finite & (size > layers.constant(list(map(sizes.least_size, layers.dtypes))))
    sample, usual = sizes.observe(old.sizes, size, is_sample, clock.age)

    kept = jnp.where(is_finite, jnp.where(with_momentum, _MOMENTUM, 0), 1).astype(layers.dtype)
    weights = layers.split(kept * sample.rescale, (1 - kept) * sample.factor)
    momentum = list(map(_mixed, *weights, layers.matrices(state.momentum), gradients))
    level = jnp.where(is_sample, layers.join(map(mean_absolute, momentum)), 0)

    weight = jnp.where(is_sample, clock.squares_weight, 0)
    retained = (1 - weight) * sample.rescale**2
    before, weights = zip(state.left, state.right, strict=True), layers.split(retained, weight)
    white, pairs = zip(*map(_whitened, layouts, before, momentum, *weights), strict=True)
    squares = layers.join(map(mean_square, white))
    running = jnp.where(old.squares > 0, retained * old.squares + weight * squares, squares)

    travelled = layers.join(map(mean_square, layers.matrices(state.travel)))
    found = None if params is None else layers.matrices(params)
    factored = {i: pair for i, pair in enumerate(pairs) if layouts[i].is_factored}

    def wait() -> PyTree:
        return factored, old.start, old.survey

    def learn() -> PyTree:
        lessons = list(zip(*layers.split(*factors.lesson(squares, level)), strict=True))
        learned = {i: factors.learn(layouts[i], pairs[i], white[i], *lessons[i]) for i in factored}
        survey = lengths.survey(
            layers,
            old.start,
            old.survey,
            gradients=gradients,
            params=found,
            travel=travelled,
            walk=old.walk,
            fall=clock.fall,
        )
        return learned, old.start, survey

    def begin() -> PyTree:
        # `init` may have seen a placeholder.
        start = old.start if found is None else lengths.start_of(layers, found)
        return factored, start, lengths.first_survey(start)

    branch = jnp.where(is_finite, jnp.where(steps == 1, 2, clock.is_due.astype(jnp.int32)), 0)
    learned, start, survey = lax.switch(branch, (wait, learn, begin))
    left, right = zip(*(learned.get(i, pair) for i, pair in enumerate(pairs)), strict=True)

    consistency = jnp.where(with_momentum, jnp.minimum(level, sample.size), 0)
    length, gain = lengths.lengths(start, survey, old.gain, consistency, clock.age)
    is_factored = layers.constant([layout.is_factored for layout in layouts]) > 0
    normal = jnp.where(is_factored, jnp.where(running > 0, lax.rsqrt(running), 0), 1)
    pace = jnp.where(is_finite, -clock.rate * length * normal, 0)
    # Without momentum the caller scales the step, which is then no evidence of anything.
    recall = jnp.where(is_finite & with_momentum, clock.recall, 1)
    counted = jnp.where(with_momentum, recall * pace, 0)
    paces, *weights = layers.split(pace * start.unit, jnp.full_like(pace, recall), counted)
    travel = list(map(_mixed, *weights, layers.matrices(state.travel), white))
    # Successive steps share their momentum, and so walk as far as this many independent ones would.
    overlap = (1 + _MOMENTUM) / (1 - _MOMENTUM)
    walk = recall**2 * old.walk + overlap * (counted * jnp.sqrt(squares)) ** 2

    def shaped(matrices: list[Array]) -> list[Array]:
        return [each.reshape(leaf.shape) for each, leaf in zip(matrices, leaves, strict=True)]

    small = trees.select(is_finite, OfLayers(usual, running, walk, gain, start, survey), old)
    state = Learned(steps, shaped(momentum), shaped(travel), list(left), list(right), small)
    return shaped(list(map(_scaled, paces, white))), is_finite, state


def _clock(steps: Array, parameters: int, dtype: jnp.dtype) -> _Clock:
    age = jnp.maximum(steps, 1).astype(dtype)
    steady = min(_STEADY_PER_ROOT * parameters**0.5, _MOST_STEADY_STEPS)
    fall = jnp.minimum(jnp.sqrt(max(steady, _LEAST_STEADY_STEPS) / age), 1)
    # Multiples of the golden ratio fall evenly and never in a cycle, as batches of tasks may.
    phase = steps.astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
    return _Clock(
        age=age,
        fall=fall,
        rate=_RATE * jnp.minimum(age / _WARM_UP_STEPS, 1) * fall,
        squares_weight=sizes.newest_weight(age, _SQUARES_FORGETTING),
        recall=1 - sizes.newest_weight(age, _TRAVEL_FORGETTING),
        is_due=(steps <= _EAGER_STEPS) | (phase < 2**32 // _LEARNING_PERIOD),
    )


def _whitened(
    layout: Layout, pair: factors.Factors, matrices: Array, retained: Array, weight: Array
) -> tuple[Array, factors.Factors]:
    """Return the evened matrices, and the pair with any mean squares in it renewed."""
    if layout.is_factored:
        return factors.whiten(layout, pair, matrices), pair
    squares = _mixed(retained, weight, layout.matrices(pair[0]), matrices * matrices.conj())
    # The floor leaves alone what is far below the rounding of the layer's usual entry.
    scales = lax.rsqrt(squares.real + jnp.finfo(squares.dtype).eps ** 3)
    return _scaled(scales, matrices), (squares.reshape(pair[0].shape), pair[1])


def _mixed(retained: Array, weight: Array, old: Array, new: Array) -> Array:
    """Return retained·old + weight·new. A weight of zero also leaves out NaN and ∞."""
    return _scaled(retained, old) + jnp.where(weight != 0, _scaled(weight, new), 0)


def _scaled(factor: Array, matrices: Array) -> Array:
    return factor.astype(matrices.dtype) * matrices
