"""A deep, ill-conditioned autoencoder on the first 10,000 MNIST training images."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.tasks import mnist
from benchmarks.tasks.layers import Layer, dense, init_mlp
from benchmarks.tasks.task import PyTree, Task

WIDTHS = (784, 256, 128, 64, 16, 64, 128, 256, 784)
LINEAR_LAYERS = (3, 7)  # the code and the output
NUM_IMAGES, NUM_HELD_OUT = 10_000, 2_000


def forward_fn(
    params: list[Layer], batch: dict[str, Array], activation: Callable[[Array], Array] = jnp.tanh
) -> Array:
    x = batch["x"]
    for index, layer in enumerate(params):
        x = dense(layer, x)
        if index not in LINEAR_LAYERS:
            x = activation(x)
    return x


def loss_fn(logits: Array, batch: dict[str, Array]) -> Array:
    """Return the sigmoid cross-entropy, summed over pixels and averaged over images."""
    return (jax.nn.softplus(logits) - batch["x"] * logits).sum(-1).mean()


def squared_error(logits: Array, images: Array) -> Array:
    return jnp.square(jax.nn.sigmoid(logits) - images).sum(-1).mean()


def build(folder: Path, forward_fn: Callable[[PyTree, PyTree], Array] = forward_fn) -> Task:
    @jax.jit
    def error(params: PyTree, batch: dict[str, Array]) -> Array:
        return squared_error(forward_fn(params, batch), batch["x"])

    data = {"x": mnist.load(folder, "train")["x"][:NUM_IMAGES].reshape(NUM_IMAGES, -1)}
    held_out = {"x": mnist.load(folder, "test")["x"][:NUM_HELD_OUT].reshape(NUM_HELD_OUT, -1)}
    return Task(
        seconds=30,
        init=partial(init_mlp, WIDTHS),
        forward_fn=forward_fn,
        loss_fn=loss_fn,
        loss_kind="sigmoid",
        scores=lambda params: {
            "error": float(error(params, data)),
            "held-out error": float(error(params, held_out)),
        },
        data=data,
        num_examples=NUM_IMAGES,
    )
