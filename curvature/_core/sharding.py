"""Explicit mesh axes, under which a sharding is part of an array's type.

JAX then refuses to guess where the result of a contraction or a reshape should lie. These helpers
tell it. Without Explicit axes they add nothing to the program, except that `along` also steers XLA
on Auto axes.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

PyTree = Any


def like(tree: PyTree, models: PyTree) -> PyTree:
    """Shard each leaf as the same leaf of `models` is."""

    def place(leaf: Array, model: Any) -> Array:
        if _explicit_mesh(model) is None:
            return replicated(leaf)
        if _axis_names(leaf) == _axis_names(model):
            return leaf
        return jax.sharding.reshard(leaf, _sharding(model))

    return jax.tree.map(place, tree, models)


def replicated(tree: PyTree) -> PyTree:
    """Give every device the whole of each leaf."""

    def gather(leaf: Array) -> Array:
        if not any(_axis_names(leaf)):
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(_sharding(leaf).mesh, PartitionSpec()))

    return jax.tree.map(gather, tree)


def automatic(fn: Callable[..., PyTree], *args: PyTree, like: PyTree = None) -> PyTree:
    """Return `fn(*args)`, sharded as `like` or else replicated, and leave the rest to XLA.

    `fn` must get its arrays as arguments, and must not call the user's functions, which may name
    Explicit axes.
    """
    mesh = _explicit_mesh((args, like))
    if mesh is None:
        return fn(*args)
    whole = NamedSharding(mesh, PartitionSpec())
    result = jax.tree.map(lambda leaf: NamedSharding(mesh, jax.typeof(leaf).sharding.spec), like)
    partitioned = jax.sharding.auto_axes(
        fn, axes=mesh.explicit_axes, out_sharding=whole if like is None else result
    )
    # Outside of jit and of jax.set_mesh, only the arguments can tell which devices the mesh has.
    return jax.jit(lambda args, _: partitioned(*args), keep_unused=True)(args, like)


def along(
    axis: int, fn: Callable[..., Array], array: Array, *args: PyTree, like: Array | None = None
) -> Array:
    """Like `automatic`, for a function that mixes the entries of `array` along one axis.

    If that axis is sharded, an all-to-all moves its sharding to the longest other axis first. Left
    to itself, XLA would give every device the whole array.
    """
    names = _axis_names(array)
    if array.ndim == 1 or (not names[axis] and auto_device_count(array) == 1):
        return automatic(fn, array, *args, like=like)
    others = (other for other in range(array.ndim) if other != axis)
    longest = max(others, key=lambda other: array.shape[other] // shard_count(array, other))
    if not names[axis]:
        # Outside of jit, an array that is on no mesh yet could not be constrained.
        steered = jax.jit(functools.partial(_along_auto_axis, axis, longest, fn), inline=True)
        return automatic(steered, array, args, like, like=like)
    names[longest], names[axis] = names[longest] + names[axis], ()

    def on_whole_axis(array: Array, *args: PyTree) -> Array:
        moved = PartitionSpec(*(group or None for group in names))
        result = fn(lax.with_sharding_constraint(array, moved), *args)
        return result if like is None else lax.with_sharding_constraint(result, moved)

    return automatic(on_whole_axis, array, *args, like=like)


def shard_count(array: Array, axis: int) -> int:
    """Return into how many pieces Explicit axes cut one axis of an array."""
    sizes = jax.typeof(array).sharding.mesh.shape
    return math.prod(sizes[name] for name in _axis_names(array)[axis])


def zeros(shape: tuple[int, ...], *, like: Array) -> Array:
    """Return zeros whose axes are sharded as those of `like` are, where the devices divide them."""
    given = _sharding(like)
    if shape == like.shape or not isinstance(given, NamedSharding) or given.mesh.empty:
        return jnp.zeros_like(like, shape=shape)

    def fitted(names: Any, length: int) -> Any:
        devices = math.prod(given.mesh.shape[name] for name in jax.tree.leaves(names))
        return None if length % devices else names

    placed = given.update(spec=PartitionSpec(*map(fitted, given.spec, shape)))
    if isinstance(like, jax.core.Tracer):
        return jnp.zeros(shape, like.dtype, out_sharding=placed if any(given.spec) else None)
    return jnp.zeros(shape, like.dtype, device=placed)


def auto_device_count(array: Array) -> int:
    """Return over how many devices Auto axes may shard an array, which its type does not show."""
    mesh = _mesh(array)
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def _along_auto_axis(
    axis: int, other: int, fn: Callable[..., Array], array: Array, args: PyTree, like: Array | None
) -> Array:
    """Move the sharding of `axis` to `other`, although tracing cannot see whether it has one.

    XLA passes shardings on from operands to results. Zeros that are computed from a line along
    `axis`, and laid along `other`, thus carry its sharding over, and leave a replicated array as it
    is. They must be floats: integer zeros are folded away too early.
    """
    mesh = _mesh(array)

    def kept_whole(value: Array, axis: int | None = None) -> Array:
        """Unshard one axis and leave the others to XLA, or unshard all."""
        free = PartitionSpec.UNCONSTRAINED
        spec = (None if axis in (None, each) else free for each in range(value.ndim))
        return lax.with_sharding_constraint(value, NamedSharding(mesh, PartitionSpec(*spec)))

    line = array.max([rest for rest in range(array.ndim) if rest != axis], initial=0)
    line = lax.pad(0 * line, jnp.zeros((), line.dtype), [(0, array.shape[other] - len(line), 0)])
    zeros = jnp.expand_dims(line, [rest for rest in range(array.ndim) if rest != other])
    moved = kept_whole(kept_whole(array, axis) + zeros, axis)
    result = fn(moved, *jax.tree.map(kept_whole, args))
    return kept_whole(result) if like is None else 0 * like + kept_whole(result, axis)


def _mesh(array: Array) -> AbstractMesh:
    mesh = jax.typeof(array).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def _axis_names(array: Any) -> list[tuple[Hashable, ...]]:
    """Return the Explicit axes over which each axis of an array is sharded."""
    partitions = jax.typeof(array).sharding.spec.partitions
    return [() if p is None else p if isinstance(p, tuple) else (p,) for p in partitions]


def _explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _sharding(array: Any) -> NamedSharding:
    """Return the sharding with its devices, where they are known."""
    is_concrete = isinstance(array, Array) and not isinstance(array, jax.core.Tracer)
    return array.sharding if is_concrete else jax.typeof(array).sharding
