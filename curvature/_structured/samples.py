"""Second moments of random vectors whose covariance is a Gauss-Newton or Fisher matrix."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.expansion import ExpandedPart, Expansion
from curvature._core.probes import random_signs
from curvature._core.problem import Outputs
from curvature._core.trees import PyTree
from curvature._operators.operator import Operator, over_batches
from curvature._structured.roots import root_of_hessian

Moments = Callable[[list[Array], PyTree], PyTree]
"""(leaves of a stack of samples, argument) ↦ the sum over the stack of something quadratic."""

# Samples are drawn in stacks of at most this many numbers, each after one forward pass.
_STACK_ENTRIES = 2**24
# From here on, a pass over all examples for each sample is too dear, and a micro-batch must do.
_MANY_EXAMPLES = 2048


def expected(
    moments: Moments, zero: PyTree, argument: PyTree, operator: Operator, key: Array, count: int
) -> PyTree:
    """Return the mean of `moments` over at least `count` samples. It is shaped as `zero`.

    Second moments add up over terms and batches, so each has samples of its own.
    """
    total = zero
    for index, (factor, term) in enumerate(operator._summands()):
        if not isinstance(factor, jax.core.Tracer) and np.asarray(factor) < 0:
            raise ValueError(
                f"A term of the operator has the factor {factor}, and a negative matrix cannot be "
                "sampled. Use dense_form."
            )
        of_batch = functools.partial(_of_batch, moments, zero, -(-count // term._count_batches()))
        mean = over_batches(term, of_batch, zero, (argument, jax.random.fold_in(key, index)))
        total = trees.add_scaled(total, factor, mean)
    return total


def _of_batch(
    moments: Moments, zero: PyTree, count: int, term: Operator, given: PyTree, start: ArrayLike
) -> PyTree:
    if not term._has_model:
        raise TypeError(
            "kronecker and diagonal_form sample a model, and this operator is known by its "
            "products alone. Build it with gauss_newton or fisher, or use low_rank or dense_form."
        )
    (argument, key), expansion = given, term._expansion()
    split = expansion.split
    parts = 1
    if split.microbatch_size and split.size * split.devices >= _MANY_EXAMPLES:
        parts = split.devices * -(-split.size // split.microbatch_size)
    count = -(-count // parts)
    stacks = -(-count // max(_STACK_ENTRIES // trees.size(expansion.problem.params), 1))
    keys = jax.random.split(jax.random.fold_in(key, start), (stacks, -(-count // stacks)))

    def add_stack(total: PyTree, keys: Array) -> tuple[PyTree, None]:
        draw = functools.partial(_samples, expansion, keys)
        if parts == 1:
            return trees.add(total, moments(expansion.sum(draw), argument)), None
        return trees.add(total, expansion.sum(lambda piece: moments(draw(piece), argument))), None

    total = with_fast_convolutions(lambda: lax.scan(add_stack, trees.zeros_like(zero), keys)[0])
    return trees.scale(1 / (expansion.weight * (stacks * keys.shape[1])), total)


def _samples(expansion: Expansion, keys: Array, piece: ExpandedPart) -> list[Array]:
    """Return JᵀH^½ε of one part for each key, with random signs ε."""
    axes = expansion.example_axes

    def signs(key: Array) -> Outputs:
        draw = functools.partial(random_signs, outputs=piece.outputs, part=piece.part, axes=axes)
        # Each part has its own share of the H of a shared output, so their signs must differ too.
        by_row, by_part = draw(key), draw(jax.random.fold_in(key, piece.part.start))
        return [(by_part if axis is None else by_row)[i] for i, axis in enumerate(axes)]

    root = root_of_hessian(piece, axes, signs)
    return lax.map(lambda key: jax.tree.leaves(piece.pull(root(key))), keys)
