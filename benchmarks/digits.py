"""The small convolutional network on which error bars and influence are measured."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.tasks import mnist
from benchmarks.tasks.layers import Layer, dense, init_kernel, softmax_loss

KERNELS = ((5, 5, 1, 8), (3, 3, 8, 16), (3, 3, 16, 16), (256, 10))  # sides 28 → 14 → 7 → 4
EXAMPLES, STEPS, BATCH_SIZE = 10_000, 800, 64

Batch = dict[str, Array]


def features(params: list[Layer], images: Array) -> Array:
    x = images[..., None]
    for layer in params[:-1]:
        x = jax.lax.conv_general_dilated(
            x, layer["kernel"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + layer["bias"])
    return x.reshape(len(x), -1)


def forward_fn(params: list[Layer], batch: Batch) -> Array:
    return dense(params[-1], features(params, batch["x"]))


def load(folder: Path, split: str, count: int = EXAMPLES) -> Batch:
    return {name: np.array(leaf[:count]) for name, leaf in mnist.load(folder, split).items()}


def batches(data: Batch, size: int) -> list[Batch]:
    starts = range(0, len(data["y"]), size)
    return [{name: leaf[start : start + size] for name, leaf in data.items()} for start in starts]


def trained(data: Batch) -> list[Layer]:
    rng = np.random.default_rng(0)
    params = [{"kernel": init_kernel(rng, *s), "bias": jnp.zeros(s[-1])} for s in KERNELS]
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))

    @jax.jit
    def step(params: list[Layer], state: optax.OptState, batch: Batch) -> tuple:
        grads = jax.grad(lambda params: softmax_loss(forward_fn(params, batch), batch))(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(STEPS):
        chosen = rng.integers(len(data["y"]), size=BATCH_SIZE)
        params, state = step(params, state, {name: leaf[chosen] for name, leaf in data.items()})
    return params
