"""The dense Jacobian of one part of a batch, by the cheapest route that is right."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.basis import images_of_basis, shaped_as, side_by_side
from curvature._core.expansion import ExpandedPart, Expansion
from curvature._core.linearize import LinearMap, pullback
from curvature._core.problem import Outputs, Problem
from curvature._core.split import Split, example_counts, has_examples, varying_as
from curvature._core.trees import PyTree
from curvature.preconditioners._factoring import signs

# Some leaves of a batch, by their place in it.
Group = dict[int, Array]
# Each derivative in a residual adds a copy of the rows. Rounds keep the copies small, and in a
# CPU's cache, which halves the time of a large J. An accelerator needs more work in a round.
_ENTRIES_AT_ONCE_ON_CPU = 2**19
_ENTRIES_AT_ONCE = 2**24
_LINES_AT_ONCE = 2


def weigh(expansion: Expansion, piece: ExpandedPart, columns: Array) -> Array:
    """Multiply a matrix with a row for each of a part's outputs by H."""

    def weigh_column(column: Array) -> Array:
        return trees.flatten(piece.loss_hessian(trees.unflatten(column, piece.outputs)))

    weighted = side_by_side(weigh_column, columns.T, None).T.astype(columns.dtype)
    return trees.scale(1 / expansion.weight, weighted)


def jacobian_of(expansion: Expansion, piece: ExpandedPart) -> Array:
    """Return J of a part, with a row for each output and a column for each parameter."""
    split = expansion.split
    params = split.varying(expansion.problem.params)
    dtype = trees.scalar_dtype(params)
    if piece.jacobian is not None:
        return piece.jacobian.astype(dtype)

    def by_linearization() -> Array:
        if trees.size(piece.outputs) < trees.size(params):
            return images_of_basis(piece.pull, piece.outputs).astype(dtype)
        return images_of_basis(piece.push, params).T.astype(dtype)

    def by_example() -> Array:
        indices = range(len(piece.outputs))
        return jnp.concatenate([_rows_by_example(expansion.problem, piece, i) for i in indices])

    if not _are_as_long(piece.outputs, piece.part.batch):
        return by_linearization()
    try:
        rows = by_example()
    except Exception:
        # The model is the user's, and may refuse a batch of one in any way.
        return by_linearization()
    if trees.size(piece.outputs) < trees.size(params):
        return _checked(rows, 0, piece.pull, piece.outputs, split)
    return _checked(rows, 1, piece.push, params, split)


def _checked(jacobian: Array, axis: int, passed: LinearMap, domain: PyTree, split: Split) -> Array:
    """Compare J with the model's passes, and replace it by their lines along `axis` if it differs.

    Batch norm and dropout give one example other derivatives alone than in its batch. The probes
    share a loop with the unit vectors, so that the pass is compiled once.
    """
    size = jacobian.shape[axis]
    at_once = min(_LINES_AT_ONCE, size)
    probes = split.varying(signs(at_once, size).astype(jacobian.dtype))
    expected = trees.contract(probes, jacobian, (1, axis))

    def visit(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, jacobian, _ = carry
        first = jnp.clip(start, 0, size - at_once)
        units = jax.nn.one_hot(
            first + jnp.arange(at_once, dtype=jnp.int32), size, dtype=jacobian.dtype
        )
        vectors = jnp.where(start < 0, probes, units)
        lines = side_by_side(lambda v: trees.flatten(passed(shaped_as(v, domain))), vectors, None)
        lines = sharding.replicated(lines).astype(jacobian.dtype)
        old = lax.dynamic_slice_in_dim(jacobian, first, at_once, axis)
        new = jnp.where(start < 0, old, jnp.moveaxis(lines, 0, axis))
        tolerance = trees.epsilon(domain) ** 0.5 * jnp.max(abs(lines))
        is_wrong = (start >= 0) | ~(jnp.max(abs(lines - expected)) <= tolerance)
        # The model may hold collectives, so all devices must make the same rounds.
        goes_on = split.sum_over_devices(is_wrong.astype(jnp.int32)) > 0
        jacobian = lax.dynamic_update_slice_in_dim(jacobian, new, first, axis)
        return start + at_once, jacobian, goes_on & (start + at_once < size)

    first = jnp.int32(-at_once), varying_as(jacobian, expected), jnp.array(True)
    return lax.while_loop(lambda carry: carry[2], visit, first)[1]


def has_rows_by_example(expansion: Expansion) -> bool:
    """Return whether the shapes suggest that each output has a row for each example of a group."""
    split = expansion.split
    is_leading = not split.is_divided or set(expansion.example_axes) == {0}
    return is_leading and _are_as_long(expansion.output_shapes, split.batch)


def in_rounds(fn: Callable[[PyTree], Array], stacked: PyTree, entries: int, most: int) -> Array:
    """Map `fn`, whose result has so many entries, over at most `most` slices at a time."""
    count = len(jax.tree.leaves(stacked)[0])
    room = _ENTRIES_AT_ONCE_ON_CPU if jax.default_backend() == "cpu" else _ENTRIES_AT_ONCE
    rounds = -(-count // max(min(room // entries, most), 1))
    if rounds <= 1:
        return jax.vmap(fn)(stacked)
    # Equal rounds spare the second copy of `fn` that a remainder takes.
    padded = np.minimum(np.arange(rounds * -(-count // rounds)), count - 1).reshape(rounds, -1)
    results = lax.map(jax.vmap(fn), jax.tree.map(lambda x: x[padded], sharding.replicated(stacked)))
    return lax.collapse(results, 0, 2)[:count]


def model_on_examples(
    problem: Problem, batch: PyTree, index: int, length: int
) -> tuple[Group, Callable[[Group], LinearMap]]:
    """Return the leaves of the batch that are as long as one output, and a way to replace them.

    That takes a few of their examples, and returns u ↦ Jᵀu of the output on those, flattened.
    """
    leaves, structure = jax.tree.flatten(batch)
    group = {i: x for i, x in enumerate(leaves) if has_examples(x) and len(x) == length}
    params = problem.split.varying(problem.params)

    def pull_on(examples: Group) -> LinearMap:
        few = jax.tree.unflatten(structure, [examples.get(i, x) for i, x in enumerate(leaves)])
        value, pull, _ = pullback(lambda p: (problem.forward(p, few)[0][index], None), params)
        return lambda u: trees.flatten(pull(u.reshape(value.shape).astype(value.dtype)))

    return group, pull_on


def _rows_by_example(problem: Problem, piece: ExpandedPart, index: int) -> Array:
    """Return the rows of one output, giving the model one example of its group at a time."""
    output = piece.outputs[index]
    group, pull_on = model_on_examples(problem, piece.part.batch, index, len(output))
    units = problem.split.varying(jnp.eye(math.prod(output.shape[1:]), dtype=output.dtype))

    def rows(example: Group) -> Array:
        return jax.vmap(pull_on({i: x[None] for i, x in example.items()}))(units)

    size = trees.size(problem.params)
    stacked = in_rounds(rows, group, len(units) * size, len(output))
    return sharding.replicated(stacked).reshape(output.size, size)


def _are_as_long(outputs: Outputs, batch: PyTree) -> bool:
    lengths = set(example_counts(batch).values())
    return all(output.ndim and len(output) in lengths for output in outputs)
