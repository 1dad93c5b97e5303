"""Race `least_squares` on the systems of residuals in CUTEst, as `sif2jax` has them.

Every result is saved as it arrives, so a run that is stopped goes on where it was.
"""

import argparse
import importlib
import importlib.util
import json
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize
from matplotlib.figure import Figure

import optimizers
from benchmarks.report import RESULTS, markdown_table
from curvature import Status

MAX_PARAMETERS, MAX_RESIDUALS = 30, 300
# The peers get tighter tolerances and a larger budget than their defaults.
PEER_TOLERANCE, PEER_BUDGET = 1e-12, 3000
SOLVERS = "ours", "SciPy", "optimistix"


class Problem(NamedTuple):
    residuals: Callable
    start: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None


def collection(kind: str) -> types.ModuleType:
    # The package's own import takes minutes, to build a thousand problems of other kinds.
    root = Path(importlib.util.find_spec("sif2jax").origin).parent
    for name, path in ("sif2jax", root), ("sif2jax.cutest", root / "cutest"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    return importlib.import_module(f"sif2jax.cutest.{kind}")


def as_problem(system: Any) -> Problem | None:
    """Return None for a system that is too large."""
    start = jax.eval_shape(lambda: system.y0)
    if (
        start.size > MAX_PARAMETERS
        or jax.eval_shape(system.constraint, start)[0].size > MAX_RESIDUALS
    ):
        return None
    start, bounds = np.array(system.y0, float), system.bounds
    bounds = tuple(np.array(bounds, float)) if bounds and np.isfinite(bounds).any() else None
    start = start if bounds is None else np.clip(start, *bounds)
    return Problem(lambda y: jnp.ravel(system.constraint(y)[0]), start, bounds)


def without_fixed(problem: Problem) -> tuple[Problem, np.ndarray]:
    """Return the problem in the parameters that no equal bounds fix, which the peers need."""
    residuals, start, bounds = problem
    free = np.arange(len(start)) if bounds is None else np.flatnonzero(bounds[0] < bounds[1])
    bounds = bounds and (bounds[0][free], bounds[1][free])
    whole = jnp.asarray(start)
    return Problem(lambda y: residuals(whole.at[free].set(y)), start[free], bounds), free


def race(problem: Problem) -> dict[str, Any]:
    """Return each solver's cost and number of Jacobians, and what SciPy makes of our answer."""
    (residuals, start, bounds), free = without_fixed(problem)
    values, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    def cost(point: np.ndarray) -> float:
        is_inside = bounds is None or np.all((bounds[0] <= point) & (point <= bounds[1]))
        total = np.sum(np.square(np.asarray(values(point)))) / 2
        return float(total) if is_inside and np.isfinite(total) else np.inf

    def by_scipy(point: np.ndarray, **options: Any) -> tuple[float, int]:
        options |= dict.fromkeys(["ftol", "xtol", "gtol"], PEER_TOLERANCE)
        options |= {"max_nfev": PEER_BUDGET, "bounds": bounds or (-np.inf, np.inf)}
        functions = {"fun": lambda x: np.array(values(x)), "jac": lambda x: np.array(jacobian(x))}
        try:
            fit = scipy.optimize.least_squares(x0=point, **functions, **options)
        except (ValueError, np.linalg.LinAlgError):
            return np.inf, 0
        return cost(fit.x), fit.njev

    @jax.jit
    def by_us(start: Any) -> tuple[Any, Any, Any]:
        fit = optimizers.least_squares(problem.residuals, start, bounds=problem.bounds)
        return fit.params[free], fit.steps, fit.status

    def by_optimistix() -> tuple[float, int]:
        solver = optimistix.LevenbergMarquardt(rtol=PEER_TOLERANCE, atol=PEER_TOLERANCE)
        options = {"max_steps": PEER_BUDGET, "throw": False}
        fit = optimistix.least_squares(
            lambda y, _: residuals(y), solver, jnp.asarray(start), **options
        )
        return cost(np.asarray(fit.value)), int(fit.state.num_accepted_steps)

    point, steps, status = jax.device_get(by_us(problem.start))
    return {
        "is_bounded": bounds is not None,
        "first_cost": cost(start),
        "ours": (cost(point), int(steps)),
        "SciPy": by_scipy(start),
        # It takes no bounds.
        "optimistix": (np.inf, 0) if bounds else by_optimistix(),
        "status": Status(int(status)).name,
        "polished_cost": min(by_scipy(point, x_scale=scale)[0] for scale in (1.0, "jac")),
    }


def is_as_good(cost: float, best: float, run: dict[str, Any]) -> bool:
    return cost < np.inf and cost <= best * (1 + 1e-6) + 1e-16 * min(run["first_cost"], 1)


def report(runs: dict[str, dict[str, Any]]) -> None:
    work = np.full((len(runs), len(SOLVERS)), np.inf)
    for row, run in zip(work, runs.values(), strict=True):
        best = min(run[solver][0] for solver in SOLVERS)
        row[:] = [run[s][1] if is_as_good(run[s][0], best, run) else np.inf for s in SOLVERS]
    is_bounded, is_solved = np.array([run["is_bounded"] for run in runs.values()]), work < np.inf
    groups = {"Without bounds": ~is_bounded, "With bounds": is_bounded, "All": is_bounded | True}
    rows = [[name, rows.sum(), *is_solved[rows].sum(axis=0)] for name, rows in groups.items()]
    rows[1][-1] = rows[2][-1] = "takes no bounds"

    def names(holds: Callable[[dict[str, Any]], bool]) -> str:
        return ", ".join(name for name, run in runs.items() if holds(run)) or "none"

    def is_false(run: dict[str, Any]) -> bool:
        is_minimum = is_as_good(run["ours"][0], run["polished_cost"], run)
        return run["status"] == "CONVERGED" and not is_minimum

    missed = ", ".join(np.array(list(runs))[~is_solved[:, 0]]) or "none"
    page = (
        f"# CUTEst\n\nEvery system of residuals in `sif2jax` with up to {MAX_PARAMETERS} "
        f"parameters and {MAX_RESIDUALS} residuals. A solver has solved one if its cost is within "
        "a millionth of the least that any found.\n\n"
        f"{markdown_table(['Problems', 'Number', *SOLVERS], rows)}\n\n"
        f"- Not solved by ours: {missed}.\n"
        f"- Not `CONVERGED`: {names(lambda run: run['status'] != 'CONVERGED')}.\n"
        f"- `CONVERGED`, although SciPy gains more by going on from there: {names(is_false)}.\n\n"
        "![Performance profile](cutest.png)\n"
    )
    print(page)
    (RESULTS / "cutest.md").write_text(page)

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes, factors = figure.subplots(), np.geomspace(1, 100, 300)
    work = work[~is_bounded]
    for solver, counts in zip(SOLVERS, work.T, strict=True):
        within = (counts <= factors[:, None] * work.min(axis=1)) & (counts < np.inf)
        axes.semilogx(factors, within.mean(axis=1), label=solver)
    axes.set(
        xlabel="Jacobians, over the fewest of any solver",
        ylabel="Solved, without bounds",
        ylim=(0, 1),
    )
    axes.legend(loc="lower right")
    figure.savefig(RESULTS / "cutest.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saved", type=Path, required=True, help="a JSON file of results so far")
    saved = parser.parse_args().saved
    jax.config.update("jax_enable_x64", True)
    np.seterr(all="ignore")
    runs = json.loads(saved.read_text()) if saved.exists() else {}
    for system in collection("_nonlinear_equations").nonlinear_equations_problems:
        if system.name not in runs:
            problem = as_problem(system)
            runs[system.name] = problem and race(problem)
            print(system.name, runs[system.name], flush=True)
            saved.write_text(json.dumps(runs))
            jax.clear_caches()
    report({name: run for name, run in runs.items() if run})


if __name__ == "__main__":
    main()
