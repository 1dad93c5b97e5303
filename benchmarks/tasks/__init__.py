"""The problems that are raced, in plain JAX so that any contestant's interpreter imports them."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.tasks import (
    autoencoder,
    classifier,
    fine_tuning,
    hard_pdes,
    language_model,
    martens,
    pde,
    residual,
    transformer,
)
from benchmarks.tasks.task import Task

# Each builder takes the folder that holds mnist.npz. The PDE builders switch JAX to float64.
TASKS: dict[str, Callable[[Path], Task]] = {
    "autoencoder": autoencoder.build,
    "martens_autoencoder": martens.build,
    "classifier": classifier.build,
    "transformer": transformer.build,
    "residual": residual.build,
    **{
        name: lambda _, size=size: language_model.build(size)
        for name, size in language_model.SIZES.items()
    },
    "fine_tuning": fine_tuning.build,
    "poisson_small": lambda _: pde.poisson(widths=(2, 64, 1), seconds=10),
    "poisson": lambda _: pde.poisson(widths=(2, 64, 64, 1), seconds=20),
    "reaction": lambda _: pde.reaction(widths=(2, 48, 48, 1), seconds=15),
    **{
        name: lambda _, equation=equation: hard_pdes.build(equation)
        for name, equation in hard_pdes.EQUATIONS.items()
    },
}

__all__ = ["TASKS", "Task"]
