"""The few layers and losses that the tasks share."""

import math
from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Layer = dict[str, Array]


def init_kernel(rng: np.random.Generator, *shape: int) -> Array:
    """Draw from N(0, 1/fan-in), with NumPy so that every JAX version starts from one point."""
    return jnp.asarray(rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1])))


def init_dense(rng: np.random.Generator, inputs: int, outputs: int) -> Layer:
    return {"kernel": init_kernel(rng, inputs, outputs), "bias": jnp.zeros(outputs)}


def init_mlp(widths: Sequence[int], seed: int) -> list[Layer]:
    rng = np.random.default_rng(seed)
    return [init_dense(rng, inputs, outputs) for inputs, outputs in pairwise(widths)]


def init_norm(width: int) -> Layer:
    return {"scale": jnp.ones(width), "shift": jnp.zeros(width)}


def dense(layer: Layer, x: Array) -> Array:
    return x @ layer["kernel"] + layer["bias"]


def layer_norm(layer: Layer, x: Array) -> Array:
    return standardize(x) * layer["scale"] + layer["shift"]


def standardize(x: Array) -> Array:
    """Give the last axis zero mean and unit variance."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)


def softmax_loss(logits: Array, batch: dict[str, Array]) -> Array:
    """Return the mean cross-entropy against the integer labels `batch["y"]`."""
    targets = jax.nn.one_hot(batch["y"], logits.shape[-1], dtype=logits.dtype)
    return -(targets * jax.nn.log_softmax(logits)).sum(-1).mean()
