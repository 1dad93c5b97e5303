"""NIST's certified fits: the digits of `least_squares`, and the Jacobians that solvers need."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np
import optax
from jax import Array
from scipy.optimize import least_squares

import optimizers
from benchmarks.contestants.optimistix_peer import LevenbergMarquardt
from benchmarks.report import RESULTS, markdown_table
from benchmarks.tasks import strd
from benchmarks.tasks.task import PyTree
from curvature import Status

DIGITS = 6
CERTIFIED_DIGITS = 11
MAX_STEPS = 2_000

# Maps a start to iterates, of which the one at index k was reached with k Jacobians.
Fit = Callable[[np.ndarray], Iterator[np.ndarray]]


def hessian_free(problem: strd.Problem) -> Fit:
    """Every step counts as a Jacobian, a refused one too."""
    optimizer = optimizers.hessian_free(problem.forward_fn, problem.loss_fn)

    @jax.jit
    def step(params: Array, state: PyTree, batch: PyTree) -> tuple[Array, PyTree]:
        updates, state = optimizer.update(None, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    return lambda start: _iterates(step, start, optimizer.init(start), problem.batch)


def optimistix_lm(problem: strd.Problem) -> Fit:
    """Only steps that move count as Jacobians."""
    solver = LevenbergMarquardt(problem.residuals, "qr")
    step = jax.jit(solver.step)

    def fit(start: np.ndarray) -> Iterator[np.ndarray]:
        yield start
        iterates = _iterates(step, start, solver.init(start, problem.batch), problem.batch)
        yield from (new for old, new in pairwise(iterates) if (new != old).any())

    return fit


def scipy_trf(problem: strd.Problem) -> Fit:
    """SciPy takes a Jacobian at each accepted point; its refused steps are not counted."""
    residuals = partial(jax.jit(problem.residuals), batch=problem.batch)
    jacobian = jax.jit(jax.jacfwd(residuals))

    def fit(start: np.ndarray) -> Iterator[np.ndarray]:
        iterates = []

        def recording_jacobian(params: np.ndarray) -> np.ndarray:
            iterates.append(params.copy())
            return np.array(jacobian(params))

        tolerances = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
        with np.errstate(over="ignore"):
            result = least_squares(
                residuals, start, recording_jacobian, method="trf", max_nfev=MAX_STEPS, **tolerances
            )
        return iter([*iterates, result.x])

    return fit


SOLVERS = {solver.__name__: solver for solver in (hessian_free, scipy_trf, optimistix_lm)}


def _iterates(step: Callable, params: PyTree, state: PyTree, batch: PyTree) -> Iterator[np.ndarray]:
    for _ in range(MAX_STEPS + 1):
        yield np.asarray(params)
        params, state = step(params, state, batch)


def jacobians_to_match(iterates: Iterator[np.ndarray], certified: np.ndarray) -> int | None:
    for index, params in enumerate(iterates):
        if np.allclose(params, certified, rtol=10.0**-DIGITS, atol=0):
            return index
    return None


def compare(data: Path, solvers: list[str], problems: list[str]) -> str:
    """Run each solver from both starts of each problem, and return the table."""
    runs: dict[str, list[int | None]] = {}
    for name in problems:
        problem = strd.load(data / "nist", name)
        fits = [SOLVERS[solver](problem) for solver in solvers]
        for number, start in enumerate(problem.starts, 1):
            counts = [jacobians_to_match(fit(start), problem.certified) for fit in fits]
            runs[f"{name}, start {number}"] = counts

    columns = list(zip(*runs.values(), strict=True))
    common = [counts for counts in runs.values() if None not in counts]
    rows = [[run, *("failed" if n is None else n for n in counts)] for run, counts in runs.items()]
    rows += [
        [f"**Solved, of {len(runs)}**", *(len(runs) - column.count(None) for column in columns)],
        [
            f"**Sum over the {len(common)} that all solve**",
            *(sum(counts[i] for counts in common) for i in range(len(solvers))),
        ],
    ]
    return (
        f"# NIST StRD\n\nJacobians used until every parameter matches {DIGITS} certified digits, "
        f"within {MAX_STEPS:,} steps.\n\n{markdown_table(['Run', *solvers], rows)}\n"
    )


def digits(found: Array, certified: np.ndarray) -> float:
    """Return the log relative error of the worst entry."""
    error = np.max(abs(np.asarray(found) / certified - 1))
    return -np.log10(np.maximum(error, 10.0**-CERTIFIED_DIGITS))


def accuracy(data: Path, problems: list[str]) -> str:
    """Fit each problem from both starts with the defaults, and return the table."""
    rows, scores = [], []
    for name in problems:
        problem = strd.load(data / "nist", name)
        solve = jax.jit(partial(optimizers.least_squares, problem.residuals))
        for number, start in enumerate(problem.starts, 1):
            fit = solve(start, batch=problem.batch)
            pairs = (fit.params, problem.certified), (fit.standard_errors, problem.deviations)
            scores.append([digits(*pair) for pair in pairs])
            run, status = f"{name}, start {number}", Status(int(fit.status)).name
            rows.append([run, status, fit.steps, *(f"{score:.1f}" for score in scores[-1])])
    for label, reduce in ("Least", np.min), ("Mean", np.mean):
        rows.append([f"**{label}**", "", "", *(f"{score:.2f}" for score in reduce(scores, axis=0))])
    header = ["Run", "Status", "Steps", "Parameters", "Standard deviations"]
    return (
        f"# NIST StRD: accuracy\n\nCorrect digits of the worst entry, of {CERTIFIED_DIGITS} that "
        f"are certified, from `least_squares`.\n\n{markdown_table(header, rows)}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds nist/")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument("--problems", nargs="+", choices=strd.MODELS, default=list(strd.MODELS))
    parser.add_argument("--accuracy", action="store_true", help="score least_squares instead")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if args.accuracy:
        page, table = "nist_accuracy.md", accuracy(args.data, args.problems)
    else:
        page, table = "nist.md", compare(args.data, args.solvers, args.problems)
    print(table)
    # A partial run is for tuning, and must not replace the published table.
    if (set(args.solvers), set(args.problems)) == (set(SOLVERS), set(strd.MODELS)):
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / page).write_text(table)


if __name__ == "__main__":
    main()
