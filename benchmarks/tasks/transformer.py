"""A character-level transformer on the prose of Python's language reference.

The text ships with the interpreter, as `pydoc_data.topics`, and differs between Python versions:
run every contestant on the same one.
"""

import math
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.tasks.layers import (
    dense,
    init_dense,
    init_kernel,
    init_norm,
    layer_norm,
    softmax_loss,
)
from benchmarks.tasks.task import PyTree, Task

LAYERS, WIDTH, HEADS, CONTEXT = 2, 64, 4, 64
VOCABULARY = 96  # printable ASCII, and one symbol for the end of a paragraph
NUM_SCORED = 256  # sequences, of each of the two texts


def init(seed: int) -> PyTree:
    rng = np.random.default_rng(seed)

    def block() -> PyTree:
        return {
            **{name: init_kernel(rng, WIDTH, WIDTH) for name in ("query", "key", "value", "out")},
            "attention_norm": init_norm(WIDTH),
            "mlp_norm": init_norm(WIDTH),
            "up": init_dense(rng, WIDTH, 4 * WIDTH),
            "down": init_dense(rng, 4 * WIDTH, WIDTH),
        }

    return {
        "embedding": {
            "tokens": init_kernel(rng, VOCABULARY, WIDTH),
            "positions": init_kernel(rng, CONTEXT, WIDTH),
        },
        "blocks": [block() for _ in range(LAYERS)],
        "norm": init_norm(WIDTH),
        "head": init_dense(rng, WIDTH, VOCABULARY),
    }


def _attend(block: PyTree, x: Array) -> Array:
    query, key, value = (
        (x @ block[name]).reshape(-1, CONTEXT, HEADS, WIDTH // HEADS).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    logits = query @ key.mT / math.sqrt(WIDTH // HEADS)
    weights = jax.nn.softmax(jnp.where(np.tri(CONTEXT, dtype=bool), logits, -1e9))
    return (weights @ value).swapaxes(1, 2).reshape(x.shape) @ block["out"]


def forward_fn(params: PyTree, batch: dict[str, Array]) -> Array:
    x = params["embedding"]["tokens"][batch["x"]] + params["embedding"]["positions"]
    x = x.reshape(-1, WIDTH)
    for block in params["blocks"]:
        x += _attend(block, layer_norm(block["attention_norm"], x))
        hidden = dense(block["up"], layer_norm(block["mlp_norm"], x))
        x += dense(block["down"], jax.nn.gelu(hidden))
    logits = dense(params["head"], layer_norm(params["norm"], x))
    return logits.reshape(-1, CONTEXT, VOCABULARY)


def _encode(paragraphs: list[str]) -> Array:
    text = "\x7f".join(paragraphs).encode("ascii", "ignore")
    return jnp.asarray(np.frombuffer(text, np.uint8) - ord(" "), jnp.int32)


def paragraphs() -> tuple[list[str], list[str]]:
    """Hold out every tenth paragraph. The topics overlap, so repeated ones are dropped first."""
    pieces = (piece for name in sorted(topics) for piece in topics[name].split("\n\n"))
    distinct = list(dict.fromkeys(" ".join(piece.split()) for piece in pieces))
    return [piece for index, piece in enumerate(distinct) if index % 10], distinct[::10]


def _windows(text: Array, starts: Array) -> dict[str, Array]:
    tokens = text[starts[:, None] + jnp.arange(CONTEXT + 1)[None]]
    return {"x": tokens[:, :-1], "y": tokens[:, 1:]}


@jax.jit
def _mean_loss(params: PyTree, text: Array) -> Array:
    batch = _windows(text, jnp.arange(NUM_SCORED) * ((len(text) - CONTEXT) // NUM_SCORED))
    return softmax_loss(forward_fn(params, batch), batch)


def build(_: Path) -> Task:
    train, held_out = map(_encode, paragraphs())
    return Task(
        seconds=15,
        init=init,
        forward_fn=forward_fn,
        loss_fn=softmax_loss,
        loss_kind="softmax",
        scores=lambda params: {
            "training loss": float(_mean_loss(params, train)),
            "held-out loss": float(_mean_loss(params, held_out)),
        },
        data=train,
        num_examples=len(train) - CONTEXT,
        gather=_windows,
    )
