"""Tune contestants on one seed, recording every trial.

The search moves along one axis at a time, and ends when both neighbours of the best trial have
been tried on every axis. It can be stopped at any time, and resumes from settings.json.
"""

import math
from collections.abc import Collection

from benchmarks import arguments, settings
from benchmarks.settings import Settings
from benchmarks.tasks import TASKS
from benchmarks.worker import Worker

SEED = 100  # not one of the race's

# Each numeric axis is a geometric grid through its starting value.
FACTORS = {
    "learning_rate": 2,
    "weight_decay": 10,
    "batch_size": 2,
    "memory": 2,
    "adam_fraction": 3,
    "cg_iterations": 2,
    "damping": 10,
    "inverse_period": 3,
    "draw_period": 3,
    "adam_steps": 3,
}
CHOICES = {
    "linear_solver": ("qr", "cholesky"),
    "method": ("trf", "lm"),
    "scaling": ("none", "jacobian"),
}
AXES = (*FACTORS, *CHOICES)


def untried(task: str, contestant: str, axes: Collection[str] = AXES) -> list[Settings]:
    """Return what remains to be tried around the best trial; nothing once the sweep is done."""
    start, best = settings.start(task, contestant), settings.best(task, contestant)
    if not start:
        return []
    candidates = [start]
    for axis in (axis for axis in start if axis in axes):
        values = CHOICES.get(axis) or _neighbours(best[axis], start[axis], FACTORS[axis])
        candidates += [best | {axis: value} for value in values if value != best[axis]]
    tried = [trial["settings"] for trial in settings.trials(task, contestant)]
    return [candidate for candidate in candidates if candidate not in tried]


def sweep(
    worker: Worker, task: str, contestant: str, axes: Collection[str], seconds: float | None
) -> None:
    axis = None  # stay on an axis for as long as it pays
    while candidates := untried(task, contestant, axes):
        best = settings.best(task, contestant)
        trial = next((c for c in candidates if c.get(axis) != best.get(axis)), candidates[0])
        axis = next((name for name in trial if trial[name] != best[name]), None)
        worker.start(SEED, trial, seconds)
        _, steps, score, *_ = worker.advance(1.0).values()
        settings.record(task, contestant, trial, int(steps), score)
        print(f"{task}, {contestant}, {settings.describe(trial)}: {score:.4g}", flush=True)


def _neighbours(value: float, start: float, factor: float) -> list[float]:
    index = round(math.log(value / start, factor))
    values = [start * factor ** (index + offset) for offset in (-1, 1)]
    if isinstance(start, int):
        return [max(1, round(v)) for v in values]
    return [float(f"{v:.3g}") for v in values]


def main() -> None:
    parser = arguments.parser(__doc__)
    arguments.add_selection(parser, list(TASKS))
    parser.add_argument("--axes", nargs="+", choices=AXES, default=AXES)
    parser.add_argument("--seconds", type=float, help="of a trial, if not the task's budget")
    parser.add_argument("--restart", action="store_true", help="forget the earlier trials")
    parser.add_argument("--status", action="store_true", help="run nothing; show what is left")
    args = parser.parse_args()
    for task, names in arguments.selection(args):
        for name in names:
            if args.status:
                best, left = settings.best(task, name), len(untried(task, name, args.axes))
                print(f"{task}, {name}: {settings.describe(best)}; {left} untried")
                continue
            if args.restart:
                settings.replace_trials(task, name, [])
            if untried(task, name, args.axes):
                with Worker(task, name, args.data, args.kfac_python) as worker:
                    sweep(worker, task, name, args.axes, args.seconds)


if __name__ == "__main__":
    main()
