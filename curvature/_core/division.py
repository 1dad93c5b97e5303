"""How the parts of a split batch add up to the whole batch's loss, or why they do not."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from curvature._core import coupling
from curvature._core.coupling import Result
from curvature._core.flows import COUNT, INDEXING, POSITION, STATISTIC, Flow, Kind
from curvature._core.split import Split, example_counts, has_examples, zeros_of_type
from curvature._core.tracing import scalars_in
from curvature._core.trees import PyTree

Reduction = Literal["mean", "sum"]
ExampleAxes = list[int | None]
"""For each output, the axis along which the examples lie, or None if they all share it."""

_GHOST = "To take each part as a batch of its own, wrap the function in curvature.ghost_batches."


def ghost_batches(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return a model or a loss that may couple the examples within each part of a split batch.

    Each micro-batch, device or batch of a `Dataset` then counts as a batch of its own, so batch
    norm takes "ghost" statistics. The result depends on the split, and without one is unchanged.
    A wrapped function that returns the loss is taken to be the mean or sum that `reduction` says.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> centred = curvature.ghost_batches(lambda w, x: w * (x - x.mean()))
        >>> x, loss_fn = jnp.array([0.0, 2.0, 10.0, 12.0]), lambda f, x: jnp.mean(f**2) / 2
        >>> print(curvature.gvp(centred, loss_fn, 1.0, 1.0, batch=x, microbatch_size=2))
        1.0
    """

    def in_parts(*args: Any, **kwargs: Any) -> PyTree:
        return coupling.marked(fn(*args, **kwargs), coupling.GHOST)

    return functools.update_wrapper(in_parts, fn, assigned=(), updated=())


class Division(NamedTuple):
    """Either what a scalar loss is of its parts' losses, or how to join the outputs for it."""

    reduction: Reduction
    joined_axes: ExampleAxes | None = None


def divide(
    model: Callable[[PyTree], list[Array]],
    objective: Callable[[PyTree], list[Array]],
    split: Split,
    declared: Reduction,
    is_streamed: bool,
) -> Division:
    """Find the cheapest exact way to evaluate a loss in parts, or raise.

    Args:
        model: batch ↦ the leaves of the outputs.
        objective: batch ↦ [loss] or [total, weight].
        split: The batch, and its parts.
        declared: What the caller said that a scalar loss is.
        is_streamed: Whether the batch is one of a `Dataset`.
    """
    if not _lengths(split) or not (split.is_divided or is_streamed):
        return Division(declared)
    losses = _follow(objective, split)
    reductions = _reductions(losses or [], declared)
    if reductions == ["sum", "sum"] or reductions == [declared]:
        return Division(declared)
    if reductions in (["mean"], ["sum"]):
        if is_streamed:
            raise ValueError(
                f"The loss is a {reductions[0]} over the examples, but reduction is {declared!r}, "
                f"so the batches of a Dataset would not add up. Pass reduction={reductions[0]!r}."
            )
        return Division(reductions[0] or declared)

    outputs = _follow(model, split)
    faults = [cause for result in outputs or () if (cause := _fault(result, split))]
    axes = [next(iter(result.axes), None) for result in outputs or ()]
    can_join = not (faults or is_streamed or set(axes) <= {None})
    if can_join and (losses or _takes_whole_batch(objective, split)):
        return Division(declared, axes)
    if losses is None and not faults:
        warnings.warn(
            "forward_fn or the loss fails on a batch of another size, or runs another program, so "
            "it is not known whether the batch can be split. Each part is taken as a batch of its "
            f"own, and a scalar loss as a {declared}.",
            stacklevel=2,
        )
        return Division(declared)
    cause = faults[0] if losses is None else losses[0].flow.cause or COUNT
    # Nobody cuts a graph into such batches by mistake, so each holds whole graphs.
    holds_graphs = is_streamed and len(_lengths(split)) > 1 and cause == INDEXING
    # A weight is by definition summed over the parts, even one such as max(count, 1).
    if holds_graphs or reductions == ["sum", None]:
        return Division(declared)
    raise ValueError(_refusal(cause, faults, outputs or [], is_streamed))


def adds_up(objective: Callable[[PyTree], list[Array]], split: Split, declared: Reduction) -> bool:
    found = _reductions(_follow(objective, split) or [], declared)
    return found in (["sum", "sum"], [declared])


def reduction_of(
    objective: Callable[[PyTree], list[Array]], split: Split, declared: Reduction
) -> Reduction:
    """Return what a scalar loss is seen to be over the examples, or else what it was declared."""
    scalars = scalars_in(objective, split.batch)
    # A mean that is written as sum / 32 looks like a sum on any other batch.
    if any(_is_multiple(x, count) for x in scalars for count in _lengths(split) - {1}):
        return declared
    found = _reductions((_follow(objective, split) if _lengths(split) else None) or [], declared)
    return (found[0] if len(found) == 1 else None) or declared


def _is_multiple(scalar: float, count: int) -> bool:
    """Tell whether it is a multiple of the count, or one over such a multiple."""
    times = max(abs(scalar), 1 / abs(scalar)) / count if scalar and math.isfinite(scalar) else 0.5
    return math.isclose(times, round(times), rel_tol=1e-6)


def has_own_rows(model: Callable[[PyTree], list[Array]], split: Split) -> bool:
    """Tell whether each example has one row in every output, which reads no other example."""
    outputs = _follow(model, split, is_strict=True) if len(_lengths(split)) == 1 else None
    rows = _least_copies(split) * split.size
    return outputs is not None and all(
        each.axes == [0] and each.shape[0] == rows and not _fault(each, split) for each in outputs
    )


def _follow(
    fn: Callable[[PyTree], list[Array]], split: Split, *, is_strict: bool = False
) -> list[Result] | None:
    least = _least_copies(split)
    return coupling.follow_examples(
        lambda copies: fn(_stand_in(split.batch, least * copies)),
        factor=max(split.devices, 2),
        unit=least * math.gcd(*_lengths(split)),
        synced=() if split.microbatch_size or is_strict else split.axes,
        is_strict=is_strict,
    )


def _lengths(split: Split) -> set[int]:
    return set(example_counts(split.batch).values()) - {0}


def _least_copies(split: Split) -> int:
    # An axis of length 1 is broadcast, which gives another program.
    return 2 if 1 in _lengths(split) else 1


def _refusal(cause: str, faults: list[str], outputs: list[Result], is_streamed: bool) -> str:
    how = "over a Dataset" if is_streamed else "by microbatch_size or axis_name"
    if faults and any(result.axes for result in outputs):
        return (
            f"forward_fn couples the examples: it {faults[0]}. A batch that is split {how} would "
            "give another answer. Leave the batch whole, use running statistics, or stack padded "
            f"graphs on a leading axis. {_GHOST}"
        )
    return (
        f"The loss is no mean or sum of a term for each example: it {cause}. A batch that is split "
        f"{how} would give another answer. Return a masked or weighted mean as the pair (total, "
        f"weight), or leave the batch whole. {_GHOST}"
    )


def _reductions(results: list[Result], declared: Reduction) -> list[Reduction | None]:
    def reduction(flow: Flow) -> Reduction | None:
        if flow.kind == Kind.VOUCHED or (flow.kind <= Kind.POOLED and flow.power is None):
            return "sum" if len(results) > 1 else declared
        if flow.kind > Kind.POOLED or flow.power not in (0, 1):
            return None
        return "sum" if flow.power else "mean"

    return [reduction(result.flow) for result in results]


def _fault(output: Result, split: Split) -> str:
    """Say why the parts of an output, joined, would not be the whole batch's."""
    flow = output.flow
    if flow.kind not in (Kind.SHARED, Kind.ROWS, Kind.VOUCHED):
        return flow.cause or (STATISTIC if flow.kind == Kind.POOLED else POSITION)
    if flow.power:
        return "scales its outputs by the number of examples"
    rows = {output.shape[axis] // _least_copies(split) for axis in output.axes}
    if flow.is_interleaved and not rows <= _lengths(split):
        return "merges the examples' axis with another, so that their rows cannot be told apart"
    return ""


def _takes_whole_batch(objective: Callable[[PyTree], list[Array]], split: Split) -> bool:
    try:
        jax.eval_shape(lambda: objective(_stand_in(split.batch, split.devices)))
    except Exception:
        # A loss may close over one part's labels.
        return False
    return True


def _stand_in(batch: PyTree, copies: int) -> PyTree:
    def longer(leaf: Any) -> Any:
        if not has_examples(leaf):
            return leaf
        shape = (copies * len(leaf), *leaf.shape[1:])
        return coupling.marked(
            zeros_of_type(jax.typeof(leaf).update(shape=shape)), coupling.EXAMPLES
        )

    return jax.tree.map(longer, batch)
