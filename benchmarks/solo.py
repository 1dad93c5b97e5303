"""Run one contestant alone on one task, and print its curve."""

import json
from contextlib import suppress

from benchmarks import arguments, settings
from benchmarks.contestants import CONTESTANTS
from benchmarks.race import checkpoints
from benchmarks.tasks import TASKS
from benchmarks.worker import Worker


def _assignment(text: str) -> tuple[str, object]:
    name, value = text.split("=")
    with suppress(json.JSONDecodeError):
        value = json.loads(value)
    return name, value


def main() -> None:
    parser = arguments.parser(__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("contestant", choices=CONTESTANTS)
    parser.add_argument("--seconds", type=float, help="replaces the budget; a decay spans it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="+", type=_assignment, default=[], metavar="NAME=VALUE")
    args = parser.parse_args()

    listed = args.contestant in settings.lineup(args.task)
    chosen = (settings.best(args.task, args.contestant) if listed else {}) | dict(args.set)
    with Worker(args.task, args.contestant, args.data, args.kfac_python) as worker:
        facts = worker.start(args.seed, chosen, args.seconds)
        print(
            f"{settings.describe(chosen)}; compiled in {facts['compile_seconds']:.1f} s", flush=True
        )
        for progress in checkpoints(facts["budget"], facts["slice_seconds"]):
            point = worker.advance(progress)
            print("  ".join(f"{name} {value:<9.5g}" for name, value in point.items()), flush=True)


if __name__ == "__main__":
    main()
