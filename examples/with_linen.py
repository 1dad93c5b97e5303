"""Train a Flax Linen model that has dropout and batch norm, held in a `TrainState`."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state
from jax import Array
from sklearn.datasets import load_digits

import optimizers

Batch = dict[str, Any]


class Classifier(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: Array, training: bool) -> Array:
        hidden = nn.Dense(self.width, use_bias=False)(images)
        hidden = nn.BatchNorm(use_running_average=not training, momentum=0.8)(hidden)
        hidden = nn.Dropout(0.1, deterministic=not training)(nn.relu(hidden))
        return nn.Dense(10)(hidden)


class TrainState(train_state.TrainState):
    batch_stats: Any


def loss_fn(logits: Array, batch: Batch) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def main(steps: int = 200, width: int = 128, batch_size: int = 256) -> float:
    model = Classifier(width)

    def apply(params: Any, batch: Batch, context: Any) -> tuple[Array, Any]:
        batch_stats, key = context
        variables = {"params": params, "batch_stats": batch_stats}
        return model.apply(variables, batch["images"], True, rngs=key, mutable="batch_stats")

    def forward_fn(params: Any, batch: Batch, context: Any) -> Array:
        return apply(params, batch, context)[0]

    @jax.jit
    def train_step(state: TrainState, batch: Batch) -> TrainState:
        # One context serves both passes, so that they see the same dropout mask.
        context = state.batch_stats, jax.random.fold_in(jax.random.key(1), state.step)

        def objective(params: Any) -> tuple[Array, Any]:
            logits, changed = apply(params, batch, context)
            return loss_fn(logits, batch), changed["batch_stats"]

        grads, batch_stats = jax.grad(objective, has_aux=True)(state.params)
        # `state.apply_gradients` has no way to pass the batch on.
        updates, opt_state = state.tx.update(
            grads, state.opt_state, state.params, batch=batch, context=context
        )
        params = optax.apply_updates(state.params, updates)
        return state.replace(
            step=state.step + 1, params=params, opt_state=opt_state, batch_stats=batch_stats
        )

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    variables = model.init(jax.random.key(0), images[:1], False)
    optimizer = optimizers.hessian_free(forward_fn, loss_fn)
    state = TrainState.create(apply_fn=model.apply, tx=optimizer, **variables)
    for rows in np.random.default_rng(0).integers(1500, size=(steps, batch_size)):
        state = train_step(state, {"images": images[rows], "labels": labels[rows]})

    variables = {"params": state.params, "batch_stats": state.batch_stats}
    logits = model.apply(variables, images[1500:], False)
    accuracy = float(np.mean(logits.argmax(axis=1) == labels[1500:]))
    print(f"held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
