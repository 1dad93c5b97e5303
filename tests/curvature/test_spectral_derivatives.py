"""Derivatives of the library's own results, against closed forms and dense factorizations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import curvature
from curvature import likelihoods
from tests import parallel
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

SIZE = 12
KEY = jax.random.key(0)
ROTATION = np.linalg.qr(normal(0, SIZE, SIZE))[0]
CHANGE = normal(1, SIZE, SIZE) + normal(1, SIZE, SIZE).T
WEIGHTS = normal(2, SIZE)
SIMPLE = np.linspace(3, 1, SIZE)
REPEATED = np.r_[5, 5, 4, np.ones(SIZE - 3)]
LOW_RANK = np.r_[3, 2, 1, np.zeros(SIZE - 3)]


def with_spectrum(values):
    return (ROTATION * values) @ ROTATION.T


def along(tool, a, matrix, change, **options):
    """Run a tool on matrix + a·change."""
    return tool(lambda v: matrix @ v + a * (change @ v), like=matrix[0], key=KEY, **options)


def two_derivatives(fn):
    """Return (matrix, change) ↦ the first derivative in reverse mode, and the next in forward."""
    return jax.jit(lambda *args: jax.jvp(lambda a: jax.grad(fn)(a, *args), (0.0,), (1.0,)))


def test_a_small_log_determinant_has_exact_derivatives_at_repeated_eigenvalues():
    found = two_derivatives(lambda *args: along(curvature.log_determinant, *args).value)
    assert_close(found(np.diag([1.0, 1, 2]), np.eye(3)), (2.5, -2.25))
    low_rank = np.outer(WEIGHTS[:3], WEIGHTS[:3])
    ratio = np.linalg.solve(low_rank + 0.1 * np.eye(3), CHANGE[:3, :3])
    expected = np.trace(ratio), -np.trace(ratio @ ratio)
    assert_close(found(low_rank + 0.1 * np.eye(3), CHANGE[:3, :3]), expected)
    assert np.isnan(found(low_rank, np.eye(3))).all()


def test_an_estimated_log_determinant_has_the_derivatives_of_the_exact_one():
    def estimate(*args):
        return along(curvature.log_determinant, *args, num_samples=2, num_steps=5).value

    # Random signs leave no noise in the trace of A⁻¹·dA if that is diagonal.
    found = two_derivatives(estimate)
    for values in (REPEATED, LOW_RANK + 0.1, np.ones(SIZE)):
        matrix = with_spectrum(values)
        assert_close(found(matrix, matrix / 2), (SIZE / 2, -SIZE / 4), 1e-5)
        expected = np.sum(SIMPLE / values), -np.sum((SIMPLE / values) ** 2)
        assert_close(found(np.diag(values), np.diag(SIMPLE)), expected, 1e-5)
    assert np.isnan(found(np.diag(LOW_RANK), np.eye(SIZE))).all()


def test_the_trace_and_the_inverse_have_derivatives_where_the_probes_all_agree():
    def results(a, matrix, change):
        inverse = curvature.inverse(lambda v: matrix @ v + a * (change @ v), like=WEIGHTS)
        return along(curvature.trace, a, matrix, change), inverse @ jnp.eye(SIZE)[0]

    derivative = jax.jit(jax.jacrev(results))
    for values in (REPEATED, np.ones(SIZE)):
        trace, _ = derivative(0.0, np.diag(values), np.diag(SIMPLE))
        assert_close(trace, (SIMPLE.sum(), 0.0))
        # CG ends after one step here, and the derivative of that step is not the solution's.
        _, column = derivative(0.0, np.diag(values), CHANGE)
        assert_close(column, -CHANGE[0] / values / values[0])


def pairs_of(*args):
    """Return the values, and a number for each vector that does not depend on its sign."""
    pairs = along(curvature.eigenpairs, *args, k=3, rtol=1e-12)
    return jnp.concatenate([pairs.values, (pairs.vectors @ WEIGHTS) ** 2])


@functools.cache
def pull_pairs():
    return jax.jit(jax.grad(lambda a, matrix, change, u: u @ pairs_of(a, matrix, change)))


@functools.cache
def push_pairs():
    return jax.jit(jax.jacfwd(pairs_of))


def perturbed_pairs(values):
    """Rayleigh and Schrödinger's first order for `pairs_of`, which is NaN where there is none."""
    coupling, weights = ROTATION.T @ CHANGE @ ROTATION, WEIGHTS @ ROTATION
    gaps = np.where(values == values[:, None], np.nan, values - values[:, None])
    np.fill_diagonal(gaps, np.inf)
    return np.r_[np.diag(coupling)[:3], (2 * weights * (weights @ (coupling / gaps)))[:3]]


@pytest.mark.parametrize("values", [SIMPLE, LOW_RANK], ids=["simple", "low_rank"])
def test_simple_pairs_follow_perturbation_theory_in_both_modes(values):
    args, expected = (0.0, with_spectrum(values), CHANGE), perturbed_pairs(values)
    assert_close(push_pairs()(*args), expected)
    assert_close([pull_pairs()(*args, u) for u in np.eye(6)], expected)


def test_what_has_a_derivative_beside_a_repeated_eigenvalue_gets_it():
    matrix, expected = with_spectrum(REPEATED), perturbed_pairs(REPEATED)
    for u in ([1.0, 1, 0, 0, 0, 0], [0.0, 0, 1, 0, 0, 1]):
        assert_close(pull_pairs()(0.0, matrix, CHANGE, np.array(u)), u @ np.nan_to_num(expected))
    # A shift splits no eigenvalue, and turns no vector.
    assert_close(push_pairs()(0.0, matrix, np.eye(SIZE)), np.r_[1, 1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("values", "index"), [(REPEATED, 3), (np.r_[3, 2, np.zeros(SIZE - 2)], 5)], ids=["in", "past_k"]
)
def test_a_vector_of_a_repeated_eigenvalue_has_no_derivative(values, index):
    args = 0.0, with_spectrum(values), CHANGE
    assert np.isnan(push_pairs()(*args)[index])
    with pytest.raises(Exception, match="repeated eigenvalue has no derivative"):
        pull_pairs()(*args, np.eye(6)[index]).block_until_ready()


@pytest.mark.slow
def test_the_smallest_eigenvalue_has_its_second_derivative():
    def smallest(*args):
        return along(curvature.eigenpairs, *args, which="smallest", rtol=1e-12).values[0]

    row = (ROTATION.T @ CHANGE @ ROTATION)[-1]
    expected = row[-1], 2 * np.sum(row[:-1] ** 2 / (SIMPLE[-1] - SIMPLE[:-1]))
    assert_close(two_derivatives(smallest)(with_spectrum(SIMPLE), CHANGE), expected)


def vector_and_value(A):
    pairs = curvature.eigenpairs(A, key=KEY, rtol=1e-12)
    return pairs.values[0] + pairs.vectors["bias"][0, 0] ** 2


@pytest.mark.parametrize(
    "tool",
    [
        lambda A: (curvature.inverse(A, rtol=1e-12) @ A.like)["bias"][0],
        vector_and_value,
        lambda A: curvature.log_determinant(A, key=KEY, num_samples=2, num_steps=3).value,
    ],
    ids=["inverse", "eigenpairs", "log_determinant"],
)
@pytest.mark.slow
def test_derivatives_do_not_depend_on_how_shard_map_splits_the_batch(tool):
    def gradient(params, batch, **split):
        def result(params):
            problem = parallel.forward, likelihoods.Gaussian(), params
            return tool(curvature.sampled_fisher(*problem, batch=batch, key=KEY, **split).damped(1))

        return jax.value_and_grad(result)(params)

    runner, arguments = (
        parallel.modes(2)["shard_map"],
        (parallel.make_params(), parallel.make_batch(8)),
    )
    split = functools.partial(gradient, axis_name=runner.axis_name, microbatch_size=2)
    assert_close(runner.run(split, *arguments), jax.jit(gradient)(*arguments), 1e-7)


def test_a_solve_whose_product_sums_over_devices_has_the_dense_gradient():
    def first_entry(shift, rows):
        def product(v):
            return jax.lax.psum(rows.T @ (rows @ v), "rows") + shift * v

        return (curvature.inverse(product, like=WEIGHTS) @ WEIGHTS)[0]

    mesh, specs = Mesh(jax.devices()[:2], ("rows",)), (PartitionSpec(), PartitionSpec("rows"))
    split = jax.shard_map(jax.grad(first_entry), mesh=mesh, in_specs=specs, out_specs=specs[0])
    inverse = np.linalg.inv(CHANGE @ CHANGE + np.eye(SIZE))
    assert_close(jax.jit(split)(1.0, CHANGE), -(inverse @ inverse @ WEIGHTS)[0])


def test_the_density_says_that_it_has_no_derivative():
    def mean(a):
        return along(curvature.spectral_density, a, jnp.eye(3), jnp.eye(3)).nodes.mean()

    with pytest.raises(TypeError, match="spectral_density has no derivative"):
        jax.eval_shape(jax.grad(mean), 0.0)
