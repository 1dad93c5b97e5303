"""Train a Haiku model that has dropout and batch norm."""

import functools
from typing import Any

import haiku as hk
import jax
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import optimizers

Batch = dict[str, Any]


def classifier(images: Array, training: bool, *, width: int) -> Array:
    hidden = hk.Linear(width, with_bias=False)(images)
    norm = hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.8)
    hidden = jax.nn.relu(norm(hidden, training))
    if training:
        hidden = hk.dropout(hk.next_rng_key(), 0.1, hidden)
    return hk.Linear(10)(hidden)


def loss_fn(logits: Array, batch: Batch) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def main(steps: int = 200, width: int = 128, batch_size: int = 256) -> float:
    model = hk.transform_with_state(functools.partial(classifier, width=width))

    def forward_fn(params: hk.Params, batch: Batch, context: Any) -> Array:
        stats, key = context
        return model.apply(params, stats, key, batch["images"], True)[0]

    optimizer = optimizers.hessian_free(forward_fn, loss_fn)

    @jax.jit
    def train_step(params: hk.Params, stats: hk.State, state: Any, batch: Batch) -> tuple:
        # One key serves both passes, so that they see the same dropout mask.
        key = jax.random.fold_in(jax.random.key(1), state.count)

        def objective(params: hk.Params) -> tuple[Array, hk.State]:
            logits, new_stats = model.apply(params, stats, key, batch["images"], True)
            return loss_fn(logits, batch), new_stats

        grads, new_stats = jax.grad(objective, has_aux=True)(params)
        updates, state = optimizer.update(grads, state, params, batch=batch, context=(stats, key))
        return optax.apply_updates(params, updates), new_stats, state

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    params, stats = model.init(jax.random.key(0), images[:1], True)
    state = optimizer.init(params)
    for rows in np.random.default_rng(0).integers(1500, size=(steps, batch_size)):
        batch = {"images": images[rows], "labels": labels[rows]}
        params, stats, state = train_step(params, stats, state, batch)

    logits, _ = model.apply(params, stats, None, images[1500:], False)
    accuracy = float(np.mean(logits.argmax(axis=1) == labels[1500:]))
    print(f"held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
