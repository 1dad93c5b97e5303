"""A way around slow convolutions in loops on the CPU.

XLA's CPU backend has a fast kernel only for images laid out as NHWC and kernels as HWIO. It
transposes other convolutions into that form, except in the body of a loop, where they then run
tens of times slower (jaxlib 0.10 and 0.12). Every derivative of a convolution has another layout,
and every solver is a loop, so the transposes are written out here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from curvature._trees import PyTree


def with_fast_convolutions(compute: Callable[[], PyTree]) -> PyTree:
    """Return `compute()`, a pytree of arrays, with its convolutions in the fast layout."""
    if jax.default_backend() != "cpu":
        return compute()
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    leaves = jax.core.eval_jaxpr(_rewritten(closed.jaxpr), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _rewritten(value: Any) -> Any:
    """Rewrite a jaxpr, or an equation's parameter. What needs no change stays the same object."""
    if isinstance(value, Jaxpr):
        equations = list(map(_rewritten_equation, value.eqns))
        return value if _are_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        jaxpr = _rewritten(value.jaxpr)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if type(value) is tuple:
        items = tuple(map(_rewritten, value))
        return value if _are_same(items, value) else items
    return value


def _rewritten_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name == "shard_map":
        # Its body has types that mean nothing out here.
        return equation
    if equation.primitive is not lax.conv_general_dilated_p:
        params = {name: _rewritten(value) for name, value in equation.params.items()}
        is_same = _are_same(params.values(), equation.params.values())
        return equation if is_same else equation.replace(params=params)
    types: list[Any] = [variable.aval for variable in equation.invars]
    is_fast = equation.params["dimension_numbers"] == _fast_layout(types[0].ndim)
    if is_fast or any(aval.sharding.mesh.explicit_axes for aval in types):
        return equation
    call = functools.partial(_convolve_transposed, options=tuple(equation.params.items()))
    (replacement,) = jax.make_jaxpr(call)(*types).eqns
    return equation.replace(primitive=replacement.primitive, params=replacement.params)


@functools.partial(jax.jit, static_argnames="options")
def _convolve_transposed(images: Array, kernel: Array, options: tuple[Any, ...]) -> Array:
    given, fast = dict(options)["dimension_numbers"], _fast_layout(images.ndim)

    def moved(array: Array, source: Sequence[int], target: Sequence[int]) -> Array:
        return lax.transpose(array, [source[index] for index in np.argsort(target)])

    keywords: dict[str, Any] = {**dict(options), "dimension_numbers": fast, "out_sharding": None}
    result = lax.conv_general_dilated(
        moved(images, given.lhs_spec, fast.lhs_spec),
        moved(kernel, given.rhs_spec, fast.rhs_spec),
        **keywords,
    )
    return moved(result, fast.out_spec, given.out_spec)


def _fast_layout(rank: int) -> lax.ConvDimensionNumbers:
    images = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(images, (rank - 1, rank - 2, *range(rank - 2)), images)


def _are_same(new: Any, old: Any) -> bool:
    return all(one is other for one, other in zip(new, old, strict=True))
