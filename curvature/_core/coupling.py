"""How the results of a function depend on the examples, read from its traces on two batch sizes.

Nothing is compiled or run, so the answer is known under `jit` too. The two programs are walked side
by side. An axis whose length differs holds the examples, and a constant that differs is a power of
their number.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from curvature import _compat
from curvature._core.flows import (
    COUNT,
    INDEXING,
    POSITION,
    SLICES,
    STATISTIC,
    ZERO,
    Flow,
    Kind,
    along_examples,
    as_place,
    computed,
    exponent_of,
    merged,
    mixed,
    shape_of,
)
from curvature._core.tracing import equations
from curvature._core.trees import PyTree
from curvature._core.validation import is_array


class Result(NamedTuple):
    flow: Flow
    shape: tuple[int, ...]
    axes: list[int]
    """Those that grow with the batch."""


EXAMPLES, GHOST = "curvature_examples", "curvature_ghost_batches"
_COLLECTIVES = {
    "all_gather", "all_gather_invariant", "all_to_all", "pmax", "pmin", "ppermute", "psum",
    "psum_invariant",
}  # fmt: skip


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
    return [Result(flow, shape_of(var), _grown(var, twin)) for flow, var, twin in pairs]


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
            return ZERO
        if value.shape == twin.shape and value.tobytes() == twin.tobytes():
            return Flow(Kind.SHARED)
        if value.shape != twin.shape and np.array_equal(twin.ravel(), np.arange(twin.size)):
            return Flow(Kind.PLACE)
        for axis in np.flatnonzero(np.not_equal(value.shape, twin.shape)):
            if not (twin == twin.take([0], axis)).all():
                return mixed(POSITION)
            value, twin = value.take([0], axis), twin.take([0], axis)
        value, twin = value.astype(complex), twin.astype(complex)
        for power in np.arange(-4, 5) / 2:
            if np.allclose(value * self.factor**power, twin, rtol=1e-6, atol=0):
                return Flow(Kind.SHARED, float(power))
        return mixed(COUNT)

    def call(self, eqn: Any, twin: Any, flows: list[Flow], is_solver: bool) -> list[Flow] | None:
        """Follow an operation that holds programs. The conditions of loops and branches are not."""
        name, inner, others = eqn.primitive.name, _programs(eqn), _programs(twin)
        if name == "cond":
            pairs = zip(inner, others, strict=True)
            branches = [self.program(*pair, flows[1:], is_solver) for pair in pairs]
            return [merged(results) for results in zip(*branches, strict=True)]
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
        if name.startswith("custom_vjp"):
            is_solver |= any(each.primitive.name == "while" for each in equations(inner[0]))
        return self.program(inner[0], others[0], flows, is_solver)

    def loop(
        self, one: Any, other: Any, given: list[Flow], carry: slice, is_solver: bool
    ) -> list[Flow]:
        given = list(given)
        while True:
            results = self.program(one, other, given, is_solver)
            wider = list(map(merged, zip(given[carry], results, strict=False)))
            if wider == given[carry]:
                return wider + results[len(wider) :]
            given[carry] = wider

    def scan(self, eqn: Any, twin: Any, flows: list[Flow], is_solver: bool) -> list[Flow]:
        (one,), (other,) = _programs(eqn), _programs(twin)
        body = _opened(one)
        fixed = sum(
            shape_of(a) == shape_of(b) for a, b in zip(eqn.invars, body.invars, strict=True)
        )
        carried = sum(
            shape_of(a) == shape_of(b) for a, b in zip(eqn.outvars, body.outvars, strict=True)
        )
        if eqn.params["length"] == twin.params["length"]:
            return self.loop(one, other, flows, slice(fixed - carried, fixed), is_solver)
        if carried or any(flow.kind not in (Kind.SHARED, Kind.VOUCHED) for flow in flows[:fixed]):
            return [mixed(INDEXING)] * len(eqn.outvars)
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
            return mixed(POSITION)
        marks = (EXAMPLES,) if self.is_strict else (EXAMPLES, GHOST)
        if name == "name" and eqn.params["name"] in marks:
            is_rows = flows[0].kind == Kind.ROWS
            return flows[0] if is_rows else Flow(Kind.ROWS if axes else Kind.VOUCHED)
        if name == "optimization_barrier":
            return flows[index]
        if name == "random_fold_in" and not self.is_strict:
            # Any numbering of the examples gives them equally random keys.
            flows = [f for f in flows if f.kind != Kind.PLACE and f.cause != POSITION]
            return merged([Flow(Kind.SHARED), *flows])
        if place := as_place(eqn, flows, axes):
            return place
        flows, cause = along_examples(eqn, flows, operand_axes, axes)
        lengths = [(shape_of(result)[axis], shape_of(twin.outvars[index])[axis]) for axis in axes]
        for length, other in lengths:
            if other != self.factor * length or (name in SLICES and length % self.unit):
                cause = INDEXING

        is_synced = name in _COLLECTIVES and bool(set(self.synced) & _named_axes(eqn))
        if is_synced and name in ("pmax", "pmin"):
            return Flow(Kind.VOUCHED)
        # A solver's step size and a test of convergence change a result only within a tolerance.
        is_control = is_solver or name.startswith("unvmap") or name in ("reduce_and", "reduce_or")
        if is_control and not shape_of(result) and any(operand_axes):
            return Flow(Kind.VOUCHED if is_solver else Kind.SHARED)
        if flows and flows[0].square and exponent_of(eqn) == 2:
            return flows[0].square
        if name == "sqrt" and flows[0].kind == Kind.POOLED:
            return mixed(STATISTIC)._replace(square=flows[0])
        if causes := [flow.cause for flow in flows if flow.kind == Kind.MIXED]:
            return mixed(cause if cause and causes[0] == COUNT else causes[0])
        vouched = [
            a for flow, a in zip(flows, operand_axes, strict=True) if flow.kind == Kind.VOUCHED
        ]
        if is_synced or any(vouched) or (vouched and not axes):
            return Flow(Kind.VOUCHED)
        flows = [Flow(Kind.SHARED) if flow.kind == Kind.VOUCHED else flow for flow in flows]
        if cause:
            return mixed(cause)
        return computed(eqn, flows, operand_axes, axes, shape_of(result))


def _grown(var: Any, twin: Any) -> list[int]:
    pairs = zip(shape_of(var), shape_of(twin), strict=True)
    return [axis for axis, (length, other) in enumerate(pairs) if length != other]


def _opened(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def _programs(eqn: Any) -> list[Any]:
    values = (x for v in eqn.params.values() for x in (v if isinstance(v, tuple) else (v,)))
    return [value for value in values if hasattr(value, "eqns")]


def _named_axes(eqn: Any) -> set[Hashable]:
    names = eqn.params.get("axes", eqn.params.get("axis_name"))
    return set(names if isinstance(names, tuple) else (names,))
