"""Bundle adjustments and pose graphs, read from BAL and g2o files, as a user would write them."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

# Each file, and half the weighted sum of squares at its minimum.
FILES = {
    "intel": ("intel.g2o.gz", 22.502),
    "M3500": ("M3500.g2o.gz", 68.957),
    "city10000": ("city10000.g2o.gz", 255.99),
    "sphere2500": ("sphere2500.g2o.gz", 675.70),
    "Ladybug": ("problem-49-7776-pre.txt.gz", 13_344.3),
}


class Problem(NamedTuple):
    kind: str
    residuals: Callable
    start: Any
    batch: dict[str, np.ndarray]


def rotate(vector, point):
    """Rodrigues' formula."""
    squared = jnp.sum(vector**2) + 1e-30
    angle = jnp.sqrt(squared)
    turned = jnp.cross(vector, point)
    bent = 2 * jnp.sin(angle / 2) ** 2 / squared * jnp.cross(vector, turned)
    return point + jnp.sin(angle) / angle * turned + bent


def project(camera, point):
    moved = rotate(camera[:3], point) + camera[3:6]
    image = -moved[:2] / moved[2]
    squared = jnp.sum(image**2)
    return camera[6] * (1 + camera[7] * squared + camera[8] * squared**2) * image


def reprojection(params, batch):
    cameras, points = params["cameras"][batch["camera"]], params["points"][batch["point"]]
    return jax.vmap(project)(cameras, points) - batch["pixel"]


def edge_2d(a, b, measured, root):
    """The logarithm of measured⁻¹ a⁻¹ b in SE(2), whitened."""

    def unturned(angle, v):
        c, s = jnp.cos(angle), jnp.sin(angle)
        return jnp.array([c * v[0] + s * v[1], c * v[1] - s * v[0]])

    x, y = unturned(measured[2], unturned(a[2], b[:2] - a[:2]) - measured[:2])
    half = ((b[2] - a[2] - measured[2] + jnp.pi) % (2 * jnp.pi) - jnp.pi) / 2
    is_small = abs(half) < 1e-4
    ratio = jnp.where(is_small, 1 - half**2 / 3, half / jnp.tan(jnp.where(is_small, 1, half)))
    return root @ jnp.array([ratio * x + half * y, ratio * y - half * x, 2 * half])


def edge_3d(a, b, measured, root):
    """The same in SE(3). A pose is a position and a quaternion (x, y, z, w) of any length."""

    def between(p, q):
        vector = p[3] * q[:3] - q[3] * p[:3] - jnp.cross(p[:3], q[:3])
        return jnp.append(vector, jnp.sum(p * q))

    def unturned(q, v):
        turned = jnp.cross(q[:3], v)
        return v + 2 * (jnp.cross(q[:3], turned) - q[3] * turned) / jnp.sum(q**2)

    shift = unturned(measured[3:], unturned(a[3:], b[:3] - a[:3]) - measured[:3])
    turn = between(measured[3:], between(a[3:], b[3:]))
    sine = jnp.sqrt(jnp.sum(turn[:3] ** 2) + 1e-30)
    half = jnp.arctan(sine / turn[3])
    vector, is_small = 2 * half / sine * turn[:3], abs(half) < 1e-3
    safe = jnp.where(is_small, 1, half)
    bend = jnp.where(is_small, 1 / 12, (1 - safe / jnp.tan(safe)) / (4 * safe**2))
    turned = jnp.cross(vector, shift)
    return root @ jnp.append(shift - turned / 2 + bend * jnp.cross(vector, turned), vector)


def pose_graph(params, batch):
    poses = jnp.concatenate([batch["first"], params])
    edge = edge_2d if poses.shape[1] == 3 else edge_3d
    return jax.vmap(edge)(poses[batch["i"]], poses[batch["j"]], batch["measured"], batch["root"])


def read(path: Path) -> Problem:
    text = gzip.decompress(path.read_bytes()).decode()
    return _read_g2o(text) if ".g2o" in path.name else _read_bal(text)


def _read_bal(text: str) -> Problem:
    numbers = np.array(text.split(), float)
    cameras, _, count = numbers[:3].astype(int)
    seen, views, points = np.split(numbers[3:], [4 * count, 4 * count + 9 * cameras])
    seen = seen.reshape(-1, 4)
    start = {"cameras": views.reshape(-1, 9), "points": points.reshape(-1, 3)}
    batch = {"camera": seen[:, 0].astype(int), "point": seen[:, 1].astype(int)}
    return Problem("bundle", reprojection, start, batch | {"pixel": seen[:, 2:]})


def _read_g2o(text: str) -> Problem:
    lines = [line.split() for line in text.splitlines() if line]
    poses, edges = (
        np.array([line[1:] for line in lines if line[0].startswith(tag)], float)
        for tag in ("VERTEX", "EDGE")
    )
    poses = poses[np.argsort(poses[:, 0]), 1:]
    width = poses.shape[1]
    freedoms = 3 if width == 3 else 6
    information = np.zeros((len(edges), freedoms, freedoms))
    information[:, *np.triu_indices(freedoms)] = edges[:, 2 + width :]
    batch = {
        "first": poses[:1],
        "i": edges[:, 0].astype(int),
        "j": edges[:, 1].astype(int),
        "measured": edges[:, 2 : 2 + width],
        "root": np.linalg.cholesky(information, upper=True),
    }
    return Problem("2d" if width == 3 else "3d", pose_graph, poses[1:], batch)


def generated_bundle(cameras: int, points: int, views: int = 4, seed: int = 0) -> Problem:
    """Cameras on a ring look at a cloud. Each point is seen by a few of them, at random."""
    rng = np.random.default_rng(seed)
    turns = Rotation.from_euler("y", np.linspace(-3, 3, cameras)[:, None]).as_rotvec()
    lenses = np.tile([0.0, 0.0, -10.0, 500.0, 0.0, 0.0], (cameras, 1))
    truth = {"cameras": np.hstack([turns, lenses]), "points": rng.uniform(-3, 3, (points, 3))}
    gaps = rng.integers(1, cameras // views + 1, (points, views))
    camera = (rng.integers(cameras, size=(points, 1)) + np.cumsum(gaps, axis=1)) % cameras
    batch = {"camera": camera.ravel(), "point": np.repeat(np.arange(points), views), "pixel": 0.0}
    batch["pixel"] = np.asarray(jax.jit(reprojection)(truth, batch)) + rng.normal(
        size=(points * views, 2)
    )
    spreads = {"cameras": np.array([0.01] * 3 + [0.05] * 3 + [5, 0, 0]), "points": 0.05}
    start = {key: x + spreads[key] * rng.normal(size=x.shape) for key, x in truth.items()}
    return Problem("bundle", reprojection, start, batch)
