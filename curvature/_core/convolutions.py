"""A way around slow convolutions in loops on the CPU.

XLA's CPU backend has a fast kernel only for images laid out as NHWC and kernels as HWIO. It
transposes other convolutions into that form, except in the body of a loop, where they then run
tens of times slower (jaxlib 0.10 and 0.12). Every derivative of a convolution has another layout,
and every solver is a loop, so each convolution is replaced here by a form that stays fast.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from curvature import _compat
from curvature._core.closures import replayed
from curvature._core.convolution_forms import Convolution, convolve, faster_form
from curvature._core.trees import PyTree

# Under jit a form is one equation, which can take the place of another.
_convolve = jax.jit(convolve, static_argnames=("given", "form"))


def with_fast_convolutions(compute: Callable[[], PyTree]) -> PyTree:
    """Return `compute()`, a pytree of arrays, with its convolutions in their fastest forms."""
    if jax.default_backend() != "cpu":
        return compute()
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    try:
        jaxpr = _rewritten(closed.jaxpr)
    except (ImportError, AttributeError, TypeError) as error:
        # The rewrite only saves time, so a change in how JAX stores programs must not be fatal.
        warnings.warn(f"Convolutions may run slowly on the CPU: {error}", stacklevel=2)
        jaxpr = closed.jaxpr
    return replayed(jaxpr, jax.tree.structure(shapes), closed.consts)


def _rewritten(value: Any) -> Any:
    """Rewrite a jaxpr, or an equation's parameter. What needs no change stays the same object."""
    if isinstance(value, _compat.Jaxpr):
        equations = list(map(_rewritten_equation, value.eqns))
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, _compat.ClosedJaxpr):
        jaxpr = _rewritten(value.jaxpr)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if type(value) is tuple:
        items = tuple(map(_rewritten, value))
        return value if _are_same(items, value) else items
    return value


def _rewritten_equation(equation: Any) -> Any:
    if equation.primitive.name == "shard_map":
        # Its body has types that mean nothing out here.
        return equation
    if equation.primitive is not lax.conv_general_dilated_p:
        params = {name: _rewritten(value) for name, value in equation.params.items()}
        is_same = _are_same(params.values(), equation.params.values())
        return equation if is_same else equation.replace(params=params)
    types: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    images, kernel, result = types
    given = Convolution(*(equation.params[name] for name in Convolution._fields))
    form = faster_form(images.shape, kernel.shape, result.shape, given)
    if form is None or any(aval.sharding.mesh.explicit_axes for aval in types):
        return equation
    call = functools.partial(_convolve, given=given, form=form)
    (replacement,) = jax.make_jaxpr(call)(images, kernel).eqns
    return equation.replace(primitive=replacement.primitive, params=replacement.params)


def _are_same(new: Any, old: Any) -> bool:
    return all(one is other for one, other in zip(new, old, strict=True))
