"""An update inside `minimize`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from curvature.extend import PyTree, trees
from curvature.preconditioners import Automatic, OutputSpace, ParameterSpace
from optimizers._damping.protocol import keep_in_range
from optimizers._fit import units
from optimizers._fit.units import Fit, Units
from optimizers._state import HessianFreeState

if TYPE_CHECKING:
    from optimizers._update import Algorithm


def update_fit(
    algorithm: "Algorithm", fit: Fit, params: PyTree, keys: Array, keywords: dict[str, Any]
) -> tuple[PyTree, Fit]:
    objective, solve, rule = algorithm.objective, algorithm.solve, algorithm.damping_rule
    forward_fn = units.on_units(objective.forward_fn, fit.units)
    objective = dataclasses.replace(objective, forward_fn=forward_fn, norm=trees.norm)
    model = objective.local_model(units.in_units(params, fit.units), None, keys[0], keywords)

    def step(state: HessianFreeState) -> tuple[PyTree, HessianFreeState]:
        if rule is not None:
            state = state._replace(damping=keep_in_range(fit.damping_factor * state.damping))
        first = dataclasses.replace(solve.first_damping, typical_size=fit.units.typical)
        scaled = dataclasses.replace(solve, first_damping=first)
        return dataclasses.replace(algorithm, solve=scaled)._step(model, state, keys[1], True, True)

    def measure() -> Units:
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
        return units.measured(model, fit.units, is_free, is_bound, keys[1])

    return units.advance(fit, params, model, step, measure)


def _is_built_in(part: object) -> bool:
    return part is None or type(part).__module__.startswith(("optimizers._", "curvature."))
