"""A step of Kronecker descent, from gradients alone."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import PyTree, sharding, trees
from optimizers._descent import whitening
from optimizers._descent.lengths import unit_lengths
from optimizers._descent.tiles import Stack, from_real_leaves, real_leaves, stacks_of

# docs/descent.md says what each of these buys.
_RATE = 0.16
_WARM_UP_STEPS, _STEADY_STEPS = 10, 50
_MOMENTUM, _FRESHNESS = 0.9, 0.1
_EAGER_STEPS, _LEARNING_PERIOD = 40, 4
_MAX_GROWTH = 8.0
_CONSISTENT, _GAIN_RATE = 0.7, 0.3
_USUAL = 0.05


class StackState(NamedTuple):
    """What is kept for each tile of one stack.

    Attributes:
        lengths: Its `unit_lengths`.
        travel: How far its diagonal entries have moved at a learning rate of 1, in those lengths.
        usual_size: The running size of its gradients.
        momentum: The running mean of the gradients over that size.
        factors: What whitens them.
    """

    lengths: Array
    travel: Array
    usual_size: Array
    momentum: Array
    factors: whitening.Factors | whitening.NoFactors


class DescentState(NamedTuple):
    """What the steps have learned.

    Attributes:
        steps: The number of finite gradients.
        gain: A factor on all steps, above 1 only while the gradient keeps its direction.
        stacks: One state for each of `stacks_of` the leaves.
    """

    steps: Array
    gain: Array
    stacks: list[StackState]


def init(params: PyTree) -> DescentState:
    leaves = real_leaves(params)
    stacks = stacks_of(leaves)

    def first_state(stack: Stack, lengths: Array) -> StackState:
        shape = sum(stack.count(leaves[i]) for i in stack.members), *stack.tile
        leaf = leaves[stack.members[0]]
        zeros = jnp.zeros(shape, leaf.dtype)
        travel, size = jnp.zeros_like(zeros[:, :1]), jnp.zeros_like(zeros[:, :1, :1])
        learned = travel, size, zeros, whitening.first_factors(zeros)
        return StackState(lengths, *sharding.spread(learned, like=leaf))

    lengths = sharding.automatic(functools.partial(unit_lengths, stacks), leaves)
    gain = jnp.ones((), trees.scalar_dtype(leaves))
    return DescentState(jnp.zeros((), jnp.int32), gain, list(map(first_state, stacks, lengths)))


def has_begun(state: DescentState) -> Array:
    return state.steps > 0


def descend(
    gradient: PyTree,
    state: DescentState,
    *,
    with_momentum: Array | bool = True,
    is_usable: Array | bool = True,
    checked: Array | float = 0.0,
) -> tuple[PyTree, Array, DescentState]:
    """Return the step at a learning rate of 1, whether the gradient was finite, and the state.

    A gradient with NaN or ∞, or one that is not `is_usable`, leaves the state as it was, and its
    step must not be taken. `checked` is the part of the last step that a line search let through.
    Only that raises the gain: a gradient also keeps its direction if the parameters are held still.
    """
    leaves = real_leaves(gradient)
    on_stacks = functools.partial(_descend, stacks_of(leaves))
    like = leaves, jnp.array(True), state
    flags = jnp.asarray(with_momentum), jnp.asarray(is_usable), jnp.asarray(checked)
    steps, is_finite, state = sharding.automatic(on_stacks, leaves, state, *flags, like=like)
    return from_real_leaves(steps, gradient), is_finite, state


def _descend(
    stacks: list[Stack],
    leaves: list[Array],
    state: DescentState,
    with_momentum: Array,
    is_usable: Array,
    checked: Array,
) -> tuple[list[Array], Array, DescentState]:
    gradients = [stack.gather(leaves) for stack in stacks]
    sizes = list(map(whitening.size_of, gradients))
    is_finite = is_usable & trees.all_finite(sizes)
    count = state.steps + is_finite.astype(jnp.int32)
    # Multiples of the golden ratio fall evenly and never in a cycle, as batches of tasks may.
    phase = count.astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
    learns = is_finite & ((count <= _EAGER_STEPS) | (phase < 2**32 // _LEARNING_PERIOD))
    age = jnp.maximum(count, 1).astype(state.gain.dtype)
    ramp = jnp.minimum(age / _WARM_UP_STEPS, 1) * jnp.minimum(jnp.sqrt(_STEADY_STEPS / age), 1)
    rate = _RATE * ramp

    def advance(old: StackState, gradient: Array, size: Array) -> tuple[Array, Array, StackState]:
        sample, usual_size = whitening.normalized(gradient, size, old.usual_size, is_finite)
        factors = old.factors.learn(sample, learns)
        weight = jnp.where(with_momentum, 1 - _MOMENTUM * (1 - _FRESHNESS), 1)
        direction = factors.whiten(old.momentum + trees.scale(weight, sample - old.momentum))
        squares = whitening.mean_square(direction)
        growth = jnp.minimum(jnp.sqrt(1 + whitening.mean_square(old.travel)), _MAX_GROWTH)
        # A reused batch passes for a trend. No tile moves further than noise would move it.
        pace = trees.scale(-rate, growth * lax.rsqrt(jnp.maximum(squares / _USUAL, 1)))
        diagonal = jnp.diagonal(direction, axis1=1, axis2=2)[:, None]
        travel = jnp.where(is_finite, old.travel + pace * diagonal, old.travel)
        # A constant gradient gives a mean square of 1. What gives more is corrupt, and is dropped.
        trust = 1 / jnp.maximum(squares, 1)
        weight = jnp.where(is_finite, 1 - _MOMENTUM, 0)
        momentum = old.momentum + trees.scale(weight, trust * sample - old.momentum)
        consistent = jnp.sum(abs(momentum)).astype(age.dtype)
        # A branch, since XLA would compile all that leads to a `where` once more for each leaf.
        length = trees.scale(state.gain, old.lengths) * pace
        step = lax.cond(is_finite, jnp.multiply, lambda _, x: jnp.zeros_like(x), length, direction)
        return step, consistent, StackState(old.lengths, travel, usual_size, momentum, factors)

    moves, consistent, learned = zip(*map(advance, state.stacks, gradients, sizes), strict=True)
    steps = dict(enumerate(leaves))
    for stack, move in zip(stacks, moves, strict=True):
        steps |= stack.scatter(move, leaves)
    # A gradient that keeps its direction, and so its size in the momentum, is far from its goal.
    consistency = jnp.where(with_momentum, sum(consistent) / float(trees.size(gradients)), 0)
    trend = jnp.minimum(consistency, _CONSISTENT + checked) - _CONSISTENT
    gain = jnp.clip(state.gain * jnp.exp(_GAIN_RATE * trend), 1, 1 / jnp.finfo(age.dtype).eps)
    gain = jnp.where(is_finite, gain, state.gain).astype(age.dtype)
    return list(steps.values()), is_finite, DescentState(count, gain, list(learned))
