"""Find a loss that ignores all but the first example, with `curvature.check`.

In PyTorch, `x.min(dim)` returns the minima and their indices, so one writes `x.min(dim)[0]`. In JAX
the same `[0]` picks the first example. The loss still falls, and its derivatives are right, so
neither training nor a gradient check gives it away.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

import curvature

Params = dict[str, np.ndarray]
Batch = dict[str, np.ndarray]


def deform(params: Params, batch: Batch) -> Array:
    """Move each point of each cloud."""
    return batch["clouds"] + jnp.tanh(batch["clouds"] @ params["hidden"]) @ params["offset"]


def squared_distances(clouds: Array, batch: Batch) -> Array:
    return jnp.sum((clouds[:, :, None] - batch["targets"][:, None]) ** 2, axis=-1)


def ported_chamfer(clouds: Array, batch: Batch) -> Array:
    distances = squared_distances(clouds, batch)
    return distances.min(axis=1)[0].mean() + distances.min(axis=2)[0].mean()


def chamfer(clouds: Array, batch: Batch) -> Array:
    distances = squared_distances(clouds, batch)
    return distances.min(axis=1).mean() + distances.min(axis=2).mean()


def main(clouds: int = 8, points: int = 64) -> list[curvature.CheckReport]:
    rng = np.random.default_rng(0)
    params = {"hidden": rng.normal(size=(3, 16)), "offset": rng.normal(size=(16, 3)) / 10}
    batch = {name: rng.normal(size=(clouds, points, 3)) for name in ("clouds", "targets")}
    reports = []
    for loss_fn in (ported_chamfer, chamfer):
        reports.append(curvature.check(deform, loss_fn, params, batch=batch))
        print(f"--- {loss_fn.__name__}\n{reports[-1]}\n")
    return reports


if __name__ == "__main__":
    main()
