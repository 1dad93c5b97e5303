"""A residual GELU network with layer norm, which reconstructs MNIST through a narrow code."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from jax import Array

from benchmarks.tasks import autoencoder
from benchmarks.tasks.layers import dense, init_dense, init_norm, layer_norm
from benchmarks.tasks.task import PyTree, Task

PIXELS, WIDTH, CODE, BLOCKS = 784, 128, 16, 2


def init(seed: int) -> PyTree:
    rng = np.random.default_rng(seed)

    def block() -> PyTree:
        up, down = init_dense(rng, WIDTH, 2 * WIDTH), init_dense(rng, 2 * WIDTH, WIDTH)
        return {"norm": init_norm(WIDTH), "up": up, "down": down}

    def half(inputs: int, outputs: int) -> PyTree:
        return {
            "first": init_dense(rng, inputs, WIDTH),
            "blocks": [block() for _ in range(BLOCKS)],
            "norm": init_norm(WIDTH),
            "last": init_dense(rng, WIDTH, outputs),
        }

    return [half(PIXELS, CODE), half(CODE, PIXELS)]


def forward_fn(params: PyTree, batch: dict[str, Array]) -> Array:
    x = batch["x"]
    for half in params:
        x = dense(half["first"], x)
        for block in half["blocks"]:
            x += dense(block["down"], jax.nn.gelu(dense(block["up"], layer_norm(block["norm"], x))))
        x = dense(half["last"], layer_norm(half["norm"], x))
    return x


def build(folder: Path) -> Task:
    return dataclasses.replace(autoencoder.build(folder, forward_fn), init=init, seconds=15)
