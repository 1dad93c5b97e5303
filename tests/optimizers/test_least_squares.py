"""`least_squares` against SciPy and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optimizers
from curvature import Status
from tests.decay_fit import (
    NOISY,
    OPEN,
    SPOILED,
    START,
    TIGHT,
    TIMES,
    TRUTH,
    bounded_fit,
    decay,
    fit,
    scipy_fit,
)
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def test_the_fit_its_cost_and_its_covariance_are_scipys():
    found, expected = fit(), scipy_fit()
    assert found.status == Status.CONVERGED and found.steps < 20
    assert_close(found.params, expected.x)
    assert_close(found.cost, expected.cost)
    assert_close(found.residuals, expected.fun, 1e-7)
    _, covariance = scipy.optimize.curve_fit(lambda t, *p: decay(p, t), TIMES, NOISY, expected.x)
    assert_close(found.covariance, covariance, 1e-6)
    assert_close(found.standard_errors, np.sqrt(np.diag(covariance)), 1e-6)
    assert not found.at_bound.any()


@pytest.mark.parametrize("dtype", ["float64", slow("float32")])
def test_values_and_errors_follow_any_units(dtype):
    expected, tolerance = fit(), 1e-7 if dtype == "float64" else 2e-4
    for seed in range(40):
        units = 10 ** np.random.default_rng(seed).uniform(-12, 12, 4)
        with jax.enable_x64(dtype == "float64"):
            found = jax.device_get(fit(units=units, dtype=dtype))
        assert found.status == Status.CONVERGED, units
        np.testing.assert_allclose(found.params / units[:3], expected.params, rtol=tolerance)
        errors = found.standard_errors / units[:3]
        np.testing.assert_allclose(errors, expected.standard_errors, rtol=tolerance)


def test_a_nan_in_the_data_is_named():
    found = fit(y=np.where(np.arange(30) == 7, np.nan, NOISY))
    assert found.status == Status.NON_FINITE
    assert np.isnan(found.covariance).all() and np.isnan(found.standard_errors).all()
    assert "NON_FINITE" in str(found) and "residuals[7] is NaN" in str(found)


def test_a_fit_prints_as_a_table():
    found = fit(upper=[np.inf, 1, np.inf])
    first, header, *rows = (line.split() for line in str(found).splitlines())
    assert first[0] == "CONVERGED" and header == ["parameter", "value", "standard", "error"]
    assert rows[1] == ["[1]", "1", "at", "a", "bound"]
    assert_close(float(rows[0][1]), found.params[0], 1e-6)
    assert_close(float(rows[0][2]), found.standard_errors[0], 0.05)


@pytest.mark.slow
def test_under_vmap_a_bad_data_set_spoils_no_other():
    data = np.stack([NOISY, np.full(30, np.nan), SPOILED, np.append(np.inf, NOISY[1:])])
    fits = jax.vmap(lambda y: bounded_fit(y, START, -OPEN, OPEN, np.ones(4)))(data)
    assert str(fits) == "4 fits: 2 CONVERGED, 2 NON_FINITE"
    for index in 0, 2:
        assert_close(fits.params[index], scipy_fit(data[index]).x, 1e-7)
        assert_close(fits.covariance[index], fit(data[index]).covariance, 1e-6)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (optimizers.Cauchy, "cauchy"),
        slow(optimizers.Huber, "huber"),
        slow(optimizers.SoftL1, "soft_l1"),
    ],
)
def test_a_robust_fit_is_scipys(kind, name):
    @jax.jit
    def robust_fit(scale):
        return optimizers.least_squares(
            lambda p: decay(p, TIMES, jnp) - SPOILED, START, loss=kind(scale=scale)
        )

    for scale in 0.03, 0.1, 1.0:
        found, expected = robust_fit(scale), scipy_fit(SPOILED, TRUTH, loss=name, f_scale=scale)
        assert found.status == Status.CONVERGED
        assert_close(found.params, expected.x, 1e-6)
        assert_close(found.cost, expected.cost)


@pytest.mark.parametrize(
    "loss", [optimizers.Huber(0.1), slow(optimizers.SoftL1(0.1)), slow(optimizers.Cauchy(0.15))]
)
def test_the_errors_of_a_robust_fit_are_the_scatter_of_many(loss):
    noise = 0.05 * normal(0, 2000, 30) * np.where(normal(1, 2000, 30) > 1.3, 20, 1)

    def errors(y):
        found = optimizers.least_squares(lambda p: p[0] * TIMES + p[1] - y, [0, 0], loss=loss)
        return found.params, found.standard_errors

    params, errors = map(np.array, jax.jit(jax.vmap(errors))(noise))
    np.testing.assert_allclose(np.mean(abs(params) < errors, axis=1), 0.68, atol=0.04)


def test_only_the_product_of_two_factors_is_determined():
    @jax.jit
    def product_fit(start, y):
        return optimizers.least_squares(lambda p: p["a"] * p["b"] * TIMES + p["c"] - y, start)

    for seed in range(20):
        y = 2 * TIMES + 1 + 10.0 ** -(seed % 4) * normal(seed, 30)
        found = product_fit(dict(zip("abc", np.exp(normal(seed, 3)), strict=True)), y)
        line, covariance = np.polyfit(TIMES, y, 1, cov=True)
        assert found.status == Status.CONVERGED and found.steps < 30
        assert_close([found.params["a"] * found.params["b"], found.params["c"]], line)
        errors = [np.inf, np.inf, covariance[1, 1] ** 0.5]
        np.testing.assert_allclose(flat(found.standard_errors), errors, rtol=1e-7)
    assert str(found).splitlines()[2].split()[::2] == ["a", "undetermined"]


@pytest.mark.slow
@pytest.mark.parametrize("absolute_sigma", [False, True])
def test_the_errors_of_a_parabola_are_those_of_curve_fit_in_any_unit_of_x(absolute_sigma):
    y = np.polyval([0.5, -1, 2], TIMES) + 0.1 * normal(1, 30)
    _, covariance = scipy.optimize.curve_fit(
        lambda x, *p: np.polyval(p, x), TIMES, y, np.ones(3), absolute_sigma=absolute_sigma
    )

    @jax.jit
    def errors(x):
        return optimizers.least_squares(
            lambda p: jnp.polyval(p, x) - y, np.ones(3), absolute_sigma=absolute_sigma
        ).standard_errors

    for unit in 1e4, 1e-4, 1e9:
        found = errors(TIMES * unit) * unit ** np.array([2, 1, 0])
        np.testing.assert_allclose(found, np.sqrt(np.diag(covariance)), rtol=1e-6)


@pytest.mark.slow
def test_an_ill_conditioned_polynomial_keeps_its_digits():
    design, y = np.vander(1 + TIMES / 4, 10), normal(2, 30)
    found = optimizers.least_squares(lambda p: design @ p - y, np.zeros(10), absolute_sigma=True)
    assert np.linalg.cond(design / np.linalg.norm(design, axis=0)) > 1e9
    assert found.status == Status.CONVERGED
    assert_close(found.cost, np.linalg.lstsq(design, y)[1] / 2, 1e-5)
    errors = np.linalg.norm(np.linalg.pinv(design), axis=1)
    np.testing.assert_allclose(found.standard_errors, errors, rtol=1e-4)


@pytest.mark.slow
def test_a_peak_is_found_from_far_away():
    # Eckerle4 of NIST has this model, this start and nearly these points.
    x = np.r_[400:436:5, 436.5:464:1.5, 465:501:5]

    def peak(p, xp=np):
        return p[0] / p[1] * xp.exp(-(((x - p[2]) / p[1]) ** 2) / 2)

    truth = [1.55, 4.09, 451.5]
    y = peak(truth) + 0.007 * normal(0, len(x)) * (abs(x - 451) < 15)
    found = optimizers.least_squares(lambda p: peak(p, jnp) - y, [1.0, 10.0, 500.0])
    expected = scipy.optimize.least_squares(lambda p: peak(p) - y, truth, "cs", **TIGHT)
    np.testing.assert_allclose(found.params, expected.x, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("front", ["least_squares", "minimize"])
def test_a_minimum_with_a_singular_jacobian_is_recognized(front):
    def freudenstein_roth(p):
        return p[0] + jnp.array(
            [((5 - p[1]) * p[1] - 2) * p[1] - 13, ((p[1] + 1) * p[1] - 14) * p[1] - 29]
        )

    start = np.array([0.5, -2])
    optimizer = optimizers.hessian_free(freudenstein_roth, lambda r: r @ r)
    found = getattr(optimizers, front)(
        optimizer if front == "minimize" else freudenstein_roth, start
    )
    assert found.status == Status.CONVERGED and found.steps < 200
    # Moré, Garbow and Hillstrom (1981) give this local minimum.
    np.testing.assert_allclose(found.params, [11.41, -0.8968], rtol=3e-4)


@pytest.mark.slow
def test_a_wrong_derivative_is_not_convergence():
    def residuals(p):
        values = decay(p, TIMES, jnp) - NOISY
        return 2 * jax.lax.stop_gradient(values) - values

    assert optimizers.least_squares(residuals, START, max_steps=200).status == Status.STALLED


@pytest.mark.slow
def test_complex_parameters_and_residuals_count_as_two_each():
    x = np.exp(1j * TIMES)
    y = (2 - 1j) * x + 0.1 * (normal(0, 30) + 1j * normal(1, 30))
    found = optimizers.least_squares(lambda p, data: {"r": p * data[0] - data[1]}, 0j, batch=(x, y))
    solution = np.vdot(x, y) / 30
    variance = np.sum(abs(solution * x - y) ** 2) / 58 / 30
    assert_close(found.params, solution)
    assert_close(found.covariance, variance * np.eye(2))
    assert_close(found.standard_errors, variance**0.5 * (1 + 1j))

    y[4] += 5j
    robust = optimizers.least_squares(lambda p: p * x - y, 0j, loss=optimizers.Huber(0.2))
    expected = scipy.optimize.least_squares(
        lambda p: abs((p[0] + 1j * p[1]) * x - y),
        [0, 0],
        "3-point",
        loss="huber",
        f_scale=0.2,
        **TIGHT,
    )
    assert_close(robust.params, expected.x @ [1, 1j], 1e-6)
    assert_close(robust.cost, expected.cost)


def test_other_mistakes_are_errors_that_name_the_remedy():
    with pytest.raises(TypeError, match="Huber"):
        optimizers.least_squares(lambda p: p, 1.0, loss="huber")
    with pytest.raises(TypeError, match="complex"):
        optimizers.least_squares(lambda p: p, 1j, bounds=(0, 1))
    with pytest.raises(ValueError, match="residual_fn returned no"):
        optimizers.least_squares(lambda p: None, 1.0)
    for scale in 0, -1, np.nan:
        with pytest.raises(ValueError, match="scale"):
            optimizers.Cauchy(scale=scale)
