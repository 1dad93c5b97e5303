"""Derivatives of fits, against the dense formula −H⁻¹·∂²L/∂θ∂y and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers
from tests.oracles import assert_close, normal
from tests.test_precision import products

pytestmark = pytest.mark.usefixtures("float64")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
TIMES = np.linspace(0, 4, 12)
START = np.array([1.0, 0.5, 0.0])
# The noise is large, so that the Hessian is far from its Gauss-Newton part.
DATA = 3 * np.exp(-1.2 * TIMES) + 0.5 + 0.3 * normal(0, 12)


def residuals(p, y):
    return p[0] * jnp.exp(-p[1] * TIMES) + p[2] - y


def squares(p, y):
    return jnp.sum(residuals(p, y) ** 2) / 2


def by_least_squares(start, y, **options):
    return optimizers.least_squares(residuals, start, batch=y, **options).params


def by_minimize(start, y, bounds=None, **options):
    optimizer = optimizers.hessian_free(residuals, lambda r, y: r @ r / 2, **options)
    return optimizers.minimize(optimizer, start, batch=y, bounds=bounds).params


def dense_derivative(cost, point, argument, free=slice(None)):
    """Return the derivative of the free parameters in the cost's second argument."""
    hessian, mixed = jax.jit(jax.jacfwd(jax.grad(cost), (0, 1)))(point, argument)
    return -np.linalg.solve(np.array(hessian)[free][:, free], np.array(mixed)[free])


def with_value(mode, fn, argnums):
    return jax.jit(mode(lambda *args: (fn(*args),) * 2, argnums, has_aux=True))


@pytest.mark.parametrize(
    ("fit", "mode"),
    [
        (by_least_squares, jax.jacrev),
        slow(by_least_squares, jax.jacfwd),
        slow(by_minimize, jax.jacrev),
        slow(by_minimize, jax.jacfwd),
    ],
)
def test_the_derivative_in_the_data_is_the_same_from_any_start(fit, mode):
    differentiated, start = with_value(mode, fit, (0, 1)), START
    for _ in "cold", "at the optimum":
        (in_start, in_data), start = differentiated(start, DATA)
        assert_close(in_data, dense_derivative(squares, start, DATA))
        assert not in_start.any()
    assert np.isnan(differentiated(START, np.append(np.nan, DATA[1:]))[0][1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("fit", [by_least_squares, by_minimize])
def test_a_parameter_on_a_bound_moves_with_the_bound_alone(fit, mode):
    def bounded(y, most):
        return fit(START, y, bounds=(None, [np.inf, most, np.inf]))

    (in_data, in_bound), point = with_value(mode, bounded, (0, 1))(DATA, 0.6)
    assert point[1] == 0.6 and not in_data[1].any()
    assert_close(in_data[::2], dense_derivative(squares, point, DATA, [0, 2]))
    moved = dense_derivative(lambda p, most: squares(p.at[1].set(most), DATA), point, 0.6, [0, 2])
    assert_close(in_bound, np.insert(moved, 1, 1))


@pytest.mark.slow
def test_the_derivative_of_a_robust_fit_has_the_true_curvature():
    def cost(p, scale):
        return scale**2 / 2 * jnp.sum(jnp.log1p((residuals(p, DATA) / scale) ** 2))

    def fit(scale):
        return by_least_squares(START, DATA, loss=optimizers.Cauchy(scale))

    found, point = with_value(jax.jacrev, fit, 0)(0.1)
    assert_close(found, dense_derivative(cost, point, 0.1))


@pytest.mark.slow
def test_minimize_has_a_derivative_in_its_weight_decay():
    def fit(decay):
        return by_minimize(START, DATA, weight_decay=decay)

    found, point = with_value(jax.jacrev, fit, 0)(0.1)
    assert_close(found, dense_derivative(lambda p, c: squares(p, DATA) + c * p @ p / 2, point, 0.1))


@pytest.mark.slow
def test_the_errors_and_the_cost_have_derivatives_in_what_the_model_closes_over():
    def summary(power):
        # Its derivative in the first time is infinite, but nobody asks for that.
        def model(p):
            return p[0] * jnp.exp(-p[1] * jnp.sqrt(TIMES) * (1 + TIMES) ** power) + p[2] - DATA

        fit = optimizers.least_squares(model, START, rtol=1e-12)
        return jnp.append(fit.standard_errors, fit.cost)

    differentiated = with_value(jax.jacrev, summary, 0)
    difference = (differentiated(0.5001)[1] - differentiated(0.4999)[1]) / 2e-4
    np.testing.assert_allclose(differentiated(0.5)[0], difference, rtol=1e-4)


@pytest.mark.slow
def test_a_fit_has_a_second_derivative():
    def cube_root(y):
        return optimizers.least_squares(lambda p: p**3 - y, 1.0).params

    assert_close(jax.jit(jax.grad(jax.grad(cube_root)))(8.0), -2 / 9 * 8 ** (-5 / 3))


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["while_loop", "custom_vjp"])
def test_a_model_with_one_mode_has_a_fit_with_derivatives(layer):
    def by_loop(p):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * p), (0, 1.0))[1]

    by_rule = jax.custom_vjp(lambda p: p**3)
    by_rule.defvjp(lambda p: (by_rule(p), p), lambda p, u: (3 * p**2 * u,))
    cube = by_loop if layer == "while_loop" else by_rule
    slope = jax.grad(lambda y: optimizers.least_squares(lambda p: cube(p) - y, 1.0).params)
    assert_close(jax.jit(slope)(8.0), 1 / 12)


@pytest.mark.slow
def test_a_fit_and_its_derivative_ask_for_full_precision():
    def summary(y):
        fit = optimizers.least_squares(residuals, START, batch=y, bounds=(0, 5))
        return fit.params.sum() + fit.covariance.sum()

    found = [each.params["precision"] for each in products(jax.make_jaxpr(jax.grad(summary))(DATA))]
    assert len(found) > 5 and set(found) == {(jax.lax.Precision.HIGHEST,) * 2}
