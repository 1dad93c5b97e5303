"""Run ours on the draws of a population, beside its judges, and report how it fares."""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.population import training
from benchmarks.report import RESULTS, markdown_table

WORST = 5


def scores_of(draws: list[training.Draw], saved: Path | None) -> dict[str, np.ndarray]:
    judged = json.loads(saved.read_text()) if saved and saved.exists() else {}
    rows = []
    for draw in draws:
        problem = training.problem(draw)
        if str(draw.seed) not in judged:
            judged[str(draw.seed)] = training.judges(draw, problem)
            if saved:
                saved.write_text(json.dumps(judged))
        ours = np.nan_to_num(training.ours(draw, problem), nan=np.inf)
        rows.append(judged[str(draw.seed)] | {"ours": ours})
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def page(draws: list[training.Draw], scores: dict[str, np.ndarray]) -> str:
    over_best, over_adam = scores["ours"] / scores["best"], scores["ours"] / scores["adam"]
    is_lost = scores["ours"] > scores["start"]
    groups = {"All": np.full(len(draws), True)}
    for field in "model", "kind", "reuse", "decays":
        values = np.array([getattr(draw, field) for draw in draws])
        groups |= {f"{field} {value}": values == value for value in np.unique(values)}
    header = ["Draws", "Count", "Lost", "Within 10% of the best", "Over twice Adam's"]
    summary = [
        [
            *(name, rows.sum(), is_lost[rows].sum(), f"{np.mean(over_best[rows] <= 1.1):.0%}"),
            *(np.sum(over_adam[rows] > 2), f"{np.median(over_best[rows]):.2f}"),
        ]
        for name, rows in groups.items()
    ]
    worst = dict.fromkeys([*np.argsort(-over_adam)[:WORST], *np.argsort(-over_best)[:WORST]])
    cases = [[*draws[i], f"{over_adam[i]:.2g}", f"{over_best[i]:.3g}"] for i in worst]
    parts = [
        "# The training population",
        "Excess loss of `kronecker_descent`, against Adam at 1e-3 and the best of six peers. "
        "A run is lost if it ends above its start.",
        markdown_table([*header, "Median over the best"], summary),
        "The worst draws, by either judge:",
        markdown_table([*training.Draw._fields, "Over Adam", "Over the best"], cases),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("population", choices=["training"])
    parser.add_argument("--draws", type=int, default=304)
    parser.add_argument("--tuning", action="store_true", help="take even seeds, and store nothing")
    parser.add_argument("--saved", type=Path, help="keeps the judges' scores for the next run")
    args = parser.parse_args()
    draws = [training.draw(2 * index + (not args.tuning)) for index in range(args.draws)]
    print(text := page(draws, scores_of(draws, args.saved)))
    if not args.tuning:
        (RESULTS / f"population_{args.population}.md").write_text(text)


if __name__ == "__main__":
    main()
