"""Running the updates of an optimizer on one batch, until a solve confirms its minimum."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from curvature import Status
from curvature.extend import Products, PyTree, root_mean_squares, trees
from optimizers._damping.protocol import keep_in_range
from optimizers._fit.loops import RUNNING, Minimum, Watch
from optimizers._model import LocalModel, as_update
from optimizers._objective import Objective
from optimizers._problems.bounds import Box, confined, frozen
from optimizers._update import Call, intercepted, is_own

_STALLED_STEPS = 2
_NON_FINITE_STEPS = 3
# A stall that the undamped model does not confirm is λ's doing, so λ is cut by this factor.
_DAMPING_CUT = 1e-3
# A model's outputs are taken to be off by up to four roundings, and the loss squares that.
_NOISE_MARGIN = 16


class _Carry(NamedTuple):
    point: PyTree
    state: PyTree
    value: Array
    stalled_steps: Array
    # A check takes many products, so each that fails makes the next wait longer.
    patience: Array
    non_finite_steps: Array
    status: Array


def run_updates(
    optimizer: optax.GradientTransformationExtraArgs,
    call: Call,
    params: PyTree,
    box: Box | None,
    rtol: Array,
    watch: Watch,
    keywords: dict[str, Any],
) -> tuple[Minimum, PyTree]:
    """Return the minimum, whose point is a tree, and the optimizer's last state."""
    key = jax.random.key(0, impl="threefry2x32")
    whole = dataclasses.replace(call.objective.composed(confined(lambda x: x, box)), grads=None)

    def held(params: PyTree, model: LocalModel) -> PyTree:
        if box is None:
            return jax.tree.map(lambda x: jnp.zeros_like(x, bool), model.params)
        return box.holds(trees.to_real(params), model.gradient)

    def advance(last: _Carry) -> tuple[_Carry, PyTree, Array]:
        def on_face(call: Call) -> Objective:
            if box is None:
                return call.objective
            return _on_face(
                call.objective, box, held(last.point, whole.local_model(last.point, key))
            )

        updates, state = intercepted(
            on_face, lambda: optimizer.update(None, last.state, last.point, **keywords)
        )
        params = optax.apply_updates(last.point, updates)
        own = next(filter(is_own, jax.tree.leaves(state, is_leaf=is_own)))
        if box is not None:
            params = as_update(box.moved(trees.to_real(last.point), trees.to_real(updates)), params)
        value, is_finite = own.last_step.regime.objective, own.info.cg_status != Status.NON_FINITE
        stalls = is_finite & ~(last.value - value > rtol * abs(value))
        stalled_steps = jnp.where(stalls, last.stalled_steps + 1, 0)

        def is_minimum() -> Array:
            model = whole.local_model(params, key)
            return _is_minimum(model, held(params, model), rtol)

        is_checked = stalled_steps >= last.patience
        has_converged = lax.cond(is_checked, is_minimum, lambda: jnp.zeros_like(is_checked))
        if call.optimizer.parts.damping_rule is not None:
            cut = jnp.where(is_checked & ~has_converged, _DAMPING_CUT, 1).astype(own.damping.dtype)
            own = own._replace(damping=keep_in_range(cut * own.damping))
            state = jax.tree.map(lambda node: own if is_own(node) else node, state, is_leaf=is_own)
        non_finite_steps = jnp.where(is_finite, 0, last.non_finite_steps + 1)
        status = jnp.where(has_converged, Status.CONVERGED, RUNNING)
        status = jnp.where(non_finite_steps >= _NON_FINITE_STEPS, Status.NON_FINITE, status)
        counts = (
            jnp.where(is_checked, 0, stalled_steps),
            last.patience + is_checked.astype(jnp.int32),
            non_finite_steps,
        )
        return _Carry(params, state, value, *counts, status.astype(jnp.int32)), params, value

    counts, status = (jnp.int32(0), jnp.int32(_STALLED_STEPS), jnp.int32(0)), jnp.int32(RUNNING)
    first = _Carry(params, optimizer.init(params), jnp.full_like(rtol, jnp.inf), *counts, status)
    found, end = watch.run(advance, first, box, like=rtol)
    return found, end.state


def _on_face(objective: Objective, box: Box, is_held: PyTree) -> Objective:
    """Return the objective of the free entries, which sees no point outside the box."""
    decay = objective.decay
    if decay is not None:
        decay = jax.tree.map(lambda held, x: jnp.where(held, 0, x), is_held, decay)
    inside = objective.composed(frozen(confined(lambda x: x, box), is_held))
    return dataclasses.replace(inside, grads=None, decay=decay)


def _is_minimum(model: LocalModel, is_held: PyTree, rtol: Array) -> Array:
    """Return whether the undamped model, solved in the units of J's columns, promises nothing."""
    point, is_held = trees.flatten(model.params), trees.flatten(is_held)
    try:
        columns = root_mean_squares(lambda key: trees.flatten(model.operator.sample(key)), point)
    except TypeError:
        # A curvature of the user's own may have no model to sample.
        columns = jnp.ones_like(point)
    gradient = jnp.where(is_held, 0, trees.flatten(model.gradient))
    # Without curvature a slope would go unseen.
    columns = jnp.maximum(
        columns, abs(gradient) / jnp.sqrt(abs(model.value) + jnp.finfo(point.dtype).tiny)
    )
    system = Products(
        lambda v: trees.flatten(model.operator(trees.unflatten(v, model.params))),
        columns,
        is_strict=True,
    )
    promise = (
        jnp.sum(
            gradient * system.factor(jnp.where(is_held, jnp.inf, 0).astype(point.dtype))(gradient)
        )
        / 2
    )
    noise = _NOISE_MARGIN * jnp.sum((trees.epsilon(model.params) * columns * point) ** 2)
    return promise <= rtol**2 * abs(model.value) + model._rounding + noise
