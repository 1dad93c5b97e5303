"""Run one contestant on one hard PDE, and record a row in results/pdes.md."""

import argparse
import resource
import sys
from statistics import median

from benchmarks import settings
from benchmarks.contestants import CONTESTANTS
from benchmarks.race import checkpoints, machine
from benchmarks.report import RESULTS, markdown_table
from benchmarks.runner import Point, Runner
from benchmarks.tasks import hard_pdes

_PAGE = RESULTS / "pdes.md"
_HEADER = "Arguments", "Last errors", "Seconds", "Steps", "Compilation, s", "Peak GB", "Machine"
_INTRODUCTION = """# Hard PDEs

Each row is from `python -m benchmarks.pdes ARGUMENTS`: the last error with each seed, and the
median seconds and steps. Rows were not interleaved."""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("equation", choices=hard_pdes.EQUATIONS)
    parser.add_argument("--contestant", choices=CONTESTANTS, default="hessian_free_balanced")
    parser.add_argument("--width", type=int, default=hard_pdes.WIDTH)
    parser.add_argument("--layers", type=int, default=hard_pdes.LAYERS)
    parser.add_argument("--points", type=int, default=hard_pdes.POINTS)
    parser.add_argument("--plain", action="store_true", help="uniform points, and a usual start")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--target", type=float, default=0, help="stops the run at this error")
    parser.add_argument("--seeds", type=int, default=3)
    return parser.parse_args()


def _record(row: list[str]) -> None:
    lines = _PAGE.read_text().splitlines() if _PAGE.exists() else []
    old = [line.strip("| ").split(" | ") for line in lines if line.startswith("| `")]
    rows = {each[0]: each for each in [*old, row]}
    _PAGE.write_text(f"{_INTRODUCTION}\n\n{markdown_table(_HEADER, sorted(rows.values()))}\n")


def _finish(runner: Runner, target: float) -> Point:
    for progress in checkpoints(runner.budget, runner.task.slice_seconds):
        point = runner.advance(progress)
        print("  ".join(f"{name} {value:<9.3g}" for name, value in point.items()), flush=True)
        if point["error"] <= target:
            break
    return point


def main() -> None:
    args = _arguments()
    equation, hidden = hard_pdes.EQUATIONS[args.equation], [args.width] * args.layers
    task = hard_pdes.build(equation, hidden, args.points, args.plain, not args.float32)
    is_listed = args.contestant in settings.lineup(args.equation)
    chosen = settings.best(args.equation, args.contestant) if is_listed else {}
    runner, ends = Runner(task, args.contestant), []
    for seed in range(args.seeds):
        facts = runner.start(seed, chosen, args.seconds)
        ends.append(_finish(runner, args.target))
    # macOS counts bytes, and Linux kibibytes.
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _record(
        [
            f"`{' '.join(sys.argv[1:])}`",
            ", ".join(f"{end['error']:.1e}" for end in ends),
            f"{median(end['seconds'] for end in ends):.0f}",
            f"{median(end['steps'] for end in ends):.0f}",
            f"{facts['compile_seconds']:.1f}",
            f"{peak / 1e9:.1f}",
            f"{machine()}, JAX {facts['jax']}",
        ]
    )


if __name__ == "__main__":
    main()
