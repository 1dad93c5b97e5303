"""Race `least_squares` on many small fits, and on a very large one."""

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


def decay(xp: Any, params: Any, data: Any) -> Any:
    return params[0] * xp.exp(-params[1] * TIMES) + params[2] - data


def draw(count: int) -> tuple[Any, Any]:
    """Return starts that are off by about 20%, and noisy data."""
    rng = np.random.default_rng(0)
    truths = [3, 1.2, 0.5] * np.exp(rng.normal(size=(count, 3)) / 4)
    data = decay(np, truths.T[..., None], -NOISE * rng.normal(size=(count, len(TIMES))))
    return truths * np.exp(0.2 * rng.normal(size=truths.shape)), data


def timed(fn: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(fn())
    return time.perf_counter() - start, result


def compiled_jacobian(fn: Callable, *example: Any) -> Callable:
    """SciPy gets JAX's derivatives, as ours does."""
    jacobian = jax.jit(jax.jacfwd(fn)).lower(*example).compile()
    return lambda *args: np.array(jacobian(*args))


def many_fits(count: int, repeats: int) -> None:
    """Time the same small fits under `vmap`, and a share of them in a loop over SciPy."""
    import optimistix

    starts, data = draw(count)
    fn, share = partial(decay, jnp), max(count // 50, 1)
    peer = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    solvers = {
        "ours": lambda p, y: optimizers.least_squares(fn, p, batch=y).params,
        "optimistix": lambda p, y: optimistix.least_squares(fn, peer, p, y, throw=False).value,
        "ours, with errors": lambda p, y: optimizers.least_squares(fn, p, batch=y),
    }

    jacobian = compiled_jacobian(fn, starts[0], data[0])

    def compile_anew(solver: Callable) -> Callable:
        jax.clear_caches()
        return partial(jax.jit(jax.vmap(solver)).lower(starts, data).compile(), starts, data)

    def by_scipy() -> np.ndarray:
        solve = partial(scipy.optimize.least_squares, partial(decay, np), jac=jacobian)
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
        values = jax.jit(partial(spectrum, jnp))
        compiling, jacobian = timed(lambda: compiled_jacobian(values, start, batch))
        compiling += timed(lambda: values(start, batch))[0]
        solve = partial(scipy.optimize.least_squares, lambda *a: np.array(values(*a)), jac=jacobian)
        seconds, fit = timed(lambda: solve(start, args=(batch,)))
        note = f"{fit.njev} Jacobians, compiled in {compiling:.1f} s"
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{solver}, {size:,}: {seconds:.1f} s, {gigabytes:.2f} GB, cost {fit.cost:.9g}, {note}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=["many", "large"])
    parser.add_argument("--sizes", type=int, nargs="+", help="numbers of fits, or of residuals")
    parser.add_argument("--solvers", nargs="+", default=["ours", "SciPy"], help="for large")
    parser.add_argument("--repeats", type=int, default=3, help="for many")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for size in args.sizes or {"many": [10_000], "large": [10**6, 10**7]}[args.race]:
        if args.race == "many":
            many_fits(size, args.repeats)
        for solver in args.solvers if args.race == "large" else ():
            # A process of its own gives each run its own peak of memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(large_fit, solver, size).result(), flush=True)


if __name__ == "__main__":
    main()
