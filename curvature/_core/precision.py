"""Passes through the model for what is then factored or solved for.

By default an accelerator rounds the factors of a float32 product to three digits, and a matrix of
such products is indefinite at any small damping. A precision that the model names is kept.
"""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """A context, or a decorator, for tracing the model."""
    with jax.default_matmul_precision("highest"):
        yield
