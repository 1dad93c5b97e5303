"""Find the largest Gauss-Newton and Hessian eigenvalues of the pretrained distilgpt2.

The model has 82 million parameters and 50,257 classes. The first run downloads its 350 MB from the
Hugging Face hub. The loss is the mean cross-entropy of the next token, on the opening of Lewis
Carroll's "Alice's Adventures in Wonderland".
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import curvature

Params = dict[str, Array]

TEXT = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having "
    "nothing to do: once or twice she had peeped into the book her sister was reading, but it had "
    'no pictures or conversations in it, "and what is the use of a book," thought Alice, "without '
    'pictures or conversations?" So she was considering in her own mind (as well as she could, '
    "for the hot day made her feel very sleepy and stupid), whether the pleasure of making a "
    "daisy-chain would be worth the trouble of getting up and picking the daisies, when suddenly "
    "a White Rabbit with pink eyes ran close by her."
)


class Checkpoint(NamedTuple):
    params: Params
    config: dict[str, Any]
    encode: Callable[[str], list[int]]


def download(name: str = "distilbert/distilgpt2") -> Checkpoint:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    params = {
        key.removeprefix("transformer."): jnp.asarray(array)
        for key, array in load_file(hf_hub_download(name, "model.safetensors")).items()
        # The file also stores each layer's causal mask, which is no parameter.
        if not key.endswith(".attn.bias")
    }
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    return Checkpoint(params, config, lambda text: tokenizer.encode(text).ids)


def gpt2(params: Params, tokens: Array, config: dict[str, Any]) -> Array:
    """Return the logits of the next token at each position (Radford et al., 2019)."""

    def dense(name: str, x: Array) -> Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def layer_norm(name: str, x: Array) -> Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{index}" for index in range(config["n_layer"])):
        heads = dense(f"{block}.attn.c_attn", layer_norm(f"{block}.ln_1", x))
        query, key, value = jnp.unstack(
            heads.reshape(*tokens.shape, 3, config["n_head"], -1), axis=2
        )
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{block}.mlp.c_fc", layer_norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", hidden)
    return jnp.einsum("btd,vd->btv", layer_norm("ln_f", x), params["wte.weight"])


def main(load: Callable[[], Checkpoint] = download, k: int = 3) -> dict[str, np.ndarray]:
    """Print a table of the k largest eigenvalues of both matrices, and return them."""
    params, config, encode = load()
    started = time.perf_counter()
    text = jnp.array([encode(TEXT)[: config["n_positions"] + 1]])
    batch = {"tokens": text[:, :-1], "targets": text[:, 1:]}

    def forward_fn(params: Params, batch: dict[str, Array]) -> Array:
        return gpt2(params, batch["tokens"], config)

    def loss_fn(logits: Array, batch: dict[str, Array]) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    def loss(params: Params, batch: dict[str, Array]) -> Array:
        return loss_fn(forward_fn(params, batch), batch)

    def largest(params: Params, name: str) -> tuple[Array, Array, Array]:
        if name == "Hessian":
            operator = curvature.hessian(loss, params, batch=batch)
        else:
            operator = curvature.gauss_newton(forward_fn, loss_fn, params, batch=batch)
        # Each vector of the basis is as large as the model, so the basis is kept small.
        pairs = curvature.eigenpairs(
            operator, k, key=jax.random.key(0), rtol=0.01, basis_size=k + 6
        )
        return pairs.values, pairs.residual_norms, pairs.converged

    print(
        f"{optax.tree.size(params):,} parameters, {batch['tokens'].size} tokens, "
        f"loss {jax.jit(loss)(params, batch):.3f}"
    )
    print("matrix         eigenvalue   residual   converged", flush=True)
    results = {}
    for name in ("Gauss-Newton", "Hessian"):
        values, residuals, converged = jax.jit(largest, static_argnums=1)(params, name)
        for value, residual, flag in zip(values, residuals, converged, strict=True):
            print(f"{name:12} {value:12.1f} {residual:10.2f}   {flag}", flush=True)
        results[name] = np.asarray(values)
    # macOS counts bytes, and Linux kibibytes.
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{time.perf_counter() - started:.0f} s, peak memory {peak / 1e9:.1f} GB")
    return results


if __name__ == "__main__":
    main()
