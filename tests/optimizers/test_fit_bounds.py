"""Bounds in `least_squares`, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers
from curvature import Status
from tests.decay_fit import NOISY, TIMES, TRUTH, fit, scipy_fit
from tests.oracles import assert_close, flat

pytestmark = pytest.mark.usefixtures("float64")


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


@pytest.mark.parametrize(("lower", "upper"), [(2, 3), (1, -1)])
def test_traced_bounds_that_exclude_the_start_never_give_a_fit(lower, upper):
    found = fit(lower=np.full(3, lower), upper=np.full(3, upper))
    assert found.status == Status.NON_FINITE and np.isnan(found.params).all()
    assert "outside its bounds" in str(found)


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
def test_a_model_that_has_only_a_limit_on_its_bound_has_a_cost_and_error_bars():
    def residuals(p):
        return jnp.append(p[1] - NOISY, 1 + p[0] - p[0] * jnp.log(p[0]))

    found = optimizers.least_squares(residuals, np.array([0.1, 0]), bounds=([0, -9], [0.5, 9]))
    assert found.status == Status.CONVERGED and found.at_bound[0]
    assert_close(found.cost, (30 * NOISY.var() + 1) / 2, 1e-9)
    assert np.isfinite(found.standard_errors[1]) and np.isfinite(found.residuals).all()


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


@pytest.mark.parametrize("unit", [1e26, 1e30])
@pytest.mark.parametrize("start", [0, 100])
def test_a_minute_rate_beside_a_bound_of_zero_is_found_or_reported(unit, start):
    with jax.enable_x64(False):
        found = _fit_minute_rate(np.float32([start / unit, 0.5]), np.float32(unit))
    if start or found.status == Status.CONVERGED:
        assert_close(found.params * np.float32([unit, 1]), [3, 1], 1e-3)
    else:
        assert found.status == Status.PRECISION_LIMIT


@jax.jit
def _fit_minute_rate(start, unit):
    x = jnp.linspace(1, 2, 20)
    return optimizers.least_squares(
        lambda p: jnp.exp(-(p[0] * unit) * x) + p[1] - jnp.exp(-3 * x) - 1, start, bounds=(0, None)
    )
