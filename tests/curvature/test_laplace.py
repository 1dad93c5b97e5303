"""The Laplace posterior, against Bayesian linear regression and dense matrices."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import curvature
from curvature import likelihoods
from curvature._uses import default_form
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


def wide_regression(examples, features, rank):
    """Return inputs with a falling spectrum, test inputs, and weights."""
    mixing = normal(0, rank, features) / np.arange(1, rank + 1)[:, None]
    return normal(1, examples, rank) @ mixing, normal(2, 6, rank) @ mixing, normal(3, features)


def exact_variances(x, x_test, prior):
    precision = x.T @ x / NOISE + np.diag(np.broadcast_to(prior, x.shape[1]))
    return np.diag(x_test @ np.linalg.solve(precision, x_test.T))


def test_few_examples_give_exact_variances_in_float32_where_a_dense_matrix_would_fail():
    x, prior = 10 * normal(0, 6, 5000), 1e-2
    with jax.enable_x64(False):
        predict = jax.jit(lambda w, x: regression(w, batch=x, prior_precision=prior).predict(x)[1])
        variance = predict(jnp.ones(5000), x)
        assert np.isnan(predict(jnp.ones(5000), 100 * x)).all()
    kernel = x @ x.T / prior
    assert_close(
        variance, NOISE * np.diag(np.linalg.solve(kernel + NOISE * np.eye(6), kernel)), 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("split", ["whole", "dataset"])
def test_the_form_on_the_side_of_the_outputs_is_the_dense_one(split):
    few = jax.tree.map(lambda leaf: leaf[:3], TRAIN)
    pieces = [jax.tree.map(lambda leaf, s=s: leaf[s], few) for s in (slice(1), slice(1, 3))]
    options = {"batch": curvature.Dataset(pieces), "microbatch_size": 1}
    found = classification(**(options if split == "dataset" else {"batch": few}))
    expected = classification(batch=few, form=curvature.dense_form)
    assert type(found.precision) is not type(expected.precision)

    def facts(posterior):
        K = posterior.precision.damped(0.5)
        draws = jax.vmap(K.sample_inverse)(jax.random.split(KEY, 20_000))
        spread = jax.tree.map(lambda x: x.var(axis=0).sum(), draws)
        exact = K.to_dense(), K.solve(PARAMS), K.log_determinant(), K.trace()
        return spread, (posterior.prior_precision, posterior.predict(TEST)[1], *exact)

    (spread, exact), (dense_spread, dense) = facts(found), facts(expected)
    assert_close(spread, dense_spread, 0.03)
    for one, other in zip(exact, dense, strict=True):
        assert_close(one, other)


@pytest.mark.slow
def test_the_evidence_has_the_same_derivative_on_either_side():
    def slope(form):
        def log_determinant(variance, x):
            options = dict(batch=x, variance=variance, prior_precision=2.0, form=form)
            return regression(np.ones(4), **options).precision.log_determinant()

        return jax.jit(jax.grad(log_determinant, (0, 1)))(NOISE, X[:2])

    assert_close(slope(None), slope(curvature.dense_form))


@pytest.mark.parametrize(
    ("examples", "form"),
    [
        (2, None),
        *(
            pytest.param(20, form, marks=pytest.mark.slow)
            for form in (None, curvature.low_rank, curvature.diagonal_form)
        ),
    ],
)
def test_the_prior_may_differ_by_leaf_and_by_parameter(examples, form):
    prior = {"first": 0.1 + normal(0, 3, 4) ** 2, "bias": 1e-3, "second": 30}
    batch = jax.tree.map(lambda leaf: leaf[:examples], TRAIN)

    @jax.jit
    def fit():
        posterior = classification(batch=batch, prior_precision=prior, form=form)
        F = oracles.dense_gauss_newton(parallel.forward, parallel.summed_loss, PARAMS, batch)
        J = oracles.dense_jacobian(parallel.forward, PARAMS, TEST)
        return posterior.precision.to_dense(), posterior.predict(TEST)[1], F, J

    K, variance, F, J = fit()
    if form is curvature.diagonal_form:
        F = classification(batch=batch, prior_precision=1, form=form).precision.to_dense()
        F -= np.eye(len(F))
    expected = F + np.diag(flat(jax.tree.map(lambda p, x: p + 0 * x, prior, PARAMS)))
    assert_close(K, expected)
    assert_close(variance, np.diag(J @ np.linalg.solve(expected, J.T)))


@pytest.mark.slow
@pytest.mark.parametrize("examples", [1, 12])
def test_a_complex_parameter_shares_its_prior_between_its_parts(examples):
    x, prior = X[:examples], np.array([0.5, 1, 2, 4])
    posterior = regression(np.ones(4, complex), batch=x, prior_precision=prior)
    assert_close(
        posterior.precision.to_dense(), np.kron(x.T @ x / NOISE + np.diag(prior), np.eye(2))
    )


@pytest.mark.slow
def test_a_flat_prior_on_some_parameters_is_taken_with_few_examples():
    prior = np.array([0.0, 1, 1, 1])
    variance = regression(np.ones(4), batch=X[:2], prior_precision=prior).predict(X_TEST)[1]
    assert_close(variance, exact_variances(X[:2], X_TEST, prior))


@pytest.mark.parametrize(
    ("prior", "words"),
    [
        ({"first": 1.0}, "no prefix tree"),
        ({"first": np.ones(3), "bias": 1, "second": 1}, r"\['first'\] has shape \(3,\)"),
        ({"first": 1, "bias": -np.ones(4), "second": 1}, r"entry of prior_precision\['bias'\]"),
    ],
)
def test_a_prior_that_does_not_fit_the_parameters_is_refused(prior, words):
    with pytest.raises(ValueError, match=words):
        jax.eval_shape(lambda: classification(prior_precision=prior))


@pytest.fixture
def small_budget(monkeypatch):
    """Scale the default's choices down, to a sketch of about 130 rows for 400 parameters."""
    monkeypatch.setattr(default_form, "_OPERATIONS", 4 * 10**7)
    monkeypatch.setattr(default_form, "_LEAST_ROWS", 16)


@pytest.mark.slow
@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("mode", ["dataset", "one_device", "shard_map", "explicit_batch"])
def test_where_neither_side_is_small_a_sketch_gives_nearly_the_exact_variances(mode):
    x, x_test, weights = wide_regression(1000, 400, rank=40)

    def variances(weights, x, axis_name=None):
        posterior = regression(weights, batch=x, prior_precision=1.0, axis_name=axis_name)
        return posterior.predict(x_test)[1]

    if mode == "dataset":
        found = variances(weights, curvature.Dataset([x[:300], x[300:]]))
    else:
        mode = parallel.modes(4)[mode]
        found = mode.run(functools.partial(variances, axis_name=mode.axis_name), weights, x)
    # Each is a χ² of about 130 − 40 degrees of freedom, and the bias would be 130 / 90.
    errors = np.log(found / exact_variances(x, x_test, 1.0))
    assert np.abs(errors).max() < 0.5 and abs(errors.mean()) < 0.2


@pytest.mark.slow
@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit])
def test_data_that_determine_more_than_the_sketch_holds_take_the_kronecker_form(transform):
    x, x_test = normal(0, 4000, 400), normal(1, 6, 400)
    predict = transform(lambda w: regression(w, batch=x).predict(x_test)[1])
    with contextlib.nullcontext() if transform is jax.jit else pytest.warns(match="by kronecker"):
        found = predict(np.ones(400))
    assert_close(found, exact_variances(x, x_test, 1.0), 0.2)


@pytest.mark.slow
def test_a_large_model_refuses_the_dense_form_and_kronecker_a_prior_for_each_parameter():
    weights, x = np.ones((130, 130)), normal(0, 5, 130)
    with pytest.raises(ValueError, match="Use kronecker"):
        regression(weights, batch=x, form=curvature.dense_form)
    with pytest.raises(ValueError, match="one prior_precision for each leaf"):
        regression(weights, batch=x, form=curvature.kronecker, prior_precision=weights)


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
