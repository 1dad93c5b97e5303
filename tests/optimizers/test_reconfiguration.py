"""Stochastic reconfiguration: `grads` is the energy's gradient, and the model gives the metric."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimizers
from tests.oracles import normal

STATES = np.arange(2**8)
SPINS = 1.0 - 2 * (STATES[:, None] >> np.arange(8) & 1)
FLIPS = np.eye(2**8)[STATES[:, None] ^ 2 ** np.arange(8)].sum(axis=1)
ISING = -np.diag((SPINS * np.roll(SPINS, 1, axis=1)).sum(axis=1)) - FLIPS


def log_psi(params):
    return jnp.log(jnp.cosh(SPINS @ params["w"] + params["b"])).sum(axis=1) + SPINS @ params["a"]


def energy(params):
    psi = jnp.sqrt(jax.nn.softmax(2 * log_psi(params)))
    return psi @ ISING @ psi


def centered(params):
    logs = log_psi(params)
    probabilities = jax.lax.stop_gradient(jax.nn.softmax(2 * logs))
    return jnp.sqrt(probabilities) * (logs - probabilities @ logs)


def metric(outputs):
    return jnp.sum((outputs - jax.lax.stop_gradient(outputs)) ** 2) / 2


@pytest.mark.slow
def test_the_default_damping_finds_the_ground_state_with_a_loss_that_stays_at_zero(float64):
    optimizer = optimizers.hessian_free(centered, metric, learning_rate=0.025, line_search=None)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(energy)(params), state, params)
        return optax.apply_updates(params, updates), state

    params = {"w": 0.05 * normal(0, 8, 8), "b": 0.01 * normal(1, 8), "a": 0.01 * normal(2, 8)}
    state = optimizer.init(params)
    for _ in range(300):
        params, state = step(params, state)
    assert abs(energy(params) / np.linalg.eigvalsh(ISING)[0] - 1) < 3e-5
    assert 1e-6 < state.damping < 0.1
