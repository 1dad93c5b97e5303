"""Walking a jaxpr, and computing only those of its values that turn out to be wanted."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from curvature import _compat

_CALLS = ("jit", "closed_call", "remat2", "checkpoint")
_serial_numbers = itertools.count()


class Deferred:
    """`fn(*inputs)`, not yet computed. With no `fn`, its value is given when it is evaluated."""

    def __init__(self, fn: Callable[..., Any] | None = None, *inputs: "Deferred") -> None:
        self.fn, self.inputs, self.number = fn, inputs, next(_serial_numbers)


def ancestors(wanted: Iterable[Deferred], known: Any = ()) -> list[Deferred]:
    """Return all that must be computed for `wanted` beyond `known`, in an order that works."""
    found, waiting = set(), list(wanted)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.inputs
    return sorted(found, key=lambda node: node.number)


def evaluate(wanted: Sequence[Deferred], known: dict[Deferred, Any]) -> list[Any]:
    values = dict(known)
    for node in ancestors(wanted, known):
        assert node.fn is not None
        values[node] = node.fn(*(values[source] for source in node.inputs))
    return [values[node] for node in wanted]


def bind(equation: Any, *operands: Any) -> list[Any]:
    primitive, axes = equation.primitive, equation.params.get("axes", ())
    if primitive is jax.lax.reduce_sum_p and len(axes) == 1 and 0 < operands[0].shape[axes[0]] < 5:
        # Written out, a short sum fuses with its neighbours. A reduction is several times slower.
        return [functools.reduce(operator.add, jax.numpy.unstack(*operands, axis=axes[0]))]
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def walk(
    program: Any, inputs: Sequence[Any], apply: Callable, constant: Callable, inlines: bool = True
) -> list[Any]:
    """Run a jaxpr on values of any kind, through `apply(equation, operands)`. Calls are inlined."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = map(constant, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val) if isinstance(atom, _compat.Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands, params = list(map(read, equation.invars)), equation.params
        if inlines and equation.primitive.name in _CALLS:
            results = walk(params.get("jaxpr") or params["call_jaxpr"], operands, apply, constant)
        elif inlines and equation.primitive is jax.lax.linear_solve_p:
            lengths = params["const_lengths"]
            own = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            results = walk(params["jaxprs"].solve, own + operands[sum(lengths) :], apply, constant)
        else:
            results = apply(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def with_leaves_fixed(fn: Callable, point: Any, is_moved: np.ndarray) -> Any:
    """Return `fn(point)`, without derivatives by the leaves in which nothing is moved.

    `fn` starts by splitting the point into leaves. Tangents of zero would be computed with.
    """
    program = jax.make_jaxpr(fn)(point)
    first: Any = next((each for each in program.eqns if each.primitive.name == "split"), None)

    def apply(equation: Any, operands: list[Any]) -> list[Any]:
        results = bind(equation, *operands)
        if equation is not first:
            return results
        pairs = zip(results, np.split(is_moved, np.cumsum(equation.params["sizes"])), strict=False)
        return [leaf if moves.any() else jax.lax.stop_gradient(leaf) for leaf, moves in pairs]

    return walk(program, [point], apply, lambda value: value, inlines=False)[0]
