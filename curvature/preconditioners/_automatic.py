"""The default choice of preconditioner."""

import dataclasses

from jax import Array

from curvature._core import trees
from curvature._core.split import example_counts
from curvature._core.trees import PyTree
from curvature._core.validation import checked_count
from curvature._operators.matrices import GaussNewtonOperator
from curvature._operators.operator import Operator
from curvature.preconditioners._exact import (
    BENDING_VECTORS,
    FEW_PARAMETERS,
    OutputSpace,
    ParameterSpace,
)
from curvature.preconditioners._jacobian import has_rows_by_example
from curvature.preconditioners._kronecker import Kronecker, KroneckerState
from curvature.preconditioners._nystrom import Nystrom
from curvature.preconditioners._protocol import Inverse, Preconditioner
from curvature.preconditioners._sketch import Sketch

# Multiply-adds that take a few milliseconds, below which an exact solve is always worth having.
_CHEAP_WORK = 2**28
# A Jacobian costs a cotangent pass for each output of an example. Residuals have only a few.
_FEW_OUTPUTS_PER_EXAMPLE = 4
_MAX_EXACT_SIZE = 4096
# So many parameters for each output suggest one mini-batch of many, not worth solving exactly.
_MINIBATCH_RATIO = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Automatic:
    """Choose a preconditioner while tracing, from the shapes of the whole problem.

    With p parameters and m outputs in the whole batch, it takes the first of these that applies.

    1. Exact, on the smaller side: if p ≤ 32; or if (2m + 34)p + 2·min(m, p)² numbers fit the budget
       and either mp·min(m, p) ≤ 2²⁸, or an example has at most 4 outputs, min(m, p) ≤ 4,096 and,
       in float32, p ≤ 32m.
    2. `Sketch`: if an example has at most 4 outputs, the parameters are float64, which is taken
       as a wish for high accuracy, and 384p numbers fit the budget. `Nystrom` takes its place if
       p ≤ 128, if some output has no row for each example of the batch, and for Hessians, multiples
       and sums.
    3. `kronecker`.

    Attributes:
        memory_budget: Bytes for the matrices of 1 and 2. Zero always gives `kronecker`. The
            optimizer's sketch of a share of the batch may also use the room of the activations.
        kronecker: The third choice. Its state is always kept, since `init` sees no batch.
    """

    memory_budget: int = 2**28
    kronecker: Kronecker = Kronecker()

    def __post_init__(self) -> None:
        checked_count("memory_budget", self.memory_budget, minimum=0)

    def choose(self, operator: Operator) -> Preconditioner:
        """Return the preconditioner that is used for this operator."""
        return self._choose(operator, _CHEAP_WORK)

    def _choose(self, operator: Operator, cheap_work: int) -> Preconditioner:
        expansion = operator._expansion()
        problem = expansion.problem
        shapes = expansion.output_shapes
        parameters, outputs = trees.size(problem.params), trees.size(shapes) * problem.split.devices
        lengths = example_counts(problem.split.batch) or example_counts(shapes)
        examples = max([1, *lengths.values()]) * problem.split.devices
        itemsize = trees.scalar_dtype(problem.params).itemsize
        room = self.memory_budget // itemsize

        side = min(parameters, outputs)
        if parameters <= FEW_PARAMETERS and 2 * parameters**2 <= room:
            return ParameterSpace()
        is_cheap = parameters * outputs * side <= cheap_work
        # Rounding down leaves room for the rows of shorter groups, such as boundary points.
        is_narrow = outputs // examples <= _FEW_OUTPUTS_PER_EXAMPLE
        fits = (2 * outputs + BENDING_VECTORS) * parameters + 2 * side**2 <= room
        is_minibatch = itemsize < 8 and parameters > _MINIBATCH_RATIO * outputs
        if fits and (is_cheap or (is_narrow and side <= _MAX_EXACT_SIZE and not is_minibatch)):
            return ParameterSpace() if parameters <= outputs else OutputSpace()
        nystrom = Nystrom()
        if is_narrow and itemsize == 8 and 3 * nystrom.rank * parameters <= room:
            # Up to its rank, Nyström's approximation is the matrix itself.
            may_sketch = parameters > nystrom.rank and isinstance(operator, GaussNewtonOperator)
            if may_sketch and has_rows_by_example(expansion):
                return Sketch(memory_budget=self.memory_budget)
            return nystrom
        return self.kronecker

    def init(self, params: PyTree) -> KroneckerState:
        return self.kronecker.init(params)

    def is_due(self, state: KroneckerState, count: Array) -> Array:
        """Return whether `kronecker` is due for a sample. The other choices learn nothing."""
        return self.kronecker.is_due(state, count)

    def update(self, state: KroneckerState, operator: Operator, key: Array) -> KroneckerState:
        if self.choose(operator) is self.kronecker:
            return self.kronecker.update(state, operator, key)
        return state

    def inverse(self, state: KroneckerState, operator: Operator) -> Inverse:
        chosen, summands = self.choose(operator), operator._summands()
        if isinstance(chosen, OutputSpace) and len(summands) > 1:
            # The choice fits the budget for one term, whose inverse preconditions the sum too.
            alone = next(term * factor for factor, term in summands if term._has_model)
            alone.shift = operator.shift
            operator = alone
        return chosen.inverse(state if chosen is self.kronecker else None, operator)

    def mean_curvature(self, state: KroneckerState, operator: Operator) -> Array | None:
        """Return the estimate of `kronecker` where it is the choice, and otherwise None."""
        if self.choose(operator) is self.kronecker:
            return self.kronecker.mean_curvature(state, operator)
        return None
