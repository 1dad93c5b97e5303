"""A caller's mistake raises while tracing, and names the argument or leaf, and the remedy."""

import jax
import numpy as np
import optax
import pytest

import curvature
import optimizers
from curvature import likelihoods, preconditioners
from tests import tiny_models

MODEL = tiny_models.line_fit()
PARAMS = MODEL.params


def hvp(model, v, damping):
    return curvature.hvp(model.loss, model.params, v, batch=model.batch, damping=damping)


def gvp(model, v, damping):
    return curvature.gvp(*model[:3], v, batch=model.batch, damping=damping)


def fvp(model, v, damping):
    forward_fn, _, params, batch, _ = model
    return curvature.fvp(
        forward_fn, likelihoods.Gaussian(), params, v, batch=batch, damping=damping
    )


def step(model, v, damping, named_optimizer=optimizers.hessian_free):
    optimizer = named_optimizer(model.forward_fn, model.loss_fn, init_damping=damping)
    return optimizer.update(v, optimizer.init(model.params), model.params, batch=model.batch)


def martens_step(model, v, damping):
    return step(model, v, damping, optimizers.martens_hessian_free)


ENTRY_POINTS = [hvp, gvp, fvp, step, martens_step]
at_each_entry_point = pytest.mark.parametrize("call", ENTRY_POINTS)


def assert_refused(call, *words):
    with pytest.raises((TypeError, ValueError)) as caught:
        jax.eval_shape(call)
    assert all(word in str(caught.value) for word in words), caught.value


@at_each_entry_point
@pytest.mark.parametrize("leaf", [3, np.arange(2), np.array(True)], ids=["int", "array", "bool"])
def test_an_integer_leaf_in_params_is_named(call, leaf):
    model = MODEL._replace(params=PARAMS | {"steps": leaf})
    assert_refused(lambda: call(model, model.params, 1.0), "params['steps']", "context")


@at_each_entry_point
def test_a_vector_of_another_structure_is_refused(call):
    name = "grads" if call in (step, martens_step) else "v"
    assert_refused(lambda: call(MODEL, {"w": PARAMS["w"]}, 1.0), f"{name} has", "same structure")


@at_each_entry_point
def test_a_leaf_that_would_broadcast_is_named(call):
    v = PARAMS | {"w": np.ones(1)}
    assert_refused(lambda: call(MODEL, v, 1.0), "['w'] has shape (1,)", "same shapes")


@pytest.mark.parametrize("call", [hvp, gvp, fvp])
def test_a_flat_vector_of_another_length_is_refused(call):
    assert_refused(lambda: call(MODEL, np.ones(4), 1.0), "v has 4", "ravel_pytree")


@pytest.mark.parametrize("call", [hvp, gvp, step, martens_step])
def test_a_loss_that_is_not_a_scalar_is_refused(call):
    model = MODEL._replace(loss_fn=lambda outputs, batch: (outputs - batch["y"]) ** 2)
    assert_refused(lambda: call(model, PARAMS, 1.0), "shape (8,), not a scalar", "Average")


@pytest.mark.parametrize("call", [gvp, step])
def test_a_loss_that_returns_metrics_too_is_refused(call):
    model = MODEL._replace(loss_fn=lambda outputs, batch: (outputs.sum(), {"top": outputs.max()}))
    assert_refused(lambda: call(model, PARAMS, 1.0), "dict, not a scalar", "(total, weight)")


@at_each_entry_point
@pytest.mark.parametrize("damping", [-1.0, np.float32(-1e-9), np.nan, np.inf])
def test_negative_or_non_finite_damping_is_refused(call, damping):
    assert_refused(lambda: call(MODEL, PARAMS, damping), "damping is", "non-negative")


@at_each_entry_point
def test_an_empty_batch_is_refused(call):
    model = MODEL._replace(batch=jax.tree.map(lambda leaf: leaf[:0], MODEL.batch))
    assert_refused(lambda: call(model, PARAMS, 1.0), "batch is empty", "Skip")


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, optax.chain], ids=["bare", "chain"])
def test_update_without_params_is_refused(wrap):
    optimizer = wrap(optimizers.hessian_free(*MODEL[:2]))
    assert_refused(
        lambda: optimizer.update(PARAMS, optimizer.init(PARAMS), batch=MODEL.batch),
        "needs params",
        "update(grads, state, params",
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(learning_rate=-0.1), ["learning_rate", "non-negative"]),
        (dict(weight_decay=-0.1), ["weight_decay", "non-negative"]),
        (dict(weight_decay_mask={"w": True}), ["weight_decay_mask", "structure of params"]),
        (dict(weight_decay_mask={"b": True, "w": np.ones(2, bool)}), ["one boolean for each"]),
        (dict(reduction="average"), ["reduction", '"mean" or "sum"']),
        (dict(microbatch_size=0), ["microbatch_size", "1 or more"]),
        (dict(microbatch_size="4"), ["microbatch_size", "integer"]),
        (dict(axis_name="devices"), ["axis_name", "pmap"]),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_option_of_the_optimizer_is_named(options, words):
    def call():
        optimizer = optimizers.hessian_free(*MODEL[:2], **options)
        return optimizer.update(None, optimizer.init(PARAMS), PARAMS, batch=MODEL.batch)

    assert_refused(call, *words)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(operator=np.eye(3)), ["operator", "lambda v: matrix @ v"]),
        (dict(operator=lambda v: v[:2]), ["operator(v) has shape (2,)", "same shapes as b"]),
        (dict(b={}), ["b has no leaves", "Pass"]),
        (dict(x0=np.ones(1)), ["x0 has shape (1,)", "same shapes as b"]),
        (dict(preconditioner=preconditioners.Diagonal()), ["preconditioner.inverse("]),
        (dict(rtol=-1.0), ["rtol", "non-negative"]),
        (dict(max_iterations=2.5), ["max_iterations", "integer"]),
        (dict(max_iterations=None), ["max_iterations", "integer"]),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_of_cg_is_named(options, words):
    arguments = dict(operator=lambda v: v, b=np.ones(3)) | options
    assert_refused(lambda: curvature.conjugate_gradient(**arguments), *words)


def test_a_decay_beyond_one_is_refused():
    assert_refused(lambda: preconditioners.Diagonal(decay=1.5), "decay", "between 0 and 1")


def test_backtracking_refuses_iterates_that_are_not_stacked():
    assert_refused(
        lambda: optimizers.cg_backtracking(PARAMS, lambda p: p["b"], PARAMS), "iterates", "stacked"
    )


def test_minimize_refuses_an_optimizer_that_is_not_hessian_free():
    assert_refused(
        lambda: optimizers.minimize(optax.adam(0.1), PARAMS), "optimizer", "hessian_free"
    )
