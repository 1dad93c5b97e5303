"""Finding the blocks of a function's Jacobian, and computing them at a point."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature import _compat
from curvature._core import trees
from curvature._core.linearize import linearize
from curvature._core.tracing import equations
from curvature._linear.sparse import terms
from curvature._linear.sparse.blocks import BlockJacobian, Blocks, Layout, held_once
from curvature._linear.sparse.programs import Deferred, ancestors, evaluate, walk
from curvature._linear.sparse.terms import SLOT, Tangent, Term

Pattern = tuple[Any, Any]
"""A group's columns, and where each slot is added, since two may read the same parameter."""


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    program: Any  # The jaxpr of (v, point, *arrays) ↦ Jv
    inputs: list[Deferred]
    groups: list[tuple[Layout, list[Term]]]
    size: int

    def sources(self) -> list[int]:
        """Return which of (point, *arrays) the columns depend on."""
        found = set(ancestors(term.columns for _, own in self.groups for term in own))
        return [i for i, node in enumerate(self.inputs) if node in found]

    def patterns(self, arrays: list[np.ndarray]) -> list[Pattern] | None:
        """Compute the columns from the values of the `sources`, or return None if they collide."""

        def compute(arrays: list[Array]) -> list[Pattern]:
            known = {self.inputs[i]: x for i, x in zip(self.sources(), arrays, strict=True)}
            return [_pattern(*group, known, self.size) for group in self.groups]

        # Compiled ahead of time, it runs even while the caller is being traced.
        found, patterns = jax.device_get(jax.jit(compute).lower(arrays).compile()(arrays)), []
        for columns, targets in found:
            is_used = np.any(columns < self.size, axis=0)
            targets = np.where(is_used, np.cumsum(is_used) - 1, len(is_used))[targets]
            is_uniform = np.all(targets == targets[:1])
            patterns.append((columns[:, is_used], targets[:1] if is_uniform else targets))
        return None if any(np.any(columns < 0) for columns, _ in found) else patterns

    def may_collide(self) -> bool:
        found = ancestors(term.columns for _, own in self.groups for term in own)
        return any(isinstance(node, terms.MayCollide) for node in found)

    def at(self, patterns: list[Pattern] | None, point: Array, *arrays: Any) -> BlockJacobian:
        """Return the Jacobian, which is NaN if it disagrees with `jvp`."""
        known, groups = dict(zip(self.inputs, (point, *arrays), strict=True)), []
        tangents = _slots([term for _, own in self.groups for term in own], known)
        patterns = patterns or [_pattern(*group, known, self.size) for group in self.groups]
        for (layout, own), (columns, targets) in zip(self.groups, patterns, strict=True):
            parts = [tangents[term.tangent] for term in own] or [jnp.zeros((0, *layout.shape))]
            values = jax.vmap(layout.cut, out_axes=2)(jnp.concatenate(parts, dtype=point.dtype))
            groups.append(Blocks(_merged(values, targets, columns.shape[1]), held_once(columns)))
        jacobian = BlockJacobian(groups, [layout for layout, _ in self.groups], self.size)
        norms, noise = jacobian.column_norms(), np.random.default_rng(0).normal(size=self.size)
        probe = noise.astype(point.dtype) / jnp.where(norms > 0, norms, 1)
        (true,) = _compat.eval_jaxpr(self.program.jaxpr, self.program.consts, probe, point, *arrays)
        # The two sum in different orders, and the function's own cancellation magnifies that.
        tolerance = trees.epsilon(point) ** 0.5 * self.size
        is_right = jnp.nansum((jacobian.push(probe) - true) ** 2) <= tolerance
        return jacobian.map(lambda values: jnp.where(is_right, values, jnp.nan))


def find_structure(fn: Callable[..., Array], point: Any, *arrays: Any) -> Structure | None:
    """Return the blocks of the real vector `fn(point, *arrays)`, by tracing alone."""

    def by_forward_mode(vector: Array, point: Array, *arrays: Array) -> Array:
        return jax.linearize(lambda x: fn(x, *arrays), point)[1](vector)

    def by_reverse_mode(vector: Array, point: Array, *arrays: Array) -> Array:
        return linearize(lambda x: (fn(x, *arrays), None), point).push(vector)

    program = jax.make_jaxpr(by_forward_mode)(point, point, *arrays)
    if any(equation.primitive.name == "custom_lin" for equation in equations(program)):
        program = jax.make_jaxpr(by_reverse_mode)(point, point, *arrays)
    columns = Deferred(lambda: jnp.arange(1, point.size + 1, dtype=jnp.int32))
    # Or XLA would index a constant while it compiles, which it does very slowly.
    ones = Deferred(lambda: lax.optimization_barrier(jnp.ones(point.shape, point.dtype)))
    seed = Tangent(point.shape, [Term((), (0 if point.size > 1 else None,), 1, columns, ones)])
    inputs = [Deferred() for _ in (point, *arrays)]
    (result,) = walk(program, [seed, *inputs], terms.apply, lambda x: Deferred(lambda: x))
    pieces = [p for p in result.pieces or [result] if math.prod(p.shape)]
    if sum(math.inf if p.terms is None else len(p.terms) for p in pieces) > terms.MAX_TERMS:
        return None
    return Structure(program, inputs, list(map(_as_group, pieces)), point.size)


def _as_group(piece: Tangent) -> tuple[Layout, list[Term]]:
    """Keep apart the longest axis along which columns vary, and others unless they are short."""
    shape, found = piece.shape, piece.terms or []
    varying = [[term.labels[axis] is not None for term in found] for axis in range(len(shape))]
    axes = sorted((axis for axis in range(len(shape)) if any(varying[axis])), key=shape.__getitem__)
    inner = [axis for axis in axes[:-1] if shape[axis] <= terms.SHORT and not all(varying[axis])]
    found = terms.joined([terms.mixed(term, shape, inner) for term in found])
    return Layout(shape, tuple(sorted(set(axes) - set(inner)))), found


def _slots(found: Sequence[Term], known: dict[Deferred, Any]) -> dict[Deferred, Array]:
    """Return the terms' tangents in all their slots. One pass at a time needs the least memory."""
    varying, fixed = {SLOT}, []
    for node in ancestors((term.tangent for term in found), known):
        if node in varying or varying.intersection(node.inputs):
            varying.add(node)
        else:
            fixed.append(node)
    known.update(zip(fixed, evaluate(fixed, known), strict=True))
    stacks: dict[Deferred, Array] = {}
    for width in sorted({term.width for term in found}):
        wanted = [term.tangent for term in found if term.width == width]
        passes = lax.map(functools.partial(_in_slot, wanted, known), jnp.arange(width))
        stacks.update(zip(wanted, passes, strict=True))
    return stacks


def _in_slot(wanted: Sequence[Deferred], known: dict[Deferred, Any], slot: Array) -> list[Array]:
    return evaluate(wanted, {**known, SLOT: slot})


def _pattern(layout: Layout, found: list[Term], known: dict[Deferred, Any], size: int) -> Pattern:
    parts = [jnp.zeros((0, *layout.shape), jnp.int32)]
    for term in found:
        wanted = [terms.columns_of(term, layout.shape)]
        parts += jax.vmap(functools.partial(_in_slot, wanted, known))(jnp.arange(term.width))
    columns = jax.vmap(layout.cut, out_axes=2)(jnp.concatenate(parts))[:, 0]
    slots = jnp.arange(columns.shape[1], dtype=jnp.int32)[None]
    is_same = columns[:, :, None] == columns[:, None, :]
    first = jnp.min(jnp.where(is_same, slots[None], slots.size), axis=2, initial=slots.size)
    is_kept = (first == slots) & (columns != 0)
    return jnp.where(is_kept, columns - 1, size), jnp.where(columns == 0, slots, first)


def _merged(values: Array, targets: Any, slots: int) -> Array:
    if isinstance(targets, np.ndarray) and np.array_equal(targets, [np.arange(slots)]):
        return values
    sums = jnp.zeros((*values.shape[:2], slots), values.dtype)
    if len(targets) == 1:
        return sums.at[..., targets[0]].add(values, mode="drop")
    return jax.vmap(lambda sums, v, t: sums.at[:, t].add(v, mode="drop"))(sums, values, targets)
