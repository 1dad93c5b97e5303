"""Race `hessian_free` against peers that are tuned at each batch size, in steps and in seconds."""

import itertools
import json
import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from matplotlib.figure import Figure

from benchmarks import arguments, settings, sweep
from benchmarks.curve import time_to
from benchmarks.race import first_score, machine
from benchmarks.report import RESULTS, markdown_table
from benchmarks.worker import Worker

# The best batch size, and the seconds of a run.
TASKS = {"autoencoder": (500, 12), "transformer": (16, 10), "language_model": (16, 24)}
OURS, PEERS = "hessian_free_decay", ("kronecker_descent", "muon", "soap")
SLICES = 12

Race = dict[str, dict[str, Any]]  # for each contestant: its rate, its compilation and its curve


def tuned_rate(task: str, name: str, size: int, seconds: float, data: Path) -> float:
    """Double or halve the rate until both neighbours of the best one are worse."""
    scores: dict[float, float] = {}
    start = settings.best(task, name) | {"batch_size": size}
    best = start.get("learning_rate", 1.0)
    with Worker(task, name, data, None) as worker:
        while untried := [rate for rate in (best, 2 * best, best / 2) if rate not in scores]:
            worker.start(sweep.SEED, start | {"learning_rate": untried[0]}, seconds)
            scores[untried[0]] = first_score(worker.advance(1.0))
            best = min(scores, key=scores.get)
    return best


def race(task: str, size: int, rates: dict[str, float], devices: int, data: Path) -> Race:
    results = {}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, JAX_NUM_CPU_DEVICES=str(devices)))
        workers = {n: stack.enter_context(Worker(task, n, data, None)) for n in (OURS, *PEERS)}
        for name, worker in workers.items():
            chosen = {} if name == OURS else settings.best(task, name)
            chosen |= {"batch_size": size, "learning_rate": rates.get(name, 1.0)}
            chosen |= {"axis_name": "data"} if devices > 1 else {}
            facts = worker.start(0, chosen, TASKS[task][1])
            results[name] = facts | {"rate": chosen["learning_rate"], "curve": []}
        for done in range(SLICES + 1):
            for name, worker in workers.items():
                results[name]["curve"].append(worker.advance(done / SLICES))
    return results


def _until(entry: dict[str, Any], target: float, clock: str) -> float:
    curve = [{"seconds": point[clock], "score": first_score(point)} for point in entry["curve"]]
    return time_to(curve, "score", target)


def _best_peer(race: Race) -> float:
    return min(first_score(race[name]["curve"][-1]) for name in PEERS)


def plot(races: dict[str, dict[int, Race]]) -> None:
    figure = Figure(figsize=(4 * len(races), 3.4), layout="constrained")
    plots = figure.subplots(1, len(races), squeeze=False)[0]
    for axes, (task, by_size) in zip(plots, races.items(), strict=True):
        # The best score that ours and some peer both reach at every size.
        sizes, ours = sorted(by_size), (race[OURS]["curve"][-1] for race in by_size.values())
        target = max(*map(_best_peer, by_size.values()), *map(first_score, ours))
        for name in (OURS, *PEERS):
            steps = [_until(by_size[size][name], target, "steps") for size in sizes]
            axes.loglog(sizes, steps, marker="o", label=name.removesuffix("_decay"))
        axes.set_xticks(sizes, map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.set(title=task, xlabel="batch size", ylabel=f"steps to a score of {target:.3g}")
    plots[0].legend()
    figure.savefig(RESULTS / "batch_sizes.png", dpi=90)


def report(saved: dict[str, Race]) -> None:
    on_one: dict[str, dict[int, Race]] = {}
    rows = []
    for task, devices, size in sorted((t, int(d), int(s)) for t, s, d in map(str.split, saved)):
        race = saved[f"{task} {size} {devices}"]
        if devices == 1:
            on_one.setdefault(task, {})[size] = race
        for name, entry in race.items():
            last = entry["curve"][-1]
            until = (_until(entry, _best_peer(race), clock) for clock in ("steps", "seconds"))
            figures = last["steps"], last["seconds"], *until, entry["compile_seconds"]
            cells = (f"{each:.4g}" if each < math.inf else "" for each in figures)
            score = f"{first_score(last):.3g}"
            rows.append([task, devices, size, name, entry["rate"], score, *cells])
    if on_one:
        plot(on_one)
    header = ["Task", "Devices", "Batch", "Contestant", "Rate", "Last score", "Steps", "Seconds"]
    header += ["Steps to the best peer's last score", "Seconds to it", "Compilation, s"]
    method = f"One seed, interleaved, on {machine()}. An empty cell was not reached."
    method += " A step is one batch, on which `hessian_free` may take up to 16 inner steps."
    method += " Several devices are simulated, under `pmap`, with the rates of one."
    page = f"# Batch sizes\n\n{method}\n\n{markdown_table(header, rows)}\n"
    (RESULTS / "batch_sizes.md").write_text(page)


def main() -> None:
    parser = arguments.parser(__doc__)
    parser.add_argument("--saved", type=Path, required=True, help="a stopped run resumes from it")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--multiples", nargs="+", type=int, default=[1, 4, 8], help="of the best")
    parser.add_argument("--devices", type=int, default=1, help="simulated ones, for pmap")
    args = parser.parse_args()
    saved = json.loads(args.saved.read_text()) if args.saved.exists() else {}
    races = saved.setdefault("races", {})
    for task, multiple in itertools.product(args.tasks, args.multiples):
        size, seconds = multiple * TASKS[task][0], TASKS[task][1]
        rates = saved.setdefault("rates", {}).setdefault(f"{task} {size}", {})
        for name in (name for name in PEERS if name not in rates):
            rates[name] = tuned_rate(task, name, size, seconds, args.data)
            args.saved.write_text(json.dumps(saved))
        if (key := f"{task} {size} {args.devices}") not in races:
            races[key] = race(task, size, rates, args.devices, args.data)
            args.saved.write_text(json.dumps(saved))
    report(races)


if __name__ == "__main__":
    main()
