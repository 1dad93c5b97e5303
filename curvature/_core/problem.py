"""A model, a loss and a batch, as every product and the optimizer see them."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import joining, trees
from curvature._core.division import Reduction, adds_up, divide, has_own_rows, reduction_of
from curvature._core.split import AxisName, Part, Split, example_counts
from curvature._core.tracing import depends_on
from curvature._core.trees import PyTree
from curvature._core.validation import checked_params, is_array, is_inexact

Outputs = list[Array]
"""The differentiable leaves of what the model returned, in working form."""
Rebuild = Callable[[Outputs], PyTree]
AnchoredLoss = Callable[[PyTree, PyTree, Part], Any]
"""(outputs, anchor, part) ↦ loss. The anchor is the outputs at the point of linearization, held
fixed; with it, a Fisher matrix is the Gauss-Newton matrix of a divergence from the anchor."""


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction is {reduction!r}. Pass "mean" or "sum", as the loss does.')


def call_loss(loss_fn: Callable[..., Any], outputs: PyTree, batch: PyTree, context: Any) -> Any:
    """Call a user's function of the outputs with the batch and context that it takes."""
    arguments = (outputs,) if batch is None else (outputs, batch)
    if context is not None and "context" in inspect.signature(loss_fn).parameters:
        return loss_fn(*arguments, context=context)
    return loss_fn(*arguments)


def without_aux(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return the loss of a function that returns (loss, aux), under the same signature."""

    def loss_alone(*args: Any, **kwargs: Any) -> Any:
        result = loss_fn(*args, **kwargs)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"has_aux is set, but loss_fn returned {type(result).__name__}, not a pair. Return "
                "(loss, aux), or leave has_aux out."
            )
        return result[0]

    return functools.update_wrapper(loss_alone, loss_fn, assigned=(), updated=())


def anchored(loss_fn: Callable[..., Any], context: Any) -> AnchoredLoss:
    """Adapt an ordinary loss, which has no use for the anchor."""
    return lambda outputs, anchor, part: call_loss(loss_fn, outputs, part.batch, context)


class Problem:
    """The objective Σ total / Σ weight, both summed over the parts of a batch.

    Its methods take parameters in working form (`trees.to_real`), so that what is built on them
    meets neither complex numbers nor half precision.

    Attributes:
        joined_axes: None if the parts' losses add up. Otherwise the loss must be given the whole
            batch, and these are the examples' axes in the outputs, those of integers last.
    """

    def __init__(
        self,
        forward_fn: Callable[..., PyTree],
        loss: AnchoredLoss,
        params: PyTree,
        *,
        batch: PyTree = None,
        context: Any = None,
        reduction: Reduction = "mean",
        microbatch_size: int | None = None,
        axis_name: AxisName = None,
        is_streamed: bool = False,
    ) -> None:
        check_reduction(reduction)
        self.like = checked_params(params)
        self.params = trees.to_real(self.like)
        self.split = Split(batch, microbatch_size, axis_name)
        self._forward_fn = forward_fn
        self._loss = loss
        self._keywords = {} if context is None else {"context": context}
        self._reduction = reduction
        self._is_weight_checked = False
        if batch is None:
            _check_needs_no_batch(forward_fn, self._keywords)
        self._actual_reduction, self.joined_axes = divide(
            self._arrays_on, self._loss_on, self.split, reduction, is_streamed
        )

    def forward(self, params: PyTree, batch: PyTree) -> tuple[Outputs, Rebuild]:
        """Run the model. The second result restores the pytree that `forward_fn` returned."""
        params = trees.cast_like(trees.from_real(params, self.like), self.like)
        arguments = (params,) if batch is None else (params, batch)
        # Stateful containers, such as Equinox's State, change when used. Each call gets its own.
        keywords = jax.tree.map(lambda leaf: leaf, self._keywords)
        leaves, structure = jax.tree.flatten(self._forward_fn(*arguments, **keywords))
        inexact = [leaf for leaf in leaves if is_inexact(leaf)]
        if not trees.size(inexact):
            raise ValueError(
                "forward_fn returned no floating-point values. Return the model's outputs, and "
                "skip empty batches."
            )
        # A Partial is a pytree, so the integer leaves can leave `jax.vjp` as its aux.
        is_output = [is_inexact(leaf) for leaf in leaves]
        dtypes = [jnp.result_type(leaf) for leaf in inexact]

        def rebuild(constants: list[Any], outputs: Outputs) -> PyTree:
            joined, rest = iter(trees.from_real(outputs, dtypes)), iter(constants)
            merged = [next(joined if flag else rest) for flag in is_output]
            return jax.tree.unflatten(structure, merged)

        constants = [leaf for leaf in leaves if not is_inexact(leaf)]
        outputs = self.split.varying(trees.to_real(inexact))
        return outputs, jax.tree_util.Partial(rebuild, constants)

    def loss(self, outputs: PyTree, anchor: PyTree, part: Part) -> tuple[Array, Array]:
        """Return a part's (total, weight). The weights of a summed loss add up to one."""
        total, weight = checked_loss(self._loss(outputs, anchor, part))
        total = trees.widen(total)
        if weight is not None and not self._is_weight_checked:
            self._is_weight_checked = True
            self._warn_if_weight_is_aux(outputs, part)
        if weight is None and self._actual_reduction != self._reduction:
            fraction = _count(part.batch) / (_count(self.split.batch) * self.split.devices)
            total *= fraction if self._reduction == "sum" else 1 / fraction
        if weight is None and self._reduction == "sum":
            # Equal shares would add up to one only within rounding.
            weight = jnp.asarray(part.is_first)
        elif weight is None:
            count = _count(outputs if part.batch is None else part.batch)
            total, weight = count * total, jnp.asarray(count)
        self.split.check_covers(total, self.params)
        return self.split.varying((total, weight.astype(total.dtype)))

    def value(self, params: PyTree) -> Array:
        """Return the loss on the whole batch, by a forward pass alone."""
        total, weight = self.total_and_weight(params)
        return total / weight

    def total_and_weight(self, params: PyTree) -> tuple[Array, Array]:
        """Return the numerator and the denominator of `value`."""
        if self.joined_axes is not None:
            outputs, rebuild = self.joined_outputs(params)
            whole = joining.whole_batch(self.split)
            return self.of_first_device(self.loss(rebuild(outputs), rebuild(outputs), whole))

        def evaluate(part: Part) -> tuple[Array, Array]:
            outputs, rebuild = self.forward(self.split.varying(params), part.batch)
            return self.loss(rebuild(outputs), rebuild(outputs), part)

        return self.split.sum(evaluate)

    def joined_outputs(self, params: PyTree) -> tuple[Outputs, Rebuild]:
        """Like `forward` on the whole batch, but the model sees one part at a time."""
        assert self.joined_axes is not None
        results = []

        def arrays_of(part: Part) -> list[Array]:
            results.append(self.forward(self.split.varying(params), part.batch))
            return _arrays(results[-1])

        arrays = iter(joining.joined(self.split, self.joined_axes, arrays_of))
        return jax.tree.map(lambda leaf: next(arrays) if is_array(leaf) else leaf, results[-1])

    def of_first_device(self, tree: PyTree) -> PyTree:
        """Return what all devices have computed alike, typed as replicated."""
        is_first = self.split.whole().is_first
        return self.split.sum_over_devices(jax.tree.map(lambda x: jnp.where(is_first, x, 0), tree))

    def output_shapes(self) -> Outputs:
        """Return the shapes of this device's outputs."""
        params = self.split.varying(self.params)
        return jax.eval_shape(lambda: self.forward(params, self.split.batch)[0])

    def has_own_rows(self) -> bool:
        """Tell whether the model can be run on an example alone, for its row of each output."""
        return has_own_rows(self._arrays_on, self.split)

    def _arrays_on(self, batch: PyTree) -> list[Array]:
        return _arrays(self.forward(self._any_params(), batch))

    def seen_reduction(self) -> Reduction:
        """Tell a mean from a sum, also where the batch is whole."""
        return reduction_of(self._loss_on, self.split, self._reduction)

    def adds_up(self) -> bool:
        """Tell whether the loss is seen to be the declared mean or sum of the examples' own."""
        return adds_up(self._loss_on, self.split, self._reduction)

    def _loss_on(self, batch: PyTree) -> list[Array]:
        outputs, rebuild = self.forward(self._any_params(), batch)
        part = Part(batch, _count(batch), 0)
        return jax.tree.leaves(checked_loss(self._loss(rebuild(outputs), rebuild(outputs), part)))

    def _any_params(self) -> PyTree:
        # A scalar that starts at zero would be taken for a constant that cancels its terms.
        return self.split.varying(jax.tree.map(lambda x: x if x.ndim else x + 1, self.params))

    def _warn_if_weight_is_aux(self, outputs: PyTree, part: Part) -> None:
        def from_outputs(outputs: PyTree) -> Array:
            return self._loss(outputs, outputs, part)[1]

        def from_params(params: PyTree) -> Array:
            outputs, rebuild = self.forward(self.split.varying(params), part.batch)
            return from_outputs(rebuild(outputs))

        # The model is traced only on suspicion: it may just hand on a mask of the batch.
        if depends_on(from_outputs, outputs) and depends_on(from_params, self.params) is not False:
            warnings.warn(
                "loss_fn returned a pair, which is read as (total, weight), so the objective is "
                "the first value divided by the second. But the second depends on the model's "
                "outputs. If it is a metric, such as the accuracy, pass has_aux=True.",
                stacklevel=2,
            )


def _count(tree: PyTree) -> int:
    return max(example_counts(tree).values(), default=1)


def _arrays(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_array(leaf)]


def _check_needs_no_batch(forward_fn: Callable[..., PyTree], keywords: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(forward_fn)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(None, **keywords)
    except TypeError as error:
        raise TypeError(
            f"forward_fn cannot be called with params alone ({error}). Pass batch=, and context= "
            "if it takes one. Flax's TrainState.apply_gradients forwards neither: call tx.update "
            "yourself."
        ) from error


def checked_loss(result: Any) -> tuple[Array, Array | None]:
    """Return what a loss returned as (total, weight), or as (loss, None) if it is one scalar."""
    if isinstance(result, tuple | list) and len(result) == 2:
        return _checked_scalar(result[0], "a total of "), _checked_scalar(result[1], "a weight of ")
    return _checked_scalar(result, ""), None


def _checked_scalar(value: Any, role: str) -> Array:
    if not jax.tree_util.all_leaves([value]):
        raise TypeError(
            f"loss_fn returned {role}{type(value).__name__}, not a scalar. Return the loss alone, "
            "or the pair (total, weight). For (loss, aux), pass has_aux=True."
        )
    if jnp.ndim(value) != 0:
        raise ValueError(
            f"loss_fn returned {role}shape {jnp.shape(value)}, not a scalar. Average over the "
            "batch first." + (" For (loss, aux), pass has_aux=True." if role else "")
        )
    if trees.is_complex(value):
        raise TypeError(
            "loss_fn returned a complex number. Return a real one, such as z.real**2 + z.imag**2."
        )
    return jnp.asarray(value)
