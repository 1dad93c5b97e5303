"""Opening states that earlier releases saved."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from curvature.extend import PyTree, sharding, trees
from optimizers._descent import format_2
from optimizers._descent.state import Learned
from optimizers._kronecker_descent import KroneckerDescentState
from optimizers._state import HessianFreeState

_MISSING = object()
_VERSIONED = HessianFreeState, KroneckerDescentState, Learned
# Where format 1 kept, in `last_step`, what is now in its `regime`.
_MOVED = {"objective": "objective", "changes": "changed_batches"}
_ADDED = "wins", "idle_shares", "descent", "past"


def migrate_state(saved: PyTree, like: PyTree) -> PyTree:
    """Return a checkpoint of any release in today's form.

    From 0.1.0 the count, the damping, the last step, the preconditioner's state and `info` carry
    over. Kronecker descent has taken the place of its averaging, and starts from `like`, with a
    short warm-up. From 0.2.0 all carries over too: descent's momentum as it is, and the sizes,
    lengths and factors of its tiles merged for each layer. Its first dozen steps are shorter. The
    default of `hessian_free` no longer has the state of `Kronecker`, which it does not read.

    Args:
        saved: The checkpoint as it is read without a template: by `pickle`, by Flax's
            `msgpack_restore` or by Orbax's `restore`. It may hold more than the optimizer's state.
        like: The same checkpoint made afresh, with `optimizer.init` of the saved parameters.
    """

    def restore(stored: Any, template: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(template, HessianFreeState):
            stored = _with_new_fields(stored, template)
        elif isinstance(template, KroneckerDescentState) and _child(stored, "refusals") is _MISSING:
            stored = template._asdict() | {
                name: _child(stored, name) for name in ("count", "descent")
            }
        elif isinstance(template, Learned) and not trees.size(template.momentum):
            return template
        elif isinstance(template, Learned) and _child(stored, "stacks") is not _MISSING:
            tiled = jax.device_get(restore(stored, format_2.template(template), path))
            stored = format_2.migrated(tiled, sharding.replicated(template))

        def is_versioned(node: Any) -> bool:
            return node is not template and isinstance(node, _VERSIONED)

        def child(rest: tuple[Any, ...], node: Any) -> Any:
            if is_versioned(node):
                return restore(_follow(stored, rest), node, (*path, *rest))
            return _leaf(stored, path, rest, node)

        return jax.tree.map_with_path(child, template, is_leaf=is_versioned)

    return restore(saved, like, ())


def _with_new_fields(stored: Any, like: HessianFreeState) -> Any:
    last, fresh = _child(stored, "last_step"), like.last_step
    memory = {name: _child(last, name) for name in fresh._fields}
    # Only format 1 has a pace.
    if _child(last, "pace") is not _MISSING:
        memory |= {name: getattr(fresh, name) for name in _ADDED}
        memory["regime"] = fresh.regime._replace(
            **{new: _child(last, old) for new, old in _MOVED.items()},
            has_last=_child(stored, "count") > 0,
            is_stream=_child(last, "changed_batches") > 0,
        )
    # Formats 1 and 2 have no slopes.
    if memory["slopes"] is _MISSING or memory["slopes"] is None:
        memory["slopes"] = fresh.slopes
    return {name: _child(stored, name) for name in like._fields} | {"last_step": memory}


def _leaf(stored: Any, prefix: tuple[Any, ...], path: tuple[Any, ...], like: Any) -> Any:
    value, name = _follow(stored, path), jax.tree_util.keystr((*prefix, *path))
    if value is _MISSING or jnp.shape(value) != jnp.shape(like):
        found = "missing" if value is _MISSING else f"of shape {jnp.shape(value)}"
        raise ValueError(
            f"saved{name} is {found}, but like has one of shape {jnp.shape(like)}. Build like with "
            "the parameters and the preconditioner of the run that was saved."
        )
    if isinstance(value, jax.ShapeDtypeStruct):
        raise TypeError(f"like{name} is only a shape. Pass what optimizer.init returns.")
    if not isinstance(like, jax.Array):
        return value
    array = jnp.asarray(value, like.dtype)
    return array if isinstance(like, jax.core.Tracer) else jax.device_put(array, like.sharding)


def _follow(node: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        node = _child(
            node, next(getattr(key, n) for n in ("name", "idx", "key") if hasattr(key, n))
        )
    return node


def _child(node: Any, name: Any) -> Any:
    """Look a child up in a node, or in the dictionary or list that it was saved as."""
    if isinstance(node, Mapping):
        return node.get(name, node.get(str(name), _MISSING))
    if isinstance(name, int):
        return node[name] if isinstance(node, list | tuple) and name < len(node) else _MISSING
    return getattr(node, name, _MISSING)
