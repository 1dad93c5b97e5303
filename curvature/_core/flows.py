"""What is known of a value's dependence on the examples, and how each operation passes that on."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Kind(enum.IntEnum):
    SHARED = 0
    """It reads no example."""
    ROWS = 1
    """Each slice along one axis reads one example."""
    POOLED = 2
    """A sum over the examples."""
    PLACE = 3
    """Each example's own index, as in `logits[arange(n), labels]`."""
    VOUCHED = 4
    """The caller has seen to it, with a collective or with `ghost_batches`."""
    MIXED = 5


STATISTIC = "computes with a statistic of the batch, such as batch norm's mean or a mask's sum"
INDEXING = "indexes, slices or reorders along the axis of the examples, as a graph's edges do"
PAIRS = "computes something for each pair of examples"
POSITION = "depends on an example's place in the batch"
COUNT = "has terms that grow differently with the number of examples"


class Flow(NamedTuple):
    """What is known of a value.

    Attributes:
        power: On k copies of a batch its entries are k^power times as large. None for zero.
        cause: Why it is `MIXED`.
        column: Where a `PLACE` lies along the last axis of an array of indices.
        is_interleaved: Whether an example's rows may lie apart, as in a flat time-major sequence.
        square: The sum of which it is the root, since `norm(x) ** 2` is a sum again.
    """

    kind: Kind
    power: float | None = 0
    cause: str = ""
    column: int = 0
    is_interleaved: bool = False
    square: "Flow | None" = None


ZERO = Flow(Kind.SHARED, None)
SLICES = {"slice", "dynamic_slice", "split"}
_COPIES = {
    "broadcast_in_dim", "convert_element_type", "copy", "copy_p", "device_put", "name", "pvary",
    "reshape", "reshard", "sharding_constraint", "squeeze", "stop_gradient", "mesh_cast",
}  # fmt: skip
_LINEAR = _COPIES | SLICES | {
    "add", "add_any", "complex", "concatenate", "conj", "cumsum", "dynamic_update_slice", "gather",
    "imag", "neg", "optimization_barrier", "pad", "psum", "psum_invariant", "real", "reduce_sum",
    "rev", "scatter", "scatter-add", "select_n", "stack", "sub", "tile", "transpose", "unstack",
}  # fmt: skip
_PRODUCTS = {"mul", "dot_general", "div"}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
_ON_MATRICES = {"geqrf", "householder_product", "lu", "qr", "svd"}


def computed(
    eqn: Any, flows: list[Flow], operand_axes: list[list[int]], axes: list[int], shape: Any
) -> Flow:
    """Follow an operation that moves nothing from one example's place to another's."""
    name = eqn.primitive.name
    kinds = [flow.kind for flow in flows]
    if Kind.PLACE in kinds:
        return mixed(POSITION)
    if len(axes) > 1:
        return mixed(PAIRS)
    is_summed = any(operand_axes) and not axes
    if is_summed and name not in ("reduce_sum", "dot_general"):
        return mixed(STATISTIC if name.startswith(("reduce", "arg")) else INDEXING)
    if Kind.POOLED in kinds:
        is_scaled = name in _PRODUCTS and kinds.count(Kind.POOLED) == 1
        is_scaled &= name != "div" or kinds[0] == Kind.POOLED
        if axes or not (name in _LINEAR or is_scaled):
            return mixed(STATISTIC)

    powers = [flow.power for flow in flows]
    power: float | None = 0
    if name in _PRODUCTS:
        left, right = powers
        is_zero = left is None or (right is None and name != "div")
        power = None if is_zero else (left or 0) + (right or 0) * (-1 if name == "div" else 1)
    elif (exponent := exponent_of(eqn)) is not None:
        power = (powers[0] or 0) * exponent
    elif name in _LINEAR:
        terms = merged(_terms(name, flows))
        if terms.kind == Kind.MIXED:
            return terms
        power = terms.power
    elif any(powers):
        return mixed(COUNT)

    kind = max(kinds, default=Kind.SHARED)
    if is_summed:
        kind = Kind.POOLED if kind == Kind.ROWS else kind
        return Flow(kind, None if power is None else power + 1)
    is_interleaved = any(flow.is_interleaved for flow in flows)
    if axes and name == "reshape":
        before = shape_of(eqn.invars[0])[: operand_axes[0][0]]
        is_interleaved |= math.prod(before) != math.prod(shape[: axes[0]])
    is_interleaved |= name == "concatenate" and eqn.params["dimension"] in axes
    is_interleaved |= name == "tile"
    return Flow(kind, power, is_interleaved=is_interleaved)


def exponent_of(eqn: Any) -> float | None:
    name = eqn.primitive.name
    return eqn.params["y"] if name == "integer_pow" else _EXPONENTS.get(name)


def _terms(name: str, flows: list[Flow]) -> list[Flow]:
    """Return the operands of a linear operation that are neither indices nor conditions."""
    if name == "select_n":
        return flows[1:]
    if name.startswith("scatter"):
        return [flows[0], flows[2]]
    return flows[: {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}.get(name)]


def as_place(eqn: Any, flows: list[Flow], axes: list[int]) -> Flow | None:
    """Follow `arange(n)` through what NumPy's indexing does to it."""
    name, is_place = eqn.primitive.name, [flow.kind == Kind.PLACE for flow in flows]
    if name == "iota" and eqn.params["dimension"] in axes:
        return Flow(Kind.PLACE)
    if name == "select_n" and flows[0] == ZERO:
        return flows[1]
    if not any(is_place):
        return None
    if name in _COPIES:
        return flows[0]
    if name == "lt" and flows[1] == ZERO:
        return ZERO
    is_joined = name == "concatenate" and eqn.params["dimension"] not in axes
    if is_joined and max(flow.kind for flow in flows) == Kind.PLACE:
        before = eqn.invars[: is_place.index(True)]
        return Flow(Kind.PLACE, column=sum(shape_of(var)[-1] for var in before))
    return None


def along_examples(
    eqn: Any, flows: list[Flow], operand_axes: list[list[int]], axes: list[int]
) -> tuple[list[Flow], str]:
    """Return the operands, with each example's own index as a row, and any cause of mixing."""
    name, params = eqn.primitive.name, eqn.params
    if not eqn.invars:
        return flows, ""
    rank, own = len(shape_of(eqn.invars[0])), operand_axes[0]
    along: Sequence[int] = ()
    if name == "gather" or name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        along = (
            numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        )
        if flows[1].kind == Kind.PLACE and along[flows[1].column] in own:
            return [flows[0], Flow(Kind.ROWS), *flows[2:]], ""
    elif name in SLICES and axes and not own:
        return flows, POSITION
    elif name == "dynamic_update_slice":
        along = [axis for axis in own if axis not in operand_axes[1]]
    elif name == "pad":
        along = [axis for axis, widths in enumerate(params["padding_config"]) if any(widths)]
    elif name.startswith("cum") or name == "sort":
        along = [params["dimension" if name == "sort" else "axis"]]
    elif name == "rev":
        along = params["dimensions"]
    elif name == "fft":
        along = range(rank - len(params["fft_lengths"]), rank)
    elif name in _ON_MATRICES:
        along = rank - 2, rank - 1
    elif name.startswith("reduce_window"):
        along = [axis for axis, size in enumerate(params["window_dimensions"]) if size > 1]
    elif name == "conv_general_dilated":
        numbers, kernel = params["dimension_numbers"], shape_of(eqn.invars[1])
        windows = zip(numbers.lhs_spec[2:], numbers.rhs_spec[2:], strict=True)
        along = [axis for axis, of_kernel in windows if kernel[of_kernel] > 1]
    return flows, INDEXING if set(along) & set(own) else ""


def merged(flows: Sequence[Flow]) -> Flow:
    """Describe a value that is any one of these, or their sum."""
    worst = max(flows, key=lambda flow: flow.kind)
    if len(set(flows)) == 1:
        return worst
    if worst.kind >= Kind.VOUCHED:
        return worst._replace(square=None)
    if worst.kind == Kind.PLACE:
        return mixed(POSITION)
    powers = {flow.power for flow in flows} - {None}
    if len(powers) > 1:
        return mixed(COUNT)
    is_interleaved = any(flow.is_interleaved for flow in flows)
    return Flow(worst.kind, next(iter(powers), None), is_interleaved=is_interleaved)


def mixed(cause: str) -> Flow:
    return Flow(Kind.MIXED, cause=cause)


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())
