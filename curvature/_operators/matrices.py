"""The Hessian, Gauss-Newton and Fisher operators."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.expansion import ExpandedPart, Expansion, gradient_of_total
from curvature._core.linearize import LinearMap, linearize_gradient
from curvature._core.precision import full_precision
from curvature._core.probes import example_axes
from curvature._core.problem import AnchoredLoss, Problem, Reduction, anchored, without_aux
from curvature._core.split import AxisName, Part
from curvature._core.trees import PyTree
from curvature._operators.dataset import Dataset, DatasetOperator
from curvature._operators.fisher_losses import (
    empirical_fisher_loss,
    exact_fisher_loss,
    sampled_fisher_loss,
)
from curvature._operators.operator import Operator
from curvature.likelihoods import FromKL, Likelihood


def _on_user_form(matvec: LinearMap, like: PyTree) -> LinearMap:
    def product(vector: PyTree) -> PyTree:
        return trees.from_real(with_fast_convolutions(lambda: matvec(trees.to_real(vector))), like)

    return product


class GaussNewtonOperator(Operator):
    """JᵀHJ, for any loss, anchored or not."""

    _has_model = True

    def __init__(self, problem: Problem) -> None:
        self._held = Expansion(problem)
        self._weight = self._held.weight
        # A batch that is all padding has the loss 0 / 0.
        self._total = jnp.where(self._weight == 0, 0, self._held.value * self._weight)
        super().__init__(_on_user_form(self._held.product, problem.like), like=problem.like)

    def _hold(self, expansion: Expansion) -> None:
        """Take another expansion of the same problem, such as one whose H has gained a term."""
        self._held = expansion
        self._matvec = _on_user_form(expansion.product, self.like)

    def _scaled(self, factor: Array) -> Self:
        scaled = copy.copy(self)
        scaled._hold(self._held.scaled(factor.astype(self._held.weight.dtype)))
        return scaled

    @full_precision()
    def _in_full_precision(self) -> Operator:
        exact = copy.copy(self)
        exact._hold(self._held.anew())
        exact._matvec = full_precision()(exact._matvec)
        return exact

    def _unshifted_gram(self, vectors: Sequence[PyTree]) -> Array:
        return self._held.gram(trees.to_real(vectors))

    def _expansion(self) -> Expansion:
        return self._held


class HessianOperator(Operator):
    """The full second derivative of a problem's loss."""

    _has_model = True

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        split = problem.split
        if problem.joined_axes is not None:
            expansion = Expansion(problem)
            self._total, self._weight = expansion.value * expansion.weight, expansion.weight
            matvec = functools.partial(_hessian_product, expansion)
            super().__init__(_on_user_form(matvec, problem.like), like=problem.like)
            return
        held = self._linearize(split.whole()) if split.microbatch_size is None else None
        sums: tuple[Array, Array] = (
            problem.total_and_weight(problem.params)
            if held is None
            else split.sum_over_devices(held[1])
        )
        self._total, self._weight = sums

        def product(vector: PyTree) -> PyTree:
            vector = split.varying(vector)
            total = split.sum(lambda part: (held or self._linearize(part))[0](vector))
            return trees.scale(1 / self._weight, total)

        super().__init__(_on_user_form(product, problem.like), like=problem.like)

    def _linearize(self, part: Part) -> tuple[LinearMap, tuple[Array, Array]]:
        problem = self._problem

        def part_loss(params: PyTree) -> tuple[Array, Array]:
            outputs, rebuild = problem.forward(params, part.batch)
            return problem.loss(rebuild(outputs), None, part)

        _, product, total_and_weight = linearize_gradient(
            lambda params: gradient_of_total(part_loss, params),
            problem.split.varying(problem.params),
        )
        return product, total_and_weight

    @full_precision()
    def _in_full_precision(self) -> Operator:
        exact = type(self)(self._problem)
        exact._matvec, exact.shift = full_precision()(exact._matvec), self.shift
        return exact

    def _expansion(self) -> Expansion:
        return Expansion(self._problem)


def _hessian_product(expansion: Expansion, vector: PyTree) -> PyTree:
    """Add the model's own curvature, weighted by the loss's gradient, to the Gauss-Newton part."""
    problem, split = expansion.problem, expansion.split

    def of_model(piece: ExpandedPart) -> PyTree:
        def projected(params: PyTree) -> tuple[Array, Array]:
            outputs, _ = problem.forward(params, piece.part.batch)
            return trees.dot(piece.loss_gradient, outputs), piece.weight

        gradient = functools.partial(gradient_of_total, projected)
        return linearize_gradient(gradient, split.varying(problem.params))[1](split.varying(vector))

    return trees.add(expansion.product(vector), expansion.mean(of_model))


class _HessianOfFunction(HessianOperator):
    """The model and the loss are one function here, so there is no Gauss-Newton part."""

    _has_model = False

    def _expansion(self) -> Expansion:
        raise TypeError(
            "curvature.hessian cannot tell the model from the loss, so it has nothing to sample "
            "or factor. Build the preconditioner from gauss_newton, or use Nystrom or none. In "
            "hessian_free, pass curvature=optimizers.Hessian()."
        )


def _build(
    kind: type[GaussNewtonOperator | HessianOperator],
    forward_fn: Callable[..., PyTree],
    loss: AnchoredLoss,
    params: PyTree,
    batch: PyTree,
    context: Any,
    damping: ArrayLike,
    reduction: Reduction,
    microbatch_size: int | None,
    axis_name: AxisName,
    *,
    rows_are_examples: bool = False,
) -> Operator:
    """Return the damped operator of a loss on one batch, or on a `Dataset`."""
    is_dataset = isinstance(batch, Dataset)

    def on_batch(loss: AnchoredLoss, batch: PyTree) -> Operator:
        options: dict[str, Any] = {"batch": batch, "context": context, "reduction": reduction}
        split: dict[str, Any] = {"microbatch_size": microbatch_size, "axis_name": axis_name}
        if rows_are_examples and is_dataset:
            _check_rows_are_examples(Problem(forward_fn, loss, params, **options))
        problem = Problem(forward_fn, loss, params, **options, **split, is_streamed=is_dataset)
        if rows_are_examples and problem.split.is_divided:
            _check_rows_are_examples(problem)
        return kind(problem)

    if not is_dataset:
        return on_batch(loss, batch).damped(damping)
    if axis_name is not None:
        raise ValueError("A Dataset takes no axis_name. Let it yield sharded batches instead.")
    return DatasetOperator(batch, on_batch, loss, params, reduction).damped(damping)


def _check_rows_are_examples(problem: Problem) -> None:
    if any(axis not in (0, None) for axis in example_axes(problem, None)):
        raise ValueError(
            "forward_fn returned the examples on another axis than the leading one, as in a "
            "time-major sequence, so the Fisher matrix would depend on how the batch is split. "
            "Move them to the front with jnp.moveaxis."
        )


def hessian(
    fn: Callable[..., Any],
    params: PyTree,
    *,
    has_aux: bool = False,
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

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> H = curvature.hessian(lambda p: p["a"] ** 2 * p["b"], {"a": 1.0, "b": 3.0})
        >>> print(H.to_dense())
        [[6. 2.]
         [2. 0.]]
    """
    options = batch, context, damping, reduction, microbatch_size, axis_name
    fn = without_aux(fn) if has_aux else fn
    return _build(_HessianOfFunction, fn, lambda value, anchor, part: value, params, *options)


def gauss_newton(
    forward_fn: Callable[..., PyTree],
    loss_fn: Callable[..., Any],
    params: PyTree,
    *,
    has_aux: bool = False,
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
    gradient. The matrix is positive semidefinite if the loss is convex in the outputs. If the
    model has only one mode of differentiation, as ODE solvers and `lax.while_loop` do, J is formed
    here, at a pass for each row or column. The passes run in the precision of the parameters, so
    with float16 keep the entries of v near 1.

    Args:
        forward_fn: `(params, batch) -> outputs`, any pytree.
        loss_fn: `(outputs, batch) -> scalar`, or the pair `(total, weight)`, which stands for
            total / weight with both summed over the whole batch. The weight is held constant.
        params: Any pytree of real or complex floating-point arrays.
        has_aux: Whether `loss_fn` returns `(loss, aux)`, where `loss` is either of the above.
            `aux` is ignored.
        batch: Examples along the leading axis, or a `Dataset` of such batches. Without it, neither
            function receives a batch.
        context: What belongs to a step and is not split, such as a dropout key. It is passed as
            the keyword `context` to `forward_fn`, and to a `loss_fn` that names it.
        damping: A multiple of the identity to add.
        reduction: Whether a scalar loss is a "mean" or a "sum" over examples. Over a `Dataset`
            the wrong one is refused.
        microbatch_size: The most examples that the model sees at once. Every product then repeats
            the forward pass, in memory that does not grow with the batch. A loss that is no plain
            mean or sum gets all outputs at once. A model that couples examples is refused, unless
            it is wrapped in `ghost_batches`.
        axis_name: The `pmap`, `shard_map` or `vmap` axis, or axes, over which the batch is split.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> forward_fn = lambda weights, batch: batch["x"] @ weights
        >>> loss_fn = lambda outputs, batch: jnp.mean((outputs - batch["y"]) ** 2)
        >>> batch = {"x": jnp.array([[1.0, 0.0], [1.0, 2.0]]), "y": jnp.ones(2)}
        >>> G = curvature.gauss_newton(forward_fn, loss_fn, jnp.zeros(2), batch=batch)
        >>> print(G.to_dense())  # 2xᵀx over the 2 examples
        [[2. 2.]
         [2. 4.]]
        >>> print(G.damped(0.5) @ jnp.ones(2))
        [4.5 6.5]
    """
    options = batch, context, damping, reduction, microbatch_size, axis_name
    loss = anchored(without_aux(loss_fn) if has_aux else loss_fn, context)
    return _build(GaussNewtonOperator, forward_fn, loss, params, *options)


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
    (the sum with `reduction="sum"`) and the sum over the others, so to split the batch, the
    outputs need the examples on that axis. Costs, limits and options are those of `gauss_newton`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> classes = curvature.likelihoods.Categorical()
        >>> print(curvature.fisher(lambda logits: logits, classes, jnp.zeros(2)).to_dense())
        [[ 0.25 -0.25]
         [-0.25  0.25]]
    """
    loss = exact_fisher_loss(likelihood, reduction)
    by_row = reduction == "mean" and not isinstance(likelihood, FromKL)
    options = batch, context, damping, reduction, microbatch_size, axis_name
    return _build(GaussNewtonOperator, forward_fn, loss, params, *options, rows_are_examples=by_row)


def sampled_fisher(
    forward_fn: Callable[..., PyTree],
    likelihood: Likelihood,
    params: PyTree,
    *,
    key: Array,
    num_samples: int = 1,
    batch: PyTree = None,
    context: Any = None,
    damping: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Operator:
    """Return the mean of ggᵀ, plus damping·I, where g = ∇ log p(y | x) for a y from the model.

    Each example draws `num_samples` targets, which depend on `key` and on its place in the batch.
    The matrix is scaled as `fisher` is, and differs from it by an error that falls as
    1/√`num_samples`. A product costs what the exact one does, and the operator holds
    `num_samples` copies of the outputs. `FromKL` cannot be sampled. The options are those of
    `gauss_newton`.
    """
    loss = sampled_fisher_loss(likelihood, key, num_samples, reduction)
    options = batch, context, damping, reduction, microbatch_size, axis_name
    return _build(GaussNewtonOperator, forward_fn, loss, params, *options, rows_are_examples=True)


def empirical_fisher(
    forward_fn: Callable[..., PyTree],
    loss_fn: Callable[..., Any],
    params: PyTree,
    *,
    has_aux: bool = False,
    batch: PyTree = None,
    context: Any = None,
    damping: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Operator:
    """Return the mean of ggᵀ, plus damping·I, where g is the gradient of one example's loss.

    An example's loss is what `loss_fn` would return for it alone. The mean is a sum if the
    loss is one; a sum that is divided by a fixed multiple of the batch size is what `reduction`
    says. For a `(total, weight)` loss, each example counts with its weight. No per-example
    gradient is ever formed, and a product costs what `gauss_newton`'s does. Every output needs
    the examples on its leading axis. The options are those of `gauss_newton`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> x = jnp.array([1.0, 3.0])  # also the gradients of the two examples
        >>> E = curvature.empirical_fisher(jnp.multiply, lambda f, x: f.mean(), 0.0, batch=x)
        >>> print(E.to_dense())
        [[5.]]
    """
    loss = anchored(without_aux(loss_fn) if has_aux else loss_fn, context)
    if not isinstance(batch, Dataset):
        whole = Problem(forward_fn, loss, params, batch=batch, context=context, reduction=reduction)
        reduction = whole.seen_reduction()
    loss = empirical_fisher_loss(loss, reduction)
    options = batch, context, damping, reduction, microbatch_size, axis_name
    return _build(GaussNewtonOperator, forward_fn, loss, params, *options, rows_are_examples=True)
