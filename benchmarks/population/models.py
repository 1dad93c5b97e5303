"""The small networks of the `training` population. All have `OUTPUTS` outputs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.tasks.layers import standardize

Params = dict[str, Array]
OUTPUTS, FEATURES = 12, 24


class Model(NamedTuple):
    """A family of networks.

    Attributes:
        shapes: Of the leaves. A vector starts at 0, or at 1 if it is named "gain".
        forward: Maps parameters and inputs to outputs.
        batch_sizes: Those that are compiled.
        examples: The most that a run may see, so that it takes about a second at most.
        tokens: The vocabulary and the tokens in an example, or None for `FEATURES` real inputs.
    """

    shapes: dict[str, tuple[int, ...]]
    forward: Callable[[Params, Array], Array]
    batch_sizes: tuple[int, ...]
    examples: int
    tokens: tuple[int, int] | None = None


def _linear(p: Params, x: Array) -> Array:
    return x @ p["head"] + p["offset"]


def _mlp(activation: Callable[[Array], Array]) -> Callable[[Params, Array], Array]:
    def forward(p: Params, x: Array) -> Array:
        return _linear(p, activation(activation(x @ p["first"] + p["bias"]) @ p["second"]))

    return forward


def _convolution(p: Params, x: Array) -> Array:
    # By patches, since XLA's convolutions are slow inside a loop on the CPU.
    def convolve(image: Array, kernel: Array) -> Array:
        _, height, width, _ = image.shape
        padded = jnp.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
        shifted = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
        return jnp.concatenate(shifted, -1) @ kernel.reshape(-1, kernel.shape[-1])

    hidden = jax.nn.relu(convolve(x.reshape(-1, 3, 4, 2), p["first"]) + p["bias"])
    return _linear(p, hidden.reshape(len(x), -1))


def _recurrent(p: Params, x: Array) -> Array:
    hidden = jnp.zeros((len(x), len(p["bias"])))
    for inputs in jnp.split(x, 6, axis=1):
        hidden = jnp.tanh(inputs @ p["first"] + hidden @ p["second"] + p["bias"])
    return _linear(p, hidden)


def _transformer(p: Params, tokens: Array) -> Array:
    """One block, of which only the last position is read."""
    x = p["table"][tokens] + p["positions"]
    normed = standardize(x)
    logits = jnp.sum((normed[:, -1] @ p["query"])[:, None] * (normed @ p["key"]), -1) / 4
    last = x[:, -1] + jnp.sum(jax.nn.softmax(logits)[..., None] * normed, 1) @ p["value"]
    last += jax.nn.gelu(standardize(last) @ p["first"]) @ p["second"]
    return _linear(p, standardize(last) * p["gain"])


def _embedding(p: Params, tokens: Array) -> Array:
    return _linear(p, p["table"][tokens].sum(1))


_FROZEN = [
    np.float32(np.random.default_rng(rows).normal(size=(rows, columns)) / rows**0.5)
    for rows, columns in ((FEATURES, 48), (48, OUTPUTS))
]


def _lora(p: Params, x: Array) -> Array:
    hidden = jnp.tanh(x @ _FROZEN[0] + x @ p["first"] @ p["first_up"] / 2)
    return hidden @ _FROZEN[1] + hidden @ p["second"] @ p["second_up"] / 2


def _with_head(width: int, **shapes: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    return shapes | {"head": (width, OUTPUTS), "offset": (OUTPUTS,)}


_MLP = _with_head(32, first=(FEATURES, 32), bias=(32,), second=(32, 32))
_ATTENTION = {name: (16, 16) for name in ("query", "key", "value")}
MODELS = {
    "linear": Model(_with_head(FEATURES), _linear, (8, 64, 2048), 2_000_000),
    "relu": Model(_MLP, _mlp(jax.nn.relu), (8, 64, 2048), 1_300_000),
    "tanh": Model(_MLP, _mlp(jnp.tanh), (16, 256), 1_300_000),
    "convolution": Model(
        _with_head(72, first=(3, 3, 2, 6), bias=(6,)), _convolution, (16, 128), 320_000
    ),
    "recurrent": Model(
        _with_head(24, first=(4, 24), second=(24, 24), bias=(24,)), _recurrent, (16, 128), 320_000
    ),
    "transformer": Model(
        _with_head(
            16,
            table=(32, 16),
            positions=(6, 16),
            first=(16, 32),
            second=(32, 16),
            gain=(16,),
            **_ATTENTION,
        ),
        _transformer,
        (16, 128),
        160_000,
        tokens=(32, 6),
    ),
    "embedding": Model(_with_head(8, table=(300, 8)), _embedding, (32, 512), 640_000, (300, 2)),
    "lora": Model(
        {"first": (FEATURES, 4), "first_up": (4, 48), "second": (48, 4), "second_up": (4, OUTPUTS)},
        _lora,
        (8, 128),
        640_000,
    ),
}
