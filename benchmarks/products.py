"""Race our curvature products and eigenvalues against curvlinops on PyTorch.

    python -m benchmarks.products --torch-python .venv-torch/bin/python

Both sides get the same float32 weights and data, and take turns. `--agreement-only` times nothing.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import curvature
from benchmarks.race import _machine

REPORT = Path(__file__).parent / "results" / "products.md"
PEER = Path(__file__).parent / "contestants" / "curvlinops_peer.py"

MATRICES = ("Hessian", "Gauss-Newton", "Fisher", "empirical Fisher")
MODELS = {
    "mlp": "784-512-256-10, tanh, 512 examples",
    "convnet": "3 × 3 convolutions of stride 2 with 16, 32 and 64 channels, tanh, 128 images",
}
ROUNDS, PRODUCTS = 3, 10
PAIRS, RTOL = 10, 1e-3
AGREEMENT = 1e-4

Arrays = list[np.ndarray]


def draw(model: str) -> tuple[Arrays, dict[str, np.ndarray]]:
    """Return weights in PyTorch's layouts, so that both sides flatten them alike, and a batch."""
    rng = np.random.default_rng(0)
    if model == "mlp":
        shapes = [(new, old) for old, new in pairwise((784, 512, 256, 10))]
        x = rng.random((512, 784), np.float32)
    else:
        shapes = [(new, old, 3, 3) for old, new in pairwise((1, 16, 32, 64))] + [(10, 64 * 4 * 4)]
        x = rng.random((128, 1, 28, 28), np.float32)
    params = []
    for shape in shapes:
        params += [rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5, np.zeros(shape[0])]
    return [p.astype(np.float32) for p in params], {"x": x, "y": rng.integers(10, size=len(x))}


def forward_fn(params: list[Array], batch: dict[str, Array]) -> Array:
    x = batch["x"]
    for weight, bias in zip(params[::2], params[1::2], strict=True):
        if weight.ndim == 4:
            x = jax.lax.conv(x, weight, (2, 2), ((1, 1), (1, 1))) + bias[:, None, None]
        else:
            x = x.reshape(len(x), -1) @ weight.T + bias
        x = x if bias is params[-1] else jnp.tanh(x)
    return x


def loss_fn(logits: Array, batch: dict[str, Array]) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def operator(matrix: str, params: list[Array], batch: dict[str, Array]) -> curvature.Operator:
    if matrix == "Hessian":
        return curvature.hessian(lambda p, b: loss_fn(forward_fn(p, b), b), params, batch=batch)
    if matrix == "Fisher":
        return curvature.fisher(
            forward_fn, curvature.likelihoods.Categorical(), params, batch=batch
        )
    build = curvature.gauss_newton if matrix == "Gauss-Newton" else curvature.empirical_fisher
    return build(forward_fn, loss_fn, params, batch=batch)


@partial(jax.jit, static_argnums=0)
def power_steps(matrix: str, params: Any, batch: Any, vector: Any, count: int) -> Array:
    """Linearize, then multiply in a loop, as a solver does. The vector is normalized in between."""
    A = operator(matrix, params, batch)

    def step(_: Array, v: Any) -> Any:
        return A @ optax.tree.scale(1 / optax.tree.norm(v), v)

    return jnp.concatenate([leaf.ravel() for leaf in jax.lax.fori_loop(0, count, step, vector)])


@jax.jit
def eigenvalues(params: Any, batch: Any) -> Array:
    A = operator("Hessian", params, batch)
    pairs = curvature.eigenpairs(A, PAIRS, key=jax.random.key(0), rtol=RTOL)
    return jnp.where(pairs.converged, pairs.values, jnp.nan)


class Peer:
    """curvlinops in a process of its own, which waits while we run."""

    def __init__(self, python: Path, folder: Path) -> None:
        self.folder = folder
        self.process = subprocess.Popen(
            [python, "-P", PEER, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, **request: Any) -> tuple[np.ndarray, float]:
        """Return the result of a request, and its seconds on the peer's own clock."""
        print(json.dumps(request), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(
                "The peer stopped. Install benchmarks/requirements-torch.txt for it."
            )
        reply = json.loads(line)
        self.versions = reply["versions"]
        return np.load(self.folder / "result.npy"), reply["seconds"]


def timed(fn: Callable[..., Array], *args: Any) -> tuple[np.ndarray, float]:
    began = time.perf_counter()
    result = np.asarray(fn(*args))
    return result, time.perf_counter() - began


def race(model: str, peer: Peer, rounds: int) -> list[str]:
    """Check that both sides agree, then time them in turns. Return the rows of the table."""
    params, batch = draw(model)
    rng = np.random.default_rng(1)
    vector = [rng.standard_normal(p.shape, np.float32) for p in params]
    np.savez(peer.folder / f"{model}.npz", *params, *vector, **batch)
    params, batch, vector = jax.device_put((params, batch, vector))

    def both(task: str, count: int) -> tuple[tuple[np.ndarray, float], tuple[np.ndarray, float]]:
        if task in MATRICES:
            ours = timed(power_steps, task, params, batch, vector, count)
            return ours, peer.ask(model=model, matrix=task, products=count)
        ours = timed(eigenvalues, params, batch)
        return ours, peer.ask(model=model, matrix="Hessian", pairs=PAIRS, rtol=RTOL)

    tasks = (*MATRICES, f"top {PAIRS} eigenvalues of the Hessian")
    differences, first_calls, seconds = {}, {}, defaultdict(list)
    for task in tasks:
        (ours, first_calls[task]), (theirs, _) = both(task, 1)
        differences[task] = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(f"{model}, {task}: relative difference {differences[task]:.1e}", flush=True)
        if not differences[task] < AGREEMENT:
            raise RuntimeError(f"The two sides disagree on {model}, {task}.")
    for _ in range(rounds):
        for task in tasks:
            seconds[task].append([elapsed for _, elapsed in both(task, PRODUCTS)])

    rows = []
    for task, pairs in seconds.items():
        ours, theirs = 1000 * np.median(pairs, axis=0) / (PRODUCTS if task in MATRICES else 1)
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        rows.append(
            f"| {model} | {task} | {differences[task]:.0e} | {ours:,.1f} | {theirs:,.1f} "
            f"| {ratio:.2f} | {first_calls[task]:.1f} |"
        )
    return rows


def report(rows: list[str], peer_versions: str) -> str:
    lines = [
        "# Products and eigenvalues against curvlinops",
        "",
        f"Written by `python -m benchmarks.products` on {_machine()}, JAX {jax.__version__}, "
        f"{peer_versions}. Medians of {ROUNDS} interleaved rounds, in float32.",
        "",
        "| Model | Task | Difference | Ours, ms | curvlinops, ms | Ratio | First call, s |",
        "|---|---|---|---|---|---|---|",
        *rows,
        "",
        *(f"- `{name}`: {text}; softmax loss, random data." for name, text in MODELS.items()),
        f"- A product's time is that of {PRODUCTS} in a row, with our one linearization, over "
        f"{PRODUCTS}. curvlinops runs eagerly, and repeats the forward pass in each product.",
        "- curvlinops has no exact Fisher matrix apart from its Gauss-Newton matrix, which is the "
        "same here, so that is what the Fisher row compares with.",
        "- The difference is the norm of that between the two results, over the norm of one.",
        "- Eigenvalues are from `eigenpairs` and SciPy's `eigsh`, both to a relative residual "
        f"of {RTOL:g}.",
        "- The last column is our first call, with its compilation, which the other times omit.",
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", type=Path, required=True)
    parser.add_argument("--agreement-only", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(arguments.torch_python, Path(folder))
        with peer.process:
            rounds = 0 if arguments.agreement_only else ROUNDS
            rows = [row for model in MODELS for row in race(model, peer, rounds)]
    if rows:
        REPORT.parent.mkdir(exist_ok=True)
        REPORT.write_text(report(rows, peer.versions))
        print(REPORT.read_text())


if __name__ == "__main__":
    main()
