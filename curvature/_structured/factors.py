"""Rows R with RᵀR = JᵀHJ of a summed loss: all of them, or fewer with that as their mean."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from curvature._core import sharding, trees
from curvature._core.basis import images_of_basis
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.expansion import ExpandedPart
from curvature._core.linearize import linearize
from curvature._core.probes import random_signs
from curvature._core.problem import Outputs
from curvature._core.split import has_examples, map_examples
from curvature._core.trees import PyTree
from curvature._operators.operator import Operator, over_batches
from curvature._structured.roots import root_of_hessian
from curvature.preconditioners._factoring import with_unit_diagonal
from curvature.preconditioners._jacobian import jacobian_of

# An eigenvalue of a matrix with a unit diagonal is noise below this many rounding units.
_NOISE = 16
# Each example that runs beside others holds its own activations.
_EXAMPLES_AT_ONCE = 256
# Random ε for each pass through the model. Confident examples hand their passes to uncertain ones.
_CANDIDATES = 8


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
    """Deal JᵀH^½ε of single examples into `count` rows in turn, `draws` for each on average.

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
    draw_key, pick_key = jax.random.split(jax.random.fold_in(key, start))

    def row_of(example: tuple[PyTree, Outputs]) -> Array:
        batch, cotangent = example
        params = problem.split.varying(problem.params)
        model = linearize(lambda params: problem.forward(params, batch), params)
        return trees.flatten(model.pull_alone(cotangent))

    def of_part(piece: ExpandedPart) -> Array:
        part, each = piece.part, _CANDIDATES * draws
        signs = functools.partial(random_signs, outputs=piece.outputs, part=part)
        root = root_of_hessian(piece, [0] * len(piece.outputs), signs)
        stacks = sharding.replicated(lax.map(root, jax.random.split(draw_key, each)))
        candidates = [lax.collapse(stack.swapaxes(0, 1), 0, 2) for stack in stacks]
        lengths = jnp.sqrt(jax.vmap(trees.dot)(candidates, candidates))
        count = len(lengths) // _CANDIDATES
        picks, weights = _resampled(jax.random.fold_in(pick_key, part.start), lengths, count)
        batch = jax.tree.map(
            lambda x: sharding.replicated(x)[picks // each] if has_examples(x) else x, part.batch
        )
        rows = map_examples(row_of, (batch, [x[picks] for x in candidates]), _EXAMPLES_AT_ONCE)
        places = (draws * start + part.row_indices(count)) % shape[0]
        rows *= (weights / each**0.5).astype(rows.dtype)[:, None]
        return jnp.zeros(shape, rows.dtype).at[places].add(rows)

    return with_fast_convolutions(lambda: expansion.sum(of_part))


def _resampled(key: Array, lengths: Array, count: int) -> tuple[Array, Array]:
    """Pick vectors, with signed weights that keep the sum of their outer products on average.

    Half of the picks go by length. They are evenly spaced, so that no equal example is missed.
    """
    lengths = lax.stop_gradient(lengths)
    total = lengths.sum()
    chances = (1 / len(lengths) + jnp.where(total == 0, 1 / len(lengths), lengths / total)) / 2
    noise = jax.random.uniform(key, (count + 1,), lengths.dtype)
    marks = (jnp.arange(count, dtype=lengths.dtype) + noise[0]) / count
    picks = jnp.searchsorted(jnp.cumsum(chances), marks, method="compare_all")
    picks = jnp.minimum(picks, len(lengths) - 1)
    return picks, jnp.where(noise[1:] < 0.5, -1, 1) * lax.rsqrt(count * chances[picks])


def _root(matrix: Array) -> Array:
    """Return R with RᵀR = matrix. Its derivative is right too where eigenvalues repeat."""
    fixed = lax.stop_gradient(matrix)
    scales, balanced = with_unit_diagonal(fixed)
    values, vectors = jnp.linalg.eigh(balanced)
    is_noise = values <= _NOISE * trees.epsilon(matrix)
    weights = jnp.where(is_noise, 0, lax.rsqrt(jnp.where(is_noise, 1, values)))
    return trees.contract(weights[:, None] * vectors.T * scales[None, :], (matrix + fixed) / 2)
