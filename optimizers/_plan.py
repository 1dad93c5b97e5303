"""The one choice of how a step is made: from the parts that were named, and from shapes."""

import dataclasses

import jax

from curvature import StoppingRule
from curvature.extend import Batches, Choice, PyTree, Shapes, choice_of, trees
from curvature.preconditioners import (
    Automatic,
    Kronecker,
    OutputSpace,
    ParameterSpace,
    Preconditioner,
    Sketch,
)
from optimizers._curvatures import Curvature, GaussNewton
from optimizers._damping.protocol import AnyDampingRule
from optimizers._search.armijo import Armijo
from optimizers._search.protocol import LineSearch
from optimizers._steps.protocol import StepRule
from optimizers._steps.subspace import Subspace

# A slice's gradient must outweigh the update that follows it. On a CPU that takes as long as so
# many multiply-adds for each parameter, or in all. An accelerator is assumed to need more.
_UPDATE_PER_PARAMETER, _LEAST_UPDATE, _ON_ACCELERATOR = 1400, 2**28, 16
# Fewer slices would gain too little to be worth compiling, and fewer examples are mostly noise.
_FEWEST_SLICES, _MOST_SLICES, _LEAST_EXAMPLES = 4, 8, 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """What `hessian_free` was given."""

    curvature: Curvature
    preconditioner: Preconditioner | None
    stopping_rule: StoppingRule | None
    step_rule: StepRule | None
    line_search: LineSearch | None
    damping_rule: AnyDampingRule

    @property
    def asks_for_solves(self) -> bool:
        """Whether a part was named that only a solve has a use for."""
        usual = GaussNewton(), Subspace(), None
        return (self.curvature, self.step_rule, self.stopping_rule) != usual

    @property
    def has_descent(self) -> bool:
        """Whether Kronecker descent can stand in for the preconditioner."""
        given = self.preconditioner
        kronecker = given.kronecker if isinstance(given, Automatic) else given
        return isinstance(kronecker, Kronecker) and kronecker.iterations == 1

    @property
    def never_learns(self) -> bool:
        """Whether descent always does, so that the preconditioner needs no state."""
        return self.preconditioner == Automatic() and not self.asks_for_solves


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How the steps on batches of one shape are made. Only what it names is compiled.

    Attributes:
        shapes: Of the problem.
        choice: The solver, with its costs and the reason for it.
        solves: Whether steps solve the damped model.
        descends: Whether steps are those of Kronecker descent. With both, a stream descends.
        slices: Into how many the batch is cut, for further steps of descent in an update.
        recalls: Whether the solves add the curvature of earlier batches, if the state has room.
        takes_shares: Whether a step may be made on a part of a very large batch.
        is_flat: Whether the step sees one flat vector, in which each entry has a unit of its own.
    """

    shapes: Shapes
    choice: Choice
    solves: bool
    descends: bool
    slices: int
    recalls: bool
    takes_shares: bool
    is_flat: bool

    @property
    def dense_solver(self) -> Preconditioner | None:
        """The solver, if every step uses it, so that its Jacobian may serve the whole step."""
        return None if self.descends else self.choice.solver


def plan_of(parts: Parts, shapes: Shapes, batches: Batches, params: PyTree) -> Plan:
    given, may_descend = parts.preconditioner, parts.has_descent and not parts.asks_for_solves
    choice = on_stream = Choice(given, 0, 0, "it was named")
    if isinstance(given, Automatic):
        is_gauss_newton = isinstance(parts.curvature, GaussNewton)
        choice = choice_of(given, shapes, batches if may_descend else "unknown", is_gauss_newton)
        on_stream = choice if batches == "fixed" else choice_of(given, shapes, "stream", True)
    # Descent copes with a fixed batch too, and the other way takes long to compile.
    only_descends = isinstance(choice.solver, Kronecker) and (
        parts.never_learns or batches == "stream"
    )
    descends = may_descend and isinstance(on_stream.solver, Kronecker)
    descends &= batches != "fixed" or only_descends
    # A part of the caller's own is promised the caller's tree, and half precision has no room.
    keeps_tree = not isinstance(parts.line_search, Armijo | None) or parts.asks_for_solves
    keeps_tree |= {x.dtype for x in jax.tree.leaves(params)} != {trees.scalar_dtype(params)}
    is_dense = isinstance(choice.solver, ParameterSpace | OutputSpace | Sketch)
    is_sketch_chosen = isinstance(given, Automatic) and isinstance(choice.solver, Sketch)
    return Plan(
        shapes=shapes,
        choice=choice,
        solves=not (descends and only_descends),
        descends=descends,
        slices=_slices(shapes) if descends else 1,
        recalls=choice.solver == ParameterSpace()
        and not parts.asks_for_solves
        and batches != "fixed",
        # Only a search can refuse the step of a share.
        takes_shares=is_sketch_chosen
        and not (parts.asks_for_solves or parts.line_search is None or batches == "fixed"),
        is_flat=is_dense and not descends and not keeps_tree,
    )


def _slices(shapes: Shapes) -> int:
    update = max(_UPDATE_PER_PARAMETER * shapes.parameters, _LEAST_UPDATE)
    update *= 1 if jax.default_backend() == "cpu" else _ON_ACCELERATOR
    count = min(shapes.gradient // update, shapes.examples // _LEAST_EXAMPLES, _MOST_SLICES)
    return count if count >= _FEWEST_SLICES else 1
