"""Count the Jacobians that each solver needs to match NIST's certified parameters to 6 digits."""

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

from benchmarks.contestants.optimistix_peer import LevenbergMarquardt
from benchmarks.report import RESULTS, markdown_table
from benchmarks.tasks import strd
from benchmarks.tasks.task import PyTree

DIGITS = 6
MAX_STEPS = 2_000

# Maps a start to iterates, of which the one at index k was reached with k Jacobians.
Fit = Callable[[np.ndarray], Iterator[np.ndarray]]


def hessian_free(problem: strd.Problem) -> Fit:
    """Every step counts as a Jacobian, a refused one too."""
    import optimizers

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
    jax.config.update("jax_enable_x64", True)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds nist/")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument("--problems", nargs="+", choices=strd.MODELS, default=list(strd.MODELS))
    args = parser.parse_args()
    table = compare(args.data, args.solvers, args.problems)
    print(table)
    # A partial run is for tuning, and must not replace the published table.
    if (set(args.solvers), set(args.problems)) == (set(SOLVERS), set(strd.MODELS)):
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / "nist.md").write_text(table)


if __name__ == "__main__":
    main()
