"""Questions about a function that tracing it answers, with nothing compiled or run."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array

from curvature._core.trees import PyTree
from curvature._core.validation import is_array


def depends_on(fn: Callable[[PyTree], Array], tree: PyTree) -> bool | None:
    """Tell whether `fn(tree)` reads the values of the arrays in `tree`, or None if unknown.

    `vmap` follows values, where a derivative would stop at an `argmax` or a comparison.
    """
    leaves, structure = jax.tree.flatten(tree)
    is_reached = False
    probe = jax.custom_batching.custom_vmap(lambda result: result)

    @probe.def_vmap
    def note(size: int, is_batched: list[bool], result: Array) -> tuple[Array, bool]:
        nonlocal is_reached
        is_reached = True
        return result, is_batched[0]

    def probed(arrays: dict[int, Any]) -> Array:
        merged = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        return probe(fn(jax.tree.unflatten(structure, merged)))

    def batched() -> Array:
        arrays = {i: leaf[None] for i, leaf in enumerate(leaves) if is_array(leaf)}
        return jax.vmap(probed, axis_size=1)(arrays)

    try:
        jax.eval_shape(batched)
    except Exception:
        # The function is the user's, and may refuse vmap in any way.
        return None
    return is_reached


def equations(program: Any) -> Iterator[Any]:
    """Yield the equations of a jaxpr, and those of all the programs that they hold."""
    for equation in getattr(program, "eqns", ()):
        yield equation
        for inner in jax.tree.leaves(equation.params):
            yield from equations(inner)


def entries_computed(fn: Callable[[PyTree], PyTree], tree: PyTree) -> int:
    """Add up the sizes of all that `fn(tree)` computes, which bounds what it holds at one time."""
    results = (x for equation in equations(jax.make_jaxpr(fn)(tree)) for x in equation.outvars)
    return sum(getattr(result.aval, "size", 0) for result in results)


def scalars_in(fn: Callable[[PyTree], PyTree], tree: PyTree) -> list[float]:
    """Return the fixed numbers by which `fn(tree)` multiplies or divides a scalar."""
    return [
        float(abs(x.val))
        for equation in equations(jax.make_jaxpr(lambda: fn(tree))())
        if equation.primitive.name in ("mul", "div") and not equation.outvars[0].aval.shape
        for x in equation.invars
        if hasattr(x, "val")
    ]
