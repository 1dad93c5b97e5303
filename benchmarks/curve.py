"""Reading a curve between its points. Scores are interpolated in their logarithm."""

import math
from itertools import pairwise

from benchmarks.runner import Point

Curve = list[Point]


def score_at(curve: Curve, score: str, seconds: float) -> float:
    """Return the score after `seconds`; infinity if the run had diverged by then."""
    for before, after in pairwise(curve):
        if before["seconds"] < seconds <= after["seconds"]:
            part = (seconds - before["seconds"]) / (after["seconds"] - before["seconds"])
            value = before[score] ** (1 - part) * after[score] ** part
            return math.inf if math.isnan(value) else value
    raise ValueError(f"The curve covers 0 to {curve[-1]['seconds']} s, not {seconds} s.")


def time_to(curve: Curve, score: str, target: float) -> float:
    """Return when the score first falls to `target`; infinity if it never does."""
    if curve[0][score] <= target:
        return 0.0
    for before, after in pairwise(curve):
        if after[score] <= target:
            if not (after[score] > 0 and math.isfinite(before[score])):
                return after["seconds"]
            part = math.log(before[score] / target) / math.log(before[score] / after[score])
            return before["seconds"] + part * (after["seconds"] - before["seconds"])
    return math.inf
