"""Every use of `jax.extend` and of `eval_jaxpr`, which may change in any release of JAX.

A name is imported when it is first read, so that a change breaks only what needs that name.
"""

import importlib
from typing import Any

import jax

eval_jaxpr = jax.core.eval_jaxpr
_TYPES = ("ClosedJaxpr", "Jaxpr", "Literal")


def __getattr__(name: str) -> Any:
    if name not in _TYPES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module("jax.extend.core"), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"JAX {jax.__version__} has no jax.extend.core.{name}. Upgrade curvature-jax, or "
            "install an earlier JAX."
        ) from error
