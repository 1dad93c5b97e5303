"""Race `least_squares` on public sparse problems, in interleaved rounds."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

import optimizers
from benchmarks.sparse import peers, problems
from benchmarks.sparse.peers import Run
from benchmarks.sparse.problems import Problem
from curvature import Status

jax.config.update("jax_enable_x64", True)


def with_ours(problem: Problem) -> Callable[[], Run]:
    """The first run finds the structure and compiles."""
    solve = jax.jit(
        functools.partial(optimizers.least_squares, problem.residuals, batch=problem.batch)
    )

    def run() -> Run:
        began = time.perf_counter()
        fit = solve(problem.start)
        status = Status(int(fit.status))
        assert status == Status.CONVERGED, status.name
        return Run(time.perf_counter() - began, float(fit.cost), int(fit.steps))

    return run


def race(args: argparse.Namespace) -> None:
    builders = {"Ours": with_ours, "GTSAM": peers.with_gtsam}
    if args.ceres:
        library = peers.built_ceres(args.ceres, args.build)
        for threads in (1, 2):
            builders[f"Ceres, {threads}"] = functools.partial(peers.with_ceres, library, threads)
    print("| Problem | Set-up |", " | ".join(builders), "| SciPy |")
    print("|---" * (len(builders) + 3) + "|")
    ratios: dict[str, list[float]] = {name: [] for name in builders}
    for name in args.problems:
        file, least = problems.FILES[name]
        problem = problems.read(args.data / "sparse" / file)
        runners = [build(problem) for build in builders.values()]
        first = runners[0]()
        rounds = [[run() for run in runners] for _ in range(args.rounds)]
        runs = [sorted(own)[len(own) // 2] for own in zip(*rounds, strict=True)]
        for peer, run in zip(builders, runs, strict=True):
            ratios[peer].append(runs[0].seconds / run.seconds)
        if args.scipy_seconds:
            runs.append(peers.with_scipy(args.scipy_seconds, problem)())
        cells = (f"{r.seconds:.3g} s, {r.steps} steps, {r.cost / least - 1:+.2%}" for r in runs)
        print(
            f"| {name} | {first.seconds - runs[0].seconds:.1f} s |",
            " | ".join(cells),
            "|",
            flush=True,
        )
    for peer, own in list(ratios.items())[1:]:
        print(f"Our time over that of {peer}: {np.round(own, 2)}, mean {geometric_mean(own):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="holds sparse/")
    parser.add_argument("--ceres", type=Path, help="the prefix under which Ceres is installed")
    parser.add_argument("--build", type=Path, default="build", help="where to compile its driver")
    parser.add_argument("--problems", nargs="+", choices=problems.FILES, default=problems.FILES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scipy-seconds", type=float, default=10, help="0 leaves SciPy out")
    race(parser.parse_args())
