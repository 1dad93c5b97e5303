"""The default choice of preconditioner."""

import dataclasses
from typing import Literal, NamedTuple

from jax import Array

from curvature._core.trees import PyTree
from curvature._core.validation import checked_count
from curvature._linear.budget import memory_budget
from curvature._linear.shapes import Shapes, shapes_of
from curvature._operators.matrices import GaussNewtonOperator
from curvature._operators.operator import Operator
from curvature.preconditioners._exact import (
    BENDING_VECTORS,
    FEW_PARAMETERS,
    OutputSpace,
    ParameterSpace,
    can_factor,
)
from curvature.preconditioners._kronecker import Kronecker, KroneckerState
from curvature.preconditioners._nystrom import Nystrom
from curvature.preconditioners._protocol import Inverse, Preconditioner
from curvature.preconditioners._sketch import USUAL_ROWS, Sketch, rows_and_blocks

Batches = Literal["fixed", "unknown", "stream"]

# Multiply-adds that take a few milliseconds, below which an exact solve is always worth having.
_CHEAP = 2**28
# With one output for each example, a solve is worth this many gradients, and on residuals a few
# seconds more. Many outputs suggest a classifier or an autoencoder, and divide both.
_GRADIENTS, _ON_RESIDUALS = 2**13, 2**40
# A batch with fewer examples than this part of the parameters is mostly noise, if it has any.
_INFORMATIVE = 1 / 32


class Choice(NamedTuple):
    """A preconditioner, with the multiply-adds and bytes of its step, and why it was chosen."""

    solver: Preconditioner | None
    operations: int
    bytes: int
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Automatic:
    """Choose while tracing: the most exact solver that fits the budget and is worth its operations.

    In turn these are an exact solve on the smaller side, `Sketch` or `Nystrom`, and `kronecker`. A
    solve is worth far more on residuals, which the loss judges with no target, than on data that
    may be noisy. `optimizers.explain` gives the figures for a problem.

    Attributes:
        memory_budget: Bytes for the matrices of the first two. None takes a sixteenth of the
            device's memory where JAX reports that, and at least 256 MiB. Zero always gives
            `kronecker`. The optimizer's sketch of a share of the batch may also use the room of
            the activations.
        kronecker: The last choice.
    """

    memory_budget: int | None = None
    kronecker: Kronecker = Kronecker()

    def __post_init__(self) -> None:
        if self.memory_budget is not None:
            checked_count("memory_budget", self.memory_budget, minimum=0)

    def choose(self, operator: Operator) -> Preconditioner:
        """Return the preconditioner that is used for this operator."""
        shapes = shapes_of(operator._expansion().problem)
        choice = choice_of(self, shapes, "unknown", isinstance(operator, GaussNewtonOperator))
        return choice.solver or self.kronecker

    def init(self, params: PyTree) -> KroneckerState:
        return self.kronecker.init(params)

    def is_due(self, state: KroneckerState, count: Array) -> Array:
        """Return whether `kronecker` is due for a sample. The other choices learn nothing."""
        return self.kronecker.is_due(state, count)

    def update(self, state: KroneckerState, operator: Operator, key: Array) -> KroneckerState:
        return self.choose(operator).update(state, operator, key)

    def inverse(self, state: KroneckerState, operator: Operator) -> Inverse:
        chosen, summands = self.choose(operator), operator._summands()
        if isinstance(chosen, OutputSpace) and len(summands) > 1:
            # The choice fits the budget for one term, whose inverse preconditions the sum too.
            alone = next(term * factor for factor, term in summands if term._has_model)
            alone.shift = operator.shift
            operator = alone
        return chosen.inverse(state, operator)

    def mean_curvature(self, state: KroneckerState, operator: Operator) -> Array | None:
        """Return the estimate of `kronecker` where it is the choice, and otherwise None."""
        if self.choose(operator) is self.kronecker:
            return self.kronecker.mean_curvature(state, operator)
        return None


def choice_of(automatic: Automatic, shapes: Shapes, batches: Batches, may_sketch: bool) -> Choice:
    """Compare operations and bytes. `may_sketch` if the matrix is JᵀHJ alone."""
    p, m, itemsize = shapes.parameters, shapes.outputs, shapes.itemsize
    budget = memory_budget(automatic.memory_budget)
    width, side = max(m / shapes.examples, 1), min(m, p)
    # Nobody pays for float64 to fit noise.
    wants_digits = shapes.has_residuals or itemsize > 4
    is_informative = wants_digits or shapes.examples >= _INFORMATIVE * p
    worth = _GRADIENTS * is_informative * shapes.gradient / width
    worth += _ON_RESIDUALS * shapes.has_residuals / width

    def within(
        solver: Preconditioner, operations: float, numbers: int, most: float
    ) -> Choice | None:
        reason = f"it fits in {budget / 2**20:,.0f} MiB, and a step is worth {most:.1e} operations"
        is_chosen = numbers * itemsize <= budget and operations <= most
        return Choice(solver, int(operations), numbers * itemsize, reason) if is_chosen else None

    if p <= FEW_PARAMETERS and 2 * p**2 * itemsize <= budget:
        reason = "a product for each parameter gives the whole matrix"
        return Choice(ParameterSpace(), p * shapes.gradient, 2 * p**2 * itemsize, reason)
    exact = m * p * side + side**3 / 3 + shapes.gradient * (width if shapes.has_rows else side)
    most = max(worth, _ON_RESIDUALS / width if batches == "fixed" else _CHEAP)
    if batches == "stream" and m < p and not shapes.has_residuals:
        # The short last batch of an epoch is cheap, and an exact step would fit its noise.
        most = worth * side / max(side, min(p, USUAL_ROWS))
    found = None
    if can_factor(side, max(m, p)):
        numbers = (2 * m + BENDING_VECTORS) * p + 2 * side**2
        found = within(ParameterSpace() if p <= m else OutputSpace(), exact, numbers, most)
    nystrom = Nystrom()
    if found is None and wants_digits and 3 * nystrom.rank * p * itemsize <= budget:
        # Up to its rank, Nyström's approximation is the matrix itself.
        if may_sketch and shapes.has_rows and p > nystrom.rank:
            sketch = Sketch(memory_budget=automatic.memory_budget)
            if rows_and_blocks(sketch, p, itemsize)[0] ** 2 * p > worth / 2:
                sketch = dataclasses.replace(
                    sketch, rows=max(int((worth / 2 / p) ** 0.5), USUAL_ROWS // 2)
                )
            rows, blocks = rows_and_blocks(sketch, p, itemsize)
            operations = rows**2 * p + rows**3 / 3 + blocks**2 * shapes.gradient
            found = within(
                sketch, operations, min(2 * rows * (rows + p), budget // itemsize), worth
            )
        else:
            found = within(nystrom, 2 * nystrom.rank * shapes.gradient, 3 * nystrom.rank * p, worth)
    reason = (
        f"an exact solve takes {exact:.1e} operations where a step is worth {most:.1e}, and "
        f"{2 * m * p * itemsize / 2**20:,.0f} MiB where the budget is {budget / 2**20:,.0f}"
    )
    return found or Choice(automatic.kronecker, 2 * shapes.gradient, 0, reason)
