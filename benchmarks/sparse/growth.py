"""Watch the time and the memory of `least_squares` grow, on generated sparse problems."""

import functools
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import jax.numpy as jnp
import numpy as np

from benchmarks.sparse import problems
from benchmarks.sparse.problems import Problem
from benchmarks.sparse.race import with_ours

TIMES = np.linspace(0, 4, 8)


def curves(count: int) -> Problem:
    def residuals(p, y):
        return p["height"][:, None] * jnp.exp(-p["rate"][:, None] * TIMES) + p["floor"] - y

    rng = np.random.default_rng(0)
    y = rng.uniform(1, 5, (count, 1)) * np.exp(-rng.uniform(0.5, 2, (count, 1)) * TIMES) + 0.5
    start = {"height": np.ones(count), "rate": np.ones(count), "floor": 1.0}
    return Problem("curves", residuals, start, y + 0.01 * rng.normal(size=y.shape))


def smoother(count: int) -> Problem:
    def residuals(p, y):
        x = p["states"]
        return (x[1:] - p["gain"] * jnp.sin(x[:-1])) / 0.3, (x - y) / 0.2

    rng, states = np.random.default_rng(0), [0.0]
    for push in 0.3 * rng.normal(size=count - 1):
        states.append(0.9 * np.sin(states[-1]) + push)
    start = {"states": np.zeros(count), "gain": 0.5}
    return Problem("smoother", residuals, start, states + 0.2 * rng.normal(size=count))


GENERATED = {
    "smoother": (smoother, [20_000]),
    "curves": (curves, [10_000, 100_000]),
    "points": (functools.partial(problems.generated_bundle, 100), [25_000, 250_000]),
}


def measured(name: str, count: int) -> str:
    run = with_ours(GENERATED[name][0](count))
    first, rest = run(), [run()]
    rest += [run() for _ in range(2 if rest[0].seconds < 2 else 0)]
    seconds = median(each.seconds for each in rest)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    cells = f"{first.seconds - seconds:.1f} s | {seconds:.3g} s | {first.steps} | {peak:.2f} GB"
    return f"| {name} | {count:,} | {cells} |"


def main() -> None:
    print("| Problem | Size | Set-up | Time | Steps | Peak memory |\n" + "|---" * 6 + "|")
    for name, (_, counts) in GENERATED.items():
        for count in counts:
            # A process of its own, so that the peak is this problem's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(measured, name, count).result(), flush=True)


if __name__ == "__main__":
    main()
