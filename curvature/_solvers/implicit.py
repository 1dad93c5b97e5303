"""`custom_linear_solve` of a symmetric matrix, also where its product sums over devices."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core.closures import with_arrays_exposed
from curvature._core.linearize import LinearMap
from curvature._core.split import marked_varying, varying_axes
from curvature._core.trees import PyTree


def solve_implicitly(product: LinearMap, b: PyTree, *solvers: LinearMap) -> PyTree:
    """Return A⁻¹b, by one solver or by one for each mode of differentiation.

    Under `shard_map`, JAX marks all arguments of a solve as varying if the batch is, after it has
    traced the functions for the unmarked ones. So they go in marked, and are unmarked inside.
    """
    maps = [product, *solvers]
    axes: set[Hashable] = set()
    if jax.sharding.get_abstract_mesh().manual_axes:
        maps = [with_arrays_exposed(fn, b) for fn in maps]
        axes = set().union(*map(varying_axes, jax.tree.leaves((maps, b))))

    def mark(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: marked_varying(x, _sorted(axes)), tree)

    def on_marked(fn: LinearMap) -> Any:
        if not axes:
            return lambda *args: fn(args[-1])
        marked = mark(fn)
        return lambda *args: mark(_unmark(marked, fn)(_unmark(args[-1], b)))

    matvec, *solves = map(on_marked, maps)
    right_side = mark(b) if axes else b
    solution = lax.custom_linear_solve(matvec, right_side, solves[0], solves[-1], symmetric=True)
    return _unmark(solution, b)


def _unmark(tree: PyTree, models: PyTree) -> PyTree:
    """Merge the equal copies along the axes over which the models do not vary."""

    def merge(x: Array, model: Array) -> Array:
        if not (axes := _sorted(varying_axes(x) - varying_axes(model))):
            return x
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            words = lax.pmax(jax.random.key_data(x), axes)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
        # Only a mean keeps the matrix symmetric, as a map of all the copies.
        return (lax.pmean if jnp.issubdtype(x.dtype, jnp.inexact) else lax.pmax)(x, axes)

    return jax.tree.map(merge, tree, models)


def _sorted(axes: Any) -> tuple[Hashable, ...]:
    return tuple(sorted(axes, key=str))
