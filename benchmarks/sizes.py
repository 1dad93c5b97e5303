"""Grow a problem by 10% at a time across the plan's choices, and time it to a given error."""

import itertools

import numpy as np

from benchmarks.population import steps
from benchmarks.report import RESULTS, markdown_table

SEEDS = 1, 3, 5
_EQUATION = steps.Draw(0, 24, 5, 200, "equation", "float64", True, 0.0)
# Each has its error, and lies across a change in the plan. Parameters go as the width squared.
SWEEPS = {
    "Parameters, across the room for earlier batches": (
        1e-5,
        [_EQUATION._replace(width=width, points=500) for width in (40, 42, 44)],
    ),
    "Parameters, across the limit of an exact solve": (
        1e-3,
        [_EQUATION._replace(width=width, points=800, dtype="float32") for width in (55, 58, 61)],
    ),
    "Points, from the outputs' side to the parameters'": (
        1e-6,
        [_EQUATION._replace(points=points) for points in (133, 146, 160)],
    ),
    "Residuals of a point": (1e-6, [_EQUATION._replace(outputs=count) for count in (4, 5)]),
}


def seconds_to(error: float, draw: steps.Draw) -> float:
    """Return the median over the seeds."""
    draws = (draw._replace(seed=seed) for seed in SEEDS)
    curves = (steps.curve(each, steps.problem(each), "ours", 30, error) for each in draws)
    return float(
        np.median([seconds if last <= error else np.inf for *_, (seconds, last) in curves])
    )


def main() -> None:
    rows = []
    for name, (error, draws) in SWEEPS.items():
        times = [seconds_to(error, draw) for draw in draws]
        sizes = (
            f"{sum(x.size for x in steps.problem(d)[0])} × {d.points * d.outputs}" for d in draws
        )
        growth = max(after / before for before, after in itertools.pairwise(times))
        seconds = ", ".join(f"{each:.2f}" for each in times)
        rows.append([name, ", ".join(sizes), f"{error:g}", seconds, f"{growth:.2f}"])
        print(*rows[-1], sep="  ", flush=True)
    header = ["What grows", "Parameters × residuals", "Error", "Seconds", "Largest growth"]
    method = f"Medians of {len(SEEDS)} seeds, without compilation."
    (RESULTS / "sizes.md").write_text(f"# Sizes\n\n{method}\n\n{markdown_table(header, rows)}\n")


if __name__ == "__main__":
    main()
