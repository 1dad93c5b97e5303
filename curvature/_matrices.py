"""The Hessian, Gauss-Newton and Fisher operators."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from curvature import _trees as trees
from curvature._expansion import Expansion, gradient_of_total
from curvature._linearize import LinearMap, pullback
from curvature._operator import Operator
from curvature._problem import Problem, Reduction, anchored
from curvature._split import AxisName, Part
from curvature._trees import PyTree
from curvature.likelihoods import Likelihood, _divergence_loss


def _on_user_form(matvec: LinearMap, like: PyTree) -> LinearMap:
    return lambda vector: trees.from_real(matvec(trees.to_real(vector)), like)


class GaussNewtonOperator(Operator):
    """JᵀHJ, for any loss, anchored or not."""

    def __init__(self, problem: Problem) -> None:
        self._held = Expansion(problem)
        super().__init__(_on_user_form(self._held.product, problem.like), like=problem.like)

    def _unshifted_gram(self, vectors: Sequence[PyTree]) -> Array:
        return self._held.gram(trees.to_real(vectors))

    def _expansion(self) -> Expansion:
        return self._held


class HessianOperator(Operator):
    """The full second derivative of a problem's loss."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        split = problem.split
        held = self._linearize(split.whole()) if split.microbatch_size is None else None
        weight = split.sum(lambda part: (held or self._linearize(part))[1])

        def matvec(vector: PyTree) -> PyTree:
            vector = split.varying(vector)
            total = split.sum(lambda part: (held or self._linearize(part))[0](vector))
            return trees.scale(1 / weight, total)

        super().__init__(_on_user_form(matvec, problem.like), like=problem.like)

    def _linearize(self, part: Part) -> tuple[LinearMap, Array]:
        problem = self._problem

        def part_loss(params: PyTree) -> tuple[Array, Array]:
            outputs, rebuild = problem.forward(params, part.batch)
            return problem.loss(rebuild(outputs), None, part)

        _, product, (_, weight) = pullback(
            lambda params: gradient_of_total(part_loss, params),
            problem.split.varying(problem.params),
        )
        return product, weight

    def _expansion(self) -> Expansion:
        return Expansion(self._problem)


def hessian(
    fn: Callable[..., Any],
    params: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    damping: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Operator:
    """Return the operator v ↦ (∇²fn + damping·I)v.

    `fn(params, batch)` returns a scalar or the pair (total, weight). A product costs about two
    gradients. The matrix may be indefinite. The options are those of `gauss_newton`.
    """
    problem = Problem(
        fn,
        lambda value, anchor, part: value,
        params,
        batch=batch,
        context=context,
        reduction=reduction,
        microbatch_size=microbatch_size,
        axis_name=axis_name,
    )
    return HessianOperator(problem).damped(damping)


def gauss_newton(
    forward_fn: Callable[..., PyTree],
    loss_fn: Callable[..., Any],
    params: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    damping: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Operator:
    """Return the operator v ↦ (JᵀHJ + damping·I)v.

    J is the Jacobian of the outputs, and H the Hessian of the loss with respect to them. The model
    runs once, here. A product then costs one tangent and one cotangent pass, about 4/3 of a
    gradient. The matrix is positive semidefinite if the loss is convex in the outputs. A model
    that differentiates through `lax.while_loop` has no product.

    Args:
        forward_fn: `(params, batch) -> outputs`, any pytree.
        loss_fn: `(outputs, batch) -> scalar`, or the pair `(total, weight)`, which stands for
            total / weight with both summed over the whole batch. The weight is held constant.
        params: Any pytree of real or complex floating-point arrays.
        batch: Examples along the leading axis. Without it, neither function receives a batch.
        context: What belongs to a step and is not split, such as a dropout key. It is passed as
            the keyword `context` to `forward_fn`, and to a `loss_fn` that names it.
        damping: A multiple of the identity to add.
        reduction: Whether a scalar loss is a "mean" or a "sum" over examples.
        microbatch_size: The most examples that the model sees at once. Every product then repeats
            the forward pass, in memory that does not grow with the batch.
        axis_name: The `pmap`, `shard_map` or `vmap` axis, or axes, over which the batch is split.
    """
    problem = Problem(
        forward_fn,
        anchored(loss_fn, context),
        params,
        batch=batch,
        context=context,
        reduction=reduction,
        microbatch_size=microbatch_size,
        axis_name=axis_name,
    )
    return GaussNewtonOperator(problem).damped(damping)


def fisher(
    forward_fn: Callable[..., PyTree],
    likelihood: Likelihood,
    params: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    damping: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Operator:
    """Return the operator v ↦ (JᵀFJ + damping·I)v, where F is the likelihood's Fisher matrix.

    The expectation over targets is exact, so none are needed. F is the mean over the leading axis
    (the sum with `reduction="sum"`) and the sum over the others. Costs, limits and options are
    those of `gauss_newton`.
    """
    problem = Problem(
        forward_fn,
        _divergence_loss(likelihood, reduction),
        params,
        batch=batch,
        context=context,
        reduction=reduction,
        microbatch_size=microbatch_size,
        axis_name=axis_name,
    )
    return GaussNewtonOperator(problem).damped(damping)
