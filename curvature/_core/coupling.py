"""How the results of a function depend on the examples, read from its traces on two batch sizes.

Nothing is compiled or run, so the answer is known under `jit` too. The two programs are walked side
by side. An axis whose length differs holds the examples, and a constant that differs is a power of
their number.
"""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from curvature import _compat
from curvature._core.trees import PyTree
from curvature._core.validation import is_array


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


class Result(NamedTuple):
    flow: Flow
    shape: tuple[int, ...]
    axes: list[int]
    """Those that grow with the batch."""


EXAMPLES, GHOST = "curvature_examples", "curvature_ghost_batches"
_ZERO = Flow(Kind.SHARED, None)
_SLICES = {"slice", "dynamic_slice", "split"}
_COPIES = {
    "broadcast_in_dim", "convert_element_type", "copy", "copy_p", "device_put", "name", "pvary",
    "reshape", "reshard", "sharding_constraint", "squeeze", "stop_gradient", "mesh_cast",
}  # fmt: skip
_COLLECTIVES = {
    "all_gather", "all_gather_invariant", "all_to_all", "pmax", "pmin", "ppermute", "psum",
    "psum_invariant",
}  # fmt: skip
_LINEAR = _COPIES | _SLICES | {
    "add", "add_any", "complex", "concatenate", "conj", "cumsum", "dynamic_update_slice", "gather",
    "imag", "neg", "optimization_barrier", "pad", "psum", "psum_invariant", "real", "reduce_sum",
    "rev", "scatter", "scatter-add", "select_n", "stack", "sub", "tile", "transpose", "unstack",
}  # fmt: skip
_PRODUCTS = {"mul", "dot_general", "div"}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
_ON_MATRICES = {"geqrf", "householder_product", "lu", "qr", "svd"}


def marked(tree: PyTree, mark: str) -> PyTree:
    """Declare that arrays have a row for each example, or else are right as they are."""
    return jax.tree.map(lambda x: checkpoint_name(x, mark) if is_array(x) else x, tree)


def follow_examples(
    fn: Callable[[int], Sequence[Any]],
    factor: int,
    unit: int,
    synced: Sequence[Hashable],
    is_strict: bool,
) -> list[Result] | None:
    """Describe the results of `fn(copies)`, or return None if its program changes with `copies`.

    Args:
        fn: Runs on so many copies of a batch, whose leaves it has `marked` as `EXAMPLES`.
        factor: The copies of the second trace. The first has one.
        unit: What divides the lengths of all leaves of the batch.
        synced: The named axes over which a collective reaches all examples.
        is_strict: Whether ghost statistics and random numbers that go by place count as mixing.
    """
    try:
        one, other = jax.make_jaxpr(lambda: fn(1))(), jax.make_jaxpr(lambda: fn(factor))()
        flows = _Walk(factor, unit, synced, is_strict).program(one, other, [], is_solver=False)
    except Exception:
        # The function is the user's, and may refuse another batch size in any way.
        return None
    pairs = zip(flows, one.jaxpr.outvars, other.jaxpr.outvars, strict=True)
    return [Result(flow, _shape(var), _grown(var, twin)) for flow, var, twin in pairs]


class _Walk(NamedTuple):
    factor: int
    unit: int
    synced: Sequence[Hashable]
    is_strict: bool

    def program(self, one: Any, other: Any, given: list[Flow], is_solver: bool) -> list[Flow]:
        constants = zip(getattr(one, "consts", ()), getattr(other, "consts", ()), strict=True)
        one, other = _opened(one), _opened(other)
        known = dict(zip(one.constvars, (self.constant(*c) for c in constants), strict=True))
        known.update(zip(one.invars, given, strict=True))

        def read(var: Any, twin: Any) -> Flow:
            is_literal = isinstance(var, _compat.Literal)
            return self.constant(var.val, twin.val) if is_literal else known[var]

        for eqn, twin in zip(one.eqns, other.eqns, strict=True):
            if eqn.primitive.name != twin.primitive.name:
                raise ValueError("The programs differ.")
            flows = list(map(read, eqn.invars, twin.invars))
            results = self.call(eqn, twin, flows, is_solver) or [
                self.operation(eqn, twin, flows, index, is_solver)
                for index in range(len(eqn.outvars))
            ]
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, one.outvars, other.outvars))

    def constant(self, value: Any, twin: Any) -> Flow:
        if isinstance(value, jax.core.Tracer) or (value is twin and np.ndim(value)):
            return Flow(Kind.SHARED)
        if jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended):
            return Flow(Kind.SHARED)
        value, twin = np.asarray(value), np.asarray(twin)
        if not (value.any() or twin.any()):
            return _ZERO
        if value.shape == twin.shape and value.tobytes() == twin.tobytes():
            return Flow(Kind.SHARED)
        if value.shape != twin.shape and np.array_equal(twin.ravel(), np.arange(twin.size)):
            return Flow(Kind.PLACE)
        for axis in np.flatnonzero(np.not_equal(value.shape, twin.shape)):
            if not (twin == twin.take([0], axis)).all():
                return _mixed(POSITION)
            value, twin = value.take([0], axis), twin.take([0], axis)
        value, twin = value.astype(complex), twin.astype(complex)
        for power in np.arange(-4, 5) / 2:
            if np.allclose(value * self.factor**power, twin, rtol=1e-6, atol=0):
                return Flow(Kind.SHARED, float(power))
        return _mixed(COUNT)

    def call(self, eqn: Any, twin: Any, flows: list[Flow], is_solver: bool) -> list[Flow] | None:
        """Follow an operation that holds programs. The conditions of loops and branches are not."""
        name, inner, others = eqn.primitive.name, _programs(eqn), _programs(twin)
        if name == "cond":
            pairs = zip(inner, others, strict=True)
            branches = [self.program(*pair, flows[1:], is_solver) for pair in pairs]
            return [_merged(results) for results in zip(*branches, strict=True)]
        if name == "while":
            body = eqn.params["body_jaxpr"], twin.params["body_jaxpr"]
            given, carried = flows[-len(_opened(body[0]).invars) :], len(eqn.outvars)
            return self.loop(*body, given, slice(len(given) - carried, len(given)), True)
        if len(inner) != 1 or len(_opened(inner[0]).invars) != len(flows):
            return None
        if name == "scan":
            return self.scan(eqn, twin, flows, is_solver)
        if name.startswith(("scatter", "reduce")):
            return None
        is_solver |= name.startswith("custom_vjp") and _has_loop(eqn)
        return self.program(inner[0], others[0], flows, is_solver)

    def loop(
        self, one: Any, other: Any, given: list[Flow], carry: slice, is_solver: bool
    ) -> list[Flow]:
        given = list(given)
        while True:
            results = self.program(one, other, given, is_solver)
            merged = list(map(_merged, zip(given[carry], results, strict=False)))
            if merged == given[carry]:
                return merged + results[len(merged) :]
            given[carry] = merged

    def scan(self, eqn: Any, twin: Any, flows: list[Flow], is_solver: bool) -> list[Flow]:
        (one,), (other,) = _programs(eqn), _programs(twin)
        body = _opened(one)
        fixed = sum(_shape(a) == _shape(b) for a, b in zip(eqn.invars, body.invars, strict=True))
        carried = sum(
            _shape(a) == _shape(b) for a, b in zip(eqn.outvars, body.outvars, strict=True)
        )
        if eqn.params["length"] == twin.params["length"]:
            return self.loop(one, other, flows, slice(fixed - carried, fixed), is_solver)
        if carried or any(flow.kind not in (Kind.SHARED, Kind.VOUCHED) for flow in flows[:fixed]):
            return [_mixed(INDEXING)] * len(eqn.outvars)
        # This is a map over the examples, and its body sees one of them.
        alone = [f._replace(kind=Kind.SHARED) if f.kind == Kind.ROWS else f for f in flows]
        results = self.program(one, other, alone, is_solver)
        return [f._replace(kind=Kind.ROWS) if f.kind == Kind.SHARED else f for f in results]

    def operation(
        self, eqn: Any, twin: Any, flows: list[Flow], index: int, is_solver: bool
    ) -> Flow:
        name, result = eqn.primitive.name, eqn.outvars[index]
        axes = _grown(result, twin.outvars[index])
        operand_axes = list(map(_grown, eqn.invars, twin.invars))
        if self.is_strict and name.startswith("random") and axes and not any(operand_axes):
            return _mixed(POSITION)
        marks = (EXAMPLES,) if self.is_strict else (EXAMPLES, GHOST)
        if name == "name" and eqn.params["name"] in marks:
            is_rows = flows[0].kind == Kind.ROWS
            return flows[0] if is_rows else Flow(Kind.ROWS if axes else Kind.VOUCHED)
        if name == "optimization_barrier":
            return flows[index]
        if name == "random_fold_in" and not self.is_strict:
            # Any numbering of the examples gives them equally random keys.
            flows = [f for f in flows if f.kind != Kind.PLACE and f.cause != POSITION]
            return _merged([Flow(Kind.SHARED), *flows])
        if place := _as_place(eqn, flows, axes):
            return place
        flows, cause = _along_examples(eqn, flows, operand_axes, axes)
        lengths = [(_shape(result)[axis], _shape(twin.outvars[index])[axis]) for axis in axes]
        for length, other in lengths:
            if other != self.factor * length or (name in _SLICES and length % self.unit):
                cause = INDEXING

        is_synced = name in _COLLECTIVES and bool(set(self.synced) & _named_axes(eqn))
        if is_synced and name in ("pmax", "pmin"):
            return Flow(Kind.VOUCHED)
        # A solver's step size and a test of convergence change a result only within a tolerance.
        is_control = is_solver or name.startswith("unvmap") or name in ("reduce_and", "reduce_or")
        if is_control and not _shape(result) and any(operand_axes):
            return Flow(Kind.VOUCHED if is_solver else Kind.SHARED)
        if flows and flows[0].square and _exponent(eqn) == 2:
            return flows[0].square
        if name == "sqrt" and flows[0].kind == Kind.POOLED:
            return _mixed(STATISTIC)._replace(square=flows[0])
        if mixed := [flow for flow in flows if flow.kind == Kind.MIXED]:
            return _mixed(cause if cause and mixed[0].cause == COUNT else mixed[0].cause)
        vouched = [
            a for flow, a in zip(flows, operand_axes, strict=True) if flow.kind == Kind.VOUCHED
        ]
        if is_synced or any(vouched) or (vouched and not axes):
            return Flow(Kind.VOUCHED)
        flows = [Flow(Kind.SHARED) if flow.kind == Kind.VOUCHED else flow for flow in flows]
        if cause:
            return _mixed(cause)
        return _computed(eqn, flows, operand_axes, axes, _shape(result))


def _computed(
    eqn: Any, flows: list[Flow], operand_axes: list[list[int]], axes: list[int], shape: Any
) -> Flow:
    """Follow an operation that moves nothing from one example's place to another's."""
    name = eqn.primitive.name
    kinds = [flow.kind for flow in flows]
    if Kind.PLACE in kinds:
        return _mixed(POSITION)
    if len(axes) > 1:
        return _mixed(PAIRS)
    is_summed = any(operand_axes) and not axes
    if is_summed and name not in ("reduce_sum", "dot_general"):
        return _mixed(STATISTIC if name.startswith(("reduce", "arg")) else INDEXING)
    if Kind.POOLED in kinds:
        is_scaled = name in _PRODUCTS and kinds.count(Kind.POOLED) == 1
        is_scaled &= name != "div" or kinds[0] == Kind.POOLED
        if axes or not (name in _LINEAR or is_scaled):
            return _mixed(STATISTIC)

    powers = [flow.power for flow in flows]
    power: float | None = 0
    if name in _PRODUCTS:
        left, right = powers
        is_zero = left is None or (right is None and name != "div")
        power = None if is_zero else (left or 0) + (right or 0) * (-1 if name == "div" else 1)
    elif (exponent := _exponent(eqn)) is not None:
        power = (powers[0] or 0) * exponent
    elif name in _LINEAR:
        terms = _merged(_terms(name, flows))
        if terms.kind == Kind.MIXED:
            return terms
        power = terms.power
    elif any(powers):
        return _mixed(COUNT)

    kind = max(kinds, default=Kind.SHARED)
    if is_summed:
        kind = Kind.POOLED if kind == Kind.ROWS else kind
        return Flow(kind, None if power is None else power + 1)
    is_interleaved = any(flow.is_interleaved for flow in flows)
    if axes and name == "reshape":
        before = _shape(eqn.invars[0])[: operand_axes[0][0]]
        is_interleaved |= math.prod(before) != math.prod(shape[: axes[0]])
    is_interleaved |= name == "concatenate" and eqn.params["dimension"] in axes
    is_interleaved |= name == "tile"
    return Flow(kind, power, is_interleaved=is_interleaved)


def _exponent(eqn: Any) -> float | None:
    name = eqn.primitive.name
    return eqn.params["y"] if name == "integer_pow" else _EXPONENTS.get(name)


def _terms(name: str, flows: list[Flow]) -> list[Flow]:
    """Return the operands of a linear operation that are neither indices nor conditions."""
    if name == "select_n":
        return flows[1:]
    if name.startswith("scatter"):
        return [flows[0], flows[2]]
    return flows[: {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}.get(name)]


def _as_place(eqn: Any, flows: list[Flow], axes: list[int]) -> Flow | None:
    """Follow `arange(n)` through what NumPy's indexing does to it."""
    name, is_place = eqn.primitive.name, [flow.kind == Kind.PLACE for flow in flows]
    if name == "iota" and eqn.params["dimension"] in axes:
        return Flow(Kind.PLACE)
    if name == "select_n" and flows[0] == _ZERO:
        return flows[1]
    if not any(is_place):
        return None
    if name in _COPIES:
        return flows[0]
    if name == "lt" and flows[1] == _ZERO:
        return _ZERO
    is_joined = name == "concatenate" and eqn.params["dimension"] not in axes
    if is_joined and max(flow.kind for flow in flows) == Kind.PLACE:
        before = eqn.invars[: is_place.index(True)]
        return Flow(Kind.PLACE, column=sum(_shape(var)[-1] for var in before))
    return None


def _along_examples(
    eqn: Any, flows: list[Flow], operand_axes: list[list[int]], axes: list[int]
) -> tuple[list[Flow], str]:
    """Return the operands, with each example's own index as a row, and any cause of mixing."""
    name, params = eqn.primitive.name, eqn.params
    if not eqn.invars:
        return flows, ""
    rank, own = len(_shape(eqn.invars[0])), operand_axes[0]
    along: Sequence[int] = ()
    if name == "gather" or name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        along = (
            numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        )
        if flows[1].kind == Kind.PLACE and along[flows[1].column] in own:
            return [flows[0], Flow(Kind.ROWS), *flows[2:]], ""
    elif name in _SLICES and axes and not own:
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
        numbers, kernel = params["dimension_numbers"], _shape(eqn.invars[1])
        windows = zip(numbers.lhs_spec[2:], numbers.rhs_spec[2:], strict=True)
        along = [axis for axis, of_kernel in windows if kernel[of_kernel] > 1]
    return flows, INDEXING if set(along) & set(own) else ""


def _merged(flows: Sequence[Flow]) -> Flow:
    """Describe a value that is any one of these, or their sum."""
    worst = max(flows, key=lambda flow: flow.kind)
    if len(set(flows)) == 1:
        return worst
    if worst.kind >= Kind.VOUCHED:
        return worst._replace(square=None)
    if worst.kind == Kind.PLACE:
        return _mixed(POSITION)
    powers = {flow.power for flow in flows} - {None}
    if len(powers) > 1:
        return _mixed(COUNT)
    is_interleaved = any(flow.is_interleaved for flow in flows)
    return Flow(worst.kind, next(iter(powers), None), is_interleaved=is_interleaved)


def _mixed(cause: str) -> Flow:
    return Flow(Kind.MIXED, cause=cause)


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _grown(var: Any, twin: Any) -> list[int]:
    pairs = zip(_shape(var), _shape(twin), strict=True)
    return [axis for axis, (length, other) in enumerate(pairs) if length != other]


def _opened(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def _programs(eqn: Any) -> list[Any]:
    values = (x for v in eqn.params.values() for x in (v if isinstance(v, tuple) else (v,)))
    return [value for value in values if hasattr(value, "eqns")]


def _has_loop(eqn: Any) -> bool:
    inner = (each for program in _programs(eqn) for each in program.eqns)
    return eqn.primitive.name == "while" or any(map(_has_loop, inner))


def _named_axes(eqn: Any) -> set[Hashable]:
    names = eqn.params.get("axes", eqn.params.get("axis_name"))
    return set(names if isinstance(names, tuple) else (names,))
