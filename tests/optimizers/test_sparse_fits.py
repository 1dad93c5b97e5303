"""Fits whose Jacobians are sparse, against SciPy, dense inverses and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree

import optimizers
from curvature import Status
from optimizers._fit import sparse

pytestmark = pytest.mark.usefixtures("float64")
slow = pytest.mark.slow

POSES, CURVES, TIMES = 150, 140, np.linspace(0, 4, 8)
RNG = np.random.default_rng(0)
FROM = np.append(np.arange(POSES - 1), RNG.integers(POSES // 2, size=30))
TO = np.append(np.arange(1, POSES), RNG.integers(POSES // 2, POSES, size=30))
ANGLES = np.linspace(0, 6, POSES)
TRUTH = np.stack([10 * np.sin(ANGLES), 10 - 10 * np.cos(ANGLES), ANGLES], axis=1)
HEIGHTS, RATES = RNG.uniform(1, 5, (CURVES, 1)), RNG.uniform(0.5, 2, (CURVES, 1))
COUNTS = HEIGHTS * np.exp(-RATES * TIMES) + 0.5 + 0.02 * RNG.normal(size=(CURVES, 8))
GUESS = {"curves": np.ones((CURVES, 2)), "floor": 1.0}


def relative(a, b, xp=jnp):
    (x, y, angle), c, s = (b - a).T, xp.cos(a[..., 2]), xp.sin(a[..., 2])
    return xp.stack([c * x + s * y, c * y - s * x, angle], axis=-1)


MEASURED = relative(TRUTH[FROM], TRUTH[TO], np) + 0.02 * RNG.normal(size=(len(FROM), 3))
GRAPH, START = (FROM, TO, MEASURED), TRUTH + 0.1 * RNG.normal(size=TRUTH.shape)


def floating(poses, graph):
    return relative(poses[graph[0]], poses[graph[1]]) - graph[2]


def anchored(poses, graph):
    return floating(jnp.concatenate([jnp.zeros((1, 3)), poses]), graph)


def decays(p, y):
    return p["curves"][:, :1] * jnp.exp(-p["curves"][:, 1:] * TIMES) + p["floor"] - y


def by_scipy(fn, start, batch, **options):
    point, unravel = ravel_pytree(start)
    flat = jax.jit(lambda x: fn(unravel(x), batch).ravel())
    tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-13)
    return scipy.optimize.least_squares(flat, point, jax.jit(jax.jacfwd(flat)), **tight, **options)


def covariance_by_numpy(jacobian, cost):
    freedom = len(jacobian) - np.linalg.matrix_rank(jacobian)
    inverse = np.linalg.pinv(jacobian, rcond=1e-10)
    return 2 * cost / freedom * inverse @ inverse.T


def solver_of(fit):
    return fit._covariance.jacobian.plan.name


@functools.cache
def graph_by_scipy():
    return by_scipy(anchored, TRUTH[1:], GRAPH)


def test_a_pose_graph_has_scipys_minimum_and_the_dense_covariance():
    fit, expected = optimizers.least_squares(anchored, START[1:], batch=GRAPH), graph_by_scipy()
    assert fit.status == Status.CONVERGED and solver_of(fit) == "sparse Cholesky"
    np.testing.assert_allclose(fit.params.ravel(), expected.x, atol=1e-5)
    dense = covariance_by_numpy(expected.jac, expected.cost)[210:213, 210:213]
    np.testing.assert_allclose(fit.covariance_of(lambda poses: poses[70]), dense, rtol=1e-4)


@slow
def test_other_indices_of_the_same_shape_get_a_structure_of_their_own():
    other = FROM[::-1].copy(), TO[::-1].copy(), MEASURED[::-1]
    fits = [optimizers.least_squares(anchored, START[1:], batch=g) for g in (GRAPH, other, GRAPH)]
    assert fits[0]._covariance.jacobian is fits[2]._covariance.jacobian
    np.testing.assert_allclose(fits[1].cost, graph_by_scipy().cost, rtol=1e-9)


@slow
def test_traced_indices_are_solved_by_cg():
    fit = jax.jit(lambda graph: optimizers.least_squares(anchored, START[1:], batch=graph))(GRAPH)
    expected = graph_by_scipy()
    assert fit.status == Status.CONVERGED and solver_of(fit) == "block CG"
    np.testing.assert_allclose(fit.params.ravel(), expected.x, atol=1e-5)
    dense = covariance_by_numpy(expected.jac, expected.cost)[210:213, 210:213]
    np.testing.assert_allclose(fit.covariance_of(lambda poses: poses[70]), dense, rtol=1e-4)


@slow
def test_a_free_gauge_leaves_poses_open_and_their_relations_determined():
    fit, expected = optimizers.least_squares(floating, START, batch=GRAPH), graph_by_scipy()
    assert fit.status == Status.CONVERGED
    np.testing.assert_allclose(fit.cost, expected.cost, rtol=1e-9)
    dense = covariance_by_numpy(expected.jac, expected.cost)[210:213, 210:213]
    found = fit.covariance_of(lambda poses: relative(poses[0], poses[71]))
    np.testing.assert_allclose(found, dense, rtol=1e-4)
    assert np.isinf(fit.standard_errors).all()


@slow
@pytest.mark.parametrize("is_anchored", [True, False])
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_the_derivative_by_a_measurement_agrees_with_finite_differences(is_anchored, mode):
    fn, start = (anchored, START[1:]) if is_anchored else (floating, START)

    def end(change, rtol=None):
        graph = FROM, TO, jnp.asarray(MEASURED).at[160, 1].add(change)
        poses = optimizers.least_squares(fn, start, batch=graph, rtol=rtol).params
        return relative(poses[10], poses[-1])

    differences = (end(1e-4, 1e-10) - end(-1e-4, 1e-10)) / 2e-4
    np.testing.assert_allclose(jax.jit(mode(end))(0.0), differences, rtol=1e-4, atol=1e-6)


def test_a_global_fit_with_bounds_and_a_robust_loss_has_scipys_minimum():
    counts = COUNTS.copy()
    counts[::7, 3] += 1
    options = {"batch": counts, "bounds": (0, 4.0), "loss": optimizers.SoftL1(scale=0.1)}
    fit = optimizers.least_squares(decays, GUESS, **options)
    expected = by_scipy(decays, fit.params, counts, bounds=(0, 4), loss="soft_l1", f_scale=0.1)
    assert fit.status == Status.CONVERGED and solver_of(fit) == "Schur, then dense Cholesky"
    assert fit.at_bound["curves"].any()
    np.testing.assert_allclose(fit.cost, expected.cost, rtol=1e-8)
    np.testing.assert_allclose(fit.params["floor"], 0.5, atol=0.02)


@slow
def test_the_standard_errors_of_a_masked_global_fit_are_those_of_the_dense_inverse():
    counts = np.where(np.random.default_rng(1).random(COUNTS.shape) < 0.03, np.nan, COUNTS)
    counts[5], is_seen = np.nan, lambda: np.isfinite(counts)
    fit = optimizers.least_squares(decays, GUESS, batch=counts, where=is_seen())
    expected = by_scipy(lambda p, y: decays(p, y)[is_seen()], fit.params, np.nan_to_num(counts))
    errors = np.sqrt(np.diag(covariance_by_numpy(expected.jac, expected.cost)))
    errors[10:12] = np.inf
    np.testing.assert_allclose(ravel_pytree(fit.standard_errors)[0], errors, rtol=1e-4)


@slow
def test_fits_under_vmap_are_those_made_one_by_one():
    def fit(measured):
        return optimizers.least_squares(anchored, START[1:], batch=(FROM, TO, measured))

    fits, last = jax.jit(jax.vmap(fit))(np.stack([MEASURED, 1.01 * MEASURED])), fit(1.01 * MEASURED)
    assert solver_of(fits) == "sparse Cholesky"
    np.testing.assert_allclose(fits.params[1], last.params, atol=1e-7)
    np.testing.assert_allclose(fits.standard_errors[1], last.standard_errors, rtol=1e-6)


@slow
def test_a_sharded_batch_gives_the_same_fit():
    mesh = jax.make_mesh((2,), ("curves",), axis_types=(jax.sharding.AxisType.Auto,))
    counts = jax.device_put(COUNTS, jax.NamedSharding(mesh, jax.P("curves")))
    fit = optimizers.least_squares(decays, GUESS, batch=counts)
    assert "Schur" in solver_of(fit)
    np.testing.assert_allclose(fit.cost, by_scipy(decays, GUESS, COUNTS).cost, rtol=1e-9)


@slow
def test_peaks_are_not_lost_while_the_others_gain():
    times, rng = np.linspace(0, 4, 24), np.random.default_rng(1)

    def peaks(p, y):
        height, centre, width = p["curves"].T[..., None]
        return height * jnp.exp(-(((times - centre) / width) ** 2)) + p["floor"] - y

    # Each overlaps the start. One further off has a local minimum of its own.
    truth = rng.uniform([1.4, 1.2, 0.4], [2.8, 2.8, 0.9], size=(300, 3))
    y = peaks({"curves": truth, "floor": 0.5}, 0.03 * rng.normal(size=(300, 24)))
    start = {"curves": np.tile([2, 2, 0.6], (300, 1)), "floor": 0.3}
    fit = optimizers.least_squares(peaks, start, batch=y)
    assert fit.status == Status.CONVERGED
    np.testing.assert_allclose(abs(fit.params["curves"]), truth, atol=0.15)


@slow
def test_float32_reaches_the_minimum_and_the_covariance_of_float64():
    expected = graph_by_scipy()
    with jax.enable_x64(False):
        fit = optimizers.least_squares(anchored, START[1:], batch=GRAPH)
        found = np.asarray(fit.covariance_of(lambda poses: poses[70]))
    assert fit.status == Status.CONVERGED and fit.params.dtype == np.float32
    np.testing.assert_allclose(fit.cost, expected.cost, rtol=1e-4)
    dense = covariance_by_numpy(expected.jac, expected.cost)[210:213, 210:213]
    np.testing.assert_allclose(found, dense, rtol=1e-2)


@slow
def test_a_dose_of_zero_does_not_spoil_the_derivatives():
    doses = np.append(0, np.geomspace(0.1, 10, 7))

    def hill(p, y):
        return p["floor"] + 1 / (1 + (doses / p["curves"][:, :1]) ** p["curves"][:, 1:]) - y

    truth = {"curves": np.hstack([RATES, HEIGHTS / 6 + 0.5]), "floor": 0.2}
    fit = optimizers.least_squares(hill, GUESS, batch=hill(truth, 0), bounds=(1e-3, 10))
    assert fit.status == Status.CONVERGED and "Schur" in solver_of(fit)
    np.testing.assert_allclose(fit.params["curves"], truth["curves"], rtol=1e-6)


def test_a_small_fit_is_not_searched_and_a_dense_one_stays_dense(monkeypatch):
    matrix = jax.ShapeDtypeStruct((3000, 300), float)
    dense = jax.eval_shape(
        lambda a: optimizers.least_squares(lambda x, a: a @ x - 1, np.ones(300), batch=a), matrix
    )
    assert dense._errors is not None
    monkeypatch.setattr(sparse, "_structure", None)
    jax.eval_shape(lambda: optimizers.least_squares(lambda x: x[1:] - x[:-1], np.ones(50)))
