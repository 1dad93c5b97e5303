"""Turn the stored curves into a page of tables and a plot for each task, in benchmarks/results."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from benchmarks import settings
from benchmarks.contestants import CONTESTANTS
from benchmarks.curve import score_at, time_to
from benchmarks.race import CURVES

RESULTS = Path(__file__).with_name("results")
OURS = ("kronecker_descent", "hessian_free", "hessian_free_decay", "hessian_free_balanced")

Race = dict[str, Any]  # what `race.race` stores for one task
Entry = dict[str, Any]  # one contestant's part of it


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _score_names(race: Race) -> list[str]:
    point = next(iter(race["contestants"].values()))["curves"][0][0]
    return [name for name in point if name not in ("seconds", "steps")]


def _scores(entry: Entry, score: str, seconds: float) -> list[float]:
    return [score_at(curve, score, seconds) for curve in entry["curves"]]


def _standings(race: Race) -> str:
    def spread(values: list[float]) -> str:
        if len(values) == 1:
            return f"{values[0]:.3g} (one seed)"
        return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"

    def pace(entry: Entry) -> float:
        return median(curve[-1]["steps"] / curve[-1]["seconds"] for curve in entry["curves"])

    scores, seconds = _score_names(race), race["seconds"]
    header = ["Contestant", "Settings", *(f"{s.capitalize()}, {seconds:g} s" for s in scores)]
    rows = [
        [
            name,
            settings.describe(entry["settings"]),
            *(spread(_scores(entry, score, seconds)) for score in scores),
            f"{pace(entry):,.1f}",
            f"{entry['compile_seconds']:.1f}",
            entry["jax"],
        ]
        for name, entry in race["contestants"].items()
    ]
    return markdown_table([*header, "Steps a second", "Compilation, s", "JAX"], rows)


def _comparison(ours: Entry, peer: Entry, score: str) -> list[str]:
    """Compare seed by seed: the peer's last score, our time to it, and the ratio at equal time."""
    seeds = min(len(ours["curves"]), len(peer["curves"]))
    ours, peer = (entry | {"curves": entry["curves"][:seeds]} for entry in (ours, peer))
    targets = _scores(peer, score, peer["budget"])
    times = [time_to(c, score, target) for c, target in zip(ours["curves"], targets, strict=True)]
    time = median(times)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.divide(*(_scores(entry, score, ours["budget"]) for entry in (peer, ours)))
    return [
        f"{median(targets):.3g} at {peer['budget']:g} s",
        f"{time:.1f}" if math.isfinite(time) else "not reached",
        f"{peer['budget'] / time:.2f}" if 0 < time < math.inf else "",
        f"{np.median(ratios):.3g}",
    ]


def _comparisons(race: Race) -> str:
    entries, score = race["contestants"], _score_names(race)[0]
    rows = [
        [ours, peer, *_comparison(entries[ours], entries[peer], score)]
        for ours in entries
        for peer in entries
        if ours in OURS and peer not in OURS
    ]
    header = ["Ours", "Peer", f"Peer's last {score}", "Our time to it, s", "Times sooner"]
    return markdown_table([*header, f"Times lower at {race['seconds']:g} s"], rows) if rows else ""


def _plot(task: str, race: Race) -> Figure:
    scores = _score_names(race)
    figure = Figure(figsize=(6.5 * len(scores), 4.2), layout="constrained")
    seconds = np.linspace(race["seconds"] / 50, race["seconds"], 100)
    for axes, score in zip(figure.subplots(1, len(scores), squeeze=False)[0], scores, strict=True):
        axes.set(title=task, xlabel="seconds", ylabel=score, yscale="log")
        ranges = {}
        for name, entry in race["contestants"].items():
            values = np.array([_scores(entry, score, time) for time in seconds])
            colour = colormaps["tab20"](list(CONTESTANTS).index(name) * 2 % 19)
            axes.plot(seconds, np.median(values, axis=1), color=colour, label=name)
            ranges[colour] = values.min(axis=1), values.max(axis=1)
        # The medians set the limits, or one seed that diverges would flatten every curve.
        axes.set_ylim(axes.get_ylim())
        for colour, (low, high) in ranges.items():
            axes.fill_between(seconds, low, high, color=colour, alpha=0.15, lw=0)
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    return figure


def _page(task: str, race: Race) -> str:
    seeds = max(len(entry["curves"]) for entry in race["contestants"].values())
    parts = [
        f"# {task}",
        f"Medians and ranges over {seeds} seeds, on {race['machine']}.",
        _standings(race),
        _comparisons(race),
        f"![Score against seconds]({task}.png)",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    RESULTS.mkdir(exist_ok=True)
    for path in sorted(CURVES.glob("*.json")):
        task, race = path.stem, json.loads(path.read_text())
        (RESULTS / f"{task}.md").write_text(_page(task, race))
        _plot(task, race).savefig(RESULTS / f"{task}.png", dpi=90)


if __name__ == "__main__":
    main()
