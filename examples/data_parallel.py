"""Train a classifier on all local devices, once under pmap and once under jit.

To try it on a CPU: JAX_NUM_CPU_DEVICES=4 python examples/data_parallel.py
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec as P

import optimizers

Params = list[dict[str, np.ndarray]]
Batch = dict[str, np.ndarray]
FEATURES, CLASSES = 16, 4


def forward_fn(params: Params, batch: Batch) -> Array:
    hidden, last = params
    return jnp.tanh(batch["x"] @ hidden["kernel"] + hidden["bias"]) @ last["kernel"] + last["bias"]


def loss_fn(logits: Array, batch: Batch) -> tuple[Array, Array]:
    """Return (total, weight): devices have unequal numbers of labels, so means would not add up."""
    targets = jax.nn.one_hot(batch["label"], CLASSES)
    losses = optax.softmax_cross_entropy(logits, targets)
    return jnp.sum(losses * batch["is_labelled"]), jnp.sum(batch["is_labelled"])


def train_with_pmap(params: Params, batches: Iterable[Batch]) -> list[float]:
    """Each device runs the step on its own examples, and `axis_name` sums over them."""
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, axis_name="data")
    devices = jax.local_device_count()

    def step(params: Params, state: optax.OptState, batch: Batch) -> tuple:
        updates, state = optimizer.update(None, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    parallel_step = jax.pmap(step, axis_name="data")
    params, state = jax.tree.map(
        lambda x: np.stack([x] * devices), (params, optimizer.init(params))
    )
    losses = []
    for batch in batches:
        by_device = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), batch)
        params, state = parallel_step(params, state, by_device)
        losses.append(float(np.asarray(state.info.loss)[0]))
    return losses


def train_with_jit(params: Params, batches: Iterable[Batch]) -> list[float]:
    """The step is written for one device. Sharding the batch is all that it takes."""
    optimizer = optimizers.hessian_free(forward_fn, loss_fn)

    @jax.jit
    def step(params: Params, state: optax.OptState, batch: Batch) -> tuple:
        updates, state = optimizer.update(None, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        params, state = jax.device_put((params, optimizer.init(params)), P())
        losses = []
        for batch in batches:
            params, state = step(params, state, jax.device_put(batch, P("data")))
            losses.append(float(state.info.loss))
    return losses


def main(steps: int = 30, per_device: int = 256, width: int = 128) -> tuple[list, list]:
    rng = np.random.default_rng(0)
    teacher = rng.normal(size=(FEATURES, CLASSES))
    params = [
        {"kernel": np.float32(rng.normal(size=(m, n)) / m**0.5), "bias": np.zeros(n, np.float32)}
        for m, n in [(FEATURES, width), (width, CLASSES)]
    ]
    inputs = rng.normal(size=(steps, per_device * jax.device_count(), FEATURES)).astype(np.float32)
    batches = [
        {"x": x, "label": np.argmax(x @ teacher, axis=1), "is_labelled": rng.random(len(x)) < 0.8}
        for x in inputs
    ]

    losses = train_with_pmap(params, batches), train_with_jit(params, batches)
    print(f"Loss on {jax.device_count()} devices\nstep    pmap     jit")
    for step in range(0, steps, max(steps // 10, 1)):
        print(f"{step:4} {losses[0][step]:7.4f} {losses[1][step]:7.4f}")
    return losses


if __name__ == "__main__":
    main()
