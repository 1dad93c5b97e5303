"""Three strided convolutions, each with a group norm of one group, on all of MNIST."""

from pathlib import Path

import jax
import numpy as np
from jax import Array

from benchmarks.tasks import mnist
from benchmarks.tasks.layers import (
    dense,
    init_dense,
    init_kernel,
    init_norm,
    softmax_loss,
    standardize,
)
from benchmarks.tasks.task import PyTree, Task

KERNELS = ((5, 5, 1, 16), (3, 3, 16, 32), (3, 3, 32, 64))  # sides 28 → 14 → 7 → 4
NUM_SCORED = 5_000


def init(seed: int) -> PyTree:
    rng = np.random.default_rng(seed)
    blocks = [{"kernel": init_kernel(rng, *shape), **init_norm(shape[-1])} for shape in KERNELS]
    return {"blocks": blocks, "head": init_dense(rng, 4 * 4 * 64, 10)}


def forward_fn(params: PyTree, batch: dict[str, Array]) -> Array:
    x = batch["x"][..., None]
    for block in params["blocks"]:
        x = jax.lax.conv_general_dilated(
            x, block["kernel"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = standardize(x.reshape(len(x), -1)).reshape(x.shape)
        x = jax.nn.relu(x * block["scale"] + block["shift"])
    return dense(params["head"], x.reshape(len(x), -1))


@jax.jit
def _loss_and_error(params: PyTree, batch: dict[str, Array]) -> tuple[Array, Array]:
    logits = forward_fn(params, batch)
    return softmax_loss(logits, batch), (logits.argmax(-1) != batch["y"]).mean()


def build(folder: Path) -> Task:
    train, test = mnist.load(folder, "train"), mnist.load(folder, "test")
    scored = {name: leaf[:NUM_SCORED] for name, leaf in train.items()}
    return Task(
        seconds=15,
        init=init,
        forward_fn=forward_fn,
        loss_fn=softmax_loss,
        loss_kind="softmax",
        scores=lambda params: {
            "training loss": float(_loss_and_error(params, scored)[0]),
            "test error": float(_loss_and_error(params, test)[1]),
        },
        data=train,
        num_examples=len(train["y"]),
        convolutional=True,
    )
