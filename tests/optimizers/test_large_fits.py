"""`least_squares` with very many residuals or parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optimizers
from curvature import Status
from optimizers._fit import jacobians
from tests.decay_fit import NOISY, START, TIGHT, TIMES, decay
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.slow
@pytest.mark.parametrize("route", ["parts", "coupled", "closure", "products"])
def test_a_large_jacobian_gives_the_same_fit_by_every_route(route, monkeypatch):
    monkeypatch.setattr(jacobians, "_FEW_BLOCKS", 1)
    monkeypatch.setattr(jacobians, "block_rows", lambda columns: 8)
    if route == "products":
        monkeypatch.setattr(jacobians, "memory_budget", lambda: 0)

    def residuals(p, batch, xp=jnp):
        values = decay(p, batch[0], xp) - batch[1]
        return values if route == "parts" else xp.cumsum(values)

    batch = TIMES, NOISY
    if route in ("closure", "products"):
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
def test_the_memory_of_a_large_fit_is_a_fraction_of_its_jacobian():
    def large_fit(x):
        def residuals(p, x):
            return jnp.polyval(p, x) - jnp.exp(x)

        return optimizers.least_squares(residuals, np.zeros(20), batch=x).standard_errors

    x = jax.ShapeDtypeStruct((10**7,), float)
    assert jax.jit(large_fit).lower(x).compile().memory_analysis().temp_size_in_bytes < 10**9


@pytest.mark.slow
@pytest.mark.parametrize("is_coupled", [False, True])
def test_many_parameters_are_fitted_and_have_a_covariance(is_coupled):
    target = normal(0, 3000)

    def residuals(p):
        errors = jnp.sinh(p) - target
        # A reflection changes no cost, and makes every row read every parameter.
        return errors - 2 * errors.mean() if is_coupled else errors

    found = optimizers.least_squares(
        residuals, np.ones(3000), bounds=(0, None), absolute_sigma=True
    )
    assert found.status == Status.CONVERGED
    assert_close(found.params, np.arcsinh(target.clip(0)), 1e-7)
    assert len(str(found).splitlines()) < 50
    errors = np.where(target > 0, 1 / np.hypot(1, target), np.nan)
    np.testing.assert_allclose(found.standard_errors, errors, rtol=1e-6)
    assert_close(found.covariance_of(lambda p: p[:20].sum()), np.nansum(errors[:20] ** 2), 1e-6)
