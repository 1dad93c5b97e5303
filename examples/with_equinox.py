"""Train an Equinox model that has dropout and batch norm, on the optimizer's own gradient."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import optimizers

Batch = dict[str, Any]


def classifier(width: int, key: Array) -> eqx.nn.Sequential:
    hidden_key, head_key = jax.random.split(key)
    layers = [
        eqx.nn.Linear(64, width, use_bias=False, key=hidden_key),
        eqx.nn.BatchNorm(width, axis_name="examples", momentum=0.8, mode="batch"),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.Dropout(0.1),
        eqx.nn.Linear(width, 10, key=head_key),
    ]
    return eqx.nn.Sequential(layers)


def apply(model: Any, images: Array, stats: eqx.nn.State, key: Array) -> tuple[Array, Any]:
    def on_example(image: Array, key: Array) -> tuple[Array, eqx.nn.State]:
        return model(image, stats, key=key)

    on_batch = jax.vmap(on_example, out_axes=(0, None), axis_name="examples")
    return on_batch(images, jax.random.split(key, len(images)))


def forward_fn(params: Any, batch: Batch, context: Any) -> Array:
    rest, stats, key = context
    return apply(eqx.combine(params, rest), batch["images"], stats, key)[0]


def loss_fn(logits: Array, batch: Batch) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def main(steps: int = 200, width: int = 128, batch_size: int = 256) -> float:
    optimizer = optimizers.hessian_free(forward_fn, loss_fn)

    @eqx.filter_jit
    def train_step(model: Any, stats: Any, state: Any, batch: Batch) -> tuple[Any, Any, Any]:
        params, rest = eqx.partition(model, eqx.is_inexact_array)
        key = jax.random.fold_in(jax.random.key(1), state.count)
        updates, state = optimizer.update(
            None, state, params, batch=batch, context=(rest, stats, key)
        )
        # This pass moves the running statistics. It comes last, because it uses `stats` up.
        _, stats = apply(model, batch["images"], stats, key)
        return eqx.apply_updates(model, updates), stats, state

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    model, stats = eqx.nn.make_with_state(classifier)(width, jax.random.key(0))
    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    for rows in np.random.default_rng(0).integers(1500, size=(steps, batch_size)):
        batch = {"images": images[rows], "labels": labels[rows]}
        model, stats, state = train_step(model, stats, state, batch)

    logits, _ = apply(eqx.nn.inference_mode(model), images[1500:], stats, jax.random.key(0))
    accuracy = float(np.mean(logits.argmax(axis=1) == labels[1500:]))
    print(f"held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
