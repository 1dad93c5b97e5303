"""Vector algebra on pytrees. Only `flatten` reshapes a leaf on a mesh, so shardings survive."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from curvature._core import sharding

PyTree = Any

SMALL_LEAF = 2**15


def size(tree: PyTree) -> int:
    return sum(math.prod(jnp.shape(leaf)) for leaf in jax.tree.leaves(tree))


def is_complex(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.complexfloating)


def widened_dtype(leaf: Any) -> jnp.dtype:
    """Return the dtype in which a leaf is summed and solved for: its own, or at least float32."""
    dtype = jnp.result_type(leaf)
    is_wide = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4
    return dtype if is_wide else jnp.dtype(jnp.float32)


def widen(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, widened_dtype(leaf)), tree)


def scalar_dtype(tree: PyTree) -> jnp.dtype:
    """Return the real dtype of the tree's inner products."""
    dtypes = [jnp.finfo(widened_dtype(leaf)).dtype for leaf in jax.tree.leaves(tree)]
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=jnp.dtype(jnp.float32))


def epsilon(tree: PyTree) -> float:
    """Return the rounding unit of the least precise leaf, once widened."""
    return max(float(jnp.finfo(widened_dtype(leaf)).eps) for leaf in jax.tree.leaves(tree))


def own_epsilon(tree: PyTree) -> float:
    """Return that rounding unit without widening, which is how a pass through the model rounds."""
    return max(float(jnp.finfo(jnp.result_type(leaf)).eps) for leaf in jax.tree.leaves(tree))


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, model: jnp.asarray(leaf, jnp.result_type(model)), tree, like)


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def add(left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(operator.add, left, right)


def subtract(left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(operator.sub, left, right)


def multiply(left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(operator.mul, left, right)


def scale(factor: ArrayLike, tree: PyTree) -> PyTree:
    """Multiply by a scalar, which never changes a leaf's dtype."""
    return jax.tree.map(lambda leaf: jnp.asarray(factor, leaf.dtype) * leaf, tree)


def add_scaled(tree: PyTree, factor: ArrayLike, other: PyTree) -> PyTree:
    return add(tree, scale(factor, other))


def combine(coefficients: Array, trees: Sequence[PyTree]) -> PyTree:
    return functools.reduce(add, (scale(coefficients[i], tree) for i, tree in enumerate(trees)))


def select(condition: ArrayLike, if_true: PyTree, if_false: PyTree) -> PyTree:
    if_false = sharding.like(if_false, if_true)
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def dot(left: PyTree, right: PyTree) -> Array:
    """Return Re⟨left, right⟩, summed in float32 or wider."""
    dtype = scalar_dtype((left, right))
    # Small leaves are joined, since a kernel for each costs more to compile and start than to run.
    # With several devices they may be sharded, which tracing cannot always see.
    is_alone = jax.device_count() == 1
    groups: dict[Hashable, list[tuple[Array, Array]]] = {}

    def collect(x: Array, y: Array) -> None:
        can_join = is_alone and x.shape == y.shape and x.size <= SMALL_LEAF
        groups.setdefault((x.dtype, y.dtype) if can_join else len(groups), []).append((x, y))

    jax.tree.map(collect, widen(left), widen(right))
    pairs = (g[0] if len(g) == 1 else map(flatten, zip(*g, strict=True)) for g in groups.values())
    sums = (jnp.sum(jnp.real(jnp.conj(x) * y), dtype=dtype) for x, y in pairs)
    return sum(sums, jnp.zeros((), dtype))


def contract(left: Array, right: Array, axes: Any = 1) -> Array:
    """Return `tensordot` in full precision. By default an accelerator keeps about three digits."""
    return jnp.tensordot(left, right, axes, precision=jax.lax.Precision.HIGHEST)


def inner_products(lefts: Sequence[PyTree], rights: Sequence[PyTree]) -> Array:
    """Return the matrix of ⟨lefts[i], rights[j]⟩, which the caller knows to be symmetric."""
    indices = range(len(lefts))
    lower = {(i, j): dot(lefts[i], rights[j]) for i in indices for j in range(i + 1)}
    return jnp.array([[lower[max(i, j), min(i, j)] for j in indices] for i in indices])


def magnitude(tree: PyTree) -> Array:
    """Return a power of two near the largest entry (1 for zeros); dividing by it is exact."""
    dtype = scalar_dtype(tree)
    peaks = [jnp.max(jnp.abs(leaf), initial=0).astype(dtype) for leaf in jax.tree.leaves(tree)]
    _, exponent = jnp.frexp(jax.lax.stop_gradient(jnp.max(jnp.stack(peaks))))
    # The limit keeps the reciprocal a normal number.
    limit = jnp.finfo(dtype).maxexp - 2
    return jnp.ldexp(jnp.ones((), dtype), jnp.clip(exponent, -limit, limit))


def norm(tree: PyTree) -> Array:
    """Return the Euclidean norm, even where its square would overflow or vanish."""
    unit = magnitude(tree)
    scaled = scale(1 / unit, widen(tree))
    return unit * jnp.sqrt(dot(scaled, scaled))


def all_finite(tree: PyTree) -> Array:
    checks = (jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))


def to_real(tree: PyTree) -> PyTree:
    """Return the working form: widened, a complex leaf as (real, imaginary) on a new last axis."""
    return jax.tree.map(
        lambda leaf: jnp.stack([leaf.real, leaf.imag], axis=-1) if is_complex(leaf) else leaf,
        widen(tree),
    )


def from_real(tree: PyTree, like: PyTree) -> PyTree:
    """Join the pairs that `to_real` made of the complex leaves of `like`."""

    def join(leaf: Array, model: Any) -> Array:
        return jax.lax.complex(leaf[..., 0], leaf[..., 1]) if is_complex(model) else leaf

    return jax.tree.map(join, tree, like)


def flatten(tree: PyTree) -> Array:
    """Return one vector in `ravel_pytree` order, which every device holds whole."""
    leaves = jax.tree.leaves(sharding.replicated(tree))
    with jax.numpy_dtype_promotion("standard"):
        return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])


def unflatten(vector: Array, like: PyTree) -> PyTree:
    """Undo `flatten`, into the widened dtypes of `like`. Unlike `ravel_pytree`, take any dtype."""
    models, structure = jax.tree.flatten(like)
    pieces = jax.lax.split(sharding.replicated(vector), [size(model) for model in models])
    leaves = [
        (piece if is_complex(model) else piece.real)
        .astype(widened_dtype(model))
        .reshape(jnp.shape(model))
        for piece, model in zip(pieces, models, strict=True)
    ]
    return jax.tree.unflatten(structure, sharding.like(leaves, models))
