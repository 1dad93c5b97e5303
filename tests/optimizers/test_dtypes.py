import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvature
import optimizers
from curvature.preconditioners import Kronecker
from tests.families import classifier, rnn
from tests.training import each_preconditioner, slow_except, trainer


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)


def run_checking_types(optimizer, params, batch, steps):
    """Train in a Python loop, as users do. Return the losses and the last state."""
    traces = []

    @jax.jit
    def step(params, state, batch):
        traces.append(None)
        updates, state = optimizer.update(None, state, params, batch=batch)
        assert types(updates) == types(params)
        return optax.apply_updates(params, updates), state

    first = state = jax.jit(optimizer.init)(params)
    losses = []
    for _ in range(steps):
        params, state = step(params, state, batch)
        losses.append(float(state.info.loss))
    assert types(state) == types(first)
    assert len(traces) == 1
    return losses, state


def float_dtypes(tree):
    leaves = jax.tree.leaves(tree)
    return {leaf.dtype.name for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)}


@each_preconditioner(fast=["kronecker"])
def test_bfloat16_trains_with_a_float32_state_and_one_compilation(preconditioner):
    forward_fn, loss_fn, params, batch = classifier(dtype="bfloat16")
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=preconditioner)
    losses, state = run_checking_types(optimizer, params, batch, steps=40)
    assert float_dtypes(state) == {"float32"}
    assert losses[-1] < losses[0] / 100


@each_preconditioner(fast=["default"])
def test_each_leaf_of_a_mixed_tree_keeps_its_dtype(preconditioner, float64):
    forward_fn, loss_fn, params, batch = classifier()
    dtypes = [("bfloat16", "float32"), ("float32", "float16"), ("float64", "float32")]
    params = [
        {"kernel": layer["kernel"].astype(kernel), "bias": layer["bias"].astype(bias)}
        for layer, (kernel, bias) in zip(jax.device_get(params), dtypes, strict=True)
    ]
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=preconditioner)
    losses, state = run_checking_types(optimizer, jax.device_put(params), batch, steps=40)
    assert float_dtypes(state) == {"float32", "float64"}
    assert losses[-1] < losses[0] / 100


@each_preconditioner(fast=["kronecker"])
def test_float32_stays_float32_where_float64_is_enabled(preconditioner, float64):
    forward_fn, loss_fn, params, batch = classifier()
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=preconditioner)
    result = jax.eval_shape(
        lambda: optimizer.update(None, optimizer.init(params), params, batch=batch)
    )
    assert float_dtypes(result) == {"float32"}


def test_bfloat16_micro_batches_are_summed_and_solved_in_float32():
    # A bfloat16 sum of ones stops growing at 256.
    params, batch = np.ones(2, jnp.bfloat16), np.tile(np.array([1, 2], jnp.bfloat16), (1000, 1))

    @jax.jit
    def multiply_and_solve(params):
        operator = curvature.gauss_newton(
            lambda params, batch: params * batch,
            lambda outputs, batch: jnp.sum(outputs**2) / 2,
            params,
            batch=batch,
            microbatch_size=1,
        )
        return operator @ params, curvature.conjugate_gradient(operator, params).solution

    product, solution = multiply_and_solve(params)
    assert (product.dtype, solution.dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_array_equal(np.asarray(product, float), [1000, 4000])
    np.testing.assert_allclose(solution, [1 / 1000, 1 / 4000], rtol=2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("storage", slow_except(["bfloat16", "float32"], fast=["bfloat16"]))
def test_training_resumes_after_a_stall_at_the_rounding_of_bfloat16(storage):
    rnn_fn, loss_fn, _, batch = rnn(dtype=storage)

    def forward_fn(params, batch):
        return rnn_fn(*optax.tree.cast((params, batch), jnp.bfloat16))

    def batches(step):
        return {**batch, "targets": jnp.where(step < 150, 1, -1) * batch["targets"]}

    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=Kronecker())
    train = trainer(optimizer, batches, steps=200)
    # Whether the damping is caught depends on how a few weights happen to round.
    for seed in range(8):
        losses = train(rnn(seed, storage).params).loss
        assert losses[149] < losses[0] / 100
        assert losses[-1] < losses[150] / 100
