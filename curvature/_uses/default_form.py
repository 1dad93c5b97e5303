"""The form that `laplace` takes: exact where either side is small, and else the nearest to that."""

import bisect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature._core import trees
from curvature._core.problem import Problem
from curvature._core.split import example_counts
from curvature._core.trees import PyTree
from curvature._core.validation import MEMORY_BUDGET
from curvature._operators.dataset import Dataset
from curvature._operators.operator import Operator
from curvature._structured.dense import dense_form
from curvature._structured.either import either
from curvature._structured.factors import exact_rows, sketched_rows
from curvature._structured.form import Form, is_uniform
from curvature._structured.kronecker import diagonal_form, kronecker
from curvature._structured.rows import RowsForm, rows_form

# Multiply-adds of the factorizations. These take seconds, and are those of 4,096 dense rows.
_OPERATIONS = 2**37
# A row for each output is exact and needs no product for each parameter, so it is worth more.
_FOR_EXACT_ROWS = 8
# A sketch with fewer rows than the Kronecker form has samples would hardly ever suffice.
_LEAST_ROWS = 256
# The sketch factors the block of H of each example, with up to so many outputs.
_MAX_WIDTH = 128
# Rows of H^½J for each of the sketch. With fewer, the few uncertain examples are too sparse.
_DRAWS_PER_ROW = 4
# Nearer to its rank than this, the inverse of a sketch is mostly noise.
_MAX_FILLING = 0.9
_BISECTIONS = 40


class Sizes(NamedTuple):
    """What the shapes tell of the whole data.

    Attributes:
        adds_up: Whether H has a block for each part of the batch.
        has_own_rows: Whether each example has its own row in every output, and reads no other.
    """

    examples: int
    outputs: int
    adds_up: bool
    has_own_rows: Callable[[], bool]


def sizes_of(problem_on: Callable[[PyTree], Problem], batch: PyTree) -> Sizes:
    """Count the examples and the outputs. A `Dataset` is read once, and the model never runs."""
    problems: dict[Any, tuple[Problem, int]] = {}
    examples = outputs = 0
    for each in batch._read() if isinstance(batch, Dataset) else [batch]:
        shape = tuple(map(jnp.shape, jax.tree.leaves(each)))
        if shape not in problems:
            problem = problem_on(each)
            problems[shape] = problem, trees.size(problem.output_shapes())
        problem, size = problems[shape]
        examples += max(example_counts(each).values(), default=1) * problem.split.devices
        outputs += size * problem.split.devices
    found = [problem for problem, _ in problems.values()]
    adds_up = all(problem.joined_axes is None for problem in found)
    return Sizes(examples, outputs, adds_up, lambda: all(p.has_own_rows() for p in found))


def default_form(
    matrix: Operator, in_parts: Callable[[int], Operator], sizes: Sizes, prior: PyTree, key: Array
) -> Form:
    """Return an undamped form of a summed Fisher matrix.

    Args:
        matrix: The operator.
        in_parts: Builds it again, with at most so many examples in a micro-batch.
        sizes: Of its data.
        prior: The precision for each leaf, or None if the evidence will set it.
        key: For what is not exact.
    """
    p, m = matrix.shape[0], sizes.outputs
    itemsize = trees.scalar_dtype(matrix.like).itemsize

    def of_rows(count: int) -> float:
        is_held = 3 * count * p * itemsize <= MEMORY_BUDGET
        return 3 * count**2 * p + 10 * count**3 if is_held else float("inf")

    # Rows are factored relative to the prior, which therefore cannot be flat.
    known = [x for x in jax.tree.leaves(prior) if not isinstance(x, jax.core.Tracer)]
    may_use_rows = sizes.adds_up and all(np.asarray(x).all() for x in known)
    is_dense_cheap = 2 * p**3 <= _OPERATIONS
    most = 2 * p**2 * (p + m) if is_dense_cheap else float("inf")
    if may_use_rows and m < p and of_rows(m) <= min(most, _FOR_EXACT_ROWS * _OPERATIONS):
        return rows_form(matrix.like, exact_rows(matrix, by_example=not is_dense_cheap))
    if is_dense_cheap:
        return dense_form(matrix)

    def by_leaf(is_chosen: bool = True) -> Form:
        form = diagonal_form if any(map(jnp.ndim, jax.tree.leaves(prior))) else kronecker
        if is_chosen:
            warnings.warn(
                f"With {p:,} parameters and {m:,} outputs, laplace approximates the matrix by "
                f"{form.__name__}, so variances can be several times too large or too small. Take "
                "fewer parameters, such as the last layer's, or name that form with form=.",
                stacklevel=5,
            )
        return form(matrix, key=key)

    count = bisect.bisect(range(p), float(_OPERATIONS), key=of_rows) - 1
    is_narrow = m <= _MAX_WIDTH * sizes.examples
    if count < _LEAST_ROWS or not (may_use_rows and is_narrow and sizes.has_own_rows()):
        return by_leaf()
    draws = -(-_DRAWS_PER_ROW * count // sizes.examples)
    rows = sketched_rows(in_parts(max(count // draws, 1)), key, count, draws)
    sketch = rows_form(matrix.like, rows)
    filling = _filling(sketch, prior)
    # The inverse of a sketch is on average that of (1 − filling) times the matrix.
    unbiased, is_known = sketch._scaled(1 / (1 - filling)), not isinstance(filling, jax.core.Tracer)
    return either(filling < _MAX_FILLING, unbiased, lambda: by_leaf(is_known))


def _filling(sketch: RowsForm, prior: PyTree) -> Array:
    """Return the directions that the data determine, as a fraction of the sketch's rows."""
    if prior is None or is_uniform(prior):
        return _solve_for_filling(sketch, next(iter(jax.tree.leaves(prior)), None))
    return _solve_for_filling(sketch._shifted(prior), 1.0)


@jax.jit
def _solve_for_filling(sketch: RowsForm, prior: Any) -> Array:
    """Without a prior, take the evidence's: the number of those directions over ‖params‖²."""
    values, square = lax.stop_gradient(
        (jnp.diag(sketch.kernel), trees.dot(sketch.like, sketch.like))
    )

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        filling = (low + high) / 2
        shift = (1 - filling) * (filling * len(values) / square if prior is None else prior)
        is_low = jnp.mean(values / (values + shift)) > filling
        return jnp.where(is_low, filling, low), jnp.where(is_low, high, filling)

    zero = jnp.zeros_like(values[0])
    return lax.fori_loop(0, _BISECTIONS, halve, (zero, zero + _MAX_FILLING))[1]
