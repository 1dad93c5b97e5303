"""Lower and upper bounds on the parameters of a fit."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array, lax

from curvature.extend import PyTree, trees, validation
from optimizers._model import after_change, as_update

Bounds: TypeAlias = tuple[PyTree, PyTree] | scipy.optimize.Bounds

# A step from afar goes at most this part of the way to a bound. A long step that lands an amplitude
# on zero would hide the parameters that it multiplies.
_APPROACH = 0.9
# Within this part of the size that a parameter has had, the bound is near.
_NEAR = 0.01
# Beside zero, the second derivative of a square root must stay in the range of float32.
GAP = 2.0**-80


class Box(NamedTuple):
    """Bounds for each entry of the working form, as are the points that the methods take."""

    lower: PyTree
    upper: PyTree

    def contains(self, point: PyTree) -> Array:
        inside = jax.tree.map(lambda x, low, high: (low <= x) & (x <= high), point, *self)
        return jnp.stack([leaf.all() for leaf in jax.tree.leaves(inside)]).all()

    def touches(self, point: PyTree) -> PyTree:
        return jax.tree.map(lambda x, low, high: (x <= low) | (x >= high), point, *self)

    def holds(self, point: PyTree, gradient: PyTree) -> PyTree:
        """Return where a bound keeps an entry from going downhill."""

        def holds(x: Array, slope: Array, low: Array, high: Array) -> Array:
            return ((x <= low) & (slope >= 0)) | ((x >= high) & (slope <= 0))

        return jax.tree.map(holds, point, gradient, *self)

    def room(self, point: Array, peaks: Array) -> "Box":
        """Return the bounds on the next step, given the largest sizes so far."""

        def room(bound: Array) -> Array:
            is_near = abs(bound - point) <= _NEAR * jnp.maximum(peaks, abs(bound))
            return jnp.where(is_near, 1, _APPROACH) * (bound - point)

        return Box(*map(room, self))

    def moved(self, point: PyTree, step: PyTree) -> PyTree:
        """Add a step. One that was meant to end on a bound does so, whatever the rounding."""

        def moved(x: Array, step: Array, low: Array, high: Array) -> Array:
            return jnp.where(step <= low - x, low, jnp.where(step >= high - x, high, x + step))

        return jax.tree.map(moved, point, step, *self)


def confined(fn: Callable, box: Box | None) -> Callable:
    """Return a function of the parameters that sees none outside the box.

    On a bound it is evaluated just inside, where the derivative of a square root is finite.
    """
    if box is None:
        return fn

    def inside(x: Array, low: Array, high: Array) -> Array:
        value, low, high = lax.stop_gradient((x, low, high))
        info = jnp.finfo(x.dtype)
        gap = jnp.where(value == 0, min(float(info.tiny) ** 0.4, GAP), info.eps * abs(value))
        moved = jnp.where(value <= low, low + gap, jnp.where(value >= high, high - gap, value))
        return jnp.clip(moved, low, high) + (x - value)

    return composed(fn, inside, *box)


def frozen(fn: Callable, is_held: PyTree) -> Callable:
    """Return a function of the parameters that has no derivative in the held ones."""
    return composed(fn, lambda x, held: jnp.where(held, lax.stop_gradient(x), x), is_held)


def composed(fn: Callable, change: Callable[..., Array], *others: PyTree) -> Callable:
    def changed(params: PyTree) -> PyTree:
        return as_update(jax.tree.map(change, trees.to_real(params), *others), params)

    return after_change(fn, changed)


def checked_box(bounds: Bounds | None, params: PyTree) -> Box | None:
    """Return the bounds in working form. Values that are traced cannot be checked here."""
    if bounds is None:
        return None
    if isinstance(bounds, scipy.optimize.Bounds):
        bounds = tuple(side.item() if side.size == 1 else side for side in (bounds.lb, bounds.ub))
    try:
        lower, upper = bounds
    except (TypeError, ValueError) as error:
        raise ValueError("bounds is not a pair. Pass bounds=(lower, upper).") from error
    leaves, structure = jax.tree.flatten_with_path(params)
    sides = _by_leaf("lower", lower, params), _by_leaf("upper", upper, params)
    pairs = [
        _checked_pair("params" + jax.tree_util.keystr(path), leaf, low, high)
        for (path, leaf), low, high in zip(leaves, *sides, strict=True)
    ]
    return Box(*(jax.tree.unflatten(structure, side) for side in zip(*pairs, strict=True)))


def _by_leaf(side: str, bound: PyTree, params: PyTree) -> list[Any]:
    """Spread a prefix tree over the leaves. A list of numbers and a vector stand for each other."""
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(params)):
        return [bound]
    if type(params) in (list, tuple) and validation.is_array(bound):
        is_vector = bound.shape == (len(params),) and trees.size(params) == len(params)
        bound = list(bound) if is_vector else bound
    if bound is None or jax.tree_util.all_leaves([bound]):
        return [bound] * len(jax.tree.leaves(params))

    def children(tree: PyTree) -> Any:
        return jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)

    (bounds, found), (subtrees, expected) = children(bound), children(params)
    are_sequences = type(bound) in (list, tuple) and type(params) in (list, tuple)
    if found != expected and not (are_sequences and len(bounds) == len(subtrees)):
        raise ValueError(
            f"The {side} bound has the structure {found} where params has {expected}. Pass a "
            "scalar, or a pytree with the structure of params or a prefix of it."
        )
    pairs = zip(bounds, subtrees, strict=True)
    return [x for pair in pairs if jax.tree.leaves(pair[1]) for x in _by_leaf(side, *pair)]


def _checked_pair(name: str, start: Any, lower: Any, upper: Any) -> tuple[Array, Array]:
    # NumPy keeps constants open to inspection, also inside jit.
    def as_array(value: Any) -> Any:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
        return (jnp if is_traced else np).asarray(value, jnp.result_type(start))

    def refuse(is_wrong: Any, message: str) -> None:
        if not isinstance(is_wrong, jax.core.Tracer) and np.any(is_wrong):
            index = np.argwhere(np.asarray(is_wrong))[0].tolist()
            raise ValueError(message.format(f"{name}{index or ''}"))

    lower, upper = -np.inf if lower is None else lower, np.inf if upper is None else upper
    if trees.is_complex(start):
        if not np.all(np.isneginf(lower) & np.isposinf(upper)):
            raise TypeError(f"{name} is complex, and has no order. Give it the bounds None.")
        infinite = jnp.full_like(trees.to_real(start), np.inf)
        return -infinite, infinite
    try:
        lower, upper = (
            as_array(side) + np.zeros(jnp.shape(start), jnp.result_type(start))
            for side in (lower, upper)
        )
        is_shaped = lower.shape == upper.shape == jnp.shape(start)
    except (TypeError, ValueError):
        is_shaped = False
    if not is_shaped:
        raise ValueError(
            f"The bounds of {name} do not broadcast to its shape {jnp.shape(start)}. Give each "
            "leaf a scalar, or an array of its own shape."
        )
    refuse(~(lower <= upper), "The lower bound of {} is above the upper one, or one is NaN.")
    point = as_array(start)
    refuse((point < lower) | (point > upper), "{} starts outside its bounds. Start within them.")
    return trees.widen((lower, upper))
