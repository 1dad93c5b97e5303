"""A 4-2-4 linear autoencoder on two examples, whose numbers are known, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvature
import optimizers
from tests.oracles import assert_close, flat, shaped_as

PARAMS = {
    "Dense_0": {"bias": np.zeros(2), "kernel": np.array([[-1.0, 2], [2, 0], [-1, 3], [-2, 2]])},
    "Dense_1": {"bias": np.zeros(4), "kernel": np.array([[4.0, 2, -2, 4], [-3, 1, 2, -4]])},
}
BATCH = np.array([[1.0, 0, 1, 1], [1, 0, 0, 1]])
ITERATES = np.array([
    [5, 2, 1, -4, -6, 4, 6, -7, 0, 5, -7, 2, 1, -2, 4, -6, -8, 7, 2, 9, -1, 5],
    [3, -1, -5, 2, -4, 8, -2, 0, 2, -4, 6, -2, -4, 2, 3, 2, -2, -4, -5, 2, 2, -4],
]) / 10  # fmt: skip


def forward_fn(params, batch):
    code = batch @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]
    return code @ params["Dense_1"]["kernel"] + params["Dense_1"]["bias"]


def loss_fn(logits, batch):
    return optax.sigmoid_binary_cross_entropy(logits, batch).sum(-1).mean()


@jax.jit
def loss(params):
    return loss_fn(forward_fn(params, BATCH), BATCH)


def gradient_and_damped_matrix():
    """Return g and G + I in float64. The logits are quadratic, so central differences are exact."""

    def logits(point):
        return forward_fn(shaped_as(PARAMS, point), BATCH).ravel()

    point = flat(PARAMS)
    jacobian = np.array([(logits(point + e) - logits(point - e)) / 2 for e in np.eye(22)]).T
    p = 1 / (1 + np.exp(-logits(point)))
    matrix = jacobian.T * (p * (1 - p)) @ jacobian / 2
    return jacobian.T @ (p - BATCH.ravel()) / 2, matrix + np.eye(22)


def test_gvp_on_ones_equals_the_damped_dense_product():
    product = jax.jit(
        lambda p: curvature.gvp(forward_fn, loss_fn, p, jnp.ones(22), batch=BATCH, damping=1.0)
    )
    assert float(loss(PARAMS)) == pytest.approx(73.720095, rel=1e-6)
    assert_close(product(PARAMS), gradient_and_damped_matrix()[1].sum(1), 1e-6)


def test_the_martens_step_under_pmap_is_the_damped_newton_step_and_raises_the_damping():
    optimizer = optax.inject_hyperparams(
        optimizers.martens_hessian_free, static_args=("forward_fn", "loss_fn")
    )(
        forward_fn,
        loss_fn,
        learning_rate=0.0,
        init_damping=1.0,
        line_search=None,
        preconditioner=None,
        axis_name="batch",
    )
    state = jax.jit(optimizer.init)(PARAMS)
    state.hyperparams["learning_rate"] = 1.0

    def step(params, state, batch):
        return optimizer.update(jax.grad(loss)(params), state, params, batch=batch)

    on_one_device = jax.tree.map(lambda leaf: np.asarray(leaf)[None], (PARAMS, state, BATCH))
    updates, state = jax.pmap(step, axis_name="batch")(*on_one_device)
    gradient, matrix = gradient_and_damped_matrix()
    np.testing.assert_allclose(flat(updates), -np.linalg.solve(matrix, gradient), rtol=0, atol=1e-4)
    assert np.linalg.norm(flat(updates)) == pytest.approx(23.19275, abs=1e-4)
    assert flat(state.inner_state.damping) == 1.5
    after = loss(shaped_as(PARAMS, flat(PARAMS) + flat(updates)))
    assert float(after) == pytest.approx(186.73511, rel=1e-5)


def test_the_defaults_never_raise_the_loss_and_bring_it_below_a_hundredth():
    optimizer = optimizers.hessian_free(forward_fn, loss_fn)

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, batch=BATCH)
        params = optax.apply_updates(params, updates)
        return (params, state), loss(params)

    _, losses = jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), length=100))(PARAMS)
    losses = np.append(73.720095, losses)
    assert np.all(losses[1:] <= losses[:-1] * (1 + 2e-6))
    assert losses[-1] < 0.01


@pytest.mark.parametrize("form", ["flat", "pytree"])
def test_backtracking_returns_the_first_iterate(form):
    iterates = ITERATES
    if form == "pytree":
        iterates = jax.tree.map(lambda *x: np.stack(x), *(shaped_as(PARAMS, x) for x in ITERATES))
    step, value = jax.jit(lambda x: optimizers.cg_backtracking(x, loss, PARAMS))(iterates)
    assert jax.tree.structure(step) == jax.tree.structure(iterates)
    assert_close(step, ITERATES[0], 1e-7)
    assert float(value) == pytest.approx(73.308398, rel=1e-6)
    second = loss(shaped_as(PARAMS, flat(PARAMS) + ITERATES[1]))
    assert float(second) == pytest.approx(76.045321, rel=1e-6)
