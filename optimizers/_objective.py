"""From the user's functions and batches to a local model."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import trees
from curvature._core.expansion import Expansion
from curvature._core.problem import Problem, anchored
from curvature._core.split import example_counts
from curvature._core.trees import PyTree
from curvature._core.validation import checked_like
from optimizers._curvatures import Curvature, Function, GaussNewton, Hessian
from optimizers._model import LocalModel, length
from optimizers._state import LastStep


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """What the optimizer minimizes, and the matrix that it takes for its curvature."""

    forward_fn: Function
    loss_fn: Function
    curvature: Curvature
    weight_decay: Any
    weight_decay_mask: PyTree
    split_options: dict[str, Any]

    def local_model(
        self,
        params: PyTree,
        grads: PyTree,
        last: LastStep,
        key: Array,
        *,
        batch: PyTree,
        context: Any,
        curvature_batch: PyTree,
        value_fn: Function | None,
    ) -> LocalModel:
        """Return the undamped model about `params`."""
        working = trees.to_real(params)
        options = {**self.split_options, "context": context}
        forward_fn = _on_working_form(self.forward_fn, params)
        matrix_batch = batch if curvature_batch is None else curvature_batch
        operator = self.curvature.operator(
            forward_fn,
            self._loss_for_curvature(batch, curvature_batch),
            working,
            key,
            batch=matrix_batch,
            **options,
        )
        expansion = None
        if value_fn is not None:
            judged = _on_working_form(value_fn, params)
            problem = Problem(
                judged, lambda value, *_: value, working, axis_name=options["axis_name"]
            )
        elif isinstance(self.curvature, GaussNewton) and curvature_batch is None:
            expansion = operator._expansion()
            problem = expansion.problem
        else:
            if batch is None and curvature_batch is not None:
                raise ValueError("curvature_batch needs batch or value_fn, to judge the step on.")
            loss = anchored(self.loss_fn, context)
            problem = Problem(forward_fn, loss, working, batch=batch, **options)

        if jax.tree.leaves(grads):
            gradient = trees.to_real(checked_like("grads", grads, params))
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
            return trees.dot(gradient, trees.subtract(trees.subtract(after(step), working), step))

        model = LocalModel(
            params=working,
            value=value,
            gradient=gradient,
            operator=operator,
            damping=jnp.zeros((), dtype),
            inverse=None,
            value_at=lambda step: problem.value(after(step)).astype(dtype),
            _loss=value,
            _loss_gradient_norm=length(gradient),
            _last=last,
            _rounding_cost=rounding_cost,
        )
        decay = self._decay_per_leaf(params)
        if isinstance(self.weight_decay, int | float) and self.weight_decay == 0:
            return model

        def penalty(point: PyTree) -> Array:
            return trees.dot(point, jax.tree.map(trees.scale, decay, point)) / 2

        return dataclasses.replace(
            model,
            value=value + penalty(working),
            gradient=trees.add(gradient, jax.tree.map(trees.scale, decay, working)),
            operator=operator._shifted(decay),
            value_at=lambda step: model.value_at(step) + penalty(after(step)),
        )

    def _loss_for_curvature(self, batch: PyTree, curvature_batch: PyTree) -> Function:
        """Return the loss, scaled so that its sum on `curvature_batch` stands for `batch`."""
        sizes = [max(example_counts(b).values(), default=0) for b in (batch, curvature_batch)]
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

    def _decay_per_leaf(self, params: PyTree) -> PyTree:
        mask = True if self.weight_decay_mask is None else self.weight_decay_mask
        # An Equinox module of booleans is callable, but it is a mask already.
        if callable(mask) and jax.tree_util.all_leaves([mask]):
            mask = mask(params)
        try:
            flags = jax.tree.broadcast(mask, params)
        except ValueError as error:
            raise ValueError(
                "weight_decay_mask does not match params. Pass a pytree of booleans with the "
                "structure of params (or a prefix of it), or a function that returns one."
            ) from error
        if any(jnp.ndim(flag) for flag in jax.tree.leaves(flags)):
            raise ValueError("weight_decay_mask holds an array. Give one boolean for each leaf.")
        decay = jnp.asarray(self.weight_decay, trees.scalar_dtype(params))
        return jax.tree.map(lambda flag: jnp.where(flag, decay, 0), flags)


def as_update(step: PyTree, params: PyTree) -> PyTree:
    """Return a step in working form in the dtypes of the parameters."""
    return trees.cast_like(trees.from_real(step, params), params)


def _on_working_form(fn: Function, params: PyTree) -> Function:
    def converted(working: PyTree, *args: Any, **kwargs: Any) -> Any:
        return fn(as_update(working, params), *args, **kwargs)

    # Errors about a missing batch are worked out from the signature.
    return functools.update_wrapper(converted, fn, assigned=(), updated=())
