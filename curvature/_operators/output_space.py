"""The model's Jacobian, and the loss's Hessian with respect to the outputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from curvature._core import sharding, trees
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.expansion import ExpandedPart, Expansion
from curvature._core.problem import Outputs, Problem, Reduction, anchored, without_aux
from curvature._core.split import AxisName, Part
from curvature._core.trees import PyTree
from curvature._core.validation import is_inexact
from curvature._operators.dataset import Dataset
from curvature._operators.linear_operator import LinearOperator
from curvature._operators.matrices import GaussNewtonOperator
from curvature._operators.operator import Operator


class OutputVectors:
    """Vectors shaped as the outputs of the whole batch, of which each part sees its own rows."""

    def __init__(self, expansion: Expansion) -> None:
        self._expansion = expansion
        problem, split = expansion.problem, expansion.split
        if split.is_divided and any(axis != 0 for axis in expansion.example_axes):
            raise ValueError(
                "To join the outputs of micro-batches or devices, each needs the examples on its "
                "leading axis. Broadcast shared outputs to them, or do not split the batch."
            )

        def differentiable_outputs() -> PyTree:
            outputs, rebuild = problem.forward(split.varying(problem.params), split.batch)
            return jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, rebuild(outputs))

        def zeros(local: jax.ShapeDtypeStruct) -> jax.Array:
            rows = tuple(split.devices * length for length in local.shape[:1])
            return jnp.zeros(rows + local.shape[1:], local.dtype)

        self.like = jax.tree.map(zeros, jax.eval_shape(differentiable_outputs))

    def rows(self, vector: PyTree, piece: ExpandedPart) -> Outputs:
        """Return a part's share of a vector, in working form."""
        split = self._expansion.split
        leaves = split.varying(jax.tree.leaves(trees.to_real(vector)))
        if split.is_divided:
            pairs = zip(leaves, piece.outputs, strict=True)
            leaves = [leaf[piece.part.row_indices(len(output))] for leaf, output in pairs]
        return sharding.like(leaves, piece.outputs)

    def join(self, fn: Callable[[ExpandedPart], Outputs]) -> PyTree:
        """Return the vector of which `fn` gives each part's share."""
        expansion = self._expansion
        leaves = expansion.split.concatenate(lambda part: fn(expansion.expand(part)))
        joined = jax.tree.unflatten(jax.tree.structure(self.like), sharding.replicated(leaves))
        # On a named axis of one device, a scalar output comes back as a row.
        return jax.tree.map(
            lambda leaf, model: leaf.reshape(model.shape),
            trees.from_real(joined, self.like),
            self.like,
        )


class _Jacobian(LinearOperator):
    """J or Jᵀ. It knows its transpose, so that JᵀJ and JJᵀ are known to be symmetric."""

    _transpose: "_Jacobian"
    _transpose_times_self: Operator

    @property
    def T(self) -> LinearOperator:
        return self._transpose

    def __matmul__(self, other: Any) -> Any:
        if other is self._transpose:
            return self._transpose._transpose_times_self
        return super().__matmul__(other)


def jacobian(
    forward_fn: Callable[..., PyTree],
    params: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> LinearOperator:
    """Return J, the Jacobian of the outputs with respect to the parameters.

    `J @ v` costs a tangent pass and is shaped as the outputs, with None for integer leaves.
    `J.T @ u` costs a cotangent pass. `J.T @ J`, and the neural tangent kernel `J @ J.T`, are
    symmetric `Operator`s, with no division by the number of examples. However the batch is split,
    a vector in output space covers all of it, on every device. The options are those of
    `gauss_newton`, but `batch` cannot be a `Dataset`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> J = curvature.jacobian(lambda p: jnp.stack([p[0] * p[1], p[1]]), jnp.array([2.0, 3.0]))
        >>> print(J.to_dense())
        [[3. 2.]
         [0. 1.]]
        >>> print((J @ J.T).to_dense())
        [[13.  2.]
         [ 2.  1.]]
    """
    _refuse_dataset(batch)
    problem = Problem(
        forward_fn,
        half_square,
        params,
        batch=batch,
        context=context,
        reduction="sum",
        microbatch_size=microbatch_size,
        axis_name=axis_name,
    )
    normal = GaussNewtonOperator(problem)
    expansion = normal._expansion()
    space = OutputVectors(expansion)

    def push(vector: PyTree) -> PyTree:
        vector = problem.split.varying(trees.to_real(vector))
        return with_fast_convolutions(lambda: space.join(lambda piece: piece.push(vector)))

    def pull(vector: PyTree) -> PyTree:
        def total() -> PyTree:
            return expansion.sum(lambda piece: piece.pull(space.rows(vector, piece)))

        return trees.from_real(with_fast_convolutions(total), problem.like)

    forward = _Jacobian(push, pull, like=problem.like, result_like=space.like)
    backward = _Jacobian(pull, push, like=space.like, result_like=problem.like)
    forward._transpose, backward._transpose = backward, forward
    forward._transpose_times_self = normal
    backward._transpose_times_self = Operator(lambda u: push(pull(u)), like=space.like)
    return forward


def output_hessian(
    forward_fn: Callable[..., PyTree],
    loss_fn: Callable[..., Any],
    params: PyTree,
    *,
    has_aux: bool = False,
    batch: PyTree = None,
    context: Any = None,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Operator:
    """Return H, the Hessian of the whole loss with respect to the outputs.

    With J from `jacobian`, `J.T @ H @ J` is the Gauss-Newton matrix, and `H @ J @ J.T` has the
    same nonzero eigenvalues in output space. A product does not run the model, except with
    `microbatch_size`. The options and limits are those of `jacobian`.
    """
    _refuse_dataset(batch)
    problem = Problem(
        forward_fn,
        anchored(without_aux(loss_fn) if has_aux else loss_fn, context),
        params,
        batch=batch,
        context=context,
        reduction=reduction,
        microbatch_size=microbatch_size,
        axis_name=axis_name,
    )
    expansion = Expansion(problem)
    space = OutputVectors(expansion)

    def matvec(vector: PyTree) -> PyTree:
        total = space.join(expansion.weighed(lambda piece: space.rows(vector, piece)))
        return trees.scale(1 / expansion.weight, total)

    return Operator(matvec, like=space.like)


def half_square(outputs: PyTree, anchor: PyTree, part: Part) -> jax.Array:
    floats = trees.to_real([leaf for leaf in jax.tree.leaves(outputs) if is_inexact(leaf)])
    return sum((jnp.sum(leaf**2) / 2 for leaf in floats), jnp.zeros((), floats[0].dtype))


def _refuse_dataset(batch: PyTree) -> None:
    if isinstance(batch, Dataset):
        raise TypeError(
            "A vector in output space holds the outputs of all examples, so batch cannot be a "
            "Dataset. Pass one batch, with microbatch_size if it is large."
        )
