"""Exact steps on a stream remember earlier batches, against least squares on all the data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimizers
from tests.oracles import normal

STEPS, EXAMPLES, SIZE = 600, 32, 8
OPTIMIZER = optimizers.hessian_free(
    lambda weights, batch: batch[0] @ weights,
    lambda outputs, batch: jnp.mean((outputs - batch[1]) ** 2),
)


@jax.jit
def train(inputs, targets):
    def step(carry, batch):
        updates, state = OPTIMIZER.update(None, carry[1], carry[0], batch=batch)
        return (optax.apply_updates(carry[0], updates), state), None

    start = jnp.zeros(SIZE)
    return jax.lax.scan(step, (start, OPTIMIZER.init(start)), (inputs, targets))[0]


@pytest.fixture
def stream(float64):
    inputs, truth = np.array(normal(0, STEPS, EXAMPLES, SIZE)), np.array(normal(1, SIZE))
    return inputs, inputs @ truth + np.array(normal(2, STEPS, EXAMPLES)), truth


def error_of_least_squares(batches):
    """The expected squared error, with inputs and noise of unit variance."""
    return SIZE / (batches * EXAMPLES)


def test_a_constant_rate_ends_as_near_as_a_fit_to_many_batches(stream):
    inputs, targets, truth = stream
    weights, _ = train(inputs, targets)
    assert np.sum((weights - truth) ** 2) < error_of_least_squares(STEPS // 10)


def test_earlier_batches_are_forgotten_when_the_truth_changes(stream):
    inputs, targets, truth = stream
    targets[-100:] -= 2 * inputs[-100:] @ truth
    weights, _ = train(inputs, targets)
    assert np.sum((weights + truth) ** 2) < error_of_least_squares(5)


@pytest.mark.parametrize("factor", [np.nan, 1e8])
def test_a_corrupt_batch_is_forgotten(stream, factor):
    inputs, targets, truth = stream
    inputs[-100] *= factor
    weights, state = train(inputs, targets)
    assert np.sum((weights - truth) ** 2) < error_of_least_squares(5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_optax_finds_the_leaves_that_are_shaped_like_the_parameters(float64):
    state = OPTIMIZER.init(jnp.zeros(SIZE))
    mapped = optax.tree_map_params(OPTIMIZER, jnp.ones_like, state)
    assert (mapped.last_step.memory == 1).all()
    assert not mapped.last_step.past.root.any()


@pytest.mark.parametrize(("left", "grows"), [(1e-6, True), (1e-2, False)])
def test_the_span_leaves_one_only_after_a_step_that_overfitted_badly(float64, left, grows):
    """The step helps the second batch as promised, so only its own objective tells against it."""
    inputs = np.array(normal(0, 2, EXAMPLES, SIZE))
    batches = [(x, x @ np.ones(SIZE)) for x in inputs]
    update, start = jax.jit(OPTIMIZER.update), jnp.zeros(SIZE)
    step, state = update(None, OPTIMIZER.init(start), start, batch=batches[0])
    now = np.mean((batches[1][0] @ step - batches[1][1]) ** 2)
    regime = state.last_step.regime._replace(objective=left * now)
    last = state.last_step._replace(regime=regime, predicted_decrease=jnp.array(1e-3))
    _, state = update(None, state._replace(last_step=last), step, batch=batches[1])
    assert (state.last_step.past.span > 1) == grows
