"""`minimize` in any units, and its status on a battery of fits in float32, against SciPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import example, given, settings
from hypothesis import strategies as st

import optimizers
from curvature import Status
from tests.oracles import normal

X = np.linspace(0, 4, 30)
# Each curve has its true parameters. The last one is an offset.
CURVES = [
    (lambda p, x, xp: p[0] * xp.exp(-p[1] * x) + p[2] * x + p[3], [3.0, 1.5, 0.2]),
    (lambda p, x, xp: p[0] * xp.exp(-(((x - p[1]) / p[2]) ** 2)) + p[3], [2.0, 1.8, 0.7]),
    (lambda p, x, xp: p[0] / (1 + xp.exp(p[2] * (p[1] - x))) + p[3], [2.0, 2.2, 3.0]),
    (lambda p, x, xp: p[0] * xp.sin(p[1] * x + p[2]) + p[3], [1.5, 1.7, 0.4]),
    (lambda p, x, xp: p[0] * x + p[1] * x**2 + p[2] * x**3 + p[3], [1.0, 0.0, -0.1]),
]


@jax.jit
def compiled_fit(curve, start, y, of_params, of_input, of_output, of_loss):
    def forward_fn(params, batch):
        curves = [functools.partial(fn, xp=jnp) for fn, _ in CURVES]
        return of_output * jax.lax.switch(curve, curves, params / of_params, batch["x"] / of_input)

    def loss_fn(values, batch):
        return of_loss * jnp.mean((values - batch["y"]) ** 2)

    batch = {"x": X.astype(y.dtype) * of_input, "y": y * of_output}
    optimizer = optimizers.hessian_free(forward_fn, loss_fn)
    result = optimizers.minimize(optimizer, start * of_params, batch=batch, max_steps=300)
    return result.params / of_params, result.status, result.steps


def fit(curve, start, y, exponents=(0,) * 7, dtype="float32"):
    """The exponents are of the units of four parameters, the input, the output and the loss."""
    units = (10.0 ** np.array(exponents)).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        arrays = np.asarray(start, dtype), np.asarray(y, dtype), units[:4], *units[4:]
        params, status, steps = compiled_fit(curve, *arrays)
    return np.asarray(params, float), Status(int(status)), int(steps)


def data(curve, offset, noise):
    fn, truth = CURVES[curve]
    y = fn([*truth, offset], X, np) + noise * normal(curve, len(X))
    return y.astype(np.float32).astype(float)


def start_of(curve, offset, name):
    a, b, c = CURVES[curve][1]
    return {
        "near": [1.1 * a, 0.9 * b, 1.1 * c, offset + 0.1],
        "far": [0.4 * a, 1.25 * b + 0.05, 0.6 * c, 1.001 * offset + 1],
        "zeros": [0, 1.1 * b, 0.8 * c, offset],
    }[name]


def scipy_fit(curve, start, y):
    def residuals(p):
        return CURVES[curve][0](p, X, np) - y

    tolerances = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-14)
    return scipy.optimize.least_squares(residuals, start, "cs", method="lm", **tolerances).x


UNITS = [(0,) * 7, (-6, 3, 0, -6, -3, -6, 0), (9, -9, 4, 9, 9, 9, -6), (-12, 12, -12, 12, 0, 0, 12)]
BATTERY = list(
    itertools.product(
        range(len(CURVES)), [0, 1e2, 1e4, 1e5], [0, 1e-3, 0.1], ["near", "far", "zeros"], UNITS
    )
)


def verdict(curve, offset, noise, start, exponents):
    """A fit is at an optimum if SciPy, going on from it in float64, gains no more than rounding."""
    y = data(curve, offset, noise)
    params, status, steps = fit(curve, start_of(curve, offset, start), y, exponents)
    ours, best = (
        np.mean((CURVES[curve][0](p, X, np) - y) ** 2)
        for p in (params, scipy_fit(curve, params, y))
    )
    is_optimal = ours - best <= 1e-3 * best + (2 * np.finfo(np.float32).eps * np.abs(y).max()) ** 2
    if status == Status.CONVERGED:
        return "right" if is_optimal else "false convergence", (params, steps, ours, best)
    if status == Status.PRECISION_LIMIT and is_optimal and ours > (1 + 1e-3) * best:
        return "right", (params, steps, ours, best)  # Only the data's rounding excuses this cost.
    return f"{status.name} {'at' if is_optimal else 'off'} the optimum", (params, steps, ours, best)


@pytest.mark.parametrize("curve", range(len(CURVES)))
def test_a_fit_in_float32_has_converged_exactly_if_it_is_at_an_optimum(curve):
    verdicts = {case: verdict(*case) for case in BATTERY if case[0] == curve}
    assert not {case: found for case, found in verdicts.items() if found[0] != "right"}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@settings(max_examples=150)
@given(
    st.integers(0, len(CURVES) - 1),
    st.sampled_from(["near", "far", "zeros"]),
    st.tuples(*[st.floats(-12, 12)] * 7),
)
@example(1, "zeros", (12, -12, 12, -12, 12, 12, 0))
@example(2, "far", (-12, 12, -12, 12, -12, -12, 0))
@example(3, "far", (-12, -12, -12, -12, 0, 0, -12))
def test_the_fit_and_its_status_follow_any_units(dtype, curve, start, exponents):
    if dtype == "float32":
        # All at their extremes would take the loss or its gradient out of the range of the type.
        *others, of_output, of_loss = exponents
        exponents = *others, of_output, np.clip(of_loss, -22 - 2 * of_output, 24 - 2 * of_output)
    y, start = data(curve, 0.5, 0.01), start_of(curve, 0.5, start)
    params, status, _ = fit(curve, start, y, exponents, dtype)
    assert status == Status.CONVERGED
    expected = scipy_fit(curve, [*CURVES[curve][1], 0.5], y)
    np.testing.assert_allclose(params, expected, atol=2 * np.finfo(dtype).eps ** 0.5)


@jax.jit
def compiled_decay_fit(start, truth):
    def decay(p):
        return p[0] * jnp.exp(-p[1] * jnp.arange(2.0))

    optimizer = optimizers.hessian_free(decay, lambda y: jnp.mean((y - decay(truth)) ** 2))
    return optimizers.minimize(optimizer, start)


@pytest.mark.parametrize(
    ("guess", "amplitude"), [(1e-13, 1e-13), (1e13, 1e13), (1e-13, 1), (1, 1e-12), (0, 1e12)]
)
def test_a_rate_is_fitted_whatever_the_amplitude_and_its_first_guess(guess, amplitude):
    result = compiled_decay_fit(np.float32([guess, 1]), np.float32([amplitude, 2]))
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(result.params, [amplitude, 2], rtol=1e-5)
