"""From the user's functions and batches to a local model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature import Operator
from curvature.extend import (
    ExpandedPart,
    Expansion,
    Outputs,
    Part,
    Problem,
    PyTree,
    Shapes,
    anchored,
    example_counts,
    expansion_of,
    held_jacobian,
    interleaved_slice,
    reading,
    shapes_of,
    shifted_by_leaf,
    trees,
    validation,
)
from optimizers._curvatures import Curvature, Function, GaussNewton, Hessian
from optimizers._hyperparameters import decay_per_leaf, decays
from optimizers._model import LocalModel, after_change, as_update, length

# How many rounding units the objective and the parameters are each allowed.
_ROUNDING_UNITS = 8
_OWN_KEYWORDS = "batch", "context", "curvature_batch"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """What the optimizer minimizes, and the matrix that it takes for its curvature.

    The fields from `decay` on come from one call of `update`.
    """

    forward_fn: Function
    loss_fn: Function
    curvature: Curvature
    weight_decay: Any
    weight_decay_mask: PyTree
    split_options: dict[str, Any]
    decay: PyTree = None
    grads: PyTree = None
    batch: PyTree = None
    context: Any = None
    curvature_batch: PyTree = None
    value_fn: Function | None = None
    # Of the curvature's batch, if it is at hand.
    jacobian: Array | None = None

    def called_with(self, params: PyTree, grads: PyTree, keywords: dict[str, Any]) -> Self:
        decay, value_fn = (
            decay_per_leaf(self.weight_decay, self.weight_decay_mask, params),
            keywords.get("value_fn"),
        )
        return dataclasses.replace(
            self,
            decay=decay if decays(self.weight_decay) else None,
            grads=validation.checked_like("grads", grads, params)
            if jax.tree.leaves(grads)
            else None,
            value_fn=value_fn and _with_keywords(value_fn, keywords),
            batch=keywords.get("batch"),
            context=keywords.get("context"),
            curvature_batch=keywords.get("curvature_batch"),
        )

    def composed(self, change: Callable[[PyTree], PyTree]) -> Self:
        """Return the objective whose functions see `change(params)`."""
        value_fn = self.value_fn and after_change(self.value_fn, change)
        return dataclasses.replace(
            self, forward_fn=after_change(self.forward_fn, change), value_fn=value_fn
        )

    @property
    def is_plain_mean(self) -> bool:
        """Whether some examples of the batch can stand for all."""
        are_own = self.grads is None and self.value_fn is None and self.curvature_batch is None
        return are_own and self.split_options["reduction"] == "mean"

    def flat_decay(self, working: PyTree) -> Array | None:
        if self.decay is None:
            return None
        return trees.flatten(jax.tree.map(jnp.full_like, working, self.decay))

    def problem(self, params: PyTree) -> Problem:
        loss = anchored(self.loss_fn, self.context)
        return Problem(
            self.forward_fn,
            loss,
            params,
            batch=self.batch,
            context=self.context,
            **self.split_options,
        )

    def shapes(self, params: PyTree) -> Shapes:
        """Return those of the curvature."""
        batch = self.batch if self.curvature_batch is None else self.curvature_batch
        return shapes_of(dataclasses.replace(self, batch=batch).problem(params))

    def can_slice(self, count: int, params: PyTree) -> bool:
        """Tell whether slices estimate the gradient. One that is given may be of anything."""
        sizes = set(example_counts(self.batch).values())
        is_own = self.grads is None and self.value_fn is None
        is_even = len(sizes) == 1 and min(sizes) >= count
        if not (is_own and is_even and self.problem(params).adds_up()):
            return False
        try:
            jax.eval_shape(lambda: self.gradient_on_slice(count, params, jnp.int32(0)))
        except Exception:
            # The model and the loss are the user's, and may refuse another size in any way.
            return False
        return True

    def gradient_on_slice(self, count: int, params: PyTree, index: Array) -> PyTree:
        """Return an estimate of the objective's gradient, from one of so many slices."""
        part = dataclasses.replace(self, batch=interleaved_slice(self.batch, index, count))
        sliced, whole = Expansion(part.problem(params)), self.problem(params)
        # Divided by its own weight, a slice of light examples would count for too much.
        share = sliced.split.size / whole.split.size * whole.total_and_weight(whole.params)[1]
        return self._decayed(sliced.scaled(sliced.weight / share).value_and_gradient()[1], params)

    def _decayed(self, gradient: PyTree, params: PyTree) -> PyTree:
        if self.decay is None:
            return gradient
        return trees.add(gradient, jax.tree.map(trees.scale, self.decay, trees.to_real(params)))

    def local_model(self, params: PyTree, key: Array, solver: object = None) -> LocalModel:
        """Return the undamped model about `params`. It reads J, if the solver forms that."""
        batch, curvature_batch, working = self.batch, self.curvature_batch, trees.to_real(params)
        real = self.composed(lambda working: as_update(working, params))
        linearized = functools.partial(
            self.curvature.operator,
            real.forward_fn,
            self._loss_for(curvature_batch),
            working,
            key,
            batch=batch if curvature_batch is None else curvature_batch,
            context=self.context,
            **self.split_options,
        )
        operator, expansion = linearized(), None
        jacobian = held_jacobian(operator, solver) if self.jacobian is None else self.jacobian
        operator = operator if jacobian is None else reading(operator, jacobian)
        if real.value_fn is not None:
            axis_name = self.split_options["axis_name"]
            problem = Problem(real.value_fn, lambda value, *_: value, working, axis_name=axis_name)
        elif isinstance(self.curvature, GaussNewton) and curvature_batch is None:
            expansion = expansion_of(operator)
            problem = expansion.problem
        else:
            if batch is None and curvature_batch is not None:
                raise ValueError("curvature_batch needs batch or value_fn, to judge the step on.")
            problem = real.problem(working)

        if self.grads is not None:
            gradient = trees.to_real(self.grads)
            value = problem.value(working) if expansion is None else expansion.value
        else:
            value, gradient = (expansion or Expansion(problem)).value_and_gradient()

        dtype = trees.scalar_dtype(working)
        value = value.astype(dtype)

        def after(step: PyTree) -> PyTree:
            # The point is rounded as optax.apply_updates will round it.
            return trees.to_real(trees.add(params, as_update(step, params)))

        def rounding_cost(step: PyTree) -> Array:
            if all(leaf.dtype == trees.widened_dtype(leaf) for leaf in jax.tree.leaves(params)):
                return jnp.zeros((), dtype)
            lost = trees.subtract(trees.subtract(after(step), working), step)
            return trees.dot(loss_gradient, lost)

        def penalty(point: PyTree) -> Array | int:
            return (
                0
                if decay is None
                else trees.dot(point, jax.tree.map(trees.scale, decay, point)) / 2
            )

        def value_at(step: PyTree) -> Array:
            return problem.value(after(step)).astype(dtype) + penalty(after(step))

        def arrive(step: PyTree) -> tuple[Array, Callable[[ExpandedPart], Outputs]]:
            own, point = expansion_of(operator).problem, after(step)
            if own is not problem or own.split.is_divided:
                moved = own.split.varying(point)
                return value_at(step), lambda piece: _change(
                    own.forward(moved, piece.part.batch)[0], piece
                )
            # XLA would move what depends on the batch alone out of the search's loops, and then no
            # longer see that derivatives of a model repeat its forward pass.
            batch = jax.tree.map(
                lambda x: lax.optimization_barrier(x) if isinstance(x, Array) else x,
                own.split.batch,
            )
            outputs, rebuild = own.forward(own.split.varying(point), batch)
            total, weight = own.split.sum(
                lambda part: own.loss(rebuild(outputs), rebuild(outputs), part)
            )
            return (total / weight).astype(dtype) + penalty(point), functools.partial(
                _change, outputs
            )

        loss, loss_gradient, decay = value, gradient, self.decay
        value, gradient = value + penalty(working), self._decayed(gradient, params)

        def with_decay(operator: Operator) -> Operator:
            return operator if decay is None else shifted_by_leaf(operator, decay)

        at_stake = jnp.abs(value) + length(jax.tree.map(jnp.multiply, gradient, working))
        return LocalModel(
            params=working,
            value=value,
            gradient=gradient,
            operator=with_decay(operator),
            _operator_anew=lambda: with_decay(linearized()),
            damping=jnp.zeros((), dtype),
            inverse=None,
            value_at=value_at,
            _like=params,
            _loss=loss,
            _loss_gradient_norm=length(loss_gradient),
            _rounding=_ROUNDING_UNITS * trees.epsilon(working) * at_stake,
            _rounding_cost=rounding_cost,
            _arrive=arrive,
            _checksum=lambda: problem.split.sum(_checksum),
        )

    def _loss_for(self, other: PyTree) -> Function:
        """Return the loss, scaled so that its sum on another batch stands for this one."""
        sizes = [max(example_counts(b).values(), default=0) for b in (self.batch, other)]
        if self.split_options["reduction"] != "sum" or 0 in sizes or sizes[0] == sizes[1]:
            return self.loss_fn
        if not isinstance(self.curvature, GaussNewton | Hessian):
            raise ValueError(
                'With reduction="sum", this curvature on a curvature_batch has another scale than '
                "the gradient. Make the loss a mean over examples."
            )

        def scaled(*args: Any, **kwargs: Any) -> Any:
            loss = self.loss_fn(*args, **kwargs)
            return loss if isinstance(loss, tuple | list) else sizes[0] / sizes[1] * loss

        return functools.update_wrapper(scaled, self.loss_fn, assigned=(), updated=())


def _change(outputs: Outputs, piece: ExpandedPart) -> Outputs:
    # A logit masked with −∞ has not moved, although the difference is NaN.
    return jax.tree.map(
        lambda new, old: jnp.where(new == old, 0, new - old), outputs, piece.outputs
    )


def _with_keywords(value_fn: Function, keywords: dict[str, Any]) -> Function:
    """Pass on the keywords of `update` that `value_fn` names, as optax's line searches do."""
    _, *named = inspect.signature(value_fn).parameters.values()
    # A default for `batch` is how one binds another batch than the curvature's.
    wanted = (p.name for p in named if p.name not in _OWN_KEYWORDS or p.default is p.empty)
    return functools.partial(value_fn, **{n: keywords[n] for n in wanted if n in keywords})


def _checksum(part: Part) -> Array:
    """Return the sum of the bits of a batch's numbers, which their order does not change."""
    leaves = [leaf for leaf in jax.tree.leaves(part.batch) if validation.is_array(leaf)]
    numbers = [x for x in leaves if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool]
    # Without the barrier, XLA would slowly sum a batch that is a constant while it compiles.
    real = (jnp.real(x).astype(jnp.float32) for x in lax.optimization_barrier(numbers))
    bits = (lax.bitcast_convert_type(x, jnp.int32).sum(dtype=jnp.int32) for x in real)
    return sum(bits, jnp.int32(0))
