"""A function traced in the user's precision, and then run in float64.

Tracing with 64-bit types switched on would not do. A model that names float32 keeps its rounding
or fails to trace, and random masks change. So the finished trace, derivatives included, is
replayed with every floating-point type widened.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvature import _compat as core
from curvature._check._report import first_line
from curvature._core.tracing import equations
from curvature._core.trees import PyTree

SINGLE = float(np.finfo(np.float32).eps)
DOUBLE = float(np.finfo(np.float64).eps)

# Primitives that do no more than run their body, since nothing is differentiated after widening.
_CALLS = {
    "jit",
    "closed_call",
    "eval_jaxpr",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
}
_FOREIGN = {"pure_callback", "io_callback", "buffer_callback", "ffi_call", "pallas_call"}


class Precision(NamedTuple):
    """What limits the accuracy of a program."""

    rounding: float
    """The rounding unit of its arithmetic."""
    constants: float
    """The rounding unit of its constants, such as the 2/√π in the derivative of erf."""
    iterates: bool
    """Whether it has a loop that may stop at a tolerance."""

    @property
    def is_double(self) -> bool:
        return self.rounding <= DOUBLE

    @property
    def tolerance(self) -> float:
        """The relative error that a right derivative may have."""
        usual = 1e-4 if self.is_double and not self.iterates else 5e-3
        return max(usual, min(self.constants, 1e-2))


class Program:
    """A compiled function of NumPy arrays. `like` gives the shapes and dtypes of its arguments."""

    def __init__(self, fn: Callable[..., PyTree], *like: PyTree, widen: bool = True) -> None:
        traced, results = jax.make_jaxpr(fn, return_shape=True)(*like)
        self._structure: Any = jax.tree.structure(results)
        body = list(equations(traced))
        names = {equation.primitive.name for equation in body}
        constants = max(
            (_rounding(var.aval) for equation in body for var in equation.outvars), default=DOUBLE
        )
        self._is_wide = widen and not names & _FOREIGN
        self.not_widened: str | None = None
        """The error that kept a narrower program from running in float64."""
        try:
            self._compile(traced)
        except Exception as error:
            # Some operations and devices have no float64. Any other error is raised again here.
            if not self._is_wide:
                raise
            self._is_wide = False
            self.not_widened = first_line(error) if constants > DOUBLE else None
            self._compile(traced)
        if self._is_wide:
            rounding = _bitcast_rounding(body)
        else:
            rounding = max(constants, SINGLE if names & _FOREIGN else DOUBLE)
        self.precision = Precision(rounding, constants, "while" in names)

    def __call__(self, *args: PyTree) -> PyTree:
        leaves = zip(jax.tree.leaves(args), self._types, strict=True)
        with self._types_enabled():
            results = self._run(self._consts, [np.asarray(leaf, t.dtype) for leaf, t in leaves])
            return self._structure.unflatten([to_host(result) for result in results])

    def _compile(self, traced: Any) -> None:
        def run(consts: list[Any], args: list[Any]) -> list[Any]:
            if self._is_wide:
                return _replay(traced.jaxpr, consts, *args)
            return core.eval_jaxpr(traced.jaxpr, consts, *args)

        with self._types_enabled():
            self._consts = list(traced.consts)
            if self._is_wide:
                self._consts = jax.device_put(_wide_consts(traced.jaxpr, traced.consts))
            self._types = _input_types(traced.jaxpr, self._is_wide)
            self._run = jax.jit(run).lower(self._consts, self._types).compile()

    def _types_enabled(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True) if self._is_wide else contextlib.nullcontext()


def to_host(array: Any) -> np.ndarray:
    return np.asarray(array).astype(_wide(array.dtype))


def draws_random_numbers(traced: Any) -> bool:
    names = (equation.primitive.name for equation in equations(traced))
    return any(name.startswith(("random_", "rng_", "threefry")) for name in names)


def custom_rules(traced: Any) -> tuple[list[str], list[str]]:
    """Return the functions that have a derivative rule: the user's as "name at file:line", and
    JAX's by name. A user can give a rule to one of JAX's too, which the trace does not show."""
    places = [
        equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info
        for equation in equations(traced)
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    ]
    home = os.path.dirname(jax.__file__) + os.sep
    users = {place for place in places if home not in place}
    return sorted(users), sorted({place.split()[0] for place in places if home in place})


def _opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def _replay(jaxpr: Any, consts: Sequence[Any], *args: Any) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(var: Any) -> Any:
        return _wide_constant(var.val, var.aval) if isinstance(var, core.Literal) else values[var]

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(var) for var in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _CALLS:
        body, consts = _opened(params.get("call_jaxpr") or params.get("jaxpr") or params["call"])
        return _replay(body, _wide_consts(body, consts), *inputs)
    if primitive.name == "shard_map":
        # pmap is traced to this too.
        body, consts = _opened(params["jaxpr"])
        return jax.shard_map(
            lambda *shards: tuple(_replay(body, _wide_consts(body, consts), *shards)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params.get("newly_manual_axes") or params["manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)
    if primitive.name == "reduce_precision":
        return inputs
    if primitive.name == "bitcast_convert_type":
        result = primitive.bind(jnp.asarray(inputs[0], equation.invars[0].aval.dtype), **params)
        return [result.astype(_wide(result.dtype))]
    results = primitive.bind(*inputs, **{name: _wide_param(p) for name, p in params.items()})
    return results if primitive.multiple_results else [results]


def _wide_param(param: Any) -> Any:
    if isinstance(param, np.dtype):
        return _wide(param)
    if isinstance(param, core.ClosedJaxpr | core.Jaxpr):
        body, consts = _opened(param)
        replay = functools.partial(_replay, body, _wide_consts(body, consts))
        # Unlike shapes, the types keep the devices over which a value varies.
        types = (var.aval.update(dtype=_wide(var.aval.dtype)) for var in body.invars)
        traced = jax.make_jaxpr(replay)(*types)
        return traced if isinstance(param, core.ClosedJaxpr) else traced.jaxpr
    if isinstance(param, tuple) and any(isinstance(item, core.ClosedJaxpr) for item in param):
        return jax.tree.map(_wide_param, param)
    return param


def _input_types(jaxpr: Any, is_wide: bool) -> list[jax.ShapeDtypeStruct]:
    avals = (var.aval for var in jaxpr.invars)
    return [jax.ShapeDtypeStruct(a.shape, _wide(a.dtype) if is_wide else a.dtype) for a in avals]


def _wide_consts(jaxpr: Any, consts: Sequence[Any]) -> list[Any]:
    return [_wide_constant(c, var.aval) for c, var in zip(consts, jaxpr.constvars, strict=True)]


def _wide_constant(value: Any, aval: Any) -> Any:
    is_numeric = isinstance(aval.dtype, np.dtype)
    return to_host(np.asarray(value, aval.dtype)) if is_numeric else value


def _wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _rounding(aval: Any) -> float:
    is_inexact = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)
    return float(jnp.finfo(aval.dtype).eps) if is_inexact else DOUBLE


def _bitcast_rounding(body: Sequence[Any]) -> float:
    """A number that is taken to bits and back, as in `frexp`, keeps the rounding of its type."""
    casts = [each for each in body if each.primitive.name == "bitcast_convert_type"]
    to_bits = max((_rounding(cast.invars[0].aval) for cast in casts), default=DOUBLE)
    from_bits = max((_rounding(cast.outvars[0].aval) for cast in casts), default=DOUBLE)
    return min(to_bits, from_bits)
