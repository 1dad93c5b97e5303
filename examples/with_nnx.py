"""Train a Flax NNX model that has dropout and batch norm, with `nnx.Optimizer`."""

from typing import Any

import numpy as np
import optax
from flax import nnx
from jax import Array
from sklearn.datasets import load_digits

import optimizers

Batch = dict[str, Any]


class Classifier(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(images)))))


def forward_fn(params: nnx.State, batch: Batch, context: Any) -> Array:
    graphdef, rest = context
    return nnx.merge(graphdef, params, rest, copy=True)(batch["images"])


def loss_fn(logits: Array, batch: Batch) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: Batch) -> Array:
    graphdef, _, rest = nnx.split(model, nnx.Param, ...)
    # The gradient's pass advances the dropout key in place. `as_pure` keeps the key as it is now,
    # so that the optimizer sees the same mask.
    context = graphdef, nnx.as_pure(rest)
    loss, grads = nnx.value_and_grad(lambda model: loss_fn(model(batch["images"]), batch))(model)
    optimizer.update(model, grads, batch=batch, context=context)
    return loss


def main(steps: int = 200, width: int = 128, batch_size: int = 256) -> float:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    model = Classifier(width, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optimizers.hessian_free(forward_fn, loss_fn), wrt=nnx.Param)
    for rows in np.random.default_rng(0).integers(1500, size=(steps, batch_size)):
        train_step(model, optimizer, {"images": images[rows], "labels": labels[rows]})

    model.eval()
    accuracy = float(np.mean(model(images[1500:]).argmax(axis=1) == labels[1500:]))
    print(f"held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
