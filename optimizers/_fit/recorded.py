"""A user's function as a value that `jit` compares, so that a repeated fit is compiled once.

`jit` would compare the function by identity, and so miss a change in the data that it closes over.
"""

import contextlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from curvature.extend import PyTree, replayed


class _Program(NamedTuple):
    jaxpr: Any
    structure: Any


class _Programs:
    """One for each shape of the arguments. Two of these are equal if they compute the same."""

    def __init__(self, programs: dict[Hashable, _Program]) -> None:
        self.programs = programs
        self._key = tuple((k, _fingerprint(p.jaxpr), p.structure) for k, p in programs.items())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Programs) and self._key == other._key


@jax.tree_util.register_pytree_node_class
class Recorded:
    """A pytree whose leaves are the arrays that a function closes over.

    It traces the function for each new shape of its arguments. After passing through `jit` it
    takes only the shapes that it has seen.
    """

    def __init__(self, fn: Callable[..., PyTree] | None) -> None:
        self._fn = fn
        self._programs: dict[Hashable, _Program] = {}
        self._arrays: list[list[Any]] = []

    def __call__(self, *args: PyTree) -> PyTree:
        shapes = tuple(map(np.shape, jax.tree.leaves(args)))
        if shapes not in self._programs:
            assert self._fn is not None
            with full_precision():
                closed, result = jax.make_jaxpr(self._fn, return_shape=True)(*args)
            self._programs[shapes] = _Program(closed.jaxpr, jax.tree.structure(result))
            self._arrays.append(list(closed.consts))
        arrays = self._arrays[list(self._programs).index(shapes)]
        return replayed(*self._programs[shapes], arrays, *args)

    def tree_flatten(self) -> tuple[list[list[Any]], _Programs]:
        return self._arrays, _Programs(dict(self._programs))

    @classmethod
    def tree_unflatten(cls, programs: _Programs, arrays: list[list[Any]]) -> "Recorded":
        recorded = cls(None)
        recorded._programs, recorded._arrays = programs.programs, list(arrays)
        return recorded


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """A fit's tolerances assume all digits, and a GPU keeps three unless it is told otherwise."""
    return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")  # type: ignore[attr-defined]


def _fingerprint(value: Any) -> Hashable:
    """Return what is equal only for programs, or parts of them, that compute the same."""
    if hasattr(value, "eqns"):
        # The program holds on to its constants, so their addresses are not used again.
        constants = tuple(map(id, getattr(value, "consts", ())))
        value = getattr(value, "jaxpr", value)
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if hasattr(atom, "val"):
                return atom.aval, np.asarray(atom.val).tobytes()
            return atom.aval, numbers.setdefault(atom, len(numbers))

        inputs = tuple(map(name, [*value.constvars, *value.invars]))
        equations = tuple(
            (e.primitive, _fingerprint(_options(e)), *map(name, [*e.invars, *e.outvars]))
            for e in value.eqns
        )
        return constants, inputs, equations, tuple(map(name, value.outvars))
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint, value))
    return value if isinstance(value, Hashable) else id(value)


def _options(equation: Any) -> list[Any]:
    """A custom derivative is wrapped anew in each trace, and so is never equal to another.

    That is right for the user's, which may close over other data, but not for `jax.nn.relu`'s.
    """
    primal = equation.params.get("call_jaxpr")
    source = getattr(getattr(primal, "jaxpr", primal), "debug_info", None)
    folders = Path(getattr(source, "func_filename", None) or "").parts[-4:-1]
    is_jaxs_own = folders == ("jax", "_src", "nn")
    return [primal] if is_jaxs_own else list(equation.params.items())
