"""Tiny models of seven families, in plain JAX: `FAMILIES[name](seed, dtype)` gives a `Family`.

All have a few hundred parameters at most, and six examples on the leading axis. The functions do
not depend on the seed, so one compilation serves all seeds. Only `wide_resnet` couples examples.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

EXAMPLES = 6
CLASSES = 3


class Family(NamedTuple):
    forward_fn: Callable
    loss_fn: Callable
    params: Any
    batch: Any


def classifier(seed=0, dtype="float32"):
    """Two ReLU layers and a softmax."""
    rng = np.random.default_rng(seed)
    params = [_dense(rng, 4, 8), _dense(rng, 8, 6), _dense(rng, 6, CLASSES)]
    batch = {"x": rng.normal(size=(EXAMPLES, 4)), "labels": _labels(rng, EXAMPLES)}
    return _family(_classifier, _cross_entropy, params, batch, dtype)


def _classifier(params, batch):
    hidden = batch["x"]
    for layer in params[:-1]:
        hidden = jax.nn.relu(_apply(layer, hidden))
    return _apply(params[-1], hidden)


def conv_autoencoder(seed=0, dtype="float32"):
    """A convolution and max pooling down, a transposed convolution up, and squared error."""
    rng = np.random.default_rng(seed)
    params = {"encoder": _dense(rng, 3, 3, 1, 5), "decoder": _dense(rng, 4, 4, 5, 1)}
    rows, columns = rng.normal(size=(2, EXAMPLES, 1, 1, 1))
    ramp = np.linspace(-1, 1, 4)
    images = np.sin(rows * ramp[:, None, None] + columns * ramp[:, None])
    images += 0.05 * rng.normal(size=images.shape)
    return _family(_conv_autoencoder, _reconstruction_error, params, {"images": images}, dtype)


def _conv_autoencoder(params, batch):
    encoder, decoder = params["encoder"], params["decoder"]
    hidden = jnp.tanh(_convolve(encoder["kernel"], batch["images"]) + encoder["bias"])
    code = lax.reduce_window(hidden, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return lax.conv_transpose(code, decoder["kernel"], (2, 2), "SAME") + decoder["bias"]


def _reconstruction_error(outputs, batch):
    return jnp.mean(jnp.sum((outputs - batch["images"]) ** 2, axis=(1, 2, 3)))


def wide_resnet(seed=0, dtype="float32"):
    """One widening pre-activation block (Zagoruyko and Komodakis, 2016), in training mode."""
    rng = np.random.default_rng(seed)
    params = {
        "stem": _kernel(rng, 3, 3, 1, 2),
        "convolutions": [_kernel(rng, 3, 3, 2, 4), _kernel(rng, 3, 3, 4, 4)],
        "shortcut": _kernel(rng, 1, 1, 2, 4),
        "norms": [_norm(rng, 2), _norm(rng, 4), _norm(rng, 4)],
        "head": _dense(rng, 4, CLASSES),
    }
    batch = {"images": rng.normal(size=(EXAMPLES, 4, 4, 1)), "labels": _labels(rng, EXAMPLES)}
    return _family(_wide_resnet, _cross_entropy, params, batch, dtype)


def _wide_resnet(params, batch):
    def activate(index, x):
        return jax.nn.relu(_normalize(params["norms"][index], x, axis=(0, 1, 2)))

    entry = activate(0, _convolve(params["stem"], batch["images"]))
    hidden = activate(1, _convolve(params["convolutions"][0], entry, stride=2))
    hidden = _convolve(params["convolutions"][1], hidden)
    hidden += _convolve(params["shortcut"], entry, stride=2)
    return _apply(params["head"], activate(2, hidden).mean(axis=(1, 2)))


def graph_network(seed=0, dtype="float32"):
    """Message passing that labels nodes. Each graph is padded to 4 nodes and 7 edges."""
    rng = np.random.default_rng(seed)
    params = {
        "message": _dense(rng, 6, 4),
        "node": _dense(rng, 7, 8),
        "head": _dense(rng, 8, CLASSES),
    }
    nodes = rng.permutation([2, 2, 3, 3, 4, 4])[:, None]
    batch = {
        "nodes": rng.normal(size=(EXAMPLES, 4, 3)),
        "senders": rng.integers(nodes, size=(EXAMPLES, 7)),
        "receivers": rng.integers(nodes, size=(EXAMPLES, 7)),
        "edge_mask": np.arange(7) < 2 * nodes - 1,
        "mask": np.arange(4) < nodes,
        "labels": _labels(rng, EXAMPLES, 4),
    }
    return _family(_graph_network, _masked_cross_entropy, params, batch, dtype)


def _graph_network(params, batch):
    def label_nodes(nodes, senders, receivers, edge_mask):
        ends = jnp.concatenate([nodes[senders], nodes[receivers]], axis=-1)
        messages = jnp.where(edge_mask[:, None], jnp.tanh(_apply(params["message"], ends)), 0)
        received = jax.ops.segment_sum(messages, receivers, len(nodes))
        hidden = jnp.tanh(_apply(params["node"], jnp.concatenate([nodes, received], axis=-1)))
        return _apply(params["head"], hidden)

    return jax.vmap(label_nodes)(
        batch["nodes"], batch["senders"], batch["receivers"], batch["edge_mask"]
    )


def recommender(seed=0, dtype="float32"):
    """Embedding tables, dense features and their dot products, as in DLRM (Naumov et al., 2019)."""
    rng = np.random.default_rng(seed)
    params = {
        "users": rng.normal(size=(11, 3)) / 2,
        "items": rng.normal(size=(13, 3)) / 2,
        "bottom": _dense(rng, 2, 3),
        "top": [_dense(rng, 6, 6), _dense(rng, 6, 1)],
    }
    batch = {
        "features": rng.normal(size=(EXAMPLES, 2)),
        "user": rng.integers(11, size=EXAMPLES),
        "items": rng.integers(13, size=(EXAMPLES, 2)),
        "clicked": rng.permutation(EXAMPLES) % 2 * 1.0,
    }
    return _family(_recommender, _click_loss, params, batch, dtype)


def _recommender(params, batch):
    dense = jnp.tanh(_apply(params["bottom"], batch["features"]))
    user, items = params["users"][batch["user"]], params["items"][batch["items"]].sum(axis=1)
    vectors = jnp.stack([dense, user, items], axis=1)
    rows, columns = np.triu_indices(3, k=1)
    interactions = jnp.einsum("bid,bjd->bij", vectors, vectors)[:, rows, columns]
    hidden = jax.nn.relu(_apply(params["top"][0], jnp.concatenate([dense, interactions], axis=-1)))
    return _apply(params["top"][1], hidden)[:, 0]


def _click_loss(logits, batch):
    return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, batch["clicked"]))


def rnn(seed=0, dtype="float32"):
    """A scanned tanh RNN that predicts the running sum of its inputs."""
    rng = np.random.default_rng(seed)
    params = {
        "input": _dense(rng, 2, 5),
        "recurrent": _kernel(rng, 5, 5),
        "head": _dense(rng, 5, 2),
    }
    inputs = rng.normal(size=(EXAMPLES, 5, 2)) / 2
    batch = {"inputs": inputs, "targets": inputs.cumsum(axis=1)}
    return _family(_rnn, _squared_error, params, batch, dtype)


def _rnn(params, batch):
    def advance(hidden, drive):
        hidden = jnp.tanh(drive + hidden @ params["recurrent"])
        return hidden, hidden

    drives = _apply(params["input"], batch["inputs"]).swapaxes(0, 1)
    _, states = lax.scan(advance, jnp.zeros_like(drives[0]), drives)
    return _apply(params["head"], states.swapaxes(0, 1))


def _squared_error(outputs, batch):
    return jnp.mean((outputs - batch["targets"]) ** 2)


def transformer(seed=0, dtype="float32"):
    """One causal block with two heads and tied embeddings, which repeats the previous token."""
    rng = np.random.default_rng(seed)
    params = {
        "tokens": rng.normal(size=(CLASSES, 6)) / 2,
        "positions": rng.normal(size=(4, 6)) / 2,
        "norms": [_norm(rng, 6), _norm(rng, 6)],
        "query_key_value": _kernel(rng, 6, 12).reshape(6, 3, 2, 2),
        "merge": _kernel(rng, 2, 2, 6),
        "mlp": [_dense(rng, 6, 6), _dense(rng, 6, 6)],
    }
    tokens = _labels(rng, EXAMPLES, 4)
    lengths = rng.permutation([2, 3, 3, 4, 4, 4])[:, None]
    batch = {
        "tokens": tokens,
        "labels": np.roll(tokens, 1, axis=1),
        "mask": (np.arange(4) > 0) & (np.arange(4) < lengths),
    }
    return _family(_transformer, _masked_cross_entropy, params, batch, dtype)


def _transformer(params, batch):
    hidden = params["tokens"][batch["tokens"]] + params["positions"]
    normed = _normalize(params["norms"][0], hidden, axis=-1)
    query, key, value = jnp.einsum("btd,dphk->pbhtk", normed, params["query_key_value"])
    scores = query @ key.mT / math.sqrt(key.shape[-1])
    weights = jax.nn.softmax(jnp.where(np.tri(4, dtype=bool), scores, -np.inf))
    hidden += jnp.einsum("bhtk,hkd->btd", weights @ value, params["merge"])
    normed = _normalize(params["norms"][1], hidden, axis=-1)
    hidden += _apply(params["mlp"][1], jax.nn.gelu(_apply(params["mlp"][0], normed)))
    return hidden @ params["tokens"].T


FAMILIES = {
    build.__name__: build
    for build in (
        classifier, conv_autoencoder, wide_resnet, graph_network, recommender, rnn, transformer
    )
}  # fmt: skip


def _family(forward_fn, loss_fn, params, batch, dtype):
    # NumPy does all the arithmetic and casting, because each eager JAX operation is compiled.
    def convert(leaf):
        types = {"f": jnp.dtype(dtype), "i": np.int32, "b": bool}
        return jax.device_put(leaf.astype(types[leaf.dtype.kind]))

    return Family(forward_fn, loss_fn, *jax.tree.map(convert, (params, batch)))


def _kernel(rng, *shape):
    return rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1]))


def _dense(rng, *shape):
    return {"kernel": _kernel(rng, *shape), "bias": 0.1 * rng.normal(size=shape[-1])}


def _norm(rng, width):
    return {"scale": 1 + 0.1 * rng.normal(size=width), "offset": 0.1 * rng.normal(size=width)}


def _labels(rng, *shape):
    return rng.permutation(math.prod(shape)).reshape(shape) % CLASSES


def _apply(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def _convolve(kernel, x, stride=1):
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _normalize(norm, x, axis):
    centred = x - x.mean(axis, keepdims=True)
    variance = jnp.mean(centred**2, axis, keepdims=True)
    return centred * lax.rsqrt(variance + 1e-5) * norm["scale"] + norm["offset"]


def _cross_entropy(logits, batch):
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]))


def _masked_cross_entropy(logits, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return jnp.sum(jnp.where(batch["mask"], losses, 0)), jnp.sum(batch["mask"])
