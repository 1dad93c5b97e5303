"""The dense Jacobian of one part of a batch, by the cheapest route that is right."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.basis import images_of_basis, side_by_side
from curvature._core.expansion import ExpandedPart, Expansion
from curvature._core.linearize import pullback
from curvature._core.problem import Outputs, Problem
from curvature._core.split import example_counts, has_examples


def output_shapes(problem: Problem) -> Outputs:
    """Return the shapes of this device's outputs, without running the model."""
    params = problem.split.varying(problem.params)
    return jax.eval_shape(lambda: problem.forward(params, problem.split.batch)[0])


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

    lengths = set(example_counts(piece.part.batch).values())
    if not all(output.ndim and len(output) in lengths for output in piece.outputs):
        return by_linearization()
    try:
        jacobian = jnp.concatenate(
            [_rows_by_example(expansion.problem, piece, i) for i in range(len(piece.outputs))]
        )
    except Exception:
        # The model is the user's, and may refuse a batch of one in any way.
        return by_linearization()

    # Batch norm and dropout give one example other derivatives alone than in its batch.
    probe = split.varying(jax.random.normal(jax.random.key(0), (trees.size(params),), dtype))
    expected = trees.flatten(piece.push(trees.unflatten(probe, params))).astype(dtype)
    tolerance = trees.epsilon(params) ** 0.5 * trees.norm(expected)
    is_wrong = ~(trees.norm(trees.contract(jacobian, probe) - expected) <= tolerance)
    # The model may hold collectives, so all devices must take the same branch.
    wrong_devices = split.sum_over_devices(is_wrong.astype(jnp.int32))
    return lax.cond(wrong_devices > 0, by_linearization, lambda: jacobian)


def _rows_by_example(problem: Problem, piece: ExpandedPart, index: int) -> Array:
    """Return the rows of one output, giving the model one example of its group at a time."""
    output = piece.outputs[index]
    leaves, structure = jax.tree.flatten(piece.part.batch)
    group = {i: x for i, x in enumerate(leaves) if has_examples(x) and len(x) == len(output)}
    params = problem.split.varying(problem.params)

    def rows(example: dict[int, Array]) -> Array:
        batch = jax.tree.unflatten(
            structure, [example[i][None] if i in example else leaf for i, leaf in enumerate(leaves)]
        )
        value, pull, _ = pullback(lambda p: (problem.forward(p, batch)[0][index], None), params)
        units = jnp.eye(value.size, dtype=value.dtype).reshape(-1, 1, *output.shape[1:])
        return jax.vmap(lambda unit: trees.flatten(pull(unit)))(problem.split.varying(units))

    return sharding.replicated(jax.vmap(rows)(group)).reshape(output.size, trees.size(params))
