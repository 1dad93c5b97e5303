"""Rows R with RᵀR = JᵀHJ of a summed loss: all of them, or fewer with that as their mean."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from curvature._core import sharding, trees
from curvature._core.basis import images_of_basis, shaped_as
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.expansion import ExpandedPart
from curvature._core.linearize import linearize
from curvature._core.split import has_examples, map_examples
from curvature._core.trees import PyTree
from curvature._operators.operator import Operator, over_batches
from curvature.preconditioners._factoring import with_unit_diagonal
from curvature.preconditioners._jacobian import jacobian_of

# An eigenvalue of a matrix with a unit diagonal is noise below this many rounding units.
_NOISE = 16
# Each example that runs beside others holds its own activations.
_EXAMPLES_AT_ONCE = 256


def exact_rows(operator: Operator, *, by_example: bool) -> Array:
    """Return H^½J, with a row for each output. The parts' losses must add up.

    `by_example` spares each row a pass over its whole part, but has no reverse-mode derivative.
    """

    def of_batch(term: Operator) -> Array:
        expansion = term._expansion()

        def of_part(piece: ExpandedPart) -> Array:
            hessian = images_of_basis(piece.loss_hessian, piece.outputs)
            if by_example:
                jacobian = jacobian_of(expansion, piece)
            else:
                jacobian = images_of_basis(piece.pull, piece.outputs)
            root = sharding.automatic(_root, hessian).astype(jacobian.dtype)
            return trees.contract(root, jacobian)

        return with_fast_convolutions(
            lambda: expansion.split.concatenate(lambda part: of_part(expansion.expand(part)))
        )

    return jnp.concatenate(operator._for_each_batch(of_batch))


def sketched_rows(operator: Operator, key: Array, count: int, draws: int) -> Array:
    """Add up `draws` random rows of H^½J for each example, with random signs, in `count` rows.

    The model must keep the examples apart, on the leading axis of every output.
    """
    params = trees.to_real(operator.like)
    zero = jnp.zeros((count, trees.size(params)), trees.scalar_dtype(params))
    return over_batches(operator, functools.partial(_sketch_of_batch, zero.shape, draws), zero, key)


def _sketch_of_batch(
    shape: tuple[int, ...], draws: int, term: Operator, key: Array, start: ArrayLike
) -> Array:
    expansion = term._expansion()
    problem = expansion.problem

    def row_of(example: tuple[PyTree, Array]) -> Array:
        batch, cotangent = example
        params = problem.split.varying(problem.params)
        model = linearize(lambda params: problem.forward(params, batch), params)
        return trees.flatten(model.pull_alone(shaped_as(cotangent[0], model.value)))

    def of_part(piece: ExpandedPart) -> Array:
        part, roots = piece.part, _roots_by_example(piece)
        lengths = jnp.linalg.norm(lax.stop_gradient(roots), axis=-1)
        own_key = jax.random.fold_in(key, start + part.start)
        examples, places, weights = _resampled(own_key, lengths, draws * len(roots))
        batch = jax.tree.map(
            lambda x: sharding.replicated(x)[examples] if has_examples(x) else x, part.batch
        )
        cotangents = weights[:, None] * roots[examples, places]
        rows = map_examples(row_of, (batch, cotangents), _EXAMPLES_AT_ONCE)
        targets = (draws * start + part.row_indices(len(rows))) % shape[0]
        return jnp.zeros(shape, rows.dtype).at[targets].add(rows)

    return with_fast_convolutions(lambda: expansion.sum(of_part))


def _roots_by_example(piece: ExpandedPart) -> Array:
    """Return a root of each example's block of H, whose columns are its flattened outputs."""
    one = [jnp.zeros(output.shape[1:], output.dtype) for output in piece.outputs]

    def column(unit: Array) -> Array:
        pairs = zip(piece.outputs, trees.unflatten(unit, one), strict=True)
        response = piece.loss_hessian([jnp.zeros_like(x) + each[None] for x, each in pairs])
        return jax.vmap(trees.flatten)(sharding.replicated(response))

    columns = lax.map(column, jnp.eye(trees.size(one), dtype=trees.scalar_dtype(one)))
    return sharding.automatic(jax.vmap(_root, 1), columns)


def _resampled(key: Array, lengths: Array, count: int) -> tuple[Array, Array, Array]:
    """Pick among the examples' vectors, with signed weights that keep Σvvᵀ on average.

    Half of the picks go by length, so confident examples leave theirs to uncertain ones. The others
    go to all examples alike. There is one in each stratum, so that no equal example is missed.
    """
    totals = lengths.sum(axis=1, keepdims=True)
    chances = jnp.nan_to_num(lengths / totals.sum() + lengths / totals / len(lengths)).ravel()
    ends = jnp.cumsum(chances)
    offsets, signs = jax.random.uniform(key, (2, count), lengths.dtype)
    marks = ends[-1] * (jnp.arange(count, dtype=lengths.dtype) + offsets) / count
    picks = jnp.minimum(jnp.searchsorted(ends, marks, side="right"), len(ends) - 1)
    weights = jnp.where(chances[picks] > 0, jnp.sqrt(ends[-1] / (count * chances[picks])), 0)
    # NaN in an example that was not picked must still show.
    weights += 0 * totals.sum()
    return *jnp.divmod(picks, lengths.shape[1]), jnp.where(signs < 0.5, -weights, weights)


def _root(matrix: Array) -> Array:
    """Return R with RᵀR = matrix. Its derivative is right too where eigenvalues repeat."""
    fixed = lax.stop_gradient(matrix)
    scales, balanced = with_unit_diagonal(fixed)
    values, vectors = jnp.linalg.eigh(balanced)
    is_noise = values <= _NOISE * trees.epsilon(matrix)
    weights = jnp.where(is_noise, 0, lax.rsqrt(jnp.where(is_noise, 1, values)))
    return trees.contract(weights[:, None] * vectors.T * scales[None, :], (matrix + fixed) / 2)
