"""Errors for a caller's mistakes. Each names the argument or leaf, and the remedy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvature._core import sharding, trees
from curvature._core.trees import PyTree

MEMORY_BUDGET = 2**32


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_inexact(leaf: Any) -> bool:
    if is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def checked_params(params: PyTree) -> PyTree:
    """Return the parameters as JAX arrays, having checked that all can be differentiated."""
    leaves = jax.tree.leaves_with_path(params)
    if not leaves:
        raise ValueError("params has no leaves. Pass the model's parameters as params.")
    for path, leaf in leaves:
        if not is_inexact(leaf):
            kind = leaf.dtype if is_array(leaf) else type(leaf).__name__
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {kind}, which has no derivative. Cast it "
                "to a floating-point dtype, or move it out of params and into context."
            )
    return jax.tree.map(jnp.asarray, params)


def checked_like(name: str, tree: PyTree, like: PyTree, like_name: str = "params") -> PyTree:
    """Return `tree` in the widened dtypes of `like`, having checked structure and shapes."""
    found: object = jax.tree.structure(tree)
    expected: object = jax.tree.structure(like)
    if found != expected:
        raise ValueError(
            f"{name} has the structure {found}, but {expected} is needed. Give {name} the same "
            f"structure as {like_name}, for example with jax.tree.map."
        )

    def check(path: Any, leaf: Any, model: Any) -> jax.Array:
        label = name + jax.tree_util.keystr(path)
        if jnp.shape(leaf) != jnp.shape(model):
            raise ValueError(
                f"{label} has shape {jnp.shape(leaf)}, but that leaf of {like_name} has shape "
                f"{jnp.shape(model)}. Give {name} the same shapes as {like_name}."
            )
        if trees.is_complex(leaf) and not trees.is_complex(model):
            raise TypeError(
                f"{label} is complex, but that leaf of {like_name} is real. Pass the real and "
                "imaginary parts one at a time."
            )
        return jnp.asarray(leaf).astype(trees.widened_dtype(model))

    return sharding.like(jax.tree.map_with_path(check, tree, like), like)


def check_nonnegative(name: str, value: Any) -> None:
    """Check a scalar. A traced value cannot be inspected, so only its shape is."""
    if not (is_array(value) or isinstance(value, int | float)) or jnp.ndim(value) != 0:
        raise ValueError(f"{name} is {value!r}, not a scalar. Pass one number, zero or more.")
    if not isinstance(value, jax.core.Tracer) and not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} is {value}. Pass a finite, non-negative number.")


def check_fraction(name: str, value: Any) -> None:
    check_nonnegative(name, value)
    if not isinstance(value, jax.core.Tracer) and float(value) > 1:
        raise ValueError(f"{name} is {value}. Pass a number between 0 and 1.")


def checked_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return a value that fixes shapes or loop lengths as a Python integer."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but it fixes shapes. Pass a Python integer; under "
            f"optax.inject_hyperparams, add {name!r} to static_args."
        )
    is_integer = np.ndim(value) == 0 and np.issubdtype(np.asarray(value).dtype, np.integer)
    if not is_integer or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}. Pass an integer, {minimum} or more.")
    return int(value)


def check_memory(subject: str, entries: int, like: PyTree, budget: int, remedy: str) -> None:
    """Refuse, from shapes alone, what XLA would fail to allocate only after compiling it."""
    needed = entries * trees.scalar_dtype(like).itemsize
    if needed > checked_count("memory_budget", budget):
        raise ValueError(
            f"{subject} needs {needed / 2**30:.3g} GiB, but memory_budget is {budget / 2**30:.3g} "
            f"GiB. {remedy}, or pass memory_budget={needed:_} if the device has room."
        )
