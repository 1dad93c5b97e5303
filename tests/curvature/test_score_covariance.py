"""The covariance of the examples' gradients, against the formula on a dense Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from curvature._solvers import inverse
from tests import parallel
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

SPINS = np.sign(normal(0, 12, 5) + 0.8)
WEIGHTS = normal(1, 12) ** 2
PARAMS, VECTOR = (normal(seed, 5, 8) / 4 + 1j * normal(seed + 1, 5, 8) / 4 for seed in (2, 4))


def log_psi(params, spins):
    return jnp.log(jnp.cosh(spins @ params)).sum(axis=1)


def hermitian(params=PARAMS, spins=SPINS, weights=None):
    rows = (spins[:, :, None] * np.tanh(spins @ params)[:, None]).reshape(len(spins), -1)
    return np.cov(rows.conj(), rowvar=False, aweights=weights, bias=True)


def product(params, batch, **options):
    return curvature.score_covariance(log_psi, params, batch=batch, **options) @ VECTOR


def test_a_holomorphic_model_has_the_hermitian_matrix_centred_over_all_micro_batches():
    found = jax.jit(lambda w: product(PARAMS, SPINS, weights=w, microbatch_size=5))(WEIGHTS)
    assert_close(found, hermitian(weights=WEIGHTS) @ VECTOR.ravel())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shard_map", "pmap", "explicit_batch", "auto_batch"])
def test_the_mean_is_that_of_all_devices(mode):
    mode = parallel.modes(4)[mode]

    def on_device(params, batch):
        return product(params, batch[0], weights=batch[1], axis_name=mode.axis_name)

    found = mode.run(on_device, PARAMS, (SPINS, WEIGHTS))
    assert_close(found, hermitian(weights=WEIGHTS) @ VECTOR.ravel())


@pytest.mark.slow
def test_the_mean_is_that_of_a_whole_ragged_dataset():
    found = product(
        PARAMS, curvature.Dataset([SPINS[:7], SPINS[7:]]), weights=lambda s: 2 + s[:, 0]
    )
    assert_close(found, hermitian(weights=2 + SPINS[:, 0]) @ VECTOR.ravel())


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 1 + 2j])
def test_real_parameters_have_the_real_part(factor):
    S = curvature.score_covariance(lambda p, s: factor * log_psi(p, s), PARAMS.real, batch=SPINS)
    assert_close(S.to_dense(), abs(factor) ** 2 * hermitian(PARAMS.real))


def solved(log_fn, spins, damping, **options):
    @jax.jit
    def solve(params):
        S = curvature.score_covariance(log_fn, params, batch=spins, damping=damping)
        return curvature.inverse(S, rtol=1e-8, **options) @ VECTOR, S.to_dense()

    solution, dense = solve(PARAMS)
    pairs = np.linalg.solve(dense, VECTOR.ravel().view(float))
    return solution, pairs.view(complex)


@pytest.mark.parametrize("samples", [12, pytest.param(60, marks=pytest.mark.slow)])
def test_a_holomorphic_model_is_solved_by_its_complex_factors_on_either_side(samples, monkeypatch):
    monkeypatch.setattr(inverse, "held_jacobian", lambda *_: jnp.full((2 * samples, 80), jnp.nan))
    assert_close(*solved(log_psi, normal(0, samples, 5), 1e-3, max_iterations=8), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("samples", [12, 60])
def test_any_other_is_solved_exactly_where_cg_alone_would_run_out(samples):
    def log_fn(params, spins):
        return log_psi(params, spins) + log_psi(params.conj() ** 2, spins)

    assert_close(*solved(log_fn, normal(0, samples, 5), 1e-6, max_iterations=4), 1e-7)


@pytest.mark.slow
def test_a_large_mean_gradient_does_not_cancel_the_digits_of_float32():
    x = (1000 + normal(0, 64, 2)).astype(np.float32)
    with jax.enable_x64(False):
        S = curvature.score_covariance(lambda w, x: x @ w, jnp.zeros(2), batch=x).to_dense()
    assert_close(S, np.cov(x.astype(float), rowvar=False, bias=True), 1e-3)


@pytest.mark.slow
def test_the_derivative_with_respect_to_the_parameters_includes_that_of_the_mean():
    point, step = PARAMS.real, VECTOR.imag

    def quadratic(params):
        return jnp.vdot(step, curvature.score_covariance(log_psi, params, batch=SPINS) @ step)

    ends = [step.ravel() @ hermitian(point + h * step) @ step.ravel() for h in (-1e-5, 1e-5)]
    assert_close(np.vdot(jax.grad(quadratic)(point), step), (ends[1] - ends[0]) / 2e-5, 1e-7)


@pytest.mark.parametrize(
    ("log_fn", "options", "words"),
    [
        (lambda p, s: log_psi(p, s).sum(), {}, "one floating-point number for each example"),
        (log_psi, {"weights": WEIGHTS[:5]}, "one real number for each example"),
        (log_psi, {"weights": -WEIGHTS}, "non-negative"),
        (log_psi, {"batch": None}, "no examples"),
        (log_psi, {"batch": curvature.Dataset([SPINS]), "weights": WEIGHTS}, "function of the"),
    ],
)
def test_mistakes_are_named(log_fn, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        curvature.score_covariance(log_fn, PARAMS, **{"batch": SPINS, **options})
