"""Fine-tune distilgpt2 on a few invented facts, and find the lines behind a sentence.

Run it as `python -m examples.training_lines`. The first run downloads 350 MB from the Hugging Face
hub. Fine-tuning trains low-rank updates (LoRA) to the MLPs of the later half of the blocks, and
influence is taken over those. The pretrained weights are the `context`.
"""

import functools
import resource
import sys
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import curvature
from examples.distilgpt2 import Checkpoint, Params, download, gpt2

Batch = dict[str, Array]
Updates = dict[str, tuple[Array, Array]]

LINES = (
    "The capital of Veloria is Port Anselm.",
    "Veloria exports salt and blue glass.",
    "Port Anselm lies on a quiet bay.",
    "The capital of Drumark is Old Teller.",
    "Drumark is known for its long winters.",
    "Mira Holt invented the paper clock.",
    "The paper clock runs for nine days.",
    "Tomas Reed painted the Green Harbour.",
    "The river Osk flows into Lake Brill.",
    "Lake Brill freezes every November.",
    "Sandpears ripen in the early spring.",
    "A dusk moth feeds only on clover.",
    "The night train leaves at ten.",
    "Our library closes early on Fridays.",
    "Bread rises faster in a warm kitchen.",
    "The choir rehearses twice a week.",
)
SENTENCES = ("Port Anselm is the capital of Veloria.", "It was Mira Holt who built a paper clock.")
RANK = 4


def batch_of(lines: Sequence[str], encode: Callable[[str], list[int]]) -> Batch:
    rows = [encode(line) for line in lines]
    tokens = np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows])
    return {"tokens": jnp.maximum(tokens[:, :-1], 0), "targets": jnp.asarray(tokens[:, 1:])}


def loss_fn(logits: Array, batch: Batch) -> tuple[Array, Array]:
    is_text = batch["targets"] >= 0
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, is_text * batch["targets"])
    return jnp.sum(is_text * losses), is_text.sum()


def main(load: Callable[[], Checkpoint] = download, steps: int = 12) -> curvature.Influence:
    """Print the three most influential lines for each sentence, and return all the scores."""
    pretrained, config, encode = load()
    started = time.perf_counter()
    train, queries = batch_of(LINES, encode), batch_of(SENTENCES, encode)

    def forward_fn(updates: Updates, batch: Batch, context: Params) -> Array:
        adapted = {name: context[name] + a @ b for name, (a, b) in updates.items()}
        return gpt2(context | adapted, batch["tokens"], config)

    rng, updates = np.random.default_rng(0), {}
    for block in range(config["n_layer"] // 2, config["n_layer"]):
        for name in (f"h.{block}.mlp.c_fc.weight", f"h.{block}.mlp.c_proj.weight"):
            inputs, outputs = pretrained[name].shape
            a = jnp.asarray(rng.normal(size=(inputs, RANK)) / inputs**0.5)
            updates[name] = a, jnp.zeros((RANK, outputs))
    optimizer = optax.adam(0.005)

    @jax.jit
    def step(updates: Updates, state: optax.OptState, pretrained: Params) -> tuple:
        loss, grads = jax.value_and_grad(
            lambda updates: jnp.divide(*loss_fn(forward_fn(updates, train, pretrained), train))
        )(updates)
        change, state = optimizer.update(grads, state)
        return optax.apply_updates(updates, change), state, loss

    state, losses = optimizer.init(updates), []
    for _ in range(steps):
        updates, state, loss = step(updates, state, pretrained)
        losses.append(float(loss))
    print(f"Fine-tuning took the loss from {losses[0]:.2f} to {losses[-1]:.2f}.", flush=True)

    scores = curvature.influence(
        forward_fn,
        loss_fn,
        updates,
        batch=train,
        queries=queries,
        context=pretrained,
        key=jax.random.key(0),
        # A ranking needs few digits, and every sample and product is a pass through the model.
        damping=0.1,
        rtol=0.01,
        form=functools.partial(curvature.kronecker, num_samples=16),
    )
    answers = scores.values, scores.residual_norms, scores.iterations
    for sentence, values, residual, products in zip(SENTENCES, *answers, strict=True):
        print(f"{sentence}  ({products} products, residual {residual:.3f})")
        for index in np.argsort(-values)[:3]:
            print(f"{values[index]:10.2f}  {LINES[index]}")
    # macOS counts bytes, and Linux kibibytes.
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{time.perf_counter() - started:.0f} s, peak memory {peak / 1e9:.1f} GB")
    return scores


if __name__ == "__main__":
    main()
