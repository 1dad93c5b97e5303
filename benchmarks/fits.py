"""Race `least_squares` on random fits, on many small ones, and on a very large one."""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optimizers
from curvature import Status

TIMES = np.linspace(0, 4, 40)
NOISE = 0.05
# Each model, for NumPy or JAX, with the parameters about which its true ones are drawn.
MODELS: dict[str, tuple[Callable, list[float]]] = {
    "decay": (lambda p, xp: p[0] * xp.exp(-p[1] * TIMES) + p[2], [3, 1.2, 0.5]),
    "peak": (lambda p, xp: p[0] * xp.exp(-(((TIMES - p[1]) / p[2]) ** 2)) + p[3], [2, 2, 0.6, 0.5]),
    "two decays": (
        lambda p, xp: p[0] * xp.exp(-p[1] * TIMES) + p[2] * xp.exp(-p[3] * TIMES),
        [2, 3, 1, 0.4],
    ),
    "ringing": (
        lambda p, xp: p[0] * xp.exp(-p[1] * TIMES) * xp.cos(p[2] * TIMES + p[3]),
        [2, 0.5, 3, 0.5],
    ),
}
# Costs that differ by less than this part count as equal.
TIE = 1e-4


def draw(name: str, count: int, spread: float, rng: np.random.Generator) -> tuple[Any, Any]:
    """Return starts that are off by a factor of about exp(spread), and noisy data."""
    model, typical = MODELS[name]
    truths = typical * np.exp(rng.normal(size=(count, len(typical))) / 4)
    data = model(truths.T[..., None], np) + NOISE * rng.normal(size=(count, len(TIMES)))
    return truths * np.exp(spread * rng.normal(size=truths.shape)), data


def residuals(name: str, xp: Any, params: Any, data: Any) -> Any:
    return MODELS[name][0](params, xp) - data


def random_fits(kind: str, count: int, seed: int) -> None:
    """Count the fits in which each solver ends at the higher cost."""
    rng, is_robust = np.random.default_rng(seed), kind == "cauchy"
    for name in MODELS:
        starts, data = draw(name, count // len(MODELS), 0.5, rng)
        uniform = partial(rng.uniform, size=starts.shape)
        lower = np.where(uniform() < 0.5, 0, starts * uniform(0.3, 1))
        upper = np.where(uniform() < 0.5, np.inf, starts * uniform(1, 3))
        if is_robust:
            data += (rng.random(data.shape) < 0.15) * 3 * rng.normal(size=data.shape)

        def ours(start: Any, y: Any, *bounds: Any, name: str = name) -> Any:
            options = {"loss": optimizers.Cauchy(2 * NOISE)} if is_robust else {"bounds": bounds}
            fit = optimizers.least_squares(partial(residuals, name, jnp), start, batch=y, **options)
            return fit.cost, fit.status

        def theirs(start: Any, y: Any, *bounds: Any, name: str = name) -> float:
            options = {"loss": "cauchy", "f_scale": 2 * NOISE} if is_robust else {"bounds": bounds}
            fn = partial(residuals, name, np, data=y)
            return scipy.optimize.least_squares(fn, start, **options).cost

        cases, compiled = list(zip(starts, data, lower, upper, strict=True)), jax.jit(ours)
        costs, statuses = np.array([compiled(*case) for case in cases]).T
        with np.errstate(all="ignore"):
            others = np.array([theirs(*case) for case in cases])
        print(
            f"{kind}, {name}: of {len(cases)} fits, ours ends worse in "
            f"{np.sum(~(costs <= others * (1 + TIE)))} and SciPy in "
            f"{np.sum(others > costs * (1 + TIE))}; {np.sum(statuses != 0)} unconverged"
        )


def timed(fn: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(fn())
    return time.perf_counter() - start, result


def many_fits(count: int, repeats: int) -> None:
    """Time the same small fits under `vmap`, and a share of them in a loop over SciPy."""
    import optimistix

    starts, data = draw("decay", count, 0.2, np.random.default_rng(0))
    fn, share = partial(residuals, "decay", jnp), max(count // 50, 1)
    peer = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    solvers = {
        "ours": lambda p, y: optimizers.least_squares(fn, p, batch=y).params,
        "optimistix": lambda p, y: optimistix.least_squares(fn, peer, p, y, throw=False).value,
        "ours, with errors": lambda p, y: optimizers.least_squares(fn, p, batch=y),
    }

    def compile_anew(solver: Callable) -> Callable:
        jax.clear_caches()
        return partial(jax.jit(jax.vmap(solver)).lower(starts, data).compile(), starts, data)

    def by_scipy() -> np.ndarray:
        solve = partial(scipy.optimize.least_squares, partial(residuals, "decay", np))
        return np.array([solve(starts[i], args=(data[i],)).x for i in range(share)])

    compiling: dict[str, list[float]] = {name: [] for name in solvers}
    running: dict[str, list[float]] = {name: [] for name in [*solvers, "SciPy"]}
    results = {}
    for _ in range(repeats):
        for name, solver in solvers.items():
            seconds, run = timed(partial(compile_anew, solver))
            compiling[name].append(seconds)
            seconds, results[name] = timed(run)
            running[name].append(seconds)
        seconds, expected = timed(by_scipy)
        running["SciPy"].append(seconds * count / share)
    for name, seconds in running.items():
        compiled = f", compiled in {median(compiling[name]):.2f} s" if name in compiling else ""
        print(f"{name}: {median(seconds):.3f} s{compiled}")
    print(results["ours, with errors"])
    gaps = results["ours"][:share] - expected, results["ours"] - results["optimistix"]
    print("Largest difference from SciPy, and optimistix:", *(f"{abs(x).max():.0e}" for x in gaps))


def spectrum(xp: Any, p: Any, batch: Any) -> Any:
    """Six Gaussian peaks on a sloping background, which makes 20 parameters."""
    x, y = batch
    peaks = (p[i] * xp.exp(-(((x - p[i + 1]) / p[i + 2]) ** 2)) for i in range(2, 20, 3))
    return p[0] + p[1] * x + sum(peaks) - y


def large_fit(solver: str, size: int) -> str:
    jax.config.update("jax_enable_x64", True)
    rng, x = np.random.default_rng(0), np.linspace(0, 7, size)
    truth = np.r_[1, 0.2, np.c_[rng.uniform(1, 2, 6), 1 + np.arange(6), np.full(6, 0.3)].ravel()]
    batch = x, spectrum(np, truth, (x, NOISE * rng.normal(size=size)))
    start = truth * (1 + rng.normal(size=20) / 100)
    if solver == "ours":
        solve = partial(optimizers.least_squares, partial(spectrum, jnp))
        compiling, compiled = timed(jax.jit(solve).lower(start, batch=batch).compile)
        seconds, fit = timed(lambda: compiled(start, batch=batch))
        note = f"{Status(int(fit.status)).name} after {fit.steps} steps, with standard errors"
        note += f", compiled in {compiling:.1f} s"
    else:
        solve = partial(scipy.optimize.least_squares, partial(spectrum, np))
        seconds, fit = timed(lambda: solve(start, args=(batch,)))
        note = f"{fit.njev} Jacobians"
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{solver}, {size:,}: {seconds:.1f} s, {gigabytes:.2f} GB, cost {fit.cost:.9g}, {note}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=["bounds", "cauchy", "many", "large"])
    parser.add_argument("--sizes", type=int, nargs="+", help="numbers of fits, or of residuals")
    parser.add_argument("--solvers", nargs="+", default=["ours", "SciPy"], help="for large")
    parser.add_argument("--repeats", type=int, default=3, help="for many")
    parser.add_argument("--seed", type=int, default=1, help="for bounds and cauchy")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for size in args.sizes or {"many": [10_000], "large": [10**6, 10**7]}.get(args.race, [1000]):
        if args.race == "many":
            many_fits(size, args.repeats)
        elif args.race != "large":
            random_fits(args.race, size, args.seed)
        for solver in args.solvers if args.race == "large" else ():
            # A process of its own gives each run its own peak of memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(large_fit, solver, size).result(), flush=True)


if __name__ == "__main__":
    main()
