"""Derivatives of a minimum, by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

import curvature
from curvature import Status
from curvature.extend import PyTree, linearize, trees, with_arrays_exposed
from optimizers._problems.bounds import Box, confined

Gradient = Callable[[PyTree], PyTree]


def without_derivatives(compute: Callable[[], PyTree]) -> PyTree:
    """Return `compute()`, with all that it closes over held constant."""
    return lax.stop_gradient(with_arrays_exposed(compute))()


def with_derivatives(
    point: PyTree, gradient: Gradient, box: Box | None, status: Array, helper: Any = None
) -> PyTree:
    """Return a minimum in working form, as a function of all that `gradient` and `box` hold.

    A free entry moves so that its gradient stays zero, and the others move with their bounds. If
    the minimum was not found, the derivatives are NaN. `helper` is None or a pytree, whose
    `preconditioner()` is called only if a derivative is taken.
    """

    def on_bounds(moving: PyTree) -> PyTree:
        assert box is not None
        is_held = box.touches(point)
        bound = jax.tree.map(lambda x, low, high: jnp.where(x <= low, low, high), point, *box)
        slopes = confined(gradient, guard)(jax.tree.map(jnp.where, is_held, bound, moving))
        return jax.tree.map(jnp.where, is_held, trees.subtract(moving, bound), slopes)

    guard = where_singular(box, gradient, point)
    condition = with_arrays_exposed(gradient if box is None else on_bounds, point)
    return _root(point, condition, status == Status.CONVERGED, helper)


def where_singular(box: Box | None, fn: Callable[[PyTree], PyTree], point: PyTree) -> Box | None:
    """Return the bounds to stay off at a minimum: none, unless `fn` is not finite on them.

    Just off its bound of zero, an amplitude would let the data seem to determine its rate.
    """
    if box is None:
        return None
    is_smooth = without_derivatives(lambda: trees.all_finite(fn(point)))
    return Box(
        jax.tree.map(lambda low: jnp.where(is_smooth, -jnp.inf, low), box.lower),
        jax.tree.map(lambda high: jnp.where(is_smooth, jnp.inf, high), box.upper),
    )


# lax.custom_root would trace second derivatives in every fit, and some models have none.
@jax.custom_jvp
def _root(point: PyTree, condition: Gradient, is_found: Array, helper: Any) -> PyTree:
    return point


# A zero tangent that is spelled out would give NaN wherever a derivative in the data is infinite.
@functools.partial(_root.defjvp, symbolic_zeros=True)
def _root_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
    point, (_, condition, is_found, helper) = _root(*primals), primals
    arrays, structure = jax.tree.flatten(condition)
    changes = dict(enumerate(jax.tree.leaves(tangents[1])))
    changes = {i: change for i, change in changes.items() if not isinstance(change, SymbolicZero)}

    def condition_with(changed: dict[int, Array]) -> PyTree:
        leaves = [changed.get(i, array) for i, array in enumerate(arrays)]
        return jax.tree.unflatten(structure, leaves)(point)

    _, drift = jax.jvp(condition_with, ({i: arrays[i] for i in changes},), (changes,))
    hessian = linearize(lambda x: (condition(x), None), point).push
    rtol, guess = (
        trees.epsilon(point) ** 0.75,
        helper and lax.stop_gradient(helper).preconditioner(),
    )
    inverse = curvature.inverse(hessian, like=point, preconditioner=guess, rtol=rtol)
    return point, trees.scale(jnp.where(is_found, -1, jnp.nan), inverse(drift))
