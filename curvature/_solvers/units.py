"""The units in which a positive definite A has a diagonal near 1, from products alone.

They are a diagonal S, held as a real pytree, such that SAS hardly depends on the units of A.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._core.probes import gaussian_like
from curvature._core.trees import PyTree

# A round halves the logarithm of what is left, so eight bring a factor of 10³⁸ below 2.
_ROUNDS = 8
# With fewer, some of a million rows would seem a hundred times smaller than they are.
_PROBES = 4


def rescaled(product: LinearMap, scales: PyTree) -> LinearMap:
    return lambda vector: trees.multiply(scales, product(trees.multiply(scales, vector)))


def estimated_scales(product: LinearMap, like: PyTree) -> tuple[PyTree, PyTree]:
    """Return S, and 1 for the rows that are zero, by Ruiz's iteration on sampled row norms."""

    def balance(carry: tuple[PyTree, PyTree], keys: Array) -> tuple[tuple[PyTree, PyTree], None]:
        def add(norms: PyTree, key: Array) -> tuple[PyTree, None]:
            image = rescaled(product, carry[0])(gaussian_like(key, norms))
            return jax.tree.map(jnp.hypot, norms, trees.scale(_PROBES**-0.5, image)), None

        factors, is_empty = from_sizes(lax.scan(add, trees.zeros_like(like), keys)[0])
        return (trees.multiply(carry[0], factors), is_empty), None

    keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), (_ROUNDS, _PROBES))
    return lax.scan(balance, from_sizes(trees.zeros_like(like)), keys)[0]


def from_sizes(sizes: PyTree) -> tuple[PyTree, PyTree]:
    """Return S for this diagonal, and 1 where it is zero."""
    is_empty = jax.tree.map(lambda size: (size == 0).astype(size.dtype), sizes)
    return jax.tree.map(lambda s, one: lax.rsqrt(jnp.abs(s) + one), sizes, is_empty), is_empty
