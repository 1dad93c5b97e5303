"""MNIST (LeCun, Cortes and Burges), from a file in the layout of Keras's mnist.npz."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array


def load(folder: Path, split: str) -> dict[str, Array]:
    """Return the images `x` in [0, 1] and the labels `y` of the split "train" or "test"."""
    with np.load(folder / "mnist.npz") as file:
        images, labels = file[f"x_{split}"], file[f"y_{split}"]
    return {"x": jnp.asarray(images / np.float32(255)), "y": jnp.asarray(labels, jnp.int32)}
