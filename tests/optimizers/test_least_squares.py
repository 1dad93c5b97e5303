"""`least_squares` against SciPy and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optimizers
from curvature import Status
from optimizers._fit import residuals as residuals_module
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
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


def test_random_bounds_give_the_fit_of_scipy():
    touched = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        start = TRUTH * np.exp(rng.normal(size=3) / 2)
        # Some starts lie on a bound.
        lower, upper = start * rng.choice([0, 0.8, 1], 3), start * rng.choice([1.2, 3], 3)
        found = fit(start=start, lower=lower, upper=upper)
        expected = scipy_fit(start=start, bounds=(lower, upper), method="dogbox")
        assert found.status == Status.CONVERGED
        assert_close(found.params, expected.x, 1e-7)
        np.testing.assert_array_equal(found.at_bound, expected.active_mask != 0)
        touched += found.at_bound.any()
    assert 20 < touched < 40


@pytest.mark.parametrize(("lowest", "error"), [(0.0, np.nan), (1.0, 0.0)], ids=["met", "fixed"])
def test_a_parameter_on_a_bound_counts_as_a_constant(lowest, error):
    found = fit(start=[1, 1, 0], lower=[-np.inf, lowest, -np.inf], upper=[np.inf, 1, np.inf])
    design = np.stack([np.exp(-TIMES), np.ones(30)], axis=1)
    solution, (squares,), *_ = np.linalg.lstsq(design, NOISY)
    assert_close(found.params, np.insert(solution, 1, 1))
    covariance = squares / 28 * np.linalg.inv(design.T @ design)
    assert_close(found.covariance, np.insert(np.insert(covariance, 1, 0, 0), 1, 0, 1))
    np.testing.assert_equal(float(found.standard_errors[1]), error)
    assert found.at_bound.tolist() == [False, True, False]


def test_the_rate_of_an_amplitude_that_is_held_at_zero_is_undetermined():
    found = fit(y=-NOISY, lower=[0, 0.1, -np.inf])
    assert found.status == Status.CONVERGED and found.params[0] == 0
    assert_close(found.params[2], -NOISY.mean())
    assert found.at_bound[1] or np.isinf(found.standard_errors[1])
    assert_close(found.standard_errors[2], NOISY.std(ddof=1) / 30**0.5)


def test_a_nan_in_the_data_is_named():
    found = fit(y=np.where(np.arange(30) == 7, np.nan, NOISY))
    assert found.status == Status.NON_FINITE
    assert np.isnan(found.covariance).all() and np.isnan(found.standard_errors).all()
    assert "NON_FINITE" in str(found) and "residuals[7] is NaN" in str(found)


@pytest.mark.parametrize(("lower", "upper"), [(2, 3), (1, -1)])
def test_traced_bounds_that_exclude_the_start_never_give_a_fit(lower, upper):
    found = fit(lower=np.full(3, lower), upper=np.full(3, upper))
    assert found.status == Status.NON_FINITE and np.isnan(found.params).all()
    assert "outside its bounds" in str(found)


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
        # This is what curve_fit returns.
        covariance = np.linalg.inv(expected.jac.T @ expected.jac) * 2 * expected.cost / 27
        assert_close(found.covariance, covariance, 1e-4)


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

    assert optimizers.least_squares(residuals, START, max_steps=200).status == Status.MAX_ITERATIONS


@pytest.mark.slow
def test_a_square_root_may_start_or_end_on_its_bound():
    @jax.jit
    def root_fit(start, y):
        return optimizers.least_squares(
            lambda p: jnp.sqrt(p[0]) * TIMES + p[1] - y, start, bounds=([0, -np.inf], None)
        )

    rising, falling = root_fit(np.zeros(2), -NOISY), root_fit(np.ones(2), NOISY)
    assert rising.status == falling.status == Status.CONVERGED
    assert_close(rising.params, np.polyfit(TIMES, -NOISY, 1) ** [2, 1])
    assert_close(falling.params, [0, NOISY.mean()])
    assert_close(falling.standard_errors[1], NOISY.std(ddof=1) / 30**0.5)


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


@pytest.mark.slow
@pytest.mark.parametrize("route", ["parts", "coupled", "closure", "products"])
def test_a_large_jacobian_gives_the_same_fit_by_every_route(route, monkeypatch):
    monkeypatch.setattr(residuals_module, "_SPLIT_ENTRIES", 1)
    monkeypatch.setattr(residuals_module, "_PART_ENTRIES", 1)
    if route == "products":
        monkeypatch.setattr(residuals_module, "_MAX_ENTRIES", 1)

    def residuals(p, batch, xp=jnp):
        values = decay(p, batch[0], xp) - batch[1]
        return values if route == "parts" else xp.cumsum(values)

    batch = TIMES, NOISY
    if route == "closure":
        found = optimizers.least_squares(lambda p: residuals(p, batch), START)
    else:
        found = optimizers.least_squares(residuals, START, batch=batch)
    expected = scipy.optimize.least_squares(residuals, START, "cs", args=(batch, np), **TIGHT)
    assert_close(found.params, expected.x, 1e-7)
    covariance = np.linalg.inv(expected.jac.T @ expected.jac) * 2 * expected.cost / 27
    assert_close(found.covariance, covariance, 1e-6)


@pytest.mark.slow
def test_a_residual_that_counts_the_places_in_its_batch_is_not_split():
    y = normal(0, 2**22).astype(np.float32)
    line = lambda p, y: p[0] + p[1] * jnp.arange(len(y), dtype=y.dtype) - y  # noqa: E731
    found = optimizers.least_squares(line, np.zeros(2, np.float32), batch=y)
    expected = np.array([2 / len(y) ** 0.5, 12**0.5 / len(y) ** 1.5])
    np.testing.assert_allclose(found.standard_errors, expected, rtol=0.02)


@pytest.mark.slow
def test_a_model_that_has_only_a_limit_on_its_bound_has_a_cost_and_error_bars():
    def residuals(p):
        return jnp.append(p[1] - NOISY, 1 + p[0] - p[0] * jnp.log(p[0]))

    found = optimizers.least_squares(residuals, np.array([0.1, 0]), bounds=([0, -9], [0.5, 9]))
    assert found.status == Status.CONVERGED and found.at_bound[0]
    assert_close(found.cost, (30 * NOISY.var() + 1) / 2, 1e-9)
    assert np.isfinite(found.standard_errors[1]) and np.isfinite(found.residuals).all()


@pytest.mark.slow
def test_the_memory_of_a_large_fit_is_a_fraction_of_its_jacobian():
    def large_fit(x):
        def residuals(p, x):
            return jnp.polyval(p, x) - jnp.exp(x)

        return optimizers.least_squares(residuals, np.zeros(20), batch=x).standard_errors

    x = jax.ShapeDtypeStruct((10**7,), float)
    assert jax.jit(large_fit).lower(x).compile().memory_analysis().temp_size_in_bytes < 10**9


@pytest.mark.slow
def test_many_parameters_are_fitted_but_have_no_covariance():
    target = normal(0, 3000)
    found = optimizers.least_squares(
        lambda p: jnp.sinh(p) - target, np.ones(3000), bounds=(0, None)
    )
    assert found.status == Status.CONVERGED
    assert_close(found.params, np.arcsinh(target.clip(0)), 1e-7)
    assert len(str(found).splitlines()) < 50
    for name in "covariance", "standard_errors":
        with pytest.raises(ValueError, match="limited to 2,048 parameters"):
            getattr(found, name)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((2.0, None), r"params\['a'\] starts outside"),
        ((None, {"a": 1, "b": [5, 0]}), r"params\['b'\]\[1\] starts outside"),
        (({"a": 0, "b": 3}, 2), r"lower bound of params\['b'\]\[0\] is above"),
        ((np.nan, 2), r"params\['a'\].*NaN"),
        (({"a": 0, "b": np.zeros(3)}, 2), r"bounds of params\['b'\] do not broadcast"),
        (({"a": 0}, 2), "lower bound has the structure"),
        (0, "not a pair"),
    ],
)
def test_bad_bounds_are_an_error_that_names_the_leaf(bounds, message):
    params, optimizer = {"a": 1.0, "b": np.ones(2)}, optimizers.hessian_free(flat, jnp.sum)
    for call in (
        lambda: optimizers.least_squares(lambda p: p, params, bounds=bounds),
        lambda: optimizers.minimize(optimizer, params, bounds=bounds),
    ):
        for wrapped in call, jax.jit(call):
            with pytest.raises(ValueError, match=message):
                wrapped()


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
