"""Starts, scales and tails that nobody tuned for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimizers
from benchmarks.population import training
from tests.oracles import normal


def trained(loss, params, steps, at_rate=optimizers.kronecker_descent, rate=1.0, sees_params=True):
    """Return the parameters after a run whose second half decays. `loss` also takes a key."""
    optimizer = at_rate(optax.linear_schedule(rate, 0, steps // 2, steps // 2))

    def step(carry, key):
        params, state = carry
        grads = jax.grad(loss)(params, key)
        updates, state = optimizer.update(grads, state, params if sees_params else None)
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(jax.random.key(0), steps)
    return jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), keys)[0][0])(params)


def test_the_logits_of_rare_events_end_at_their_frequency():
    def loss(logits, key):
        events = jax.random.bernoulli(key, 0.003, (8, 30))
        return optax.sigmoid_binary_cross_entropy(logits, events).mean()

    found = jax.nn.sigmoid(trained(loss, jnp.zeros(30), 5000))
    assert 0.002 < np.median(found) < 0.0045


def test_in_a_long_run_the_steps_of_a_layer_that_still_drifts_stop_falling():
    optimizer, params = optimizers.kronecker_descent(), np.float32(normal(0, 16, 16))

    def step(state, key):
        gradient = 0.1 * params + jax.random.normal(key, params.shape)
        updates, state = optimizer.update(gradient, state, params)
        return state, jnp.linalg.norm(updates)

    keys = jax.random.split(jax.random.key(0), 8000)
    sizes = np.array(jax.lax.scan(step, optimizer.init(params), keys)[1])
    early, middle, late = (sizes[at - 50 : at].mean() for at in (500, 2000, 8000))
    # As 1/√t, four times the age halves a step.
    np.testing.assert_allclose([middle / early, late / middle], [1 / 2, 1], rtol=0.1)


def test_a_long_tailed_softmax_ends_as_near_the_truth_as_with_adam():
    truth = jax.nn.log_softmax(normal(0, 8, 100) - 1.5 * np.log(np.arange(1, 101)))
    start = np.float32(normal(1, 8, 8)), np.float32(normal(2, 8, 100) / 3)

    def loss(params, key):
        labels = jax.random.categorical(key, truth, shape=(4, 8))
        return -jax.nn.log_softmax(params[0] @ params[1])[np.arange(8), labels].mean()

    ours, adam = (
        optax.kl_divergence(jax.nn.log_softmax(rows @ head), jnp.exp(truth)).mean()
        for rows, head in (trained(loss, start, 1000), trained(loss, start, 1000, optax.adam, 1e-2))
    )
    assert ours < 1.25 * adam


@pytest.mark.parametrize("sees_params", [True, False])
@pytest.mark.rotating
def test_a_regression_is_solved_from_any_start_and_at_any_scale(sees_params):
    truth = np.float32(normal(0, 8, 4))

    def error(start, inputs, targets):
        def loss(params, key):
            x = jax.random.normal(key, (32, 8))
            return jnp.mean((inputs * x @ params[0] + params[1] - targets * (x @ truth + 2)) ** 2)

        params = start * np.float32(normal(1, 8, 4)), jnp.zeros(())
        found = trained(loss, params, 2000, sees_params=sees_params)
        return loss(found, jax.random.key(1)) / targets**2

    cases = [(0, 1, 1), (1e-6, 1, 1), (1e-3, 1, 1e3), (100, 1, 1), (1, 255, 1), (1, 0.01, 1)]
    np.testing.assert_array_less(jax.vmap(error)(*np.float32(cases).T), 1e-3)


@pytest.mark.parametrize("name", ["kronecker_descent", "hessian_free"])
def test_a_classifier_that_has_become_sure_of_its_batches_keeps_a_finite_state(name):
    """Its gradients fall through the denormals to zero."""
    labels = np.arange(64) % 4
    batches = np.float32(30 * np.eye(4, 200)[labels] + normal(0, 50, 64, 200))

    def loss_fn(logits, _):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer = optimizers.kronecker_descent()
    if name == "hessian_free":
        optimizer = optimizers.hessian_free(lambda w, x: x @ w, loss_fn)

    def step(carry, x):
        w, state = carry
        loss, grads = jax.value_and_grad(lambda w: loss_fn(x @ w, x))(w)
        updates, state = optimizer.update(grads, state, w, batch=x)
        return (w + updates, state), loss

    start = np.zeros((200, 4), np.float32)
    end, losses = jax.lax.scan(step, (start, optimizer.init(start)), np.tile(batches, (10, 1, 1)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(end)) and losses[-1] < 1e-4


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(name, marks=() if name in ("linear", "relu", "lora") else pytest.mark.slow)
        for name in training.MODELS
    ],
)
@pytest.mark.rotating
def test_no_run_of_a_sample_of_the_population_is_lost(model):
    draws = [
        d for d in map(training.draw, range(1, 200, 2)) if d.model == model and d.steps <= 1000
    ]
    assert len(draws) > 4
    for draw in draws:
        problem = training.problem(draw)
        assert training.ours(draw, problem) < training.ours(draw, problem._replace(steps=0)), draw
