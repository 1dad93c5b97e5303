"""The one way to linearize, by the cheapest exact route that tracing finds."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from curvature._core import sharding, trees
from curvature._core.basis import images_of_basis, shaped_as
from curvature._core.closures import with_arrays_exposed
from curvature._core.tracing import entries_computed
from curvature._core.trees import PyTree

LinearMap = Callable[[PyTree], PyTree]
WithAux = Callable[[PyTree], tuple[PyTree, Any]]
Explainer = Callable[[str], Exception]

# Half of the exact preconditioners' budget, since stacking the rows may copy them.
MAX_HELD_BYTES = 2**27
# A product that took more passes than this would look like a hang.
MAX_PASSES_PER_PRODUCT = 4096


class Linearization(NamedTuple):
    value: PyTree
    push: LinearMap
    """v ↦ Jv"""
    pull: LinearMap
    """u ↦ Jᵀu"""
    aux: Any
    pull_alone: LinearMap
    """`pull` for a gradient, which needs no J if one pass is much cheaper."""
    matrix: Array | None = None
    """J, if it had to be formed."""


def pullback(fn: WithAux, point: PyTree) -> tuple[PyTree, LinearMap, Any]:
    """Run `fn`, which returns (value, aux), once in reverse mode. Return value, u ↦ Jᵀu and aux."""
    value, vjp, aux = jax.vjp(fn, point, has_aux=True)
    return value, lambda cotangent: vjp(sharding.like(cotangent, value))[0], aux


def linearize(fn: WithAux, point: PyTree) -> Linearization:
    """Run `fn`, which returns (value, aux), and return both maps of its Jacobian.

    As a rule Jv is the pullback of the pullback. That takes no more arithmetic than
    `jax.linearize`, and unlike it works through `custom_vjp`. If JAX can give only one of the two
    maps, the other comes from J's rows or columns.
    """
    # The function is the user's, and may refuse a mode in any way.
    try:
        return _by_reverse_mode(fn, point)
    except Exception as error:
        explain = _explainer(fn, point, error)
    # A mistake that has nothing to do with derivatives is raised here, as itself.
    value, aux = fn(point)
    push = _forward_mode(fn, point, explain, "Neither forward nor reverse mode gives a derivative.")
    push, pull, columns = _with_transpose(push, point, value, _at_once(push, point), explain)
    return Linearization(value, push, pull, aux, pull, None if columns is None else columns.T)


def linearize_gradient(gradient: WithAux, point: PyTree) -> tuple[PyTree, LinearMap, Any]:
    """Like `pullback`, for a gradient. Its Jacobian is symmetric, so either mode will do."""
    try:
        value, product, aux = pullback(gradient, point)
        return value, _traced(product, point), aux
    except Exception as error:
        explain = _explainer(gradient, point, error)
    value, aux = gradient(point)
    failure = (
        "There is a gradient, but no exact second derivative. A Gauss-Newton matrix needs none of "
        "forward_fn, so use that, with the layer in forward_fn and not in loss_fn."
    )
    return value, lambda v: _forward_mode(gradient, point, explain, failure)(v), aux


def times(matrix: Array, like: PyTree, *, axis: int) -> LinearMap:
    """Return the map that contracts a pytree with one axis of a matrix, to one shaped as `like`."""

    def product(vector: PyTree) -> PyTree:
        flat = trees.flatten(vector).astype(matrix.dtype)
        return shaped_as(trees.contract(flat, matrix, (0, axis)), like)

    return product


def _by_reverse_mode(fn: WithAux, point: PyTree) -> Linearization:
    value, pull, aux = pullback(fn, point)
    try:
        _, push, _ = pullback(lambda cotangent: (pull(cotangent), None), trees.zeros_like(value))
        return Linearization(value, _traced(push, point), pull, aux, pull)
    except Exception as error:
        explain = _explainer(fn, point, error)
    pull = _traced(pull, value)
    at_once = _at_once(pull, value)
    by_rows, push, rows = _with_transpose(pull, value, point, at_once, explain)
    # Passes so small that they all run at once cost mostly overhead, which a gradient would repeat.
    alone = by_rows if trees.size(value) <= at_once else pull
    return Linearization(value, push, by_rows, aux, alone, rows)


def _at_once(linear_map: LinearMap, domain: PyTree) -> int:
    """Return how many passes fit the budget side by side."""
    entries = entries_computed(linear_map, domain) + trees.size(domain)
    return max(MAX_HELD_BYTES // (entries * trees.scalar_dtype(domain).itemsize), 1)


def _traced(linear_map: LinearMap, domain: PyTree) -> LinearMap:
    """Trace a map now, so that a missing rule shows. Calls then replay that trace."""
    replay = with_arrays_exposed(linear_map, domain)
    return lambda vector: replay(sharding.like(vector, domain))


def _forward_mode(fn: WithAux, point: PyTree, explain: Explainer, failure: str) -> LinearMap:
    def push(vector: PyTree) -> PyTree:
        return jax.jvp(lambda point: fn(point)[0], (point,), (vector,))[1]

    try:
        traced = _traced(push, point)
        # This stands for the tangent of a custom_vjp, and would fail only once it is compiled.
        if not re.search(r"= custom_lin\b", str(jax.make_jaxpr(traced)(point))):
            return traced
    except Exception:
        pass
    raise explain(failure)


def _with_transpose(
    known: LinearMap, domain: PyTree, codomain: PyTree, at_once: int, explain: Explainer
) -> tuple[LinearMap, LinearMap, Array | None]:
    """Return A, Aᵀ and, if it fits, the matrix Aᵀ, from the products of A with unit vectors."""
    passes, dtype = trees.size(domain), trees.scalar_dtype((domain, codomain))
    row_bytes = trees.size(codomain) * dtype.itemsize
    if passes * row_bytes <= MAX_HELD_BYTES:
        matrix = images_of_basis(known, domain, at_once).astype(dtype)
        return times(matrix, codomain, axis=0), times(matrix, domain, axis=1), matrix

    def streamed(vector: PyTree) -> PyTree:
        if passes > MAX_PASSES_PER_PRODUCT:
            raise explain(
                f"Only one mode of differentiation works, so a product takes {passes:,} passes, "
                f"and their results ({passes * row_bytes // 2**20:,} MiB) are too large to keep. "
                "If the passes count outputs, a smaller microbatch_size makes them fewer."
            )
        entries = images_of_basis(lambda unit: trees.dot(known(unit), vector), domain, at_once)
        return shaped_as(entries[:, 0], domain)

    return known, streamed, None


def _explainer(fn: WithAux, point: PyTree, obstacle: Exception) -> Explainer:
    """Return a maker of errors that name what stopped reverse mode, and the remedy."""

    def explain(failure: str) -> Exception:
        program = str(jax.make_jaxpr(lambda point: fn(point)[0])(point))
        names = re.findall(r"custom_vjp_call\[\s*name=(\S+)", program)
        names += re.findall(r"= (while|pallas_call|ffi_call|\w+_callback)\[", program)
        error = ValueError(
            f"{failure} Layers that may lack a rule: {', '.join(dict.fromkeys(names)) or 'unknown'}"
            '. Write the layer in plain JAX (implementation="xla" for attention, lax.scan for a '
            "loop), or give it a custom_vjp whose backward rule is plain JAX. No finite "
            f"differences are taken. JAX said: {type(obstacle).__name__}: {obstacle}"
        )
        error.__cause__ = obstacle
        return error

    return explain
