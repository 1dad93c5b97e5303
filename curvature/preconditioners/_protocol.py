"""What a preconditioner is."""

import dataclasses
from typing import Protocol

from jax import Array

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._core.trees import PyTree
from curvature._operators.linear_operator import is_flat
from curvature._operators.operator import Operator


@dataclasses.dataclass(frozen=True)
class Inverse:
    """The function r ↦ M⁻¹r, with advice for the optimizer.

    Attributes:
        apply: The function. It must be linear, symmetric and positive definite.
        iterations: The CG budget that suits it, used unless a stopping rule is given.
        exact: Whether M is the damped matrix itself, up to rounding.
    """

    apply: LinearMap
    _: dataclasses.KW_ONLY
    iterations: int = 20
    exact: bool = False

    def __call__(self, residual: PyTree) -> PyTree:
        return self.apply(residual)


class Preconditioner(Protocol):
    """Three methods, which the optimizer calls in their order here, and two optional ones.

    With `is_due(state, count) -> bool`, it is updated at only some of the steps, and `update` must
    keep NaN and ∞ out of the state by itself. With `mean_curvature(state, operator)`, which returns
    an estimate of the mean eigenvalue or None, the first λ takes no pass, and `NoiseAware` keeps λ
    above a fraction of that mean on changing batches.
    """

    def init(self, params: PyTree) -> PyTree:
        """Return a state that depends on the shapes of the parameters alone."""

    def update(self, state: PyTree, operator: Operator, key: Array) -> PyTree:
        """Return the state after learning from this step's operator.

        Its λ is zero in the first step, unless `init_damping` was given.
        """

    def inverse(self, state: PyTree, operator: Operator) -> Inverse:
        """Return the approximate inverse of the operator, damping (`operator.shift`) included."""


class Stateless:
    """The base of preconditioners that are built anew from each operator."""

    def init(self, params: PyTree) -> None:
        return None

    def update(self, state: None, operator: Operator, key: Array) -> None:
        return state


def on_vectors_of(operator: Operator, apply: LinearMap) -> LinearMap:
    """Extend a map on the working form to all the forms that the operator takes."""
    like = operator.like

    def extended(residual: PyTree) -> PyTree:
        if is_flat(residual, like):
            return trees.flatten(extended(trees.unflatten(residual, like)))
        return trees.from_real(apply(trees.to_real(residual)), like)

    return extended
