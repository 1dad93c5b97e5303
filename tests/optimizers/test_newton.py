"""`minimize` on plain functions, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optimizers
from curvature import Status
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("size", [3, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_saddle_is_left_for_a_minimum(size):
    def wells(x):
        return (x[0] ** 2 - 1) ** 2 + jnp.sum(x[1:] ** 2)

    found = optimizers.minimize(wells, np.zeros(size))
    assert found.status == Status.CONVERGED
    assert_close(abs(found.params), np.eye(size)[0])


@pytest.mark.parametrize("front", ["function", "hessian", "gauss_newton"])
@pytest.mark.rotating
def test_a_cluster_that_may_move_and_turn_has_a_minimum(front):
    first, second = np.triu_indices(4, 1)

    def energy(atoms):
        closeness = jnp.sum((atoms[first] - atoms[second]) ** 2, axis=1) ** -3
        return 4 * jnp.sum(closeness**2 - closeness)

    matrix = optimizers.Hessian() if front == "hessian" else optimizers.GaussNewton()
    optimizer = optimizers.hessian_free(energy, lambda value: value, curvature=matrix)
    found = optimizers.minimize(
        energy if front == "function" else optimizer, np.eye(4, 3) + normal(0, 4, 3) / 10
    )
    assert found.status == Status.CONVERGED
    # In a tetrahedron each of the six pairs is at the bottom of its well.
    assert_close(energy(found.params), -6)


def test_bounds_and_units_give_the_minimum_of_scipy():
    @jax.jit
    def fit(units, scale):
        bounds = -2 * units, np.array([2, 0.5, 2]) * units
        return optimizers.minimize(lambda x: scale * rosenbrock(x / units), -units, bounds=bounds)

    expected = scipy.optimize.minimize(
        scipy.optimize.rosen,
        [0.7, 0.5, 0.2],
        jac=scipy.optimize.rosen_der,
        bounds=[(0, 2), (0, 0.5), (0, 2)],
        tol=1e-15,
    )
    for seed in range(10):
        *units, scale = 10 ** np.random.default_rng(seed).uniform(-12, 12, 4)
        found = fit(np.array(units), scale)
        assert found.status == Status.CONVERGED
        np.testing.assert_allclose(
            abs(found.params / np.array(units))[1:], expected.x[1:], rtol=1e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x,
        lambda x: -(x**2),
        lambda x: -jnp.log(x),
        lambda x: -jnp.exp(-((x - 250) ** 2 / 9)),
        lambda x: abs(x - 0.3) + x / 2,
    ],
    ids=["line", "hill", "log", "plateau", "kink"],
)
def test_a_function_without_a_smooth_minimum_has_not_converged_elsewhere(fn):
    found = optimizers.minimize(lambda x: 1 + fn(x), 1.0)
    assert found.status != Status.CONVERGED or np.isclose(found.params, [0.3, 250]).any()


@pytest.mark.slow
def test_the_minimum_has_a_derivative_in_the_batch():
    def log_of(y):
        return optimizers.minimize(lambda x, y: jnp.exp(x) - x * y, 0, batch=y).params

    assert_close(jax.jit(jax.value_and_grad(log_of))(5.0), [np.log(5), 1 / 5])


def test_a_function_that_returns_no_scalar_is_an_error():
    with pytest.raises(ValueError, match="use least_squares"):
        optimizers.minimize(lambda x: x - 1, np.zeros(2))
