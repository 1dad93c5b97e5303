"""The Laplace posterior, against Bayesian linear regression and dense matrices."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import curvature
from curvature import likelihoods
from tests import oracles, parallel
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")

KEY = jax.random.key(0)
NOISE = 0.3
X, X_TEST = normal(0, 12, 4) * [3, 1, 0.3, 0.05], normal(1, 5, 4)
Y = X @ normal(2, 4) + NOISE**0.5 * normal(3, 12)
PARAMS = parallel.make_params(inputs=3, hidden=4, classes=3)
TRAIN, TEST = (parallel.make_batch(n, seed=n, inputs=3, classes=3) for n in (20, 7))


def linear(weights, x):
    return x @ weights


def regression(weights, *, batch=X, variance=NOISE, **options):
    likelihood = likelihoods.Gaussian(variance=variance)
    return curvature.laplace(linear, likelihood, weights, batch=batch, key=KEY, **options)


def classification(params=PARAMS, batch=TRAIN, forward_fn=parallel.forward, **options):
    classes = likelihoods.Categorical()
    return curvature.laplace(forward_fn, classes, params, batch=batch, key=KEY, **options)


@functools.cache
def closed_form():
    """Return the prior at which the density of Y is largest, and the posterior for it."""

    def slope(prior):
        inverse = np.linalg.inv(X @ X.T / prior + NOISE * np.eye(len(X)))
        return np.trace(inverse @ X @ X.T) - np.sum((Y @ inverse @ X) ** 2)

    prior = scipy.optimize.brentq(slope, 1e-3, 1e3, xtol=1e-14)
    covariance = np.linalg.inv(X.T @ X / NOISE + prior * np.eye(4))
    return prior, covariance @ X.T @ Y / NOISE, covariance


def dense_variances(forward_fn, posterior, batch):
    J = np.asarray(oracles.dense_jacobian(forward_fn, posterior.params, batch))
    return np.diag(J @ np.linalg.solve(posterior.precision.to_dense(), J.T))


def check_is_closed_form(posterior, prediction):
    prior, mean, covariance = closed_form()
    assert_close(posterior.prior_precision, prior)
    assert_close(np.linalg.inv(posterior.precision.to_dense()), covariance)
    assert_close(prediction[0], X_TEST @ mean)
    assert_close(prediction[1], np.diag(X_TEST @ covariance @ X_TEST.T))


def test_linear_regression_has_the_closed_form_posterior_evidence_and_prediction():
    @jax.jit
    def fit(weights):
        posterior = regression(weights)
        return posterior, posterior.predict(X_TEST)

    check_is_closed_form(*fit(closed_form()[1]))


@pytest.mark.slow
@pytest.mark.parametrize("form", [curvature.dense_form, curvature.low_rank])
def test_datasets_and_micro_batches_give_the_closed_form_too(form):
    train, test = (curvature.Dataset([x[:3], x[3:]]) for x in (X, X_TEST))
    posterior = regression(closed_form()[1], batch=train, form=form, microbatch_size=2)
    check_is_closed_form(posterior, posterior.predict(test))
    restored = pickle.loads(pickle.dumps(posterior))
    check_is_closed_form(restored, restored.predict(X_TEST))


@pytest.mark.slow
def test_draws_have_the_closed_form_mean_and_covariance():
    prior, mean, covariance = closed_form()
    posterior = regression(mean, prior_precision=prior)
    draws = jax.vmap(posterior.sample)(jax.random.split(KEY, 20_000))
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert np.abs(whitened.mean(axis=1)).max() < 0.03
    assert_close(np.cov(whitened), np.eye(4), 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_posterior_does_not_depend_on_the_unit_of_the_weights_in_float32(unit):
    prior, mean, covariance = closed_form()
    with jax.enable_x64(False):
        posterior = regression(unit * mean, batch=X / unit)
        variance = posterior.predict(X_TEST / unit)[1]
    assert_close(float(posterior.prior_precision) * unit**2, prior, 1e-4)
    assert_close(variance, np.diag(X_TEST @ covariance @ X_TEST.T), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["kronecker", "low_rank", "diagonal_form", "dense_form"])
def test_a_networks_prior_and_variances_are_those_of_its_forms_matrix(form):
    posterior = classification(form=getattr(curvature, form))
    K, prior = np.asarray(posterior.precision.to_dense()), float(posterior.prior_precision)
    values = np.linalg.eigvalsh(K) - prior

    def slope(alpha):
        return len(K) / alpha - np.sum(flat(PARAMS) ** 2) - np.sum(1 / (values + alpha))

    assert_close(prior, scipy.optimize.brentq(slope, 1e-3, 1e3, xtol=1e-14))
    mean, variance = jax.jit(lambda posterior: posterior.predict(TEST))(posterior)
    assert_close(mean, parallel.forward(PARAMS, TEST))
    assert_close(variance, dense_variances(parallel.forward, posterior, TEST))


def normalized(params, batch):
    return parallel.forward(params, {"x": batch["x"] - batch["x"].mean(axis=0)})


def time_major(params, batch):
    return parallel.forward(params, batch).T


def with_shared_output(params, batch):
    return {"logits": parallel.forward(params, batch), "shared": params["bias"][:3]}


def with_loop(params, batch):
    body = lambda carry: (carry[0] + 1, carry[1] + parallel.forward(params, batch))  # noqa: E731
    return jax.lax.while_loop(lambda carry: carry[0] < 2, body, (0, 0 * batch["y"]))[1]


@pytest.mark.slow
@pytest.mark.parametrize("model", [normalized, time_major, with_shared_output, with_loop])
def test_a_model_that_cannot_be_run_in_the_usual_way_has_the_right_variances(model):
    posterior = classification(forward_fn=model, prior_precision=2)
    assert_close(posterior.predict(TEST)[1], dense_variances(model, posterior, TEST))


@pytest.mark.slow
def test_a_posterior_over_the_last_layer_is_that_of_its_features():
    def head(weights, x, context):
        return jnp.tanh(x @ context) @ weights

    hidden, noise = normal(4, 4, 3), likelihoods.Gaussian(variance=NOISE)
    options = {"batch": X, "key": KEY, "context": hidden, "prior_precision": 2.0}
    variance = curvature.laplace(head, noise, np.ones(3), **options).predict(X_TEST)[1]
    train, test = np.tanh(X @ hidden), np.tanh(X_TEST @ hidden)
    precision = train.T @ train / NOISE + 2 * np.eye(3)
    assert_close(variance, np.diag(test @ np.linalg.solve(precision, test.T)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shard_map", "auto_batch", "explicit_params"])
def test_devices_give_the_same_posterior(mode):
    mode, params, batch = parallel.modes(4)[mode], parallel.make_params(), parallel.make_batch(8)

    def results(params, batch, axis_name=None):
        posterior = classification(params, batch, axis_name=axis_name)
        variance = posterior.predict(batch)[1].sum()
        return posterior.prior_precision, jax.lax.psum(variance, axis_name or ())

    found = mode.run(functools.partial(results, axis_name=mode.axis_name), params, batch)
    assert_close(found, jax.jit(results)(params, batch))


@pytest.mark.slow
def test_a_large_model_takes_the_kronecker_form_and_refuses_the_dense_one():
    weights, x = np.ones((130, 130)), normal(0, 5, 130)
    posterior = regression(weights, batch=x)
    assert max(leaf.size for leaf in jax.tree.leaves(posterior)) == weights.size
    with pytest.raises(ValueError, match="Use kronecker"):
        regression(weights, batch=x, form=curvature.dense_form)


@pytest.mark.slow
def test_an_evidence_without_a_maximum_gives_nan_and_a_warning():
    with pytest.warns(UserWarning, match="prior_precision"):
        assert np.isnan(regression(np.zeros(4)).prior_precision)


def test_a_negative_prior_and_a_form_that_is_no_function_are_refused():
    with pytest.raises(ValueError, match="prior_precision"):
        regression(np.ones(4), prior_precision=-1.0)
    with pytest.raises(TypeError, match=r"curvature\.kronecker"):
        jax.eval_shape(lambda: regression(np.ones(4), form="kronecker"))


def test_a_damped_form_is_refused_and_a_variance_on_the_wrong_axis_draws_a_warning():
    with pytest.raises(ValueError, match="damped"):
        regression(jnp.ones(4), form=lambda F, key: curvature.dense_form(F.damped(1.0)))
    each = likelihoods.Gaussian(variance=np.ones(len(X)))
    with pytest.warns(UserWarning, match=r"over \(12, 12\)"):
        jax.eval_shape(lambda w: curvature.fisher(linear, each, w, batch=X) @ w, jnp.ones((4, 1)))


def test_under_jit_a_form_from_outside_is_taken_and_a_damped_one_gives_nan():
    form = curvature.dense_form(curvature.Operator(lambda v: X.T @ (X @ v), like=np.ones(4)))

    @jax.jit
    def matrices(weights):
        forms = lambda *_, key: form, lambda *_, key: form.damped(weights[0])
        return [regression(weights, form=f, prior_precision=2.0).precision.trace() for f in forms]

    undamped, damped = matrices(np.ones(4))
    assert_close(undamped, np.sum(X**2) + 8)
    assert np.isnan(damped)


def test_predictions_that_cannot_be_matched_to_examples_are_refused():
    class Shuffled:
        rng = np.random.default_rng(0)

        def __iter__(self):
            yield self.rng.permutation(X)

    def with_shared_noise(weights, x):
        return x @ weights, weights[:1]

    normals = likelihoods.DiagonalGaussian()
    posterior = curvature.laplace(
        with_shared_noise, normals, np.ones(4), batch=X, key=KEY, prior_precision=1.0
    )
    with pytest.raises(ValueError, match="Switch off shuffling"):
        posterior.predict(curvature.Dataset(Shuffled()))
    with pytest.raises(ValueError, match="no row for each example"):
        posterior.predict(curvature.Dataset([X[:6], X[6:]]))
