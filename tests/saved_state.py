"""A small run whose state is saved and restored.

    python -m tests.saved_state NAME FOLDER   goes on from the checkpoints in FOLDER

The fixture was saved by release 0.1.0, and stands for users' checkpoints. Keep it and this model as
they are: if its test fails, the change to the state needs a migration.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import optimizers
from tests.training import PRECONDITIONERS

FIXTURE = Path(__file__).with_suffix(".msgpack")
# Between them these hold every kind of state.
IN_FIXTURE = ("default", "kronecker", "diagonal", "squared_gradients")
SAVED_AT, LAST_STEP = 7, 45


def wave(phase, *shape):
    """Return irregular numbers that, unlike random ones, are the same in every NumPy."""
    return np.sin(phase + np.arange(np.prod(shape)) ** 2).reshape(shape).astype(np.float32)


def initial_params():
    """Return a leaf of each kind that the state treats in its own way."""
    return {
        "kernel": wave(1, 2, 2, 3, 4) / 3,
        "bias": wave(2, 4) / 10,
        "head": wave(3, 4, 2) + 1j * wave(4, 4, 2),
        "gain": np.array(0.5, np.float32),
    }


def forward_fn(params, batch):
    hidden = jnp.tanh(jnp.tensordot(batch["x"], params["kernel"], 3) + params["bias"])
    return params["gain"] * (hidden @ params["head"])


def loss_fn(outputs, batch):
    error = outputs - batch["y"]
    return jnp.mean(error.real**2 + error.imag**2)


def batch_at(step):
    x = np.sin(100 * wave(step, 64, 2, 2, 3))
    return {"x": x, "y": np.tanh(x[:, 0, :, 0] - x[:, 1, :, 1]) + 0.5j * x[:, 0, :, 2]}


@functools.cache
def compiled(name):
    """Return `init` and the step, both on the checkpoint {"params": ..., "state": ...}."""
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=PRECONDITIONERS[name])

    def init():
        params = jax.device_put(initial_params())
        return {"params": params, "state": optimizer.init(params)}

    @functools.partial(jax.jit, donate_argnums=0)
    def step(run, batch):
        updates, state = optimizer.update(None, run["state"], run["params"], batch=batch)
        return {"params": optax.apply_updates(run["params"], updates), "state": state}

    return init, step


def start(name):
    return compiled(name)[0]()


def advance(name, run, until):
    for step in range(int(run["state"].count), until):
        run = compiled(name)[1](run, batch_at(step))
    return run


def resume(name, folder):
    folder, template = Path(folder), jax.jit(compiled(name)[0])()
    with ocp.StandardCheckpointer() as checkpointer:
        restored = {
            "orbax": checkpointer.restore(folder / "orbax", template),
            "flax": serialization.from_bytes(template, (folder / "flax").read_bytes()),
        }
    for form, run in restored.items():
        end = advance(name, run, LAST_STEP)
        (folder / f"end_from_{form}").write_bytes(serialization.to_bytes(end))


if __name__ == "__main__":
    resume(*sys.argv[1:])
