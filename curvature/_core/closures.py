"""Compiling a function without baking the arrays that it closes over into the program."""

from collections.abc import Callable
from typing import Any

import jax

from curvature._core.trees import PyTree


def with_arrays_exposed(fn: Callable[..., PyTree], *examples: PyTree) -> Callable[..., PyTree]:
    """Trace `fn` once, and return it as a pytree whose leaves are the arrays it closes over.

    An operator closes over parameters and activations. `jax.jit(fn)` may copy them into the
    program as constants, which for a large model takes minutes and gigabytes. The result of this
    function can be an argument of `jit` instead. `jax.closure_convert` would expose only the
    arrays that are being differentiated.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*examples)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)

    def evaluate(arrays: list[Any], *args: PyTree) -> PyTree:
        leaves = jax.core.eval_jaxpr(jaxpr, arrays, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, leaves)

    return jax.tree_util.Partial(evaluate, list(closed.consts))


def compiled(fn: Callable[..., PyTree], *examples: PyTree) -> Callable[..., PyTree]:
    """Return `jax.jit(fn)` for arguments shaped as `examples`, with no array as a constant."""
    call = jax.jit(lambda exposed, *args: exposed(*args))
    return jax.tree_util.Partial(call, with_arrays_exposed(fn, *examples))
