"""The one way to linearize."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from curvature._core import sharding, trees
from curvature._core.trees import PyTree

LinearMap = Callable[[PyTree], PyTree]


class Linearization(NamedTuple):
    value: PyTree
    push: LinearMap
    """v ↦ Jv"""
    pull: LinearMap
    """u ↦ Jᵀu"""
    aux: Any


def pullback(
    fn: Callable[[PyTree], tuple[PyTree, Any]], point: PyTree
) -> tuple[PyTree, LinearMap, Any]:
    """Run `fn`, which returns (value, aux), once. Return the value, u ↦ Jᵀu and aux."""
    with _explaining_while_loops():
        value, vjp, aux = jax.vjp(fn, point, has_aux=True)

    def pull(cotangent: PyTree) -> PyTree:
        with _explaining_while_loops():
            return vjp(sharding.like(cotangent, value))[0]

    return value, pull, aux


def linearize(fn: Callable[[PyTree], tuple[PyTree, Any]], point: PyTree) -> Linearization:
    """Run `fn`, which returns (value, aux), once, and return both maps of its Jacobian.

    Jv is the pullback of the pullback. That takes no more arithmetic than `jax.linearize`, and
    unlike it works through `custom_vjp`.
    """
    value, pull, aux = pullback(fn, point)
    _, push, _ = pullback(lambda cotangent: (pull(cotangent), None), trees.zeros_like(value))
    return Linearization(value, push, pull, aux)


@contextlib.contextmanager
def _explaining_while_loops() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
        raise ValueError(
            "forward_fn or loss_fn differentiates through lax.while_loop (or a fori_loop with "
            "traced bounds), which has no reverse-mode derivative. Use lax.scan with a fixed "
            "number of steps, or give the loop a jax.custom_vjp rule."
        ) from error
