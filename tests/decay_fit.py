"""A noisy exponential decay, with its fits by `least_squares` and by SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optimizers
from tests.oracles import normal

TIGHT = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
TIMES = np.linspace(0, 4, 30)
START, TRUTH = np.array([1.0, 0.5, 0.0]), np.array([3.0, 1.2, 0.5])
OPEN = np.full(3, np.inf)


def decay(p, t, xp=np):
    return p[0] * xp.exp(-p[1] * t) + p[2]


NOISY = decay(TRUTH, TIMES) + 0.05 * normal(0, 30)
SPOILED = NOISY + 3 * np.isin(np.arange(30), [3, 11, 20, 26])


def scipy_fit(y=NOISY, start=START, **options):
    def residuals(p):
        return decay(p, TIMES) - y

    return scipy.optimize.least_squares(residuals, start, "cs", **TIGHT, **options)


def bounded_fit(y, start, lower, upper, units):
    def residuals(p, y):
        # Any evaluation outside the bounds would refuse a step, or end the fit.
        guard = jnp.where(jnp.all((lower * units[:3] <= p) & (p <= upper * units[:3])), 1, jnp.nan)
        return guard * units[3] * (decay(p / units[:3], TIMES.astype(p.dtype), jnp) - y)

    bounds = lower * units[:3], upper * units[:3]
    return optimizers.least_squares(residuals, start * units[:3], batch=y, bounds=bounds)


compiled_fit = jax.jit(bounded_fit)


def fit(y=NOISY, start=START, lower=-OPEN, upper=OPEN, units=(1, 1, 1, 1), dtype=float):
    return compiled_fit(*(np.asarray(x, dtype) for x in (y, start, lower, upper, units)))
