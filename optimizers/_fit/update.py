"""An update inside `minimize` and `least_squares`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import PyTree, trees, validation
from curvature.preconditioners import Automatic, OutputSpace, ParameterSpace
from optimizers._damping.protocol import keep_in_range
from optimizers._fit import units
from optimizers._fit.bounds import composed, confined, frozen
from optimizers._fit.factored import factored_model
from optimizers._fit.residuals import Residuals
from optimizers._fit.units import Fit, Units
from optimizers._model import LocalModel, masked
from optimizers._state import HessianFreeState
from optimizers._steps.bounded import WithinBounds

if TYPE_CHECKING:
    from optimizers._update import Algorithm


def update_factored(
    algorithm: "Algorithm", fit: Fit, params: Array, residuals: Residuals
) -> tuple[PyTree, Fit]:
    """Take a step in units that the factored Jacobian gives for free. It samples nothing."""
    model, found = factored_model(residuals, params, fit)
    fit = fit._replace(units=found)
    return _stepped(algorithm, fit, params, model, _held(fit, params, model), jax.random.key(0))


def update_fit(
    algorithm: "Algorithm",
    fit: Fit,
    params: PyTree,
    grads: PyTree,
    keys: Array,
    keywords: dict[str, Any],
) -> tuple[PyTree, Fit]:
    """Take a step, or measure the units. A wrapper may have added `grads` and `value_fn`."""
    if jax.tree.leaves(grads):
        working = trees.to_real(validation.checked_like("grads", grads, params))
        grads = trees.from_real(trees.multiply(working, fit.units.of_params), params)

    def model_with(is_held: PyTree) -> LocalModel:
        def on_units(fn: Callable) -> Callable:
            return composed(
                frozen(confined(fn, fit.box), is_held), jnp.multiply, fit.units.of_params
            )

        forward_fn, value_fn = on_units(algorithm.objective.forward_fn), keywords.get("value_fn")
        objective = dataclasses.replace(algorithm.objective, forward_fn=forward_fn, norm=trees.norm)
        given = {**keywords, "value_fn": value_fn and on_units(value_fn)}
        return objective.local_model(units.in_units(params, fit.units), grads, keys[0], given)

    model = model_with(None)
    is_held = _held(fit, params, model)
    # The preconditioner must be that of the free entries, so the model is linearized again.
    free = model if is_held is None else model_with(is_held)

    def measure() -> tuple[PyTree, Fit]:
        found = _measured(algorithm, fit, params, model, keys[1])
        return trees.zeros_like(params), fit._replace(units=found)

    return lax.cond(
        fit.measures, measure, lambda: _stepped(algorithm, fit, params, free, is_held, keys[1])
    )


def _held(fit: Fit, params: PyTree, model: LocalModel) -> PyTree:
    return fit.box and fit.box.holds(trees.to_real(params), model.gradient)


def _stepped(
    algorithm: "Algorithm", fit: Fit, params: PyTree, model: LocalModel, is_held: PyTree, key: Array
) -> tuple[PyTree, Fit]:
    first = dataclasses.replace(algorithm.solve.first_damping, typical_size=fit.units.typical)
    solve = dataclasses.replace(algorithm.solve, first_damping=first)
    if fit.box is not None:
        is_free = jax.tree.map(jnp.logical_not, is_held)
        model = dataclasses.replace(model, gradient=masked(is_free, model.gradient))
        room = fit.box.room(trees.to_real(params), fit.peaks)
        sides = (masked(is_free, units.divided(side, fit.units.of_params)) for side in room)
        solve = dataclasses.replace(solve, step_rule=WithinBounds(solve.step_rule, *sides))

    def step(state: HessianFreeState) -> tuple[PyTree, HessianFreeState]:
        if algorithm.damping_rule is not None:
            state = state._replace(damping=keep_in_range(fit.damping_factor * state.damping))
        return dataclasses.replace(algorithm, solve=solve)._step(model, state, key, True, True)

    return units.stepped(fit, params, model, step)


def _measured(
    algorithm: "Algorithm", fit: Fit, params: PyTree, model: LocalModel, key: Array
) -> Units:
    objective, solve, rule = algorithm.objective, algorithm.solve, algorithm.damping_rule
    if not _is_built_in(objective.curvature):
        return fit.units
    # Weight decay, a fixed λ and the caller's own parts have their meaning in θ, and half
    # precision has no room for φ.
    is_free = algorithm.init_damping is None
    parts = solve.preconditioner, solve.step_rule, algorithm.line_search, rule
    may_change = all(map(_is_built_in, parts)) and (is_free or rule is not None)
    may_change &= all(x.dtype == trees.widened_dtype(x) for x in jax.tree.leaves(params))
    is_bound = jnp.not_equal(objective.weight_decay, 0) | (not may_change)
    # Other preconditioners have learned, or rely on, the structure that the model has in θ.
    is_free &= isinstance(solve.preconditioner, Automatic | OutputSpace | ParameterSpace)
    return units.measured(model, fit.units, is_free, is_bound, key)


def _is_built_in(part: object) -> bool:
    return part is None or type(part).__module__.startswith(("optimizers._", "curvature."))
