"""Run contestants in alternating time slices, so that a machine's drift hits them all alike."""

import json
import math
import os
import platform
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import settings
from benchmarks.contestants import CONTESTANTS
from benchmarks.runner import Point
from benchmarks.worker import Worker

CURVES = Path(__file__).with_name("curves")


def checkpoints(seconds: float, slice_seconds: float) -> list[float]:
    """Return the ends of the slices as fractions of the time. Short slices are shorter at first."""
    slices = max(4, round(seconds / slice_seconds))
    early = (0.25, 0.5, 0.75, 1.5, 2.5) if slice_seconds <= 1 else ()
    return [end / slices for end in sorted((*early, *range(slices + 1)))]


def race(
    task: str,
    names: list[str],
    seeds: int,
    data: Path,
    kfac_python: Path | None,
    finalists: int | None = None,
    budget: float | None = None,
) -> None:
    """Race on one task, and replace its file of curves after each seed.

    Only the `finalists` with the best score on the first seed run on the others.
    """
    chosen = {name: settings.best(task, name) for name in names}
    results: dict[str, Any] = {}
    with ExitStack() as stack:
        workers = {n: stack.enter_context(Worker(task, n, data, kfac_python)) for n in names}
        for seed in range(seeds):
            for name, worker in workers.items():
                facts = worker.start(seed, chosen[name], budget)
                results.setdefault(name, {**facts, "settings": chosen[name], "curves": []})
                results[name]["curves"].append([])
            # A contestant with a longer budget takes longer slices, and so spans the same period.
            seconds = facts["budget"] / CONTESTANTS[name].time_factor
            for progress in checkpoints(seconds, facts["slice_seconds"]):
                for name, worker in workers.items():
                    results[name]["curves"][seed].append(worker.advance(progress))
            for name in workers:
                print(f"{task}, seed {seed}, {name}: {results[name]['curves'][-1][-1]}", flush=True)
            CURVES.mkdir(exist_ok=True)
            record = {"seconds": seconds, "machine": machine(), "contestants": results}
            (CURVES / f"{task}.json").write_text(json.dumps(record))
            ranking = sorted(workers, key=lambda name: first_score(results[name]["curves"][0][-1]))
            workers = {name: workers[name] for name in workers if name in ranking[:finalists]}


def first_score(point: Point) -> float:
    _, _, score, *_ = point.values()
    return math.inf if math.isnan(score) else score


def machine() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processor = models[0] if models else platform.machine()
    return f"{cores} core{'s' * (cores != 1)} of {processor}, Python {platform.python_version()}"
