"""The MNIST autoencoder of Martens (2010), at its full size. His training error is 1.40."""

from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.tasks import autoencoder, mnist
from benchmarks.tasks.layers import Layer
from benchmarks.tasks.task import Task

WIDTHS = (784, 1000, 500, 250, 30, 250, 500, 1000, 784)
INPUTS_OF_A_UNIT = 15


def init(seed: int) -> list[Layer]:
    rng = np.random.default_rng(seed)

    def sparse(inputs: int, outputs: int) -> Layer:
        weights = rng.normal(size=(inputs, outputs))
        weights[INPUTS_OF_A_UNIT:] = 0
        return {"kernel": jnp.asarray(rng.permuted(weights, axis=0)), "bias": jnp.zeros(outputs)}

    return [sparse(*pair) for pair in pairwise(WIDTHS)]


def forward_fn(params: list[Layer], batch: dict[str, Array]) -> Array:
    return autoencoder.forward_fn(params, batch, jax.nn.sigmoid)


def build(folder: Path) -> Task:
    train, test = (mnist.load(folder, split)["x"].reshape(-1, 784) for split in ("train", "test"))

    @jax.jit
    def error(params: list[Layer], images: Array) -> Array:
        def of_part(x: Array) -> Array:
            return autoencoder.squared_error(forward_fn(params, {"x": x}), x)

        return jax.lax.map(of_part, images.reshape(-1, 1000, 784)).mean()

    return Task(
        seconds=1500,
        slice_seconds=100,
        init=init,
        forward_fn=forward_fn,
        loss_fn=autoencoder.loss_fn,
        loss_kind="sigmoid",
        scores=lambda params: {
            "error": float(error(params, train)),
            "test error": float(error(params, test)),
        },
        data={"x": train},
        num_examples=len(train),
    )
