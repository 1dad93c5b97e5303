"""The insides of `curvature` that an optimizer needs, and the only way to them from outside.

These names are for writing parts and optimizers. They take the *working form* of a pytree, in which
every leaf is real and at least float32. Unlike the names of `curvature`, they may change between
releases.
"""

from curvature._core import sharding, trees, validation
from curvature._core.basis import images_of_basis
from curvature._core.closures import compiled, replayed, with_arrays_exposed
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.expansion import ExpandedPart, Expansion, gradient_of_total
from curvature._core.linearize import LinearMap, linearize, linearize_gradient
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
    interleaved_slice,
    marked_varying,
    varying_as,
    varying_axes,
)
from curvature._core.tracing import entries_computed
from curvature._core.trees import PyTree
from curvature._linear import sparse
from curvature._linear.budget import memory_budget
from curvature._linear.cholesky import Symmetric
from curvature._linear.products import Products, root_mean_squares
from curvature._linear.protocol import System
from curvature._linear.qr import (
    Triangle,
    block_rows,
    column_norms,
    triangle_by_products,
    triangle_of,
)
from curvature._linear.shapes import Shapes, gradient_operations, shapes_of
from curvature._operators.linear_operator import is_flat
from curvature._operators.matrices import GaussNewtonOperator, HessianOperator
from curvature._operators.operator import Operator
from curvature._operators.root import RootOperator
from curvature.preconditioners import Sketch
from curvature.preconditioners._automatic import Batches, Choice, choice_of
from curvature.preconditioners._exact import FactoredInverse, held_jacobian, reading
from curvature.preconditioners._factoring import signs
from curvature.preconditioners._from_outputs import (
    bend_increment,
    can_bend,
    further_directions,
    solve_gradient,
)
from curvature.preconditioners._sketch import rows_and_blocks

__all__ = [
    "AxisName",
    "Batches",
    "Choice",
    "ExpandedPart",
    "Expansion",
    "FactoredInverse",
    "GaussNewtonOperator",
    "HessianOperator",
    "LinearMap",
    "Outputs",
    "Part",
    "Problem",
    "Products",
    "PyTree",
    "Reduction",
    "RootOperator",
    "Shapes",
    "Split",
    "Symmetric",
    "System",
    "Triangle",
    "anchored",
    "bend_increment",
    "block_rows",
    "can_bend",
    "check_reduction",
    "choice_of",
    "column_norms",
    "compiled",
    "entries_computed",
    "example_counts",
    "expansion_of",
    "further_directions",
    "gradient_of_total",
    "gradient_operations",
    "has_examples",
    "held_jacobian",
    "images_of_basis",
    "interleaved_slice",
    "is_flat",
    "linearize",
    "linearize_gradient",
    "marked_varying",
    "memory_budget",
    "reading",
    "replayed",
    "root_mean_squares",
    "shapes_of",
    "sharding",
    "shifted_by_leaf",
    "signs",
    "sketch_rows",
    "solve_gradient",
    "sparse",
    "trees",
    "triangle_by_products",
    "triangle_of",
    "validation",
    "varying_as",
    "varying_axes",
    "with_arrays_exposed",
    "with_fast_convolutions",
    "without_aux",
]


def expansion_of(operator: Operator) -> Expansion:
    """Return the linearized model behind an operator, or raise if it has none."""
    return operator._expansion()


def shifted_by_leaf(operator: Operator, shifts: PyTree) -> Operator:
    """Return the operator with a scalar added to the diagonal of each leaf's block."""
    return operator._shifted(shifts)


def sketch_rows(sketch: Sketch, params: PyTree) -> int:
    """Return about how many rows a sketch has for these parameters."""
    return rows_and_blocks(sketch, trees.size(params), trees.scalar_dtype(params).itemsize)[0]
