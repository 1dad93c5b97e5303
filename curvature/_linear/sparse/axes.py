"""Which axes a linear operation leaves apart, as a batch axis is left apart by `vmap`."""

import math
from collections.abc import Sequence
from typing import Any

from curvature._linear.sparse.programs import walk

MIXED = -1
_ENTRYWISE = {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type"}
_ENTRYWISE |= {"real", "imag", "complex", "conj", "copy", "device_put"}
_WINDOWS = {"slice", "dynamic_slice", "dynamic_update_slice", "split", "concatenate", "tile"}
SCATTERS = {"scatter", "scatter-add"}
# Each entry of these operations' results is a copy of at most one entry of an operand.
COPIES = _WINDOWS | SCATTERS | {"gather", "pad", "reshape", "rev", "unstack"}


def landings(equation: Any, operand: int, axis: int) -> list[int | None]:
    """Return for each result the axis whose i-th slice reads only the i-th slice along `axis`.

    It is `MIXED` if there is none or the operation is unknown, and None for a result that does not
    read the operand.
    """
    name, params = equation.primitive.name, equation.params
    axes: list[int | None] = [axis if i == operand else None for i in range(len(equation.invars))]
    if name == "cond":
        return _joined([_through(branch, axes[1:]) for branch in params["branches"]])
    if name == "while":
        axes, fixed = axes[params["cond_nconsts"] :], params["body_nconsts"]
        return _through_loop(params["body_jaxpr"], axes[:fixed], axes[fixed:], [])
    if name == "scan":
        return _through_scan(equation, axes)
    return [_landing(equation, operand, axis)] * len(equation.outvars)


def _landing(equation: Any, operand: int, axis: int) -> int:
    name, params = equation.primitive.name, equation.params
    shape, result = equation.invars[operand].aval.shape, equation.outvars[0].aval.shape
    numbers = params.get("dimension_numbers")

    def without(removed: Sequence[int]) -> int:
        return MIXED if axis in removed else axis - sum(other < axis for other in removed)

    def stays_if(condition: bool) -> int:
        return axis if condition else MIXED

    if name in _ENTRYWISE or (name in SCATTERS and operand == 0):
        return axis
    if name in _WINDOWS:
        return stays_if(all(out.aval.shape[axis] == shape[axis] for out in equation.outvars))
    if name in SCATTERS and axis in numbers.update_window_dims:
        hidden = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = [other for other in range(len(result)) if other not in hidden]
        target = windows[numbers.update_window_dims.index(axis)]
        return target if result[target] == shape[axis] else MIXED
    match name:
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis]
        case "transpose":
            return params["permutation"].index(axis)
        case "reshape" if params["dimensions"] is None:
            starts = [(math.prod(result[:i]), length) for i, length in enumerate(result)]
            start = math.prod(shape[:axis]), shape[axis]
            return starts.index(start) if start in starts else MIXED
        case "squeeze" | "reduce_sum" | "unstack":
            return without(params.get("axes", params.get("dimensions", [params.get("axis")])))
        case "stack":
            return axis + (axis >= params["axis"])
        case "pad":
            return stays_if(not any(params["padding_config"][axis]))
        case "rev":
            return stays_if(axis not in params["dimensions"])
        case "cumsum":
            return stays_if(axis != params["axis"])
        case "fft" | "triangular_solve":
            return stays_if(axis < len(shape) - len(params.get("fft_lengths", shape[-2:])))
        case "dot_general":
            summed, batch = numbers[0][operand], list(numbers[1][operand])
            if axis in batch:
                return batch.index(axis)
            before = equation.invars[0].aval.ndim - len(summed) if operand else len(batch)
            return MIXED if axis in summed else before + without([*summed, *batch])
        case "gather" if axis in numbers.operand_batching_dims:
            batch = [other for other in range(len(result)) if other not in numbers.offset_dims]
            pair = numbers.operand_batching_dims.index(axis)
            return batch[numbers.start_indices_batching_dims[pair]]
        case "gather" if params["slice_sizes"][axis] == shape[axis] > 1:
            hidden = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            return numbers.offset_dims[without(hidden)]
    return MIXED


def _joined(options: Sequence[Sequence[int | None]]) -> list[int | None]:
    found = [set(axes) - {None} for axes in zip(*options, strict=True)]
    return [MIXED if len(axes) > 1 else next(iter(axes), None) for axes in found]


def _through(program: Any, axes: Sequence[int | None]) -> list[int | None]:
    def apply(equation: Any, operands: list[int | None]) -> list[int | None]:
        if MIXED in operands:
            return [MIXED] * len(equation.outvars)
        options = [landings(equation, i, a) for i, a in enumerate(operands) if a is not None]
        return _joined([[None] * len(equation.outvars), *options])

    return walk(program, axes, apply, lambda _: None)


def _through_loop(body: Any, fixed: list, carry: list, sliced: list) -> list[int | None]:
    results = _through(body, fixed + carry + sliced)
    grown = _joined([carry, results[: len(carry)]])
    if grown != carry:
        return _through_loop(body, fixed, grown, sliced)
    return carry + results[len(carry) :]


def _through_scan(equation: Any, axes: list[int | None]) -> list[int | None]:
    def count_whole(outside: Any, inside: Any) -> int:
        return sum(x.aval.shape == y.shape for x, y in zip(outside, inside, strict=True))

    # Releases of JAX differ in how they record these numbers.
    body = equation.params["jaxpr"]
    carried = count_whole(equation.outvars, body.out_avals)
    start = count_whole(equation.invars, body.in_avals) - carried
    sliced = [None if axis is None else axis - 1 for axis in axes[start + carried :]]
    results = _through_loop(body, axes[:start], axes[start:][:carried], sliced)
    carry, stacked = results[:carried], results[carried:]
    if MIXED in sliced and all(axis is None for axis in carry):
        # The axis is the one scanned over, and no round passes it on to the next: a `lax.map`.
        return carry + [None if axis is None else 0 for axis in stacked]
    return carry + [axis if axis in (None, MIXED) else axis + 1 for axis in stacked]
