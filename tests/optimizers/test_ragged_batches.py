"""An epoch whose last batch is so short that `Automatic` solves it exactly."""

import jax
import jax.numpy as jnp
import numpy as np

import optimizers
from curvature.preconditioners import Automatic
from optimizers import _averaging as averaging
from tests.oracles import normal


def test_the_averaged_gradient_outlasts_a_short_batch_that_is_solved_exactly():
    optimizer = optimizers.hessian_free(
        lambda params, batch: batch["x"] @ params,
        lambda outputs, batch: jnp.mean((outputs - batch["y"]) ** 2),
        # An exact solve on 4 examples fits, and one on 32 does not.
        preconditioner=Automatic(memory_budget=8192),
    )

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(None, state, params, batch=batch)
        return params + updates, state

    def noise(seed, size):
        return {"x": np.float32(normal(seed, size, 40)), "y": np.float32(normal(seed + 99, size))}

    params = jnp.zeros(40, jnp.float32)
    state = optimizer.init(params)
    for seed in range(40):
        params, state = step(params, state, noise(seed, 32))
    assert state.info.cg_iterations == 1 and averaging.is_on(state.last_step.noisy_steps)

    moved, after = step(params, state, noise(40, 4))
    assert after.info.cg_iterations > 1 and np.any(moved != params)
    assert averaging.is_on(after.last_step.noisy_steps) and np.any(state.last_step.memory)
    np.testing.assert_array_equal(after.last_step.memory, state.last_step.memory)
