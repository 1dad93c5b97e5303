"""Rescaling a parameter, an input or the loss changes nothing beyond rounding.

The units are arguments of one compiled program, so that an example costs only a call.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import curvature
from curvature import likelihoods
from tests.oracles import assert_close, normal

KEY = jax.random.key(0)
X, WEIGHTS, VECTOR = normal(0, 9, 4), normal(1, 4) / 2, normal(2, 4)
SLOPES = X * np.cos(X @ WEIGHTS)[:, None]
GAUSS_NEWTON = SLOPES.T @ SLOPES / 9
HESSIAN = GAUSS_NEWTON - (X.T * np.sin(X @ WEIGHTS) ** 2) @ X / 9
EMPIRICAL = (SLOPES.T * np.sin(X @ WEIGHTS) ** 2) @ SLOPES / 9

exponents = st.floats(-12, 12)
both_precisions = pytest.mark.parametrize("dtype", ["float32", "float64"])
mainly_float32 = pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)]
)


def run(fn, dtype, *args):
    """Call a compiled function in one precision, and return float64."""
    with jax.enable_x64(dtype == "float64"):
        results = fn(*(np.asarray(arg, dtype) for arg in args))
        return jax.tree.map(lambda result: np.asarray(result, float), results)


def rounding(dtype):
    return 200 * np.finfo(dtype).eps


def problem(per_parameter, input_unit, loss_unit):
    """Return the same regression with each parameter, the inputs and the loss in new units."""

    def forward(params, batch):
        return jnp.sin(batch / input_unit @ (params * per_parameter))

    def loss(outputs, batch):
        return loss_unit * jnp.mean(outputs**2) / 2

    weights, x = (array.astype(loss_unit.dtype) for array in (WEIGHTS, X))
    return forward, loss, weights / per_parameter, dict(batch=x * input_unit)


@jax.jit
def matrices(per_parameter, input_unit, loss_unit):
    forward, loss, params, batch = problem(per_parameter, input_unit, loss_unit)
    noise = likelihoods.Gaussian(variance=1 / loss_unit)
    v = VECTOR.astype(params.dtype) / per_parameter
    G = curvature.gauss_newton(forward, loss, params, **batch)
    products = {
        "gauss_newton": G @ v,
        "gvp": curvature.gvp(forward, loss, params, v, **batch),
        "fvp": curvature.fvp(forward, noise, params, v, **batch),
        "hvp": curvature.hvp(lambda p, b: loss(forward(p, b), b), params, v, **batch),
        "empirical_fisher": curvature.empirical_fisher(forward, loss, params, **batch) @ v,
    }
    tangent = curvature.jacobian(forward, params, **batch) @ v
    return products, tangent, curvature.inverse(G).to_dense(), curvature.log_determinant(G, key=KEY)


@both_precisions
@settings(max_examples=60)
@given(st.tuples(*[exponents] * 4), exponents, exponents)
@example((12, -12, 0, 0), 12, 0)
@example((0, 0, 0, 0), -12, 12)
def test_products_inverses_and_determinants_follow_any_units(dtype, of_params, of_input, of_loss):
    if dtype == "float32":
        # Both at their extremes would take the matrices themselves out of the range of the type.
        of_params = np.array(of_params) * (1 - abs(of_loss) / 12)
    units, unit = 10.0 ** np.array(of_params), 10.0**of_loss
    products, tangent, inverse, determinant = run(matrices, dtype, units, 10.0**of_input, unit)
    dense = {"hvp": HESSIAN, "empirical_fisher": unit * EMPIRICAL}
    for name, product in products.items():
        expected = dense.get(name, GAUSS_NEWTON) @ VECTOR
        assert_close(product / units / unit, expected, rounding(dtype))
    assert_close(tangent, SLOPES @ VECTOR, rounding(dtype))
    inverse = inverse * unit * np.outer(units, units)
    assert_close(inverse, np.linalg.inv(GAUSS_NEWTON), rounding(dtype))
    shifts = np.log(unit * units**2)
    error = determinant.value - shifts.sum() - np.linalg.slogdet(GAUSS_NEWTON)[1]
    assert abs(error) < rounding(dtype) * (1 + np.abs(shifts).sum() / 10)


@jax.jit
def spectra(matrix):
    A = curvature.Operator(lambda v: matrix @ v, like=matrix[0])
    solve = curvature.conjugate_gradient(A, matrix[0] + matrix[1])
    pairs = curvature.eigenpairs(A, 2, key=KEY)
    density = curvature.spectral_density(A, key=KEY, num_samples=1)
    estimates = (tool(A, key=KEY, num_samples=4) for tool in (curvature.trace, curvature.diagonal))
    scaled = pairs.values, density.nodes, *estimates
    return scaled, (
        solve.solution,
        pairs.vectors**2,
        density.weights,
        pairs.converged,
        solve.status,
    )


@mainly_float32
@given(exponents, exponents)
@example(12, 12)
@example(-12, -12)
def test_spectra_and_statuses_follow_a_unit_that_all_parameters_share(dtype, of_params, of_loss):
    # Beyond this, the last digits of the matrix or of its inverse are below the range of float32.
    unit = 10.0 ** np.clip(2 * of_params + of_loss, -28, 28)
    scaled, unchanged = run(spectra, dtype, unit * GAUSS_NEWTON)
    plain = run(spectra, dtype, GAUSS_NEWTON)
    assert_close(jax.tree.map(lambda x: x / unit, scaled), plain[0], rounding(dtype))
    assert_close(unchanged, plain[1], rounding(dtype))
    assert_close(scaled[0] / unit, np.linalg.eigvalsh(GAUSS_NEWTON)[:1:-1], rounding(dtype))


@functools.cache
def invert(**options):
    return jax.jit(lambda A: curvature.inverse(lambda v: A @ v, like=A[0], **options).to_dense())


@both_precisions
def test_every_entry_of_a_badly_scaled_inverse_is_right(dtype):
    for s in (1e6, 1e-6, 1e12):
        found = run(invert(), dtype, [[2, 3 * s], [3 * s, 5 * s**2]])
        np.testing.assert_allclose(found, [[5, -3 / s], [-3 / s, 2 / s**2]], rtol=rounding(dtype))


ROOT = normal(3, 70, 140)
LARGE = ROOT @ ROOT.T / 140


@jax.jit
def iterated(matrix, b):
    """These sizes and budgets leave no room to form the matrix."""
    A = curvature.Operator(lambda v: matrix @ v, like=b)
    determinant = curvature.log_determinant(A, key=KEY, num_samples=4, num_steps=16)
    return curvature.inverse(A, rtol=jnp.finfo(b.dtype).eps * 10) @ b, determinant


@mainly_float32
@given(st.integers(0, 1000), st.floats(0, 12))
@example(0, 12)
def test_a_matrix_too_large_to_form_is_solved_in_any_units(dtype, seed, spread):
    units = 10.0 ** np.random.default_rng(seed).uniform(-spread, spread, 70)
    b = normal(seed, 70)
    solution, determinant = run(iterated, dtype, LARGE * np.outer(units, units), units * b)
    assert_close(units * solution, np.linalg.solve(LARGE, b), rounding(dtype))
    error = determinant.value - 2 * np.log(units).sum() - np.linalg.slogdet(LARGE)[1]
    assert abs(error) < 4 * determinant.standard_error < 120


@both_precisions
def test_an_inverse_that_does_not_exist_or_that_rounding_decides_is_nan(dtype):
    nearly = 1 - np.finfo(dtype).eps
    for matrix in ([[1, 1], [1, 1]], [[1, 2], [2, 1]], [[3, 3 * nearly], [3 * nearly, 3]]):
        assert np.isnan(run(invert(), dtype, matrix * np.outer([1.1, 7e6], [1.1, 7e6]))).all()
    # Each column is a solve of its own, and here the first has a solution.
    np.testing.assert_allclose(run(invert(), dtype, np.diag([2, 0])), [[0.5, np.nan], [0, np.nan]])


@pytest.mark.slow
@pytest.mark.parametrize("examples", [30, 400])
def test_a_factorization_takes_over_where_cg_has_used_up_its_time(examples, float64, monkeypatch):
    monkeypatch.setattr("curvature._solvers.inverse._FEW_PRODUCTS", 0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(examples, 100)) * np.logspace(0, -3, 100) @ rng.normal(size=(100, 100))
    b = rng.normal(size=100)

    def solve(weights):
        problem = lambda w, x: x @ w, lambda outputs, x: jnp.sum(outputs**2) / 2, weights
        return curvature.inverse(curvature.gauss_newton(*problem, batch=x, damping=1e-4)) @ b

    expected = np.linalg.solve(x.T @ x + 1e-4 * np.eye(100), b)
    np.testing.assert_allclose(
        jax.jit(solve)(np.ones(100)), expected, atol=1e-5 * abs(expected).max()
    )
