"""Conjugate gradient against dense solves and SciPy."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg

import curvature
from curvature import Status, conjugate_gradient
from tests import oracles, tiny_models
from tests.oracles import assert_close, flat, normal

SIZE = 12
B = normal(1, SIZE)


def with_spectrum(values):
    basis, _ = np.linalg.qr(normal(0, len(values), len(values)))
    return basis * values @ basis.T


A = with_spectrum(np.linspace(1, 20, SIZE))


@functools.partial(jax.jit, static_argnames=("max_iterations", "stopping_rule", "keep_iterates"))
def compiled_solve(matrix, b, x0, inverse, **options):
    preconditioner = None if inverse is None else lambda r: inverse @ r
    return conjugate_gradient(
        lambda v: matrix @ v, b, x0=x0, preconditioner=preconditioner, **options
    )


def solve(matrix, b, x0=None, inverse=None, rtol=1e-5, **options):
    return jax.device_get(compiled_solve(matrix, b, x0, inverse, rtol=rtol, **options))


def scipy_iterates(matrix, b, count, **options):
    """Return iterates 1 to `count`."""
    iterates = []
    scipy.sparse.linalg.cg(
        matrix, b, rtol=0, maxiter=count, callback=lambda x: iterates.append(x.copy()), **options
    )
    return np.array(iterates)


def test_cg_agrees_with_a_dense_solve(float64):
    result = solve(A, B, rtol=1e-12)
    assert result.status == Status.CONVERGED
    assert_close(result.solution, np.linalg.solve(A, B))


def test_cg_solves_for_an_operator_on_a_pytree_or_a_flat_vector(float64):
    forward_fn, loss_fn, params, batch, _ = tiny_models.mlp()

    @jax.jit
    def solutions(params, vector):
        operator = curvature.gauss_newton(forward_fn, loss_fn, params, batch=batch, damping=0.1)
        results = [conjugate_gradient(operator, b, rtol=1e-12).solution for b in (params, vector)]
        return *results, oracles.dense_gauss_newton(forward_fn, loss_fn, params, batch)

    as_tree, as_vector, matrix = solutions(params, flat(params))
    expected = np.linalg.solve(np.asarray(matrix) + 0.1 * np.eye(len(matrix)), flat(params))
    assert as_tree.keys() == params.keys() and as_vector.shape == expected.shape
    assert_close((as_tree, as_vector), (expected, expected))


def test_cg_stops_at_the_first_iterate_within_rtol(float64):
    residuals = np.linalg.norm(B - scipy_iterates(A, B, SIZE) @ A, axis=1) / np.linalg.norm(B)
    assert solve(A, B, rtol=0.01).iterations == 1 + np.argmax(residuals <= 0.01)


def test_three_distinct_eigenvalues_take_three_iterations(float64):
    assert solve(with_spectrum(np.repeat([1.0, 5.0, 30.0], 4)), B, rtol=1e-10).iterations == 3


def test_an_exact_preconditioner_takes_one_iteration(float64):
    result = solve(A, B, inverse=np.linalg.inv(A), rtol=1e-10)
    assert (result.iterations, result.status) == (1, Status.CONVERGED)
    assert_close(result.solution, np.linalg.solve(A, B))


def test_with_rtol_zero_a_budget_gives_the_iterate_that_scipy_has(float64):
    x0, inverse = normal(2, SIZE), np.diag(np.linspace(1, 3, SIZE))
    result = solve(A, B, x0, inverse, rtol=0.0, max_iterations=4)
    iterates = scipy_iterates(A, B, 5, x0=x0, M=inverse)
    assert (result.iterations, result.status) == (4, Status.MAX_ITERATIONS)
    assert_close(result.solution, iterates[3])
    assert_close(result.residual, B - A @ iterates[3])
    assert_close(result.residual_norm, np.linalg.norm(B - A @ iterates[3]))
    onward = iterates[4] - iterates[3]
    assert_close(*(x / np.linalg.norm(x) for x in (result.direction, onward)))


def test_with_rtol_zero_cg_stops_at_a_residual_of_rounding_size():
    result = solve(A, B, rtol=0.0)
    assert result.status == Status.CONVERGED and result.iterations < 2 * SIZE
    assert_close(result.solution, np.linalg.solve(A, B), 1e-5)


def test_a_budget_of_zero_returns_the_start():
    result = solve(A, B, x0=B, max_iterations=0)
    assert (result.iterations, result.status) == (0, Status.MAX_ITERATIONS)
    assert_close(result.solution, B, 1e-7)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_float32_cg_scales_with_the_right_side(size):
    unit = B / np.linalg.norm(B)
    result = solve(A, size * unit, rtol=1e-6)
    assert result.solution.dtype == np.float32 and result.status == Status.CONVERGED
    assert_close(result.solution, size * np.linalg.solve(A, unit), 1e-5)
    assert 0 < result.residual_norm <= 1e-6 * size


@pytest.mark.parametrize("x0", [None, B], ids=["cold", "warm"])
def test_a_right_side_of_zero_gives_zero(x0):
    result = solve(A, np.zeros(SIZE), x0)
    assert (result.iterations, result.status, result.residual_norm) == (0, Status.CONVERGED, 0)
    assert not result.solution.any()


def test_an_exact_start_is_returned_as_converged():
    x0 = np.arange(SIZE, dtype=float)
    result = solve(2 * np.eye(SIZE), 2 * x0, x0, rtol=0.0)
    assert (result.iterations, result.status, result.residual_norm) == (0, Status.CONVERGED, 0)
    np.testing.assert_array_equal(result.solution, x0)


@pytest.mark.parametrize("size", [1e-8, 1e-25])
def test_a_start_of_a_far_larger_scale_does_not_spoil_the_solution(size):
    result = solve(A, size * B, x0=normal(2, SIZE), rtol=1e-6)
    assert result.status == Status.CONVERGED
    assert_close(result.solution, size * np.linalg.solve(A, B), 1e-5)


def test_an_indefinite_matrix_stops_cg_at_a_finite_descent_step(float64):
    matrix = with_spectrum(np.linspace(-2, 20, SIZE))
    result = solve(matrix, B)
    assert result.status == Status.NEGATIVE_CURVATURE
    assert_close(result.solution, scipy_iterates(matrix, B, int(result.iterations))[-1])
    assert result.solution @ B > 0
    assert result.direction @ matrix @ result.direction < 0


@pytest.mark.parametrize("matrix", [-A, 0 * A], ids=["negative", "zero"])
def test_no_positive_curvature_along_the_first_direction_gives_zero(matrix):
    result = solve(matrix, B)
    assert (result.iterations, result.status) == (0, Status.NEGATIVE_CURVATURE)
    assert not result.solution.any()


def test_an_indefinite_preconditioner_is_named(float64):
    assert solve(A, B, inverse=-np.eye(SIZE)).status == Status.INDEFINITE_PRECONDITIONER


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["matrix", "b", "x0", "inverse"])
def test_a_non_finite_entry_never_reads_as_success(place, bad):
    arguments = dict(matrix=A.copy(), b=B.copy(), x0=B.copy(), inverse=np.eye(SIZE))
    arguments[place].flat[0] = bad
    assert solve(**arguments).status == Status.NON_FINITE


def test_an_iteration_spends_one_product():
    products = []

    def counted(v):
        jax.debug.callback(lambda: products.append(1))
        return jnp.asarray(A) @ v

    result = jax.jit(lambda b: conjugate_gradient(counted, b, rtol=0, max_iterations=5))(B)
    jax.effects_barrier()
    assert result.iterations == len(products) == 5


@pytest.mark.parametrize("rtol", [0.0, 0.02])
def test_the_kept_iterates_are_those_of_martens_and_the_last(float64, rtol):
    matrix, b = with_spectrum(np.linspace(1, 100, 80)), normal(1, 80)
    result = solve(matrix, b, rtol=rtol, max_iterations=20, keep_iterates=True)
    last = int(result.iterations)
    assert (last == 20) == (rtol == 0)
    kept = [i for i in (5, 7, 9, 11, 15, 19) if i < last] + [last]
    kept += [last] * (7 - len(kept))
    assert_close(result.iterates, scipy_iterates(matrix, b, last)[np.array(kept) - 1])


def test_the_kept_iterates_grow_with_the_logarithm_of_the_budget():
    def kept(budget):
        keeping = functools.partial(compiled_solve, max_iterations=budget, keep_iterates=True)
        return len(jax.eval_shape(keeping, A, B, None, None).iterates)

    assert kept(100_000) - kept(100) <= math.log(1000, 1.3) + 1


@pytest.mark.parametrize("tolerance", [5e-4, 1e-9])
def test_relative_progress_stops_where_the_rule_of_martens_says(float64, tolerance):
    # Evenly spread eigenvalues keep CG's directions orthogonal, so rounding does not move the stop.
    values, b = np.linspace(1, 2000, 1500), np.ones(1500)
    iterates = np.vstack([0 * b, scipy_iterates(scipy.sparse.diags(values), b, 250)])
    objective = iterates**2 @ values / 2 - iterates @ b

    def stops(i):
        k = max(10, math.ceil(i / 10))
        return i > k and (objective[i] - objective[i - k]) / objective[i] < tolerance * k

    rule = curvature.RelativeProgress(tolerance=tolerance)
    result = jax.jit(lambda b: conjugate_gradient(lambda v: values * v, b, stopping_rule=rule))(b)
    assert result.status == Status.CONVERGED
    assert result.iterations == next(filter(stops, range(251)))


def test_a_stopping_rule_written_from_public_names_is_obeyed():
    @dataclasses.dataclass(frozen=True)
    class AfterThree:
        max_iterations: int = 50

        def init(self, progress):
            return None

        def update(self, state, progress):
            return None, progress.iteration == 3

    result = solve(A, B, stopping_rule=AfterThree())
    assert (result.iterations, result.status) == (3, Status.CONVERGED)


def test_under_vmap_each_system_has_its_own_status():
    matrices, sides = np.stack([A, -A, A]), np.stack([B, B, 0 * B])
    results = jax.device_get(
        jax.jit(jax.vmap(lambda m, b: compiled_solve(m, b, None, None)))(matrices, sides)
    )
    assert list(results.status) == [Status.CONVERGED, Status.NEGATIVE_CURVATURE, Status.CONVERGED]
    assert_close(results.solution, [np.linalg.solve(A, B), 0 * B, 0 * B], 1e-4)


def test_integers_and_python_scalars_are_solved_for_without_jit():
    result = conjugate_gradient(lambda v: {"x": 4 * v["x"]}, {"x": 2})
    assert float(result.solution["x"]) == 0.5
