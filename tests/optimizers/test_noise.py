"""The defaults on changing batches and small rates, against least squares in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvature
import optimizers
from curvature.preconditioners import Automatic, Kronecker

RNG = np.random.default_rng(0)
INPUTS = (RNG.normal(size=(4000, 12)) * np.geomspace(1, 0.03, 12)).astype(np.float32)
TARGETS = (INPUTS @ RNG.normal(size=(12, 2)) + 0.3 * RNG.normal(size=(4000, 2))).astype(np.float32)
BEST = np.linalg.lstsq(INPUTS, TARGETS)[0]
START = np.zeros((12, 2), np.float32)


def forward_fn(params, batch):
    return batch["x"] @ params


def loss_fn(outputs, batch):
    return jnp.mean((outputs - batch["y"]) ** 2)


def excess_loss(params):
    return np.mean((INPUTS @ params - TARGETS) ** 2) / np.mean((INPUTS @ BEST - TARGETS) ** 2) - 1


def scan_steps(optimizer, params, batches):
    def step(carry, batch):
        updates, state = optimizer.update(None, carry[1], carry[0], batch=batch)
        return (optax.apply_updates(carry[0], updates), state), state.damping

    (params, _), dampings = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    return params, dampings


def train(optimizer, params, batches):
    return jax.device_get(scan_steps(optimizer, params, batches))


@pytest.mark.parametrize(
    ("preconditioner", "bound"),
    [(Automatic(), 0.1), (Kronecker(), 0.4)],
    ids=["exact", "kronecker"],
)
@pytest.mark.rotating
def test_a_constant_rate_does_not_stall_on_the_noise_of_small_batches(preconditioner, bound):
    # The exact fit to one batch of 32 has an excess loss of 12 / (32 − 12 − 1) = 0.63 on average.
    rows = np.random.default_rng(1).integers(len(INPUTS), size=(1000, 32))
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=preconditioner)
    params, _ = train(optimizer, START, {"x": INPUTS[rows], "y": TARGETS[rows]})
    assert excess_loss(params) < bound


def test_at_a_rate_of_zero_a_step_that_overshoots_still_raises_the_damping():
    optimizer = optimizers.hessian_free(
        lambda params, batch: jnp.arctan(params),
        lambda outputs, batch: outputs**2,
        learning_rate=0.0,
        init_damping=1e-9,
    )
    _, dampings = train(optimizer, jnp.float32(2), np.zeros((3, 1)))
    assert dampings.min() > 1e-9


def test_a_summed_loss_takes_its_curvature_batch_as_a_sample_of_the_batch():
    optimizer = optimizers.hessian_free(
        forward_fn,
        lambda outputs, batch: jnp.sum((outputs - batch["y"]) ** 2),
        reduction="sum",
        init_damping=0.0,
        line_search=None,
    )
    batch, sample = {"x": INPUTS, "y": TARGETS}, {"x": INPUTS[:500], "y": TARGETS[:500]}
    updates, _ = jax.jit(optimizer.update)(
        None, optimizer.init(START), START, batch=batch, curvature_batch=sample
    )
    expected = np.linalg.solve(8 * sample["x"].T @ sample["x"], INPUTS.T @ TARGETS)
    np.testing.assert_allclose(updates, expected, atol=1e-4)


def test_a_constant_in_the_loss_changes_no_step_on_a_stream(float64):
    rows = np.random.default_rng(1).integers(len(INPUTS), size=(100, 32))
    batches = {"x": INPUTS[rows].astype(float), "y": TARGETS[rows].astype(float)}

    @jax.jit
    def fit(offset):
        optimizer = optimizers.hessian_free(
            forward_fn, lambda *args: loss_fn(*args) + offset, preconditioner=Kronecker()
        )
        return scan_steps(optimizer, START.astype(float), batches)[0]

    np.testing.assert_allclose(fit(10.0), fit(0.0), atol=1e-6)


def test_steps_on_a_stream_keep_going_on_gradients_that_were_clipped():
    rows = np.random.default_rng(1).integers(len(INPUTS), size=(600, 32))
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=Kronecker())

    def step(carry, batch):
        params, state = carry
        grads = jax.grad(lambda p: loss_fn(forward_fn(p, batch), batch))(params) / 3
        updates, state = optimizer.update(grads, state, params, batch=batch)
        return (params + updates, state), state.info.step_norm

    batches = {"x": INPUTS[rows], "y": TARGETS[rows]}
    (params, _), lengths = jax.lax.scan(step, (START, optimizer.init(START)), batches)
    assert excess_loss(np.asarray(params)) < 0.4
    assert lengths[-100:].mean() > lengths[50:150].mean() / 10


def test_a_damping_rule_that_returns_nan_doubles_the_damping():
    optimizer = optimizers.hessian_free(
        forward_fn, loss_fn, init_damping=1.0, damping_rule=lambda damping, ratio: jnp.nan
    )
    _, dampings = train(optimizer, START, {"x": INPUTS[None, :32], "y": TARGETS[None, :32]})
    assert dampings[0] == 2


def test_with_kronecker_the_first_damping_is_a_tenth_of_the_mean_eigenvalue():
    # J is diagonal, so a single sample gives G's diagonal exactly.
    slopes = np.geomspace(0.1, 10, 20, dtype=np.float32)
    optimizer = optimizers.hessian_free(
        lambda params, batch: params * batch,
        lambda outputs, batch: jnp.sum((outputs - 1) ** 2) / 2,
        preconditioner=Kronecker(),
        damping_rule=None,
    )
    _, dampings = train(optimizer, np.zeros(20, np.float32), slopes[None])
    np.testing.assert_allclose(dampings[0], np.mean(slopes**2) / 10, rtol=1e-5)


def test_a_fixed_momentum_takes_the_steps_of_the_heavy_ball(float64):
    def build(iterations):
        return optimizers.hessian_free(
            lambda params, batch: params,
            lambda outputs, batch: jnp.sum((outputs - batch) ** 2) / 2,
            preconditioner=None,
            stopping_rule=curvature.Residual(max_iterations=iterations),
            step_rule=optimizers.Subspace(momentum=0.9),
            init_damping=0.0,
            damping_rule=None,
        )

    params, last, targets = np.zeros(2), 0, TARGETS[:3].astype(float) + 10
    state, update = build(1).init(params), jax.jit(build(1).update)
    for target in targets:
        found, state = update(None, state, params, batch=target)
        last = 0.9 * last + 0.15 * (target - params)
        np.testing.assert_allclose(found, last, rtol=1e-9)
        params = params + last
    with pytest.raises(ValueError, match="momentum needs a budget of one CG iteration"):
        build(2).update(None, state, params, batch=targets[0])
