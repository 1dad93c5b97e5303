"""Products on models that trip up other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from curvature import likelihoods
from tests import oracles, tiny_models
from tests.oracles import assert_close, flat, normal, shaped_as

pytestmark = pytest.mark.usefixtures("float64")


def all_products(model, v):
    forward_fn, loss_fn, params, batch, likelihood = model

    @jax.jit
    def products(params, v):
        return (
            curvature.hvp(model.loss, params, v, batch=batch),
            curvature.gvp(forward_fn, loss_fn, params, v, batch=batch),
            curvature.fvp(forward_fn, likelihood, params, v, batch=batch),
        )

    return products(params, v)


def all_dense_products(model, v):
    """Return what `all_products` should, for a canonical link."""

    @jax.jit
    def products(params, v):
        problem = model.forward_fn, model.loss_fn, params, model.batch
        gauss_newton = oracles.dense_gauss_newton(*problem) @ v
        return oracles.dense_hessian(*problem) @ v, gauss_newton, gauss_newton

    return products(model.params, v)


@pytest.mark.parametrize("place", ["model", "loss"])
def test_products_through_custom_vjp_equal_the_dense_ones(place):
    def build(activation, log_partition):
        def forward_fn(params, batch):
            return activation(batch["x"] @ params["w1"]) @ params["w2"]

        def loss_fn(logits, batch):
            return (log_partition(logits) - batch["y"] * logits).sum(-1).mean()

        params = tiny_models.weights(w1=(2, 3), w2=(3, 2))
        batch = {"x": normal(10, 4, 2), "y": np.eye(4, 2)}
        return tiny_models.Model(forward_fn, loss_fn, params, batch, likelihoods.Bernoulli())

    def softplus(x):
        return jnp.log1p(jnp.exp(x))

    if place == "model":
        custom = build(tiny_models.with_custom_vjp(jnp.sin, jnp.cos), softplus)
    else:
        custom = build(jnp.sin, tiny_models.with_custom_vjp(softplus, jax.nn.sigmoid))
    v = normal(1, 12)
    assert_close(all_products(custom, v), all_dense_products(build(jnp.sin, softplus), v))


@pytest.mark.parametrize("how", ["added", pytest.param("selected", marks=pytest.mark.slow)])
def test_a_logit_masked_with_minus_infinity_adds_no_curvature(how):
    model = tiny_models.mlp()
    model = model._replace(batch=model.batch | {"y": model.batch["y"] % 2})
    is_kept = np.array([True, True, False])

    def masked(params, batch):
        logits = model.forward_fn(params, batch)
        if how == "added":
            return logits + np.where(is_kept, 0, -np.inf)
        return jnp.where(is_kept, logits, -np.inf)

    def without_the_class(params, batch):
        return model.forward_fn(params, batch)[:, :2]

    v = normal(1, flat(model.params).size)
    assert_close(
        all_products(model._replace(forward_fn=masked), v),
        all_dense_products(model._replace(forward_fn=without_the_class), v),
    )


def test_an_unused_parameter_is_zero_in_every_product():
    model = tiny_models.mlp()
    model = model._replace(params=model.params | {"unused": normal(5, 2, 2)})
    for product in all_products(model, model.params):
        assert not np.any(product["unused"])
        assert np.all(np.asarray(product["w1"]) != 0)


def gaussian_kl(p, q):
    (old_mean, old_log_std), (mean, log_std) = p, q
    spread = (jnp.exp(2 * old_log_std) + (old_mean - mean) ** 2) / (2 * jnp.exp(2 * log_std))
    return (log_std - old_log_std + spread - 1 / 2).sum(-1)


@pytest.mark.parametrize(
    "likelihood",
    [likelihoods.DiagonalGaussian(), likelihoods.FromKL(gaussian_kl)],
    ids=["DiagonalGaussian", "FromKL"],
)
def test_the_fisher_block_of_a_shared_log_std_is_twice_the_identity(likelihood):
    params, states = tiny_models.weights(log_std=(2,), w=(3, 2)), normal(10, 5, 3)

    def policy(params, states):
        return states @ params["w"], params["log_std"]

    fisher = jax.jit(lambda p: curvature.fisher(policy, likelihood, p, batch=states).to_dense())
    expected = np.zeros((8, 8))
    expected[:2, :2] = 2 * np.eye(2)
    expected[2:, 2:] = np.kron(states.T @ states / 5, np.diag(np.exp(-2 * params["log_std"])))
    assert_close(fisher(params), expected)


def test_integer_outputs_and_python_scalars_are_taken_as_they_come():
    x = normal(10, 4)

    def forward_fn(params, batch):
        return params["slope"] * batch + params["offset"], jnp.arange(4)

    def loss_fn(outputs, batch):
        values, counts = outputs
        return jnp.sum(counts * values**2) / 2

    params, v = {"offset": 0.5, "slope": 2.0}, {"offset": 1, "slope": -1.0}
    product = jax.jit(lambda: curvature.gvp(forward_fn, loss_fn, params, v, batch=x))()
    design = np.stack([np.ones(4), x], axis=1)
    assert_close(product, shaped_as(params, design.T @ (np.arange(4) * (design @ [1, -1]))))
