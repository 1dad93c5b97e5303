"""Models small enough for dense matrices. Each loss is its likelihood's negative logarithm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvature import likelihoods
from tests.oracles import normal


class Model(NamedTuple):
    forward_fn: Callable
    loss_fn: Callable
    params: Any
    batch: Any
    likelihood: Any = None

    def loss(self, params, batch):
        return self.loss_fn(self.forward_fn(params, batch), batch)


def squared_error(outputs, batch):
    errors = jax.tree.map(lambda a, b: jnp.sum((a - b) ** 2) / len(a), outputs, batch["y"])
    return sum(jax.tree.leaves(errors)) / 2


def softmax_loss(logits, batch):
    log_probabilities = jax.nn.log_softmax(logits)
    return -jnp.take_along_axis(log_probabilities, batch["y"][..., None], -1).sum() / len(logits)


def sigmoid_loss(logits, batch):
    return (jax.nn.softplus(logits) - batch["y"] * logits).sum() / len(logits)


def labels(classes, *shape):
    return np.random.default_rng(99).integers(classes, size=shape)


def weights(**shapes):
    return {name: normal(i, *shape) / 2 for i, (name, shape) in enumerate(shapes.items())}


def two_layers(params, batch):
    return jnp.tanh(batch["x"] @ params["w1"] + params["b1"]) @ params["w2"]


def mlp(hidden=4, examples=6):
    params = weights(w1=(3, hidden), b1=(hidden,), w2=(hidden, 3))
    batch = {"x": normal(10, examples, 3), "y": labels(3, examples)}
    return Model(two_layers, softmax_loss, params, batch, likelihoods.Categorical())


def convolutional():
    def forward_fn(params, batch):
        maps = jnp.tanh(jax.lax.conv(batch["x"], params["kernel"], (1, 1), "SAME"))
        window = (1, 1, 2, 2)
        peaks = jax.lax.reduce_window(maps, -np.inf, jax.lax.max, window, window, "VALID")
        means = jax.lax.reduce_window(maps, 0.0, jax.lax.add, window, window, "VALID") / 4
        return (peaks + means).reshape(len(maps), -1) @ params["head"]

    params = weights(kernel=(2, 1, 2, 2), head=(8, 2))
    batch = {"x": normal(10, 3, 1, 4, 4), "y": labels(2, 3, 2).astype(float)}
    return Model(forward_fn, sigmoid_loss, params, batch, likelihoods.Bernoulli())


def attention():
    def forward_fn(params, batch):
        x = params["embedding"][batch["tokens"]]
        scores = (x @ params["query"]) @ (x @ params["key"]).mT
        causal = jnp.where(np.tri(x.shape[1], dtype=bool), scores, -np.inf)
        return (x + jax.nn.softmax(causal) @ x @ params["value"]) @ params["embedding"].T

    params = weights(embedding=(4, 2), query=(2, 2), key=(2, 2), value=(2, 2))
    batch = {"tokens": labels(4, 2, 3)[::-1], "y": labels(4, 2, 3)}
    return Model(forward_fn, softmax_loss, params, batch, likelihoods.Categorical())


def scanned_rnn():
    def forward_fn(params, batch):
        def cell(hidden, x):
            hidden = jnp.tanh(x @ params["input"] + hidden @ params["recurrent"])
            return hidden, hidden @ params["output"]

        _, outputs = jax.lax.scan(cell, jnp.zeros((len(batch["x"]), 3)), batch["x"].swapaxes(0, 1))
        return outputs.swapaxes(0, 1)

    params = weights(input=(2, 3), recurrent=(3, 3), output=(3, 1))
    batch = {"x": normal(10, 3, 4, 2), "y": normal(11, 3, 4, 1)}
    return Model(forward_fn, squared_error, params, batch, likelihoods.Gaussian())


def several_outputs():
    def forward_fn(params, batch):
        hidden = jnp.tanh(batch["x"] @ params["trunk"])
        return {"pair": (hidden @ params["head"], params["gain"] * hidden), "norm": hidden.sum(-1)}

    params = weights(trunk=(2, 3), head=(3, 2), gain=())
    targets = {"pair": (normal(11, 4, 2), normal(12, 4, 3)), "norm": normal(13, 4)}
    batch = {"x": normal(10, 4, 2), "y": targets}
    return Model(forward_fn, squared_error, params, batch, likelihoods.Gaussian())


ARCHITECTURES = [mlp, convolutional, attention, scanned_rnn, several_outputs]


def line_fit():
    """Linear least squares, whose curvature is XᵀX / n everywhere."""

    def forward_fn(params, batch):
        return batch["x"] @ params["w"] + params["b"]

    batch = {"x": normal(10, 8, 2), "y": normal(11, 8)}
    return Model(forward_fn, squared_error, weights(b=(), w=(2,)), batch)


def with_custom_vjp(fn, derivative):
    """Give an elementwise function a rule whose forward pass calls the function itself."""
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (wrapped(x), x), lambda x, cotangent: (cotangent * derivative(x),))
    return wrapped
