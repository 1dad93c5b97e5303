"""A user's function as a value that `jit` compares, so that a repeated fit is compiled once.

`jit` would compare the function by identity, and so miss a change in the data that it closes over.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from curvature.extend import PyTree, replayed


@dataclasses.dataclass(frozen=True, repr=False)
class _Program:
    """One for each shape of the arguments. Two of these are equal if they compute the same."""

    jaxpr: Any = dataclasses.field(compare=False)
    fingerprint: Hashable
    structure: Any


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
            jaxpr, structure = closed.jaxpr, jax.tree.structure(result)
            self._programs[shapes] = _Program(jaxpr, _fingerprint(jaxpr), structure)
            self._arrays.append(list(closed.consts))
        program, arrays = self._programs[shapes], self._arrays[list(self._programs).index(shapes)]
        return replayed(program.jaxpr, program.structure, arrays, *args)

    def tree_flatten(self) -> tuple[list[list[Any]], tuple[Any, ...]]:
        return self._arrays, tuple(self._programs.items())

    @classmethod
    def tree_unflatten(cls, programs: tuple[Any, ...], arrays: list[list[Any]]) -> "Recorded":
        recorded = cls(None)
        recorded._programs, recorded._arrays = dict(programs), list(arrays)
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
