"""Dropout, batch norm and frozen parameters, all passed as `context`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from tests.oracles import flat
from tests.training import dense_model, dense_step, each_preconditioner, tight_optimizer

pytestmark = pytest.mark.usefixtures("float64")

rng = np.random.default_rng(0)
PARAMS = {"hidden": rng.normal(size=(4, 6)), "head": rng.normal(size=(6, 2))}
BATCH = {"x": rng.normal(size=(10, 3)), "y": rng.normal(size=(10, 2))}
CONTEXT = {
    "frozen": rng.normal(size=(3, 4)),
    "running_mean": rng.normal(size=6),
    "key": np.array([0, 1], np.uint32),
}


def forward_fn(params, batch, context):
    hidden = jnp.tanh(batch["x"] @ context["frozen"]) @ params["hidden"]
    # The output depends on the running mean too, so that a tangent on it would show.
    mean = 0.9 * hidden.mean(axis=0) + 0.1 * context["running_mean"]
    hidden = jnp.tanh((hidden - mean) / jnp.sqrt(hidden.var(axis=0) + 0.1))
    return (hidden * jax.random.bernoulli(context["key"], 0.7, hidden.shape) / 0.7) @ params["head"]


def loss_fn(outputs, batch):
    return jnp.mean(jnp.cosh(outputs - batch["y"]))


@functools.cache
def dense(start=0, stop=None):
    batch = jax.tree.map(lambda leaf: leaf[start:stop], BATCH)
    return dense_model(
        lambda params: forward_fn(params, batch, CONTEXT), lambda y: loss_fn(y, batch), PARAMS
    )


def gauss_newton(context, model=forward_fn, **options):
    return curvature.gauss_newton(model, loss_fn, PARAMS, batch=BATCH, context=context, **options)


def test_all_products_of_an_operator_see_one_mask_and_fixed_statistics():
    to_dense = jax.jit(lambda context: gauss_newton(context).to_dense())
    matrix = np.asarray(to_dense(CONTEXT))
    np.testing.assert_allclose(matrix, dense()[1], rtol=1e-10, atol=1e-10)
    with_other_mask = to_dense({**CONTEXT, "key": np.array([0, 2], np.uint32)})
    assert np.abs(np.asarray(with_other_mask) - matrix).max() > 0.1


def test_ghost_batch_norm_sees_each_micro_batch_alone_and_all_share_the_key():
    ghosts = curvature.ghost_batches(forward_fn)
    vector = np.random.default_rng(1).normal(size=flat(PARAMS).size)
    found = jax.jit(lambda: gauss_newton(CONTEXT, ghosts, microbatch_size=6) @ vector)()
    expected = (0.6 * dense(0, 6)[1] + 0.4 * dense(6, 10)[1]) @ vector
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10)


@each_preconditioner(fast=["default"])
def test_a_step_solves_for_the_trained_parameters_alone(preconditioner):
    optimizer = tight_optimizer(
        forward_fn, loss_fn, preconditioner=preconditioner, weight_decay=0.5
    )

    @jax.jit
    def step(params, context):
        return optimizer.update(None, optimizer.init(params), params, batch=BATCH, context=context)

    gradient, matrix = dense()
    expected = dense_step(gradient + 0.5 * flat(PARAMS), matrix + 0.5 * np.eye(len(matrix)))
    np.testing.assert_allclose(flat(step(PARAMS, CONTEXT)[0]), expected, rtol=0, atol=1e-9)
