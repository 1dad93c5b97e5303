"""Damping that also holds back a model's hidden states."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from curvature import Operator
from curvature.extend import (
    ExpandedPart,
    Expansion,
    GaussNewtonOperator,
    LinearMap,
    Outputs,
    Part,
    Problem,
    PyTree,
    anchored,
    expansion_of,
    linearize,
    trees,
    validation,
)
from optimizers._curvatures import Function, GaussNewton


@dataclasses.dataclass(frozen=True)
class StructuralDamping(GaussNewton):
    """JᵀHJ, damped by λ(I + strength·S) in place of λI (Martens and Sutskever, 2011).

    S = KᵀK / w, where K is the Jacobian of the hidden states, and w is what the loss is divided
    by: the number of examples for a mean, 1 for a sum, or the weight of a `(total, weight)` loss.
    So a step pays for moving the states, which in a recurrent network a short step can move far.
    The objective and its gradient are unchanged, and weight decay does not scale S.

    A product still costs one tangent and one cotangent pass, which now carry all the states.
    The reduction ratio's prediction includes the structural term, and leaves out only λI.

    Attributes:
        hidden_fn: `outputs -> hidden states`, a pytree of floating-point arrays that belong to the
            examples. `forward_fn` must return them, and `loss_fn` may ignore them.
        strength: The paper's μ. S is summed over time steps and units, not averaged.
    """

    hidden_fn: Callable[[PyTree], PyTree]
    _: dataclasses.KW_ONLY
    strength: ArrayLike = 1 / 30

    def __post_init__(self) -> None:
        if not callable(self.hidden_fn):
            raise TypeError(
                f"hidden_fn is {self.hidden_fn!r}. Pass a function that picks the hidden states "
                "from what forward_fn returns, such as lambda outputs: outputs[1]."
            )
        validation.check_nonnegative("strength", self.strength)

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> Operator:
        problem = Problem(forward_fn, anchored(loss_fn, options.get("context")), params, **options)
        return _StructuralOperator(problem, self)


class _StructuralOperator(GaussNewtonOperator):
    """Keeps λ·strength·S in the matrix, where preconditioners see it, and λI in the shift."""

    def __init__(self, problem: Problem, part: StructuralDamping) -> None:
        super().__init__(problem)
        self._undamped = expansion_of(self)
        self._part = part
        self._damping: ArrayLike = 0.0

    def damped(self, damping: ArrayLike) -> Self:
        """Return A + damping·(I + strength·S), without linearizing again."""
        damped = super().damped(damping)
        damped._damping = jnp.add(self._damping, damping)
        factor = damped._damping * self._part.strength
        damped._hold(_Penalized(self._undamped, self._part.hidden_fn, factor))
        return damped


class _Penalized(Expansion):
    """An expansion whose H has gained `factor` times the metric of the hidden states."""

    def __init__(self, base: Expansion, hidden_fn: Function, factor: ArrayLike) -> None:
        # Taking over the attributes shares the linearization.
        vars(self).update(vars(base))
        self._hidden_fn, self._factor = hidden_fn, factor
        if base._held is not None:
            self._held = self._penalize(base._held)

    def weighed(self, tangent: Function) -> Function:
        response = super().weighed(tangent)
        if self._whole is None:
            return response
        return lambda piece: self._add(response(piece), self._hidden_metric(piece)(tangent(piece)))

    def _linearize(self, part: Part) -> ExpandedPart:
        return self._penalize(super()._linearize(part))

    def _penalize(self, piece: ExpandedPart) -> ExpandedPart:
        metric = self._hidden_metric(piece)
        return piece._replace(
            loss_hessian=lambda tangent: self._add(piece.loss_hessian(tangent), metric(tangent))
        )

    def _add(self, response: Outputs, penalty: Outputs) -> Outputs:
        return trees.cast_like(trees.add_scaled(response, self._factor, penalty), response)

    def _hidden_metric(self, piece: ExpandedPart) -> LinearMap:
        """Return t ↦ PᵀPt, where P is the Jacobian of `hidden_fn`."""

        def pick(outputs: Outputs) -> tuple[PyTree, None]:
            states = self._hidden_fn(piece.rebuild(outputs))
            return trees.to_real(_checked_states(states)), None

        picked = linearize(pick, piece.outputs)
        return lambda tangent: picked.pull(picked.push(tangent))


def _checked_states(states: PyTree) -> list[Array]:
    leaves = jax.tree.leaves(states)
    if not leaves or not all(map(validation.is_inexact, leaves)):
        raise TypeError(
            "hidden_fn must return floating-point arrays, and at least one. Let forward_fn return "
            "the hidden states beside the prediction, and pick them in hidden_fn."
        )
    return leaves
