"""Single solves whose right side is given on the outputs, as a step and its bend need them."""

import dataclasses
from collections.abc import Callable
from functools import partial

from curvature._core import trees
from curvature._core.expansion import ExpandedPart, OfPart
from curvature._core.problem import Outputs
from curvature._core.trees import PyTree
from curvature._operators.operator import Operator
from curvature.preconditioners._protocol import Inverse


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputInverse(Inverse):
    # u ↦ M⁻¹Jᵀu. Woodbury's identity on the vector Jᵀu would lose as many digits as ‖G‖/λ has. CG
    # can win them back, but a single solve cannot.
    solve_pulled: Callable[[OfPart], PyTree]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SketchedInverse(Inverse):
    solve_gradient: Callable[[PyTree], PyTree]
    # With a shift so large that the sketch is a fair picture of the matrix.
    solve_cautiously: Callable[[PyTree], PyTree]
    solve_miss: Callable[[OfPart, PyTree], PyTree]


def can_bend(inverse: Inverse | None) -> bool:
    """Return whether one solve is close enough to the true solution to correct a step."""
    starts_from_outputs = isinstance(inverse, OutputInverse | SketchedInverse)
    return inverse is not None and (inverse.exact or starts_from_outputs)


def solve_gradient(inverse: Inverse, gradient: PyTree) -> PyTree:
    """Return M⁻¹g for the gradient of the operator's own loss, and of any penalty."""
    return (inverse.solve_gradient if isinstance(inverse, SketchedInverse) else inverse)(gradient)


def further_directions(inverse: Inverse | None, gradient: PyTree) -> list[PyTree]:
    """Return what a step should consider beside M⁻¹g.

    Residuals that cannot vanish make a sketch nearly singular along the gradient, and M⁻¹g then
    points where no row looks.
    """
    return [inverse.solve_cautiously(gradient)] if isinstance(inverse, SketchedInverse) else []


def bend_increment(
    inverse: Inverse, operator: Operator, change: OfPart, step: PyTree, bend: PyTree
) -> PyTree:
    """Return −M⁻¹(JᵀH(change − J·step) + λ·bend), given how step + bend changed the outputs.

    That is what the bend lacks, to first order, for the outputs to move by J·step.
    """
    expansion, bent = operator._expansion(), trees.add(step, bend)

    def miss(linear: PyTree, piece: ExpandedPart) -> Outputs:
        expected = piece.push(expansion.split.varying(linear))
        return piece.loss_hessian(trees.subtract(change(piece), expected))

    if isinstance(inverse, SketchedInverse):
        excess = trees.add(bend, inverse.solve_miss(change, bent))
    elif isinstance(inverse, OutputInverse):
        excess = trees.add(bend, inverse.solve_pulled(partial(miss, bent)))
    else:
        # Jᵀu carries a rounding error in proportion to u, which the solve divides by λ. Only this
        # u vanishes as the bend settles, so only it lets λ fall below the rounding of JᵀHJ.
        pulled = expansion.mean(lambda piece: piece.pull(miss(step, piece)))
        excess = inverse(trees.add(pulled, operator._times_shift(bend)))
    return trees.scale(-1, excess)
