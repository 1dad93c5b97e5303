"""The PyTorch side of `benchmarks.products`: a script that answers one JSON request for each line.

It imports nothing of this project, since it runs in the environment of requirements-torch.txt.
"""

import functools
import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import curvlinops
import numpy as np
import scipy.sparse.linalg
import torch
from torch import nn

OPERATORS = {
    "Hessian": curvlinops.HessianLinearOperator,
    "Gauss-Newton": curvlinops.GGNLinearOperator,
    "Fisher": curvlinops.GGNLinearOperator,
    "empirical Fisher": curvlinops.EFLinearOperator,
}


@functools.cache
def load(path: Path, matrix: str) -> tuple[Any, list[torch.Tensor]]:
    """Return the operator and the first vector."""
    saved = np.load(path)
    arrays = [torch.from_numpy(saved[f"arr_{index}"]) for index in range(len(saved) - 2)]
    params, vector = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    layers: list[nn.Module] = []
    for weight, bias in zip(params[::2], params[1::2], strict=True):
        outputs, inputs = weight.shape[:2]
        if weight.ndim == 4:
            layers += [layer := nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.Tanh()]
        else:
            layers += [nn.Flatten(), layer := nn.Linear(inputs, outputs), nn.Tanh()]
        layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    model = nn.Sequential(*layers[:-1])
    data = [(torch.from_numpy(saved["x"]), torch.from_numpy(saved["y"]))]
    operator = OPERATORS[matrix](
        model, nn.CrossEntropyLoss(), list(model.parameters()), data, check_deterministic=False
    )
    return operator, vector


def power_steps(operator: Any, vector: list[torch.Tensor], count: int) -> np.ndarray:
    for _ in range(count):
        norm = sum(leaf.square().sum() for leaf in vector).sqrt()
        vector = [leaf.detach() for leaf in operator @ [leaf / norm for leaf in vector]]
    return torch.cat([leaf.ravel() for leaf in vector]).numpy()


def eigenvalues(operator: Any, k: int, rtol: float) -> np.ndarray:
    start = np.random.default_rng(0).standard_normal(operator.shape[0], np.float32)
    values, _ = scipy.sparse.linalg.eigsh(
        operator.to_scipy(np.dtype(np.float32)), k, which="LA", tol=rtol, v0=start
    )
    return np.sort(values)[::-1]


def main(folder: Path) -> None:
    versions = f"PyTorch {torch.__version__}, curvlinops {version('curvlinops-for-pytorch')}"
    for line in sys.stdin:
        request = json.loads(line)
        operator, vector = load(folder / f"{request['model']}.npz", request["matrix"])
        began = time.perf_counter()
        if "pairs" in request:
            result = eigenvalues(operator, request["pairs"], request["rtol"])
        else:
            result = power_steps(operator, vector, request["products"])
        seconds = time.perf_counter() - began
        np.save(folder / "result.npy", result)
        print(json.dumps({"seconds": seconds, "versions": versions}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
