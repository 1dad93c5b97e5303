"""One flat vector φ = θ / units, in which one λ suits all parameters.

A step on one vector also compiles to far fewer kernels than one on each leaf.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from curvature.extend import PyTree, trees
from curvature.preconditioners import Automatic, OutputSpace, ParameterSpace, Preconditioner, Sketch
from optimizers._model import length
from optimizers._objective import Objective
from optimizers._state import HessianFreeState

# The update, the next state, and the objective's gradient.
Stepped = tuple[PyTree, HessianFreeState, PyTree]

# The slopes of a network's weights differ by fewer bits, so it keeps the units that it has.
_BITS = 10
# The state's layout must not depend on the device, or a checkpoint would not move to another.
_MAX_PARAMETERS = 2**18


def no_slopes(preconditioner: Preconditioner | None, params: PyTree) -> Array | None:
    """Make room where a dense solver may be chosen."""
    size, dtype = trees.size(params), trees.scalar_dtype(params)
    may_be_dense = isinstance(preconditioner, Automatic | ParameterSpace | OutputSpace | Sketch)
    return jnp.zeros(size, dtype) if may_be_dense and size <= _MAX_PARAMETERS else None


def on_flat(
    step: Callable[[Objective, Array, HessianFreeState], Stepped],
    objective: Objective,
    params: PyTree,
    state: HessianFreeState,
    may_rescale: bool,
) -> tuple[PyTree, HessianFreeState]:
    """Step in φ, and measure the units for the next step. The state stays in θ."""
    last, point = state.last_step, trees.flatten(params)
    rescales = may_rescale and last.slopes is not None
    units = _units(point, last.slopes) if rescales else jnp.ones_like(point)

    def as_params(scaled: Array) -> PyTree:
        return trees.unflatten(scaled * units, params)

    def past_times(past: PyTree, factors: Array) -> PyTree:
        return past._replace(root=factors[:, None] * past.root) if past and rescales else past

    flat = dataclasses.replace(
        objective.composed(as_params),
        grads=None if objective.grads is None else trees.flatten(objective.grads) * units,
        decay=objective.flat_decay(params),
    )
    given = last._replace(
        memory=trees.flatten(last.memory) / units, past=past_times(last.past, units)
    )
    scaled, after, gradient = step(flat, point / units, state._replace(last_step=given))
    new, damping, info = after.last_step, after.damping, after.info
    new = new._replace(memory=as_params(new.memory), past=past_times(new.past, 1 / units))
    if rescales:
        gradient, size = gradient / units, jnp.sqrt(abs(info.loss))
        slopes = abs(gradient) / jnp.where(size > 0, size, 1)
        slopes = jnp.where(info.accepted, jnp.maximum(slopes, last.slopes), last.slopes)
        # A λ that was set by a far steeper parameter would hold all others still.
        damping = jnp.where(jnp.any(_units(point, slopes) * 2**_BITS <= units), 0, damping)
        info = info._replace(gradient_norm=length(gradient), step_norm=length(scaled * units))
        new = new._replace(slopes=slopes)
    return as_params(scaled), after._replace(last_step=new, damping=damping, info=info)


def _units(point: Array, slopes: Array) -> Array:
    """Return powers of two. The steepest slopes so far stand for J's columns, and cost nothing.

    A parameter leaves the unit 1 only as far as both its slope and its size say, since a dead
    weight has a tiny slope, and an offset a large size.
    """
    is_known = (slopes > 0) & (point != 0)
    logs, sizes = (jnp.log2(jnp.where(is_known, abs(x), 1)) for x in (slopes, point))
    typical = jnp.sum(logs + jnp.where(abs(sizes) > _BITS, sizes, 0)) / jnp.maximum(
        jnp.sum(is_known, dtype=logs.dtype), 1
    )
    exponents = jnp.clip(typical - logs, jnp.minimum(sizes, 0), jnp.maximum(sizes, 0))
    return jnp.ldexp(
        jnp.ones_like(point), jnp.where(abs(exponents) > _BITS, exponents, 0).astype(jnp.int32)
    )
