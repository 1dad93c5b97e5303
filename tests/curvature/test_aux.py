"""Losses that return more than the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from tests.oracles import assert_close, normal

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]
X, PARAMS, MASK = normal(0, 4, 2), normal(1, 2), np.array([1.0, 1.0, 0.0, 1.0])
BATCH = {"x": X, "mask": MASK}


def linear(params, batch, context=None):
    return batch["x"] @ params


@pytest.mark.parametrize("is_weighted", [False, True])
def test_with_has_aux_every_matrix_is_that_of_the_loss_alone(is_weighted):
    def loss_fn(outputs, batch, context):
        total = context * jnp.sum(batch["mask"] * outputs**2) / 2
        return (total, batch["mask"].sum()) if is_weighted else total / 4, {"seen": outputs > 0}

    def whole(params, batch, context):
        return loss_fn(linear(params, batch), batch, context)

    @jax.jit
    def products(params):
        options = dict(has_aux=True, batch=BATCH, context=5.0)
        return (
            curvature.gvp(linear, loss_fn, params, params, **options),
            curvature.hvp(whole, params, params, **options),
            curvature.output_hessian(linear, loss_fn, params, **options) @ jnp.ones(4),
            curvature.empirical_fisher(linear, loss_fn, params, **options) @ params,
        )

    diagonal, outputs = 5 * MASK / (3 if is_weighted else 4), X @ PARAMS
    product = X.T @ (diagonal * outputs)
    assert_close(products(PARAMS), (product, product, diagonal, X.T @ (5 * diagonal * outputs**3)))


def trace(second, build=curvature.gauss_newton, **options):
    def forward_fn(params, batch):
        values = linear(params, batch)
        return {"values": values, "class": (values > 0).astype(int), "mask": 1 * batch["mask"]}

    @jax.jit
    def loss_fn(outputs, batch):
        return jnp.sum(outputs["values"] ** 2), second(outputs, batch)

    jax.eval_shape(lambda p: build(forward_fn, loss_fn, p, batch=BATCH, **options) @ p, PARAMS)


def of_whole_function(forward_fn, loss_fn, params, **options):
    return curvature.hessian(lambda p, b: loss_fn(forward_fn(p, b), b), params, **options)


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        (lambda outputs, batch: jnp.mean(outputs["values"] > 0), {}),
        (lambda outputs, batch: jnp.argmax(outputs["values"]), {"microbatch_size": 2}),
        (lambda outputs, batch: outputs["class"].mean(), {"build": curvature.empirical_fisher}),
        (lambda outputs, batch: jnp.abs(outputs["values"]).mean(), {"build": of_whole_function}),
    ],
)
def test_a_metric_in_the_place_of_the_weight_draws_a_warning(metric, options):
    with pytest.warns(UserWarning, match="has_aux=True"):
        trace(metric, **options)
    trace(metric, has_aux=True, **options)


@pytest.mark.parametrize("build", [curvature.gauss_newton, of_whole_function])
@pytest.mark.parametrize(
    "weight",
    [
        lambda outputs, batch: batch["mask"].sum(),
        lambda outputs, batch: jnp.ones_like(outputs["values"]).sum() * len(outputs["values"]),
        lambda outputs, batch: outputs["mask"].sum(),
    ],
)
def test_a_weight_from_a_mask_or_a_shape_draws_no_warning(weight, build):
    trace(weight, build)


def test_a_mismatch_between_has_aux_and_the_loss_names_has_aux():
    for aux in ({"accuracy": 1.0}, jnp.ones(4)):
        with pytest.raises((TypeError, ValueError), match="pass has_aux=True"):
            trace(lambda outputs, batch, aux=aux: aux)
    with pytest.raises(TypeError, match="leave has_aux out"):
        jax.eval_shape(lambda p: curvature.hvp(jnp.sum, p, p, has_aux=True), PARAMS)
