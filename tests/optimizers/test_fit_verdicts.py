"""Fits that are hard to finish or to judge, against NumPy and SciPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import optimizers
from benchmarks.population import fits as population
from curvature import Status
from tests.oracles import assert_close, normal


@jax.jit
def linear_fit(design, y):
    return optimizers.least_squares(lambda p: design @ p - y, jnp.ones(design.shape[1]))


@pytest.mark.parametrize("offset", [0, 30, 2000, 1e5])
@pytest.mark.parametrize("unit", [1, 1e7])
def test_a_parabola_in_float32_is_right_or_says_that_it_needs_float64(offset, unit):
    t = np.linspace(-5, 5, 40)
    design = np.vander(unit * (offset + t), 3).astype(np.float32)
    y = 3 + 0.2 * t + 0.1 * t**2 + 0.1 * normal(0, 40)
    found = linear_fit(design, y)
    if offset > 1000:
        assert found.status == Status.PRECISION_LIMIT and "float64" in str(found)
    else:
        assert found.status == Status.CONVERGED
        np.testing.assert_allclose(found.params, np.polyfit(unit * (offset + t), y, 2), rtol=1e-3)


@pytest.mark.parametrize("condition", np.geomspace(1e2, 1e9, 8))
def test_an_error_bar_in_float32_is_right_or_infinite(condition):
    for seed in range(10):
        left, right = (np.linalg.qr(normal(seed + n, n, 3))[0] for n in (40, 3))
        design, y = (left * [1, condition**-0.5, 1 / condition]) @ right, normal(seed, 40)
        spread = np.linalg.norm(y - left @ (left.T @ y)) / 37**0.5
        exact = spread * np.linalg.norm(np.linalg.pinv(design), axis=1)
        ratios = np.asarray(linear_fit(np.float32(design), y).standard_errors) / exact
        assert (np.isinf(ratios) | (abs(ratios - 1) < 0.2)).all()
        assert condition > 1e5 or np.isfinite(ratios).all()


def test_a_row_whose_derivative_is_zero_times_infinity_is_fitted(float64):
    dose = np.linspace(0, 4, 30)
    y = 1 / (1 + (dose / 1.5) ** 0.8) + 0.02 * normal(0, 30)

    def hill(dose, top, half, slope):
        return top / (1 + (dose / half) ** slope)

    found = optimizers.least_squares(lambda p: hill(dose, *p) - y, np.ones(3))
    params, covariance = scipy.optimize.curve_fit(hill, dose, y, np.ones(3))
    assert found.status == Status.CONVERGED
    assert_close(found.params, params, 1e-5)
    assert_close(found.covariance, covariance, 1e-4)


@pytest.mark.slow
def test_a_derivative_that_does_not_exist_is_named():
    found = optimizers.least_squares(
        lambda p: jnp.stack([p["a"] - 1, jnp.sqrt(p["b"]) - 1]), {"a": 0.0, "b": 0.0}
    )
    assert found.status == Status.NON_FINITE
    assert "derivative of residuals[1] by params.b" in str(found)


@jax.jit
def exponential_fit(t, y, start, origin):
    def residuals(p):
        return (p[0] - origin) * jnp.exp((p[1] - origin) * t) - y

    return optimizers.least_squares(residuals, start + origin)


def test_a_long_curved_valley_is_followed(float64):
    t = np.arange(700.0, 706)
    found = exponential_fit(t, 50 * np.exp(0.4 * (t - 700)), np.array([1.0, 0]), 0.0)
    assert found.status == Status.CONVERGED and found.steps < 400
    assert_close(found.params[1], 0.4)


def test_the_steps_do_not_depend_on_the_origin_of_the_parameters(float64):
    t = np.arange(6.0)
    y = 50 * np.exp(-0.4 * t) + normal(0, 6)
    near, far = (exponential_fit(t, y, np.array([1.0, 0.3]), origin) for origin in (0.0, 1e3))
    np.testing.assert_allclose(near.history[:6], far.history[:6], rtol=1e-6)


def test_a_start_in_the_wrong_unit_is_left_and_a_plateau_is_no_minimum(float64):
    t, start = 1e6 * np.arange(6.0), np.array([1.0, -1.0])
    found = exponential_fit(t, 5 * np.exp(-1e-6 * t), start, 0.0)
    assert found.status == Status.CONVERGED
    np.testing.assert_allclose(found.params, [5, -1e-6])
    # The least cost of these data lies at a rate of −∞.
    assert exponential_fit(t, np.array([5.0, -1, 0, 0, 0, 0]), start, 0.0).status == Status.STALLED


@pytest.mark.rotating
@pytest.mark.parametrize("model", ["saturated_loss", "bump"])
def test_minimize_leaves_a_region_where_the_loss_or_the_model_is_saturated(model, float64):
    x = np.linspace(0, 300, 120)
    if model == "bump":
        truth, start, loss = np.array([5.0, 40, 30]), np.array([1.0, 0, 1]), optax.l2_loss
        forward_fn = lambda p: p[0] * jnp.exp(-(((x - p[1]) / p[2]) ** 2) / 2)  # noqa: E731
    else:
        truth, start, loss = np.array([200.0, 30]), np.zeros(2), optax.log_cosh
        forward_fn = lambda p: p[0] + p[1] * x  # noqa: E731
    y = np.asarray(forward_fn(truth))
    found = optimizers.minimize(
        optimizers.hessian_free(forward_fn, lambda z: loss(z, y).mean()), start
    )
    assert found.status == Status.CONVERGED
    np.testing.assert_allclose(abs(found.params), truth, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "is_robust"),
    [
        ("float32", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("float32", True), ("float64", False)]
        ),
    ],
)
def test_no_draw_of_the_population_is_falsely_converged(dtype, is_robust):
    draws = [population.draw(seed) for seed in range(0, 500, 2)]
    draws = [d for d in draws if d.dtype == dtype and (d.trouble == "outliers") == is_robust]
    problems = list(map(population.problem, draws))
    scores = [
        population.scores(*pair, population.judges(*pair))
        for pair in zip(draws, problems, strict=True)
    ]
    assert not [draw for draw, score in zip(draws, scores, strict=True) if score["false"]]
    assert np.mean([score["ours"] for score in scores]) > 0.6


@pytest.mark.parametrize(
    "fields",
    [
        (3169, "hill", "float32", "zeros", "bounds", 10**-8.2, 10**11.6, 0.0),
        (7233, "sinusoid", "float32", "ones", "mask", 10**-5.9, 10**-11.3, 0.0),
        (328, "sinusoid", "float32", "ones", "mask", 100.0, 10.0, 0.0),
        (9701, "parabola", "float32", "zeros", "bounds", 10**-0.1, 10**-0.6, 200.0),
    ],
    ids=["lost_slope_at_a_bound", "signal_below_the_rounding", "shoulder", "held_by_rounding"],
)
def test_rounding_gives_no_false_convergence(fields):
    draw = population.Draw(*fields)
    problem = population.problem(draw)
    assert not population.scores(draw, problem, population.judges(draw, problem))["false"]


@pytest.mark.slow
def test_an_outlier_that_drowns_the_cost_does_not_make_the_start_a_minimum():
    t = np.linspace(0, 4, 40)

    @jax.jit
    def fit(outlier):
        y = jnp.where(t == t[7], outlier, 3 * np.exp(-1.2 * t) + 0.05 * normal(0, 40))
        return optimizers.least_squares(
            lambda p: p[0] * jnp.exp(-p[1] * t) - y, np.ones(2), loss=optimizers.Huber(0.1)
        )

    for found in map(fit, [1e4, 1e6, 1e9, 1e12]):
        assert found.status != Status.CONVERGED or abs(found.params - fit(10.0).params).max() < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("front", ["sparse", "minimize"])
def test_no_solver_in_float32_calls_a_line_through_a_parabola_converged(front):
    years = np.arange(2010.0, 2021)
    y = 0.1 * (years - 2014) ** 2 + 0.1 * normal(0, 400 if front == "sparse" else 1, 11)

    def residuals(p):
        return p[:, :1] + p[:, 1:2] * years + p[:, 2:] * years**2 - y

    start = np.ones((len(y), 3))
    if front == "sparse":
        found = optimizers.least_squares(residuals, start)
    else:
        found = optimizers.minimize(lambda p: jnp.sum(residuals(p) ** 2), start)
    assert found.status != Status.CONVERGED or np.mean(residuals(found.params) ** 2) < 0.02
