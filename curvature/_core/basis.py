"""Many products with one linear map, and the matrix that those with the unit vectors give."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import trees
from curvature._core.trees import PyTree

# Products that run side by side when many are needed; each holds a set of activations.
PRODUCTS_AT_ONCE = 16


def side_by_side(fn: Callable[[PyTree], PyTree], stacked: PyTree, at_once: int | None) -> PyTree:
    """Map `fn` over a leading axis, `at_once` entries at a time, or all for None."""
    try:
        if at_once is None:
            return jax.vmap(fn)(stacked)
        return lax.map(fn, stacked, batch_size=at_once)
    except Exception:
        # Sparse solves and callbacks have no vmap rule. Any other error is raised again here.
        return lax.map(fn, stacked)


def images_of_basis(
    fn: Callable[[PyTree], PyTree], domain: PyTree, at_once: int = PRODUCTS_AT_ONCE
) -> Array:
    """Return, as rows, the flat images of the unit vectors of a real pytree."""
    size = trees.size(domain)

    def image(index: Array) -> Array:
        unit = jax.nn.one_hot(index, size, dtype=trees.scalar_dtype(domain))
        return trees.flatten(fn(shaped_as(unit, domain)))

    # Equal rounds, padded with zero vectors, spare the second copy of `fn` that a remainder takes.
    rounds = -(-size // at_once)
    at_once = -(-size // rounds)
    return side_by_side(image, jnp.arange(rounds * at_once), at_once)[:size]


def shaped_as(vector: Array, like: PyTree) -> PyTree:
    """Unflatten into the very types of `like`, with the axes over which it varies in shard_map."""
    return trees.add(trees.zeros_like(like), trees.cast_like(trees.unflatten(vector, like), like))
