"""Run ours on the draws of a population, beside its judges, and report how it fares."""

import argparse
import importlib
import json
from pathlib import Path

import numpy as np

from benchmarks.report import RESULTS

DRAWS = {"training": 304, "fits": 5000, "steps": 24}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("population", choices=DRAWS)
    parser.add_argument("--draws", type=int)
    parser.add_argument("--tuning", action="store_true", help="take even seeds, and store nothing")
    parser.add_argument("--saved", type=Path, help="keeps the judges' scores for the next run")
    args = parser.parse_args()
    population = importlib.import_module(f"benchmarks.population.{args.population}")
    count, saved = args.draws or DRAWS[args.population], args.saved
    draws = [population.draw(2 * index + (not args.tuning)) for index in range(count)]
    judged, rows = json.loads(saved.read_text()) if saved and saved.exists() else {}, []
    try:
        for draw in draws:
            problem = population.problem(draw)
            if str(draw.seed) not in judged:
                judged[str(draw.seed)] = population.judges(draw, problem)
            rows.append(population.scores(draw, problem, judged[str(draw.seed)]))
    finally:
        if saved:
            saved.write_text(json.dumps(judged))
    scores = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    print(text := population.page(draws, scores))
    if not args.tuning:
        (RESULTS / f"population_{args.population}.md").write_text(text)


if __name__ == "__main__":
    main()
