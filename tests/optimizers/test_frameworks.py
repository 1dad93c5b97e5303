"""Where a framework's habits meet the optimizer's. The models are those of the examples."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optimizers
from examples import with_equinox, with_nnx
from tests.families import classifier
from tests.oracles import flat
from tests.training import dense_model, dense_step, each_preconditioner, tight_optimizer

pytestmark = pytest.mark.usefixtures("float64")

rng = np.random.default_rng(0)
BATCH = {"images": rng.normal(size=(12, 64)), "labels": rng.integers(10, size=12)}


def in_float64(tree):
    def widen(leaf):
        return jax.device_put(np.asarray(leaf, float)) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(widen, tree)


def nnx_model():
    return in_float64(with_nnx.Classifier(3, nnx.Rngs(0)))


@nnx.jit
def nnx_step_without_grads(model, optimizer):
    graphdef, _, rest = nnx.split(model, optimizer.wrt, ...)
    updates = optimizer.update(model, None, batch=BATCH, context=(graphdef, rest))
    model(BATCH["images"])
    return updates


@each_preconditioner(fast=[])
def test_nnx_takes_the_same_steps_with_a_gradient_and_with_none(preconditioner):
    tx = optimizers.hessian_free(
        with_nnx.forward_fn,
        with_nnx.loss_fn,
        learning_rate=optax.linear_schedule(0.0, 1.0, 2),
        preconditioner=preconditioner,
        # With little damping, many CG iterations would magnify the rounding of the two gradients.
        init_damping=3.0,
    )
    explicit, implicit = nnx_model(), nnx_model()
    explicit_optimizer = nnx.Optimizer(explicit, tx, wrt=nnx.Param)
    implicit_optimizer = nnx.Optimizer(implicit, tx, wrt=nnx.Param)
    start = flat(nnx.state(explicit, nnx.Param))
    for _ in range(3):
        loss = with_nnx.train_step(explicit, explicit_optimizer, BATCH)
        nnx_step_without_grads(implicit, implicit_optimizer)
        # Another dropout mask would give another loss.
        np.testing.assert_allclose(explicit_optimizer.opt_state.info.loss[...], loss, rtol=1e-12)

    end = flat(nnx.state(explicit, nnx.Param))
    assert np.abs(end - start).max() > 1e-3
    np.testing.assert_allclose(flat(nnx.state(implicit, nnx.Param)), end, rtol=0, atol=1e-8)
    assert explicit.dropout.rngs.count[...] == implicit.dropout.rngs.count[...] == 3


def test_nnx_solves_for_the_parameters_in_wrt_alone():
    model, trained = nnx_model(), nnx.All(nnx.Param, nnx.PathContains("head"))
    graphdef, params, rest = nnx.as_pure(nnx.split(model, trained, ...))
    gradient, matrix = dense_model(
        lambda params: with_nnx.forward_fn(params, BATCH, (graphdef, rest)),
        lambda logits: with_nnx.loss_fn(logits, BATCH),
        params,
    )
    frozen = flat(nnx.state(model.hidden))
    tx = tight_optimizer(with_nnx.forward_fn, with_nnx.loss_fn, preconditioner=None)
    nnx_step_without_grads(model, nnx.Optimizer(model, tx, wrt=trained))
    step = flat(nnx.state(model.head)) - flat(params)
    np.testing.assert_allclose(step, dense_step(gradient, matrix), rtol=0, atol=1e-9)
    np.testing.assert_array_equal(flat(nnx.state(model.hidden)), frozen)


def test_an_equinox_module_serves_as_parameters_and_as_decay_mask():
    model, stats = eqx.nn.make_with_state(with_equinox.classifier)(3, jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    context = rest, stats, jax.random.key(1)
    mask = jax.tree.map(lambda leaf: leaf.ndim == 2, params)
    optimizer = tight_optimizer(
        with_equinox.forward_fn,
        with_equinox.loss_fn,
        preconditioner=None,
        weight_decay=0.5,
        weight_decay_mask=mask,
    )

    @jax.jit
    def step(params):
        return optimizer.update(None, optimizer.init(params), params, batch=BATCH, context=context)

    updates, _ = step(params)
    # A layer uses up the `State` that it gets, so this fails if the optimizer handed ours on.
    gradient, matrix = dense_model(
        lambda params: with_equinox.forward_fn(params, BATCH, context),
        lambda logits: with_equinox.loss_fn(logits, BATCH),
        params,
    )
    decay = flat(jax.tree.map(lambda leaf: np.full(leaf.shape, 0.5 * (leaf.ndim == 2)), params))
    expected = dense_step(gradient + decay * flat(params), matrix + np.diag(decay))
    np.testing.assert_allclose(flat(updates), expected, rtol=0, atol=1e-9)


def test_linen_apply_gradients_is_told_to_pass_the_batch():
    forward_fn, loss_fn, params, _ = classifier()
    tx = optimizers.hessian_free(forward_fn, loss_fn)

    def step(params):
        state = TrainState.create(apply_fn=None, params=params, tx=tx)
        return state.apply_gradients(grads=params)

    with pytest.raises(TypeError, match="batch="):
        jax.eval_shape(step, params)
