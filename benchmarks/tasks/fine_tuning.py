"""LoRA (Hu et al., 2021) on the attention of the pretrained distilgpt2.

The text is the prose of Python's language reference, as in the transformer task.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.tasks.layers import init_kernel
from benchmarks.tasks.task import PyTree, Task
from benchmarks.tasks.transformer import paragraphs
from examples import distilgpt2

RANK, CONTEXT = 8, 64
ADAPTED = ("attn.c_attn", "attn.c_proj")
NUM_SCORED = 32  # sequences


class Adapted:
    """The frozen weight W plus the update AB, for `x @ weight`, without forming their sum."""

    # JAX leaves the product to an operand that it does not know.
    def __init__(self, weight: Array, factors: dict[str, Array]) -> None:
        self.weight, self.factors = weight, factors

    def __rmatmul__(self, x: Array) -> Array:
        return x @ self.weight + x @ self.factors["a"] @ self.factors["b"]


def loss_fn(logits: Array, batch: PyTree) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def gather(data: PyTree, starts: Array) -> PyTree:
    tokens = data["text"][starts[:, None] + jnp.arange(CONTEXT + 1)]
    return {"frozen": data["frozen"], "x": tokens[:, :-1], "y": tokens[:, 1:]}


def build(_: Path) -> Task:
    frozen, config, encode = distilgpt2.download()
    train, held_out = (jnp.array(encode("\n".join(text)), jnp.int32) for text in paragraphs())
    names = [f"h.{i}.{layer}.weight" for i in range(config["n_layer"]) for layer in ADAPTED]

    def init(seed: int) -> PyTree:
        rng = np.random.default_rng(seed)
        return {
            name: {
                "a": init_kernel(rng, len(frozen[name]), RANK),
                "b": jnp.zeros((RANK, frozen[name].shape[1])),
            }
            for name in names
        }

    def forward_fn(params: PyTree, batch: PyTree) -> Array:
        adapted = {name: Adapted(batch["frozen"][name], params[name]) for name in names}
        return distilgpt2.gpt2(batch["frozen"] | adapted, batch["x"], config)

    @jax.jit
    def mean_loss(params: PyTree, frozen: PyTree, text: Array) -> Array:
        starts = jnp.arange(NUM_SCORED) * ((len(text) - CONTEXT) // NUM_SCORED)
        batch = gather({"frozen": frozen, "text": text}, starts)
        return loss_fn(forward_fn(params, batch), batch)

    return Task(
        seconds=24,
        slice_seconds=6,
        init=init,
        forward_fn=forward_fn,
        loss_fn=loss_fn,
        loss_kind="softmax",
        scores=lambda params: {"held-out loss": float(mean_loss(params, frozen, held_out))},
        data={"frozen": frozen, "text": train},
        num_examples=len(train) - CONTEXT,
        gather=gather,
    )
