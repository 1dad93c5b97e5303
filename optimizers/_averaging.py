"""Steps along an average of the gradients, for when noise dominates a single one.

The constants were chosen on the benchmarks; docs/algorithm.md gives the reasons.
"""

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import trees
from curvature._core.trees import PyTree
from optimizers._line_search import SearchResult
from optimizers._model import LocalModel, Proposal, length
from optimizers._state import Pace

# Averaging begins after this many noisy steps, and then sets in gradually. While the gradient
# changes faster than its noise, a stale one drives units into saturation.
_PATIENCE = 4
_RAMP_STEPS = 20
MAX_NOISY_STEPS = 200
# The longest step, as a fraction of the parameters, at the first noisy step and at the last.
_MAX_MOVEMENT = 0.024, 0.013
# Before averaging sets in, steps on changing batches may be this many times as long.
_EARLY_MOVEMENT = 2
# Parameters that start near zero are no measure for their steps, so the limit cuts no further.
_DEEPEST_CUT = 1 / 4

# Each range below runs from its value for steps of up to half that limit to its value at the limit.
# The weight of the past in the average.
_AVERAGING = 0.96, 0.92
# The weight of the newest gradient, on top of its place in the average. It keeps the stiff
# directions, which one step can settle, from ringing.
_FRESHNESS = 0.03, 0.1
# The step, as a multiple of the best length for the average.
_STRETCH = 1.8, 0.75
# The least damping, as a fraction of the mean curvature.
_DAMPING_FLOOR = 0.001, 0.1

# The weight of one step in the running means of the pace, and the most that it may report.
_STIFFNESS_GAIN, _MAX_SURPRISE = 0.1, 10
_MOVEMENT_GAIN, _MAX_EXCESS = 0.2, 2


def is_on(noisy_steps: Array) -> Array:
    return noisy_steps > _PATIENCE


def blend(model: LocalModel, memory: PyTree) -> tuple[PyTree, PyTree]:
    """Return the gradient to follow and the next average. Until averaging is on, both are g."""
    averaged_steps = (model._last.noisy_steps - _PATIENCE - 1).astype(model.value.dtype)
    past = jnp.clip(averaged_steps / _RAMP_STEPS, 0, 1) * _within(_AVERAGING, model)
    lag = trees.subtract(memory, model.gradient)
    followed = trees.add_scaled(model.gradient, (1 - _within(_FRESHNESS, model)) * past, lag)
    return followed, trees.add_scaled(model.gradient, past, lag)


def multiple_of_average(
    model: LocalModel, slope: Array, uphill_length: Array, limit: Array
) -> tuple[Array, Pace]:
    """Return how far to go against M⁻¹ḡ, given its slope on this batch and its length."""
    stiffness = model._last.pace.stiffness
    # An average that points uphill on this batch waits for the next one.
    wanted = jnp.where((slope > 0) & (stiffness > 0), _within(_STRETCH, model) / stiffness, 0)
    excess = movement(wanted * uphill_length, limit)
    return wanted * jnp.clip(1 / excess, _DEEPEST_CUT, 1), Pace(stiffness, excess)


def early_cut(model: LocalModel, excess: Array) -> Array:
    """Return the part to keep of a step that is not averaged, given its `movement`.

    The first steps rest on a few samples of the curvature, and move far where those saw none.
    """
    may_be_noisy = (model._changed_batches > 0) | (model._last.objective == 0)
    return jnp.where(may_be_noisy, jnp.clip(_EARLY_MOVEMENT / excess, _DEEPEST_CUT, 1), 1)


def longest_step(model: LocalModel) -> Array:
    """Return the length of the longest step that noise allows."""
    # A mean of the roots of the leaves' sizes, which neither a few large nor zero leaves rule.
    count = max(trees.size(model.params), 1)
    leaves = jax.tree.leaves(model.params)
    roots = sum(leaf.size**0.75 / count * jnp.sqrt(length(leaf)) for leaf in leaves)
    first, last = _MAX_MOVEMENT
    age = model._last.noisy_steps.astype(model.value.dtype) / MAX_NOISY_STEPS
    return (first + age * (last - first)) * count**0.5 * roots**2


def movement(step_length: Array, limit: Array) -> Array:
    return jnp.where(step_length == 0, 0, step_length / limit)


def next_pace(model: LocalModel, proposal: Proposal, search: SearchResult) -> Pace:
    """Correct the stiffness by the curvature that the line search met, which takes no pass."""
    assert proposal._pace is not None
    rate, step, old = search.trial_rate, proposal.step, model._last.pace.movement
    expected = rate**2 * proposal.curvature / 2
    slope = rate * trees.dot(model.gradient, step) + model._rounding_cost(trees.scale(rate, step))
    met = jnp.maximum(search.trial_value - model.value - slope, 0)
    met += rate**2 * model.damping * trees.dot(step, step) / 2
    # Steps too short to measure grow, or a stiffness that is too high would stay so for good.
    unmeasured = jnp.minimum(1 / proposal._pace.stiffness, 1)
    surprise = jnp.where(expected > model._rounding, met / expected, unmeasured)
    surprise = jnp.where(
        proposal._is_averaged & (expected > 0), jnp.fmin(surprise, _MAX_SURPRISE), 1
    )
    return Pace(
        stiffness=proposal._pace.stiffness * (1 + _STIFFNESS_GAIN * (surprise - 1)),
        movement=old + _MOVEMENT_GAIN * (jnp.fmin(proposal._pace.movement, _MAX_EXCESS) - old),
    )


def damping_floor(model: LocalModel) -> Array | float:
    """Return the least λ for changing batches, or NaN if the mean curvature is not known."""
    if model._mean_curvature is None:
        return jnp.nan
    return model._mean_curvature * _within(_DAMPING_FLOOR, model, power=2)


def _within(ends: tuple[float, float], model: LocalModel, power: int = 1) -> Array:
    caution = jnp.clip(2 * model._last.pace.movement - 1, 0, 1)
    return ends[0] + caution**power * (ends[1] - ends[0])
