"""Coordinates φ = θ / units, in which one λ suits all parameters and squares stay in range."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import PyTree, trees
from optimizers._fit.bounds import Box
from optimizers._model import LocalModel
from optimizers._objective import as_update
from optimizers._state import HessianFreeState

# Scales that differ by less than this are no sign of other units.
_BAND = 2.0**10
# Up to this many parameters are taken for physical quantities, and more for a network's weights.
_FEW_PARAMETERS = 32
# The units need to be right only within a small factor.
_SAMPLES = 8


class Units(NamedTuple):
    """What a measurement of the model has found.

    Attributes:
        of_params: Powers of two in working form, so that converting is exact.
        typical: The size in φ of an ordinary parameter.
        noise: The loss that rounding each parameter once would cost.
    """

    of_params: PyTree
    typical: Array
    noise: Array


class Fit(NamedTuple):
    """What `minimize` puts in place of the optimizer's state, to reach it through any wrapper."""

    state: HessianFreeState
    units: Units
    # Whether the next update measures the units, and takes no step.
    measures: Array
    # What the next update multiplies λ by, once a trial has shown that it holds the fit back.
    damping_factor: Array
    # The largest magnitude that each parameter has had.
    peaks: PyTree
    # Of the last update: its norm over that of φ, its largest entry over `peaks`, and its gain.
    length: Array
    reach: Array
    fall: Array
    # The most that moving one parameter by its own size would gain, to first order.
    tilt: Array
    box: Box | None

    @property
    def count(self) -> Array:  # type: ignore[override]
        return self.state.count

    def __getattr__(self, name: str) -> Any:
        """A wrapper may read the state's fields."""
        return getattr(self.state, name)


class Slope(NamedTuple):
    """Put in place of the state, it asks the optimizer for the gradient of its objective."""

    state: HessianFreeState
    gradient: PyTree

    @property
    def count(self) -> Array:  # type: ignore[override]
        return self.state.count

    def __getattr__(self, name: str) -> Any:
        return getattr(self.state, name)


def begin(state: HessianFreeState, box: Box | None) -> Fit:
    zeros, one = trees.zeros_like(state.last_step.memory), jnp.ones_like(state.damping)
    units = Units(jax.tree.map(jnp.ones_like, zeros), one, 0 * one)
    return Fit(state, units, jnp.array(True), one, zeros, one, one, one, one, box)


def stepped(
    fit: Fit,
    params: PyTree,
    model: LocalModel,
    step: Callable[[HessianFreeState], tuple[PyTree, HessianFreeState]],
) -> tuple[PyTree, Fit]:
    """Take a step. `model` and `step` are in φ, and the results in θ."""
    units = fit.units.of_params

    def with_memory(state: HessianFreeState, convert: Callable) -> HessianFreeState:
        memory = jax.tree.map(convert, state.last_step.memory, units)
        return state._replace(last_step=state.last_step._replace(memory=memory))

    scaled, state = step(with_memory(fit.state, jnp.divide))
    updates = trees.multiply(trees.to_real(scaled), units)
    slopes = trees.norm(divided(model.gradient, units)), trees.norm(model.gradient)
    info = state.info._replace(
        step_norm=trees.norm(updates),
        gradient_norm=state.info.gradient_norm * _ratio(*slopes),
    )
    peaks = jax.tree.map(lambda x, y: jnp.maximum(abs(x), y), trees.to_real(params), fit.peaks)
    sizes = jax.tree.map(lambda peak, unit: peak / unit + fit.units.typical, peaks, units)
    return as_update(updates, params), fit._replace(
        state=with_memory(state._replace(info=info), jnp.multiply),
        measures=jnp.array(False),
        peaks=peaks,
        length=_ratio(state.info.step_norm, trees.norm(model.params)),
        reach=_largest(jax.tree.map(_ratio, updates, peaks)),
        fall=model.value - state.last_step.regime.objective,
        tilt=_largest(trees.multiply(model.gradient, sizes)),
    )


def measured(model: LocalModel, old: Units, is_free: bool, is_bound: Array, key: Array) -> Units:
    """Return units from the parameters' sizes and from the diagonal of the curvature.

    Args:
        model: In the coordinates of `old`.
        old: The units so far.
        is_free: Whether any units will do. If not, only extreme ones are undone.
        is_bound: Whether the caller's coordinates must stay.
        key: For the samples.
    """

    def add(norms: PyTree, key: Array) -> tuple[PyTree, None]:
        sample = trees.scale(_SAMPLES**-0.5, model.operator.sample(key))
        return jax.tree.map(jnp.hypot, norms, sample), None

    columns = lax.scan(add, trees.zeros_like(model.params), jax.random.split(key, _SAMPLES))[0]
    noise = (trees.epsilon(columns) / 2 * trees.norm(trees.multiply(columns, model.params))) ** 2
    columns = divided(columns, old.of_params)
    sizes = jax.tree.map(jnp.abs, trees.multiply(model.params, old.of_params))
    band = 1.0 if is_free and trees.size(sizes) <= _FEW_PARAMETERS else _BAND
    residual = jnp.sqrt(jnp.abs(model.value))

    def over(effect: Array, column: Array) -> Array:
        return jnp.where(column > 0, effect.astype(column.dtype) / column, 0)

    def of_nonzero(size: Array, column: Array) -> Array:
        # A parameter that hardly touches the loss may be small by accident. Only the caller's own
        # unit can tell.
        most = jnp.maximum(size, over(residual / _BAND, column))
        unit = jnp.where(size > 0, jnp.clip(1, size / band, most * band), 0)
        # The size of an offset says nothing of how far it has to move.
        enough = over(residual, column)
        return jnp.where((band == 1) & (enough > 0), jnp.minimum(unit, enough), unit)

    units = jax.tree.map(of_nonzero, sizes, columns)
    effect = _largest(trees.multiply(units, columns))
    effect = jnp.where((effect > 0) & ~((residual > 0) & (residual < effect)), effect, residual)

    def of_any(unit: Array, column: Array) -> Array:
        # A zero has no size, so it gets the effect of the others. The biases of a deep network
        # have very short columns.
        from_column = jnp.clip(1, over(effect / band**2, column), over(effect * band, column))
        return jnp.where(unit > 0, unit, jnp.where(from_column > 0, from_column, 1))

    units = jax.tree.map(of_any, units, columns)
    # With a curvature near 1, the squares of gradients and steps are as far in range as the loss.
    effect = _largest(trees.multiply(units, columns))
    typical = effect / jnp.clip(effect, 1 / band, band)
    units = jax.tree.map(power_of_two, trees.scale(1 / typical, units))
    is_usable = ~is_bound & (typical > 0) & jnp.isfinite(typical + residual)
    units, typical = trees.select(is_usable, (units, typical), (old.of_params, old.typical))
    return Units(units, typical, jnp.where(jnp.isfinite(noise), noise, 0))


def in_units(params: PyTree, units: Units) -> PyTree:
    return as_update(divided(trees.to_real(params), units.of_params), params)


def power_of_two(x: Array) -> Array:
    limit = jnp.finfo(x.dtype).maxexp - 2
    return jnp.ldexp(jnp.ones_like(x), jnp.clip(jnp.round(jnp.log2(x)), -limit, limit).astype(int))


def divided(tree: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(jnp.divide, tree, other)


def _ratio(part: Array, whole: Array) -> Array:
    return jnp.where(part == 0, 0, part / whole)


def _largest(tree: PyTree) -> Array:
    dtype = trees.scalar_dtype(tree)
    return jnp.stack([abs(x).max(initial=0).astype(dtype) for x in jax.tree.leaves(tree)]).max()
