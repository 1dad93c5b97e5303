"""The spectral tools against `numpy.linalg`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import curvature
from curvature._solvers import estimates as _estimates
from tests import oracles, parallel, tiny_models
from tests.oracles import assert_close, flat, normal

slow = pytest.mark.slow

SIZE = 120
KEY = jax.random.key(0)
BULK = np.linspace(0.1, 1, SIZE)
SPECTRA = {
    "separated": 0.8 ** np.arange(SIZE),
    "repeated": np.r_[5, 5, 5, 4, 4, BULK[5:]],
    "repeated_beyond_k": np.r_[[3] * 9, BULK[9:]],
    "clustered": np.r_[2 + 1e-6 * np.arange(4), 2 - 1e-11 * np.arange(3), BULK[7:]],
    "negative": np.r_[-9, -9, -7, -3, -3, 2, 2, -BULK[7:]],
    "low_rank": np.r_[2, 2, 1, np.zeros(SIZE - 3)],
    "identity": np.ones(SIZE),
    "zero": np.zeros(SIZE),
}
MODEL = tiny_models.mlp()


def with_spectrum(values):
    rotation = np.linalg.qr(normal(0, len(values), len(values)))[0]
    # A multiple of the identity is left exact, so that Lanczos meets a true zero.
    return np.diag(values) if np.ptp(values) == 0 else (rotation * values) @ rotation.T


@functools.cache
def on_matrices(tool, **options):
    """Compile a tool once for all matrices of one size."""
    return jax.jit(lambda A, key=KEY: tool(lambda v: A @ v, like=A[0], key=key, **options))


def network_hessian(params=MODEL.params, **options):
    return curvature.hessian(MODEL.loss, params, batch=MODEL.batch, **options)


def dense_network_hessian():
    return np.asarray(jax.jit(lambda: oracles.dense_hessian(*MODEL[:4]))())


def assert_are_the_extreme_pairs(pairs, matrix, expected, tolerance):
    values, vectors, residual_norms, converged = jax.tree.map(np.asarray, pairs)
    scale = np.linalg.norm(matrix, 2)
    assert converged.all()
    np.testing.assert_allclose(values, expected, rtol=0, atol=tolerance * scale)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(len(values)), atol=tolerance)
    residuals = np.linalg.norm(vectors @ matrix - values[:, None] * vectors, axis=1)
    np.testing.assert_allclose(residual_norms, residuals, rtol=0, atol=tolerance * scale)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", SPECTRA)
def test_the_largest_pairs_are_found_with_their_multiplicity(name):
    matrix = with_spectrum(SPECTRA[name])
    for seed in range(5):
        pairs = on_matrices(curvature.eigenpairs, k=6, rtol=1e-10)(matrix, jax.random.key(seed))
        assert_are_the_extreme_pairs(pairs, matrix, np.linalg.eigvalsh(matrix)[:-7:-1], 1e-9)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_the_smallest_pairs_are_found_in_float32_at_any_scale_with_the_least_memory(scale):
    matrix = scale * with_spectrum(SPECTRA["negative"])
    pairs = on_matrices(curvature.eigenpairs, k=4, which="smallest", basis_size=6)(matrix)
    assert_are_the_extreme_pairs(pairs, matrix, scale * np.array([-9, -9, -7, -3]), 1e-5)


@pytest.mark.usefixtures("float64")
def test_all_pairs_of_a_network_are_found_as_pytrees():
    pairs = jax.jit(lambda: curvature.eigenpairs(network_hessian(damping=0.5), 28, key=KEY))()
    assert pairs.vectors["w1"].shape == (28, 3, 4)
    rows = np.hstack([leaf.reshape(28, -1) for leaf in jax.tree.leaves(pairs.vectors)])
    matrix = dense_network_hessian() + 0.5 * np.eye(28)
    expected = np.linalg.eigvalsh(matrix)[::-1]
    assert_are_the_extreme_pairs(pairs._replace(vectors=rows), matrix, expected, 1e-9)


@pytest.mark.usefixtures("float64")
@slow
def test_the_sharpness_has_the_gradient_of_the_dense_eigenvalue():
    def dense_sharpness(params):
        return jnp.linalg.eigvalsh(oracles.dense_hessian(*MODEL[:2], params, MODEL.batch))[-1]

    def sharpness(params):
        return curvature.eigenpairs(network_hessian(params), key=KEY, rtol=1e-12).values[0]

    found, expected = (jax.jit(jax.grad(fn))(MODEL.params) for fn in (sharpness, dense_sharpness))
    assert_close(found, expected)


@pytest.mark.usefixtures("float64")
def test_a_pair_is_never_called_converged_unless_it_is_right():
    # With this budget, the easier of these matrices finish, and others stop at every stage.
    tool, outcomes = on_matrices(curvature.eigenpairs, k=3, max_products=40), set()
    for top in np.geomspace(1.01, 1000, 40):
        values = np.r_[top, top, (1 + top) / 2, (3 + top) / 4, BULK[4:]]
        pairs = jax.tree.map(np.asarray, tool(with_spectrum(values)))
        np.testing.assert_allclose(pairs.values[pairs.converged], values[:3][pairs.converged])
        outcomes.add(pairs.converged.sum())
    assert {0, 1, 3} <= outcomes
    assert not tool(np.full((SIZE, SIZE), np.nan)).converged.any()
    assert not tool(np.triu(normal(0, SIZE, SIZE))).converged.any()


@pytest.mark.parametrize(
    ("k", "max_products"), [pytest.param(1, 1000, marks=slow), (2, 1000), (1, 4)]
)
def test_an_eigenvalue_with_many_copies_does_not_hide_one_just_beyond_it(k, max_products):
    @jax.jit
    def search(values):
        options = dict(key=KEY, like=values, max_products=max_products)
        return curvature.eigenpairs(lambda v: values * v, k, **options)

    size = 30_000
    for values in [
        np.r_[1.01, np.ones(size - 1)],
        np.r_[1.01, np.resize([0, 0.3, 0.6, 1], size - 1)],
        np.r_[1e-3, np.zeros(size - 21), -np.linspace(0.3, 1, 20)],
        np.r_[5, 1.003, np.ones(size // 2), np.linspace(0, 0.7, size // 2 - 2)],
    ]:
        found, _, _, converged = jax.device_get(search(values))
        assert converged.all() or max_products == 4
        expected = np.sort(values)[::-1][:k]
        np.testing.assert_allclose(found[converged], expected[converged], rtol=4e-4, atol=2e-5)


@pytest.mark.slow
def test_the_tools_run_under_shard_map():
    params, batch = parallel.make_params(), parallel.make_batch(12)
    runner = parallel.modes(4)["shard_map"]

    def sharpness_and_trace(params, batch):
        G = curvature.gauss_newton(
            parallel.forward, parallel.mean_loss, params, batch=batch, axis_name=runner.axis_name
        )
        return curvature.eigenpairs(G, key=KEY).values, curvature.trace(G, key=KEY)

    sharpness, trace = runner.run(sharpness_and_trace, params, batch)
    dense = jax.jit(oracles.dense_gauss_newton, static_argnums=(0, 1))
    matrix = np.asarray(dense(parallel.forward, parallel.mean_loss, params, batch))
    assert_close(sharpness, np.linalg.eigvalsh(matrix)[-1], 1e-5)
    assert abs(trace.value - np.trace(matrix)) < 4 * trace.standard_error


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["separated", "repeated", "clustered", "negative"])
def test_trace_and_diagonal_are_within_standard_errors_of_the_predicted_size(name):
    matrix = with_spectrum(SPECTRA[name])
    row_variances = (matrix**2).sum(1) - np.diag(matrix) ** 2
    trace = on_matrices(curvature.trace, num_samples=2000)(matrix)
    assert trace.standard_error == pytest.approx(np.sqrt(2 * row_variances.sum() / 2000), rel=0.1)
    assert abs(trace.value - np.trace(matrix)) < 3.5 * trace.standard_error
    diagonal = on_matrices(curvature.diagonal, num_samples=2000)(matrix)
    np.testing.assert_allclose(diagonal.standard_error, np.sqrt(row_variances / 2000), rtol=0.1)
    scores = (diagonal.value - np.diag(matrix)) / diagonal.standard_error
    assert 0.7 < np.sqrt(np.mean(scores**2)) < 1.3


@pytest.mark.usefixtures("float64")
@slow
def test_the_estimates_match_a_networks_dense_matrix():
    @jax.jit
    def estimates():
        H, options = network_hessian(damping=2.0), dict(key=KEY, num_samples=200)
        tools = curvature.trace, curvature.diagonal, curvature.log_determinant
        return [tool(H, **options) for tool in tools], curvature.spectral_density(H, **options)

    matrix = dense_network_hessian() + 2 * np.eye(28)
    found, density = estimates()
    assert found[1].value["w1"].shape == (3, 4)
    truths = np.trace(matrix), np.diag(matrix), np.linalg.slogdet(matrix)[1]
    for (value, error), truth in zip(found, truths, strict=True):
        assert np.all(np.abs(flat(value) - truth) < 4 * flat(error))
        assert np.all(flat(error) < 0.05 * np.abs(truth))
    assert np.abs(density.nodes[0][:, None] - np.linalg.eigvalsh(matrix)).min(0).max() < 1e-9


@pytest.mark.parametrize("keeps_orthogonal", [True, pytest.param(False, marks=slow)])
def test_the_log_determinant_of_a_diagonal_matrix_is_exact(keeps_orthogonal, monkeypatch):
    # Random signs leave no noise here, so this tests the quadrature alone, in float32.
    if not keeps_orthogonal:
        monkeypatch.setattr(_estimates, "_MAX_ORTHOGONAL_ENTRIES", 0)
    # With more products than rows, the matrix would be factored.
    options = dict(key=KEY, num_samples=2, num_steps=48)
    tool = jax.jit(lambda d: curvature.log_determinant(lambda v: d * v, like=d, **options))
    few_values = np.resize([4.0, 4.0, 0.5], SIZE)
    for values in [SPECTRA["clustered"], few_values, 1e-25 * BULK, np.full(SIZE, 2.0)]:
        assert tool(values).value == pytest.approx(np.log(values).sum(), rel=1e-4)
    for values in [SPECTRA["negative"], SPECTRA["low_rank"], SPECTRA["zero"], BULK * np.nan]:
        assert np.isnan(tool(values).value)


@pytest.mark.usefixtures("float64")
def test_the_log_determinants_error_covers_the_bias_of_too_few_steps():
    values = np.geomspace(1e-4, 1, 1000)
    found = curvature.log_determinant(lambda v: values * v, like=values, key=KEY, num_steps=24)
    bias = found.value - np.log(values).sum()
    assert bias > 10
    assert bias / 2 < found.standard_error < 3 * bias


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["negative", "low_rank", "identity"])
def test_the_density_is_the_blurred_histogram_of_the_eigenvalues(name):
    matrix, points = with_spectrum(SPECTRA[name]), np.linspace(-11, 7, 1801)
    density = on_matrices(curvature.spectral_density, num_samples=100, num_steps=30)(matrix)
    distances = (points[:, None] - np.linalg.eigvalsh(matrix)) / 0.2
    expected = np.exp(-(distances**2) / 2).mean(1) / (0.2 * np.sqrt(2 * np.pi))
    assert density.weights.sum() == pytest.approx(1)
    assert np.abs(density.smoothed(points, width=0.2) - expected).sum() * 0.01 < 0.03


def test_the_plot_draws_a_density_and_names_a_missing_matplotlib(monkeypatch):
    density = curvature.SpectralDensity(jnp.array([[0.0, 2.0]]), jnp.array([[0.75, 0.25]]))
    points, heights = density.plot(Figure().subplots()).lines[0].get_data()
    assert np.trapezoid(np.nan_to_num(heights) * (points > 1), points) == pytest.approx(0.25, 0.01)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        density.plot()


@pytest.mark.parametrize(
    ("tool", "options", "words"),
    [
        (curvature.eigenpairs, {"k": 5}, "at most 4 pairs"),
        (curvature.eigenpairs, {"which": "LM"}, '"largest" or "smallest"'),
        (curvature.eigenpairs, {"basis_size": 2}, "basis_size is 2"),
        (curvature.trace, {"num_samples": 1}, "num_samples is 1"),
        (curvature.spectral_density, {"like": None}, "Pass like="),
    ],
)
def test_a_bad_argument_is_named(tool, options, words):
    with pytest.raises(ValueError, match=words):
        tool(lambda v: v, key=KEY, **{"like": np.ones(4), **options})
