"""Fit the four rates of a Lotka-Volterra system through an ODE solver, and race SciPy.

`diffeqsolve` is called with its default adjoint, which has reverse mode alone, so the library takes
the Jacobian by rows. With `--forward` the solver has forward mode alone, and the Jacobian is taken
by columns, of which there are only four. The fit is called in the same way for both.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.optimize
from jax import Array

import curvature
import optimizers

TRUE_RATES = np.array([0.1, 0.02, 0.4, 0.02])
FIRST_GUESS = np.array([0.12, 0.025, 0.35, 0.017])
POPULATIONS = (10.0, 10.0)
TIMES = np.linspace(0, 60, 20)
NOISE = 0.3
TOLERANCE = 1e-8


def vector_field(t: Any, y: Any, rates: Any) -> tuple[Any, Any]:
    prey, predators = y
    birth, predation, death, growth = rates
    return (birth - predation * predators) * prey, (growth * prey - death) * predators


def solve_with_diffrax(rates: Array, **options: Any) -> Array:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(vector_field),
        diffrax.Tsit5(),
        t0=TIMES[0],
        t1=TIMES[-1],
        dt0=0.1,
        y0=POPULATIONS,
        args=rates,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=TOLERANCE, atol=TOLERANCE),
        **options,
    )
    return jnp.stack(solution.ys)


def solve_with_scipy(rates: np.ndarray, method: str = "RK45") -> np.ndarray:
    options = dict(method=method, t_eval=TIMES, rtol=TOLERANCE, atol=TOLERANCE)
    span = TIMES[0], TIMES[-1]
    return scipy.integrate.solve_ivp(vector_field, span, POPULATIONS, args=(rates,), **options).y


def compile_fit(counts: np.ndarray, **options: Any) -> Callable[[np.ndarray], Any]:
    optimizer = optimizers.hessian_free(
        lambda rates, counts: solve_with_diffrax(rates, **options),
        lambda populations, counts: jnp.sum((populations - counts) ** 2) / 2,
        reduction="sum",
    )
    fit = jax.jit(lambda counts: optimizers.minimize(optimizer, FIRST_GUESS, batch=counts))
    return fit.lower(counts).compile()


def fit_with_scipy(counts: np.ndarray, method: str) -> np.ndarray:
    def residuals(rates: np.ndarray) -> np.ndarray:
        return np.ravel(solve_with_scipy(rates, method) - counts)

    return scipy.optimize.least_squares(residuals, FIRST_GUESS).x


def main(forward: bool = False, repeats: int = 7) -> dict[str, np.ndarray]:
    """Print each fit with its median time, and return the rates that each found."""
    noise = np.random.default_rng(0).normal(size=(2, len(TIMES)))
    counts = solve_with_scipy(TRUE_RATES) + NOISE * noise
    options = {"adjoint": diffrax.ForwardMode()} if forward else {}
    with jax.enable_x64(True):
        start = time.perf_counter()
        fit = compile_fit(counts, **options)
        print(f"Compiled in {time.perf_counter() - start:.0f} s")
        result = fit(counts)
        print(f"{curvature.Status(int(result.status)).name} after {result.steps} steps")
        # RK45 is solve_ivp's default, and of Tsit5's order. LSODA is faster at this tolerance.
        racers = {
            "hessian_free": lambda: np.asarray(fit(counts).params),
            "least_squares, RK45": lambda: fit_with_scipy(counts, "RK45"),
            "least_squares, LSODA": lambda: fit_with_scipy(counts, "LSODA"),
        }
        rates, seconds = {}, {name: [] for name in racers}
        # Taking turns exposes all to the same load on the machine.
        for name in [*racers] * repeats:
            start = time.perf_counter()
            rates[name] = racers[name]()
            seconds[name].append(time.perf_counter() - start)
    print(f"{'true rates':22}{TRUE_RATES}")
    for name in racers:
        print(f"{name:22}{rates[name]} {1e3 * np.median(seconds[name]):6.0f} ms")
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forward", action="store_true", help="use diffrax.ForwardMode")
    main(parser.parse_args().forward)
