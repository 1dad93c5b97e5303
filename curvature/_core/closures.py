"""Compiling a function without baking the arrays that it closes over into the program."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from curvature._compat import eval_jaxpr
from curvature._core.trees import PyTree
from curvature._core.validation import is_array


def with_arrays_exposed(fn: Callable[..., PyTree], *examples: PyTree) -> Callable[..., PyTree]:
    """Trace `fn` once, and return it as a pytree whose leaves are the arrays it closes over.

    An operator closes over parameters and activations. `jax.jit(fn)` may copy them into the
    program as constants, which for a large model takes minutes and gigabytes. The result of this
    function can be an argument of `jit` instead. `jax.closure_convert` would expose only the
    arrays that are being differentiated.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*examples)
    evaluate = functools.partial(replayed, closed.jaxpr, jax.tree.structure(shapes))
    return jax.tree_util.Partial(evaluate, list(closed.consts))


def replayed(jaxpr: Any, structure: Any, arrays: list[Any], *args: PyTree) -> PyTree:
    """Run a traced function again, given the arrays that it closed over."""
    return jax.tree.unflatten(structure, eval_jaxpr(jaxpr, arrays, *jax.tree.leaves(args)))


def compiled(fn: Callable[..., PyTree], *examples: PyTree) -> Callable[..., PyTree]:
    """Return `jax.jit(fn)` for arguments shaped as `examples`, with no array as a constant."""
    call = jax.jit(lambda exposed, *args: exposed(*args))
    return jax.tree_util.Partial(call, with_arrays_exposed(fn, *examples))


def compiled_by_shape(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `compiled`, once for each shape of the arguments. What is no array stays as it is."""
    programs: dict[Hashable, Callable[..., PyTree]] = {}

    def call(*args: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(args)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}
        shape: Any = structure, *(jax.typeof(x) if is_array(x) else (type(x), x) for x in leaves)

        def on_arrays(arrays: dict[int, Any]) -> PyTree:
            merged = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            return fn(*jax.tree.unflatten(structure, merged))

        # A solver over a Dataset switches jit off to run its loop in Python.
        with jax.disable_jit(False):
            if shape not in programs:
                programs[shape] = compiled(on_arrays, arrays)
            return programs[shape](arrays)

    return call
