"""The learning rate and the weight decay, which all the optimizers read alike."""

import warnings

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from curvature.extend import PyTree, trees, validation


def check(learning_rate: optax.ScalarOrSchedule, weight_decay: ArrayLike, mask: PyTree) -> None:
    if not callable(learning_rate):
        validation.check_nonnegative("learning_rate", learning_rate)
    validation.check_nonnegative("weight_decay", weight_decay)
    is_injected = isinstance(learning_rate, jax.Array) and isinstance(weight_decay, jax.Array)
    if is_injected and isinstance(mask, bool | jax.Array):
        message = (
            "weight_decay_mask is one boolean, as when optax.inject_hyperparams takes a function "
            'for a schedule and calls it. Add "weight_decay_mask" to its static_args.'
        )
        # Only True can have been meant.
        if mask is not True:
            raise TypeError(message)
        warnings.warn(message, stacklevel=3)


def rate_at(learning_rate: optax.ScalarOrSchedule, count: Array) -> ArrayLike:
    return learning_rate(count) if callable(learning_rate) else learning_rate


def decays(weight_decay: ArrayLike) -> bool:
    """Return False if the decay is known to be zero while tracing."""
    return not (isinstance(weight_decay, int | float) and weight_decay == 0)


def decay_per_leaf(weight_decay: ArrayLike, mask: PyTree, params: PyTree) -> PyTree:
    mask = True if mask is None else mask
    # An Equinox module of booleans is callable, but it is a mask already.
    if callable(mask) and jax.tree_util.all_leaves([mask]):
        mask = mask(params)
    try:
        flags = jax.tree.broadcast(mask, params)
    except ValueError as error:
        raise ValueError(
            "weight_decay_mask does not match params. Pass a pytree of booleans with the "
            "structure of params (or a prefix of it), or a function that returns one."
        ) from error
    if any(jnp.ndim(flag) for flag in jax.tree.leaves(flags)):
        raise ValueError("weight_decay_mask holds an array. Give one boolean for each leaf.")
    decay = jnp.asarray(weight_decay, trees.scalar_dtype(params))
    return jax.tree.map(lambda flag: jnp.where(flag, decay, 0), flags)
