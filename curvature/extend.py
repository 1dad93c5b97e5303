"""The insides of `curvature` that an optimizer needs, and the only way to them from outside.

These names are for writing parts and optimizers. They take the *working form* of a pytree, in which
every leaf is real and at least float32. Unlike the names of `curvature`, they may change between
releases.
"""

from curvature._core import sharding, trees, validation
from curvature._core.basis import images_of_basis
from curvature._core.closures import compiled, with_arrays_exposed
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.expansion import ExpandedPart, Expansion
from curvature._core.linearize import LinearMap, linearize
from curvature._core.problem import (
    Outputs,
    Problem,
    Reduction,
    anchored,
    check_reduction,
    without_aux,
)
from curvature._core.split import (
    AxisName,
    Part,
    Split,
    example_counts,
    has_examples,
    marked_varying,
    varying_axes,
)
from curvature._core.tracing import entries_computed
from curvature._core.trees import PyTree
from curvature._operators.linear_operator import is_flat
from curvature._operators.matrices import GaussNewtonOperator, HessianOperator
from curvature._operators.operator import Operator
from curvature._operators.root import RootOperator
from curvature.preconditioners import Automatic, Preconditioner, Sketch
from curvature.preconditioners._exact import FactoredInverse, with_dense_products
from curvature.preconditioners._from_outputs import (
    bend_increment,
    can_bend,
    further_directions,
    solve_gradient,
)

__all__ = [
    "AxisName",
    "ExpandedPart",
    "Expansion",
    "FactoredInverse",
    "GaussNewtonOperator",
    "HessianOperator",
    "LinearMap",
    "Outputs",
    "Part",
    "Problem",
    "PyTree",
    "Reduction",
    "RootOperator",
    "Split",
    "anchored",
    "bend_increment",
    "can_bend",
    "check_reduction",
    "choice_on_stream",
    "compiled",
    "entries_computed",
    "example_counts",
    "expansion_of",
    "further_directions",
    "has_examples",
    "images_of_basis",
    "is_flat",
    "linearize",
    "marked_varying",
    "sharding",
    "shifted_by_leaf",
    "sketch_rows",
    "solve_gradient",
    "trees",
    "validation",
    "varying_axes",
    "with_arrays_exposed",
    "with_dense_products",
    "with_fast_convolutions",
    "without_aux",
]


def expansion_of(operator: Operator) -> Expansion:
    """Return the linearized model behind an operator, or raise if it has none."""
    return operator._expansion()


def shifted_by_leaf(operator: Operator, shifts: PyTree) -> Operator:
    """Return the operator with a scalar added to the diagonal of each leaf's block."""
    return operator._shifted(shifts)


def choice_on_stream(automatic: Automatic, operator: Operator) -> Preconditioner:
    """Return what `automatic` chooses if being cheap is no reason for an exact solve."""
    return automatic._choose(operator, cheap_work=0)


def sketch_rows(sketch: Sketch, params: PyTree) -> int:
    """Return about how many rows a sketch has for these parameters."""
    return sketch._rows_and_blocks(params)[0]
