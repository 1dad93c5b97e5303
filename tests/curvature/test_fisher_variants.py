"""The exact, sampled and empirical Fisher matrices, and how each is scaled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import curvature
from curvature import likelihoods
from tests import parallel, tiny_models
from tests.oracles import assert_close, dense_gauss_newton, normal

pytestmark = pytest.mark.usefixtures("float64")
slow = pytest.mark.slow

EXAMPLES, POSITIONS = 5, 4
LENGTHS = np.array([4, 1, 0, 3, 2])
PARAMS = {"w": normal(0, 2, 3), "b": normal(1, 3)}
BATCH = {
    "x": normal(2, EXAMPLES, POSITIONS, 2),
    "y": tiny_models.labels(3, EXAMPLES, POSITIONS),
    "mask": (np.arange(POSITIONS) < LENGTHS[:, None]) * 1.0,
}
KEY = jax.random.key(0)


def forward(params, batch):
    return 2 * jnp.tanh(batch["x"] @ params["w"]) + params["b"]


def token_losses(logits, batch):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["y"][..., None], -1)[..., 0]


def dense(matrix_fn, forward_fn, second, params=PARAMS, batch=BATCH, **options):
    build = jax.jit(lambda p, b: matrix_fn(forward_fn, second, p, batch=b, **options).to_dense())
    return np.asarray(build(params, batch))


def gradients(losses_fn, params):
    """Return the gradient of each entry of `losses_fn(params)`, on a last axis."""
    point, unravel = ravel_pytree(params)
    return np.asarray(jax.jit(jax.jacfwd(lambda x: losses_fn(unravel(x))))(point))


def relative_error(found, expected):
    return np.linalg.norm(found - expected, axis=(-2, -1)) / np.linalg.norm(expected)


def mean_over_tokens(logits, batch):
    return token_losses(logits, batch).mean()


def masked_tokens(logits, batch):
    return (batch["mask"] * token_losses(logits, batch)).sum(), batch["mask"].sum()


@pytest.mark.parametrize(
    ("loss_fn", "options", "mask", "factors"),
    [
        (tiny_models.softmax_loss, {}, 1, 1 / EXAMPLES),
        pytest.param(mean_over_tokens, {}, 1, 1 / (EXAMPLES * POSITIONS**2), marks=slow),
        (lambda *both: token_losses(*both).sum(), {"reduction": "sum", "microbatch_size": 2}, 1, 1),
        (masked_tokens, {"microbatch_size": 2}, BATCH["mask"], 1 / (10 * LENGTHS.clip(1))),
    ],
    ids=["summed_positions", "averaged_positions", "sum", "masked"],
)
def test_the_empirical_fisher_is_built_from_per_example_gradients(loss_fn, options, mask, factors):
    rows = gradients(lambda p: (mask * token_losses(forward(p, BATCH), BATCH)).sum(1), PARAMS)
    found = dense(curvature.empirical_fisher, forward, loss_fn, **options)
    assert_close(found, (rows.T * factors) @ rows)


def test_the_empirical_fisher_joins_the_outputs_of_an_example_and_skips_integers():
    model = tiny_models.several_outputs()

    def example_losses(params):
        errors = jax.tree.map(jnp.subtract, model.forward_fn(params, model.batch), model.batch["y"])
        return sum((error.reshape(4, -1) ** 2).sum(1) for error in jax.tree.leaves(errors)) / 2

    rows = gradients(example_losses, model.params)
    found = dense(
        curvature.empirical_fisher,
        lambda params, batch: (model.forward_fn(params, batch), jnp.arange(3)),
        lambda outputs, batch: model.loss_fn(outputs[0], batch),
        model.params,
        model.batch,
    )
    assert_close(found, rows.T @ rows / 4)


def test_a_loss_averaged_over_positions_has_the_fisher_matrix_over_their_number():
    expected = jax.jit(lambda: dense_gauss_newton(forward, mean_over_tokens, PARAMS, BATCH))()
    assert_close(dense(curvature.fisher, forward, likelihoods.Categorical()) / POSITIONS, expected)


def test_one_sample_is_the_empirical_fisher_of_some_targets():
    batch = {"x": normal(3, 3, 2)}
    found = dense(
        curvature.sampled_fisher, forward, likelihoods.Categorical(), batch=batch, key=KEY
    )
    scores = gradients(lambda p: jax.nn.log_softmax(forward(p, batch)), PARAMS)
    candidates = [scores[np.arange(3), targets] for targets in np.ndindex(3, 3, 3)]
    assert min(relative_error(rows.T @ rows / 3, found) for rows in candidates) < 1e-9


def with_a_masked_class(params, batch):
    # The padding has no class at all.
    is_allowed = (jnp.arange(3) < 2) & (batch["mask"][..., None] > 0)
    return jnp.where(is_allowed, forward(params, batch), -jnp.inf)


def complex_means(params, batch):
    outputs = forward(params, batch)
    return outputs[..., 0] + 1j * outputs[..., 1]


@pytest.mark.parametrize(
    ("forward_fn", "likelihood"),
    [
        (with_a_masked_class, likelihoods.Categorical()),
        (forward, likelihoods.Bernoulli(weights=lambda batch: 0.3 * batch["mask"])),
        (complex_means, likelihoods.Gaussian(variance=0.3)),
        (lambda p, b: (forward(p, b), p["b"] / 4), likelihoods.DiagonalGaussian()),
    ],
    ids=["masked_categorical", "weighted_bernoulli", "complex_gaussian", "diagonal_gaussian"],
)
@pytest.mark.rotating
def test_the_sampled_fisher_converges_to_the_exact_one_as_one_over_root_n(forward_fn, likelihood):
    def sampled(key):
        options = dict(batch=BATCH, key=key, num_samples=4)
        return curvature.sampled_fisher(forward_fn, likelihood, PARAMS, **options).to_dense()

    exact = dense(curvature.fisher, forward_fn, likelihood)
    draws = np.asarray(jax.jit(jax.vmap(sampled))(jax.random.split(KEY, 1024)))

    def typical_error(count):
        means = draws.reshape(-1, count, *exact.shape).mean(1)
        return np.sqrt(np.mean(relative_error(means, exact) ** 2))

    assert typical_error(1) / typical_error(16) == pytest.approx(4, rel=0.2)
    assert typical_error(1024) < 3 * typical_error(1) / 32


def test_more_samples_in_one_operator_lower_the_error_at_the_same_rate():
    def sampled(key):
        problem = (lambda p: p), likelihoods.Gaussian(), np.ones((50, 1))
        return curvature.sampled_fisher(*problem, key=key, num_samples=100) @ np.ones(50)

    # Each entry is a mean of 100 squares of normal numbers, over the number of examples.
    draws = 50 * np.asarray(jax.jit(jax.vmap(sampled))(jax.random.split(KEY, 20)))
    assert np.sqrt(np.mean((draws - 1) ** 2)) == pytest.approx(np.sqrt(2 / 100), rel=0.1)


@pytest.mark.parametrize("mode", ["shard_map", pytest.param("explicit_batch", marks=slow)])
def test_neither_variant_depends_on_how_the_batch_is_split(mode):
    params, batch = parallel.make_params(), parallel.make_batch(12)
    likelihood = likelihoods.Categorical(weights=lambda batch: batch["mask"])

    def products(params, batch, **options):
        common = dict(params=params, batch=batch, **options)
        return (
            curvature.sampled_fisher(parallel.forward, likelihood, key=KEY, **common) @ params,
            curvature.empirical_fisher(parallel.forward, parallel.masked_loss, **common) @ params,
        )

    runner = parallel.modes(4)[mode]
    options = dict(axis_name=runner.axis_name, microbatch_size=2)
    found = runner.run(lambda *both: products(*both, **options), params, batch)
    parallel.assert_close(found, jax.jit(products)(params, batch), 1e-10)


@pytest.mark.parametrize("impl", ["rbg", pytest.param("unsafe_rbg", marks=slow)])
def test_each_example_keeps_its_draws_in_micro_batches_with_any_kind_of_key(impl):
    def draws(size):
        # With one parameter for each example, the diagonal holds the squares of their draws.
        options = dict(batch=np.arange(6), microbatch_size=size, reduction="sum")
        model, key = (lambda p, rows: p[rows]), jax.random.key(0, impl=impl)
        F = curvature.sampled_fisher(model, likelihoods.Gaussian(), np.ones(6), key=key, **options)
        return F @ np.ones(6)

    whole, split = jax.jit(lambda: (draws(None), draws(2)))()
    assert len(np.unique(whole)) == 6
    assert_close(split, whole)


def test_a_family_given_by_its_divergence_cannot_be_sampled():
    likelihood = likelihoods.FromKL(lambda p, q: (p - q) ** 2)
    with pytest.raises(TypeError, match=r"FromKL cannot draw targets\. Use the exact fisher"):
        dense(curvature.sampled_fisher, forward, likelihood, key=KEY)


def test_the_empirical_fisher_refuses_an_output_that_the_examples_share():
    with pytest.raises(ValueError, match=r"leading axis of every output.*\(3,\)"):
        dense(curvature.empirical_fisher, lambda p, b: p["b"], lambda b, _: b.sum())


@pytest.mark.parametrize(
    ("matrix_fn", "second", "options"),
    [
        (curvature.fisher, likelihoods.Categorical(), {"microbatch_size": 2}),
        (curvature.sampled_fisher, likelihoods.Gaussian(), {"microbatch_size": 2, "key": KEY}),
        # Each part has as many examples as positions, so its shapes alone give nothing away.
        (curvature.empirical_fisher, lambda f, _: jnp.mean(f**2), {"microbatch_size": POSITIONS}),
        (curvature.fisher, likelihoods.Categorical(), {"batch": curvature.Dataset([BATCH])}),
    ],
    ids=["exact", "sampled", "empirical", "dataset"],
)
def test_time_major_outputs_are_refused_where_the_split_would_matter(matrix_fn, second, options):
    def time_major(params, batch):
        return forward(params, batch).swapaxes(0, 1)

    options = {"batch": {"x": normal(4, 2 * POSITIONS, POSITIONS, 2)}} | options
    with pytest.raises(ValueError, match="Move them to the front"):
        matrix_fn(time_major, second, PARAMS, **options) @ PARAMS


def test_a_divergence_that_is_summed_over_a_vector_of_examples_is_refused():
    likelihood = likelihoods.FromKL(lambda p, q: jnp.sum((p - q) ** 2) / 2)
    with pytest.raises(ValueError, match="one divergence for each example"):
        dense(curvature.fisher, lambda p, b: forward(p, b)[:, 0, 0], likelihood)
    # Without a batch, the vector is one distribution's.
    assert_close(dense(curvature.fisher, lambda p: p, likelihood, np.ones(3), None), np.eye(3))


@pytest.mark.parametrize("family", [likelihoods.Categorical, likelihoods.Gaussian])
def test_weights_that_are_not_a_function_of_the_batch_are_refused(family):
    with pytest.raises(TypeError, match="function of the batch"):
        family(weights=BATCH["mask"])


@pytest.mark.parametrize("sampling", [{}, {"key": KEY}])
def test_a_variance_for_each_example_is_right_or_refused(sampling):
    build = curvature.sampled_fisher if sampling else curvature.fisher
    x, variance = np.array([1.0, 2.0]), np.array([1.0, 4.0])

    def matrix(variance, **options):
        likelihood = likelihoods.Gaussian(variance=variance)
        return build(jnp.multiply, likelihood, 0.0, batch=x, **sampling, **options)

    if not sampling:
        assert_close(matrix(variance)(1.0), np.mean(x**2 / variance))
    assert_close(matrix(variance, microbatch_size=1)(1.0), matrix(variance)(1.0))
    with pytest.raises(ValueError, match="not split with the batch"):
        matrix(np.ones(3))
    with pytest.warns(UserWarning, match="counts several times"):
        matrix(variance[:, None])


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_one_logit_for_each_example_is_pointed_to_bernoulli(shape):
    with pytest.warns(UserWarning, match="use Bernoulli"):
        curvature.fisher(jnp.multiply, likelihoods.Categorical(), 0.0, batch=np.ones(shape))


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_the_empirical_matrix_of_a_summed_loss_is_a_sum_without_being_told(microbatch_size):
    x, options = jnp.array([1.0, 2.0, 3.0]), {"microbatch_size": microbatch_size}
    matrix = curvature.empirical_fisher(jnp.multiply, lambda f, x: f.sum(), 0.0, batch=x, **options)
    np.testing.assert_allclose(matrix @ 1.0, 14)


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_a_mean_with_a_fixed_divisor_stays_a_mean(microbatch_size):
    x, options = jnp.array([1.0, 2.0, 3.0]), {"microbatch_size": microbatch_size}
    loss_fn = lambda f, x: f.sum() / 3  # noqa: E731
    matrix = curvature.empirical_fisher(jnp.multiply, loss_fn, 0.0, batch=x, **options)
    np.testing.assert_allclose(matrix @ 1.0, 14 / 3)
