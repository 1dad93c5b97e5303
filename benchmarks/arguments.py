"""The command-line options that the commands share."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks import settings
from benchmarks.contestants import CONTESTANTS
from benchmarks.tasks import TASKS, hard_pdes


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data", type=Path, default="data", help="holds mnist.npz and nist/")
    result.add_argument("--kfac-python", type=Path, help="an interpreter that has kfac-jax")
    return result


def add_selection(result: argparse.ArgumentParser, tasks: list[str]) -> None:
    # These take hours, or a GPU, and so must be named.
    long = *hard_pdes.EQUATIONS, "martens_autoencoder", "language_model_gpu"
    usual = [task for task in tasks if task not in long]
    result.add_argument("--tasks", nargs="+", choices=tasks, default=usual)
    result.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))


def selection(args: argparse.Namespace) -> Iterator[tuple[str, list[str]]]:
    """Yield each chosen task that is raced on the clock, with its chosen contestants."""
    for task in (task for task in args.tasks if task in TASKS):
        names = [name for name in args.contestants if name in settings.lineup(task)]
        if "kfac" in names and args.kfac_python is None:
            print(f"{task}: leaving out kfac, which needs --kfac-python")
            names.remove("kfac")
        if names:
            yield task, names
