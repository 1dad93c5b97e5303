"""Whether a Gauss-Newton matrix can be factored on its smaller side, and what that would cost."""

from typing import NamedTuple

from curvature._core import trees
from curvature._core.split import example_counts
from curvature._operators.matrices import GaussNewtonOperator
from curvature._operators.operator import Operator
from curvature.preconditioners import OutputSpace, ParameterSpace
from curvature.preconditioners._jacobian import has_rows_by_example

# XLA reserves these bytes even where the factorization is only a fallback.
_MAX_BYTES = 2**29
# A product of two matrices runs about so many times as fast as a pass of as many operations.
_DENSE_SPEED = 4


class Direct(NamedTuple):
    solver: ParameterSpace | OutputSpace
    products: int
    """How many take about as long as the factorization."""


def direct_solver(operator: Operator) -> Direct | None:
    """Return the exact solver of the smaller side, from shapes alone, if its matrices fit."""
    terms = [term for _, term in operator._summands()]
    if not all(isinstance(term, GaussNewtonOperator) for term in terms):
        return None
    p, m, passes, gradient = operator.shape[0], 0, 0, 0
    for expansion in (term._expansion() for term in terms):
        split = expansion.split
        outputs = trees.size(expansion.output_shapes) * split.devices
        examples = max(example_counts(split.batch).values(), default=1) * split.devices
        passes += outputs // examples if has_rows_by_example(expansion) else min(outputs, p)
        # A product makes two passes, in which each example meets each parameter at least once.
        m, gradient = m + outputs, gradient + 2 * examples * p
    side = min(m, p)
    if 2 * (m * p + side**2) * trees.scalar_dtype(operator.like).itemsize > _MAX_BYTES:
        return None
    is_damped = not operator._has_no_shift()
    if m < p and not is_damped:
        return None
    products = passes + (m * p * side // 2 + side**3 // 3) // (_DENSE_SPEED * gradient)
    return Direct(ParameterSpace() if p <= m else OutputSpace(), products)
