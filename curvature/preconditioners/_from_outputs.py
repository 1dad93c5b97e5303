"""Single solves whose right side is given on the outputs, as a step and its bend need them."""

import dataclasses
from collections.abc import Callable

from curvature._core import trees
from curvature._core.expansion import ExpandedPart, Expansion
from curvature._core.problem import Outputs
from curvature._core.trees import PyTree
from curvature.preconditioners._protocol import Inverse

# A vector like the outputs, given part by part. Like a part's loss, it is not yet averaged.
Outputwise = Callable[[ExpandedPart], Outputs]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputInverse(Inverse):
    solve_pulled: Callable[[Outputwise], PyTree]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SketchedInverse(Inverse):
    solve_gradient: Callable[[PyTree], PyTree]
    solve_miss: Callable[[Outputwise, PyTree], PyTree]


def can_bend(inverse: Inverse | None) -> bool:
    """Return whether one `solve_miss` is close enough to the true solution to correct a step."""
    starts_from_outputs = isinstance(inverse, OutputInverse | SketchedInverse)
    return inverse is not None and (inverse.exact or starts_from_outputs)


def solve_pulled(inverse: Inverse, expansion: Expansion, cotangents: Outputwise) -> PyTree:
    """Return M⁻¹Jᵀu, for the inverse of an operator on real parameters.

    Woodbury's identity on the vector Jᵀu would lose as many digits as ‖G‖/λ has. CG can win them
    back, but a single solve cannot, so `OutputSpace` starts from u.
    """
    if isinstance(inverse, OutputInverse):
        return inverse.solve_pulled(cotangents)
    return inverse(expansion.mean(lambda piece: piece.pull(cotangents(piece))))


def solve_gradient(inverse: Inverse, gradient: PyTree) -> PyTree:
    """Return M⁻¹g for the gradient of the operator's own loss, and of any penalty."""
    return (inverse.solve_gradient if isinstance(inverse, SketchedInverse) else inverse)(gradient)


def solve_miss(inverse: Inverse, expansion: Expansion, change: Outputwise, step: PyTree) -> PyTree:
    """Return M⁻¹JᵀH(change − J·step), for the change of the outputs that the step brought."""
    if isinstance(inverse, SketchedInverse):
        return inverse.solve_miss(change, step)
    step = expansion.split.varying(step)

    def miss(piece: ExpandedPart) -> Outputs:
        return piece.loss_hessian(trees.subtract(change(piece), piece.push(step)))

    return solve_pulled(inverse, expansion, miss)
