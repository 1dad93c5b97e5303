"""Race `minimize` on unconstrained problems of CUTEst, as `sif2jax` has them, against SciPy."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.optimize

import optimizers
from benchmarks.cutest import collection
from benchmarks.report import RESULTS, markdown_table
from curvature import Status

COUNT, MAX_PARAMETERS = 50, 1000
SOLVERS = "ours", "trust-ncg"
# The peer gets a tighter tolerance than its default, and the same number of steps as ours.
PEER_OPTIONS = {"gtol": 1e-8, "maxiter": 1000}


def problems() -> list[Any]:
    """Return 50 at even distances in the alphabet."""
    every = collection("_unconstrained_minimisation").unconstrained_minimisation_problems
    small = [p for p in every if jax.eval_shape(lambda p=p: p.y0).size <= MAX_PARAMETERS]
    small.sort(key=lambda problem: problem.name)
    return [small[round(i)] for i in np.linspace(0, len(small) - 1, COUNT)]


def timed(fn: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(fn()), time.perf_counter() - began


def race(problem: Any) -> dict[str, Any]:
    start, args = np.array(problem.y0, float), problem.args

    def fn(y: Any) -> Any:
        return problem.objective(y, args)

    def product(y: Any, v: Any) -> Any:
        return jax.jvp(jax.grad(fn), (y,), (v,))[1]

    def compiled(fn: Callable, *args: Any) -> Any:
        return jax.jit(fn).lower(*args).compile()

    (both, times), their_compilation = timed(
        lambda: (compiled(jax.value_and_grad(fn), start), compiled(product, start, start))
    )
    ours, our_compilation = timed(lambda: compiled(lambda y: optimizers.minimize(fn, y), start))

    def theirs() -> np.ndarray:
        options = {"jac": True, "method": "trust-ncg", "options": PEER_OPTIONS}
        try:
            return scipy.optimize.minimize(
                lambda y: jax.device_get(both(y)),
                start,
                hessp=lambda *a: np.array(times(*a)),
                **options,
            ).x
        except ValueError:
            return start

    (fit, our_seconds), (point, their_seconds) = timed(lambda: ours(start)), timed(theirs)
    values = [
        float(np.nan_to_num(both(np.array(x))[0], nan=np.inf)) for x in (start, fit.params, point)
    ]
    return {
        "size": len(start),
        "first": values[0],
        "status": Status(int(fit.status)).name,
        "steps": int(fit.steps),
        "ours": (values[1], our_seconds, our_compilation),
        "trust-ncg": (values[2], their_seconds, their_compilation),
    }


def report(runs: dict[str, dict[str, Any]]) -> None:
    values, seconds, compiling = np.array([[r[s] for s in SOLVERS] for r in runs.values()]).T
    first, best = np.array([run["first"] for run in runs.values()]), values.min(axis=0)
    is_solved = values <= best + 1e-6 * abs(best) + 1e-12 * np.minimum(first - best, 1)
    both, names = is_solved.all(axis=0), np.array(list(runs))
    rows = [
        [
            name,
            solved.sum(),
            *(f"{x:.2f}" for x in (run.sum(), run[both].sum(), np.median(built))),
            ", ".join(names[~solved]),
        ]
        for name, solved, run, built in zip(SOLVERS, is_solved, seconds, compiling, strict=True)
    ]
    header = [
        "Solver",
        "Solved",
        "Seconds",
        "Where both solve",
        "Median compilation, s",
        "Not solved",
    ]
    ratio = np.exp(np.mean(np.log(seconds[1] / seconds[0])[both]))
    page = (
        f"# CUTEst, unconstrained\n\n{len(runs)} problems with up to {MAX_PARAMETERS:,} "
        "parameters, at even distances in the alphabet. A solver has solved one if its value is "
        "within a millionth of the least that either found. SciPy has JAX's compiled gradient and "
        "Hessian product.\n\n"
        f"{markdown_table(header, rows)}\n\n"
        f"Where both solve, ours runs {ratio:.0f} times faster in the geometric mean.\n"
    )
    print(page)
    (RESULTS / "unconstrained.md").write_text(page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saved", type=Path, required=True, help="a JSON file of results so far")
    saved = parser.parse_args().saved
    jax.config.update("jax_enable_x64", True)
    np.seterr(all="ignore")
    runs = json.loads(saved.read_text()) if saved.exists() else {}
    for problem in problems():
        if problem.name not in runs:
            runs[problem.name] = race(problem)
            print(problem.name, runs[problem.name], flush=True)
            saved.write_text(json.dumps(runs))
    report(runs)


if __name__ == "__main__":
    main()
