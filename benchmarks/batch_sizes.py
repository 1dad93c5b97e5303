"""Race `hessian_free` against peers that are tuned at each batch size, in steps and in seconds."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import arguments, settings, sweep
from benchmarks.curve import time_to
from benchmarks.race import first_score, machine
from benchmarks.report import RESULTS, markdown_table
from benchmarks.settings import Settings
from benchmarks.worker import Worker

# The best batch size, and the seconds of a run.
TASKS = {"autoencoder": (500, 12), "transformer": (16, 10), "language_model": (16, 24)}
OURS, PEERS = "hessian_free_decay", ("kronecker_descent", "muon", "soap")
SLICES = 12

Race = dict[str, dict[str, Any]]  # for each contestant: its rate, its compilation and its curve


def tuned(worker: Worker, start: Settings, seconds: float) -> Settings:
    """Double or halve the rate until both neighbours of the best one are worse."""
    scores: dict[float, float] = {}
    best = start.get("learning_rate", 1.0)
    while untried := [rate for rate in (best, 2 * best, best / 2) if rate not in scores]:
        worker.start(sweep.SEED, start | {"learning_rate": untried[0]}, seconds)
        scores[untried[0]] = first_score(worker.advance(1.0))
        best = min(scores, key=scores.get)
    return start | {"learning_rate": best}


def race(task: str, multiple: int, data: Path) -> Race:
    (size, seconds), results = TASKS[task], {}
    with ExitStack() as stack:
        workers = {n: stack.enter_context(Worker(task, n, data, None)) for n in (OURS, *PEERS)}
        for name, worker in workers.items():
            chosen = {} if name == OURS else settings.best(task, name)
            chosen |= {"batch_size": multiple * size}
            chosen = tuned(worker, chosen, seconds) if name != OURS else chosen
            facts = worker.start(0, chosen, seconds)
            results[name] = facts | {"rate": chosen.get("learning_rate", 1.0), "curve": []}
        for done in range(SLICES + 1):
            for name, worker in workers.items():
                results[name]["curve"].append(worker.advance(done / SLICES))
    return results


def _until(entry: dict[str, Any], target: float, clock: str) -> float:
    curve = [{"seconds": point[clock], "score": first_score(point)} for point in entry["curve"]]
    return time_to(curve, "score", target)


def _best_peer(race: Race) -> float:
    return min(first_score(race[name]["curve"][-1]) for name in PEERS)


def report(races: dict[str, dict[str, Race]]) -> None:
    figure, rows = Figure(figsize=(4 * len(races), 3.4), layout="constrained"), []
    plots = figure.subplots(1, len(races), squeeze=False)[0]
    for axes, (task, by_size) in zip(plots, races.items(), strict=True):
        sizes = sorted(map(int, by_size))
        in_order = [by_size[str(size)] for size in sizes]
        for size, race in zip(sizes, in_order, strict=True):
            for name, entry in race.items():
                last = entry["curve"][-1]
                until = (_until(entry, _best_peer(race), clock) for clock in ("steps", "seconds"))
                figures = last["steps"], last["seconds"], *until, entry["compile_seconds"]
                cells = (f"{each:.4g}" if each < math.inf else "" for each in figures)
                rows.append([task, size, name, entry["rate"], f"{first_score(last):.3g}", *cells])
        target = max(map(_best_peer, in_order))
        for name in (OURS, *PEERS):
            steps = [_until(race[name], target, "steps") for race in in_order]
            axes.loglog(sizes, steps, marker="o", label=name.removesuffix("_decay"))
        axes.set_xticks(sizes, map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.set(title=task, xlabel="batch size", ylabel=f"steps to a score of {target:.3g}")
    plots[0].legend()
    figure.savefig(RESULTS / "batch_sizes.png", dpi=90)
    header = ["Task", "Batch", "Contestant", "Rate", "Last score", "Steps", "Seconds"]
    header += ["Steps to the best peer's last score", "Seconds to it", "Compilation, s"]
    method = f"One seed, interleaved, on {machine()}. An empty cell was not reached."
    method += " A step is one batch, on which `hessian_free` may take up to 16 inner steps."
    page = f"# Batch sizes\n\n{method}\n\n{markdown_table(header, rows)}\n"
    (RESULTS / "batch_sizes.md").write_text(page)


def main() -> None:
    parser = arguments.parser(__doc__)
    parser.add_argument("--saved", type=Path, required=True, help="a stopped run resumes from it")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--multiples", nargs="+", type=int, default=[1, 4, 8], help="of the best")
    args = parser.parse_args()
    races = json.loads(args.saved.read_text()) if args.saved.exists() else {}
    for task in args.tasks:
        for multiple in args.multiples:
            if (size := str(multiple * TASKS[task][0])) not in races.setdefault(task, {}):
                races[task][size] = race(task, multiple, args.data)
                args.saved.write_text(json.dumps(races))
    report(races)


if __name__ == "__main__":
    main()
