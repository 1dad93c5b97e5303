"""Steps from a share of a very large batch, against NumPy's least squares."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
import optimizers
from curvature.preconditioners import Automatic
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

SIZE, POINTS = 150, 1200
X, TRUTH, NOISE = (
    np.asarray(normal(i, *s)) for i, s in enumerate([(POINTS, SIZE), (SIZE,), (POINTS,)])
)
# Room for a sketch of 128 rows, and so for shares of about 256 points.
SMALL = Automatic(memory_budget=2**19)


def squared_error(outputs, batch):
    return jnp.mean((outputs - batch["y"]) ** 2)


def stepper(forward_fn, loss_fn, **options):
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=SMALL, **options)

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(None, state, params, batch=batch)
        return params + updates, state

    return optimizer.init(np.zeros(SIZE)), step


@functools.cache
def linear_fit():
    return stepper(lambda params, batch: batch["x"] @ params, squared_error)


def fit(state, step, y, steps):
    """Check on the way that the whole batch's loss is reported, and never rises."""
    params, last = np.zeros(SIZE), np.inf
    for _ in range(steps):
        loss = np.mean((X @ np.asarray(params) - y) ** 2)
        params, state = step(params, state, {"x": X, "y": y})
        assert float(state.info.loss) == pytest.approx(loss, rel=1e-6, abs=1e-20)
        assert loss <= last * (1 + 1e-12) + 1e-25
        last = loss
    return params, state


def test_shares_alone_solve_a_consistent_system():
    state, step = linear_fit()
    _, first = fit(state, step, X @ TRUTH, 1)
    whole_gradient = 2 * X.T @ X @ TRUTH / POINTS
    assert 1.05 < first.info.gradient_norm / np.linalg.norm(whole_gradient) < 1.5
    params, state = fit(state, step, X @ TRUTH, 30)
    assert state.last_step.idle_shares < 12
    assert_close(params, TRUTH, 1e-5)


def test_the_whole_batch_takes_over_where_shares_would_fit_noise():
    state, step = linear_fit()
    y = X @ TRUTH + NOISE
    params, state = fit(state, step, y, 80)
    assert state.last_step.idle_shares == 12
    assert_close(params, np.linalg.lstsq(X, y)[0], 1e-6)


def test_one_bad_example_leaves_no_trace_although_most_shares_would_miss_it():
    state, step = linear_fit()
    params, before = fit(state, step, X @ TRUTH, 2)
    for spoiled in range(3):
        y = np.where(np.arange(POINTS) == spoiled, np.nan, X @ TRUTH)
        moved, after = step(params, before, {"x": X, "y": y})
        assert after.info.cg_status == curvature.Status.NON_FINITE
        kept = after._replace(count=before.count, info=before.info)
        jax.tree.map(np.testing.assert_array_equal, (moved, kept), (params, before))


@pytest.mark.slow
def test_a_loss_that_refuses_a_share_gets_the_whole_batch():
    y = X @ TRUTH + NOISE
    state, step = stepper(lambda p, batch: batch["x"] @ p, lambda z, _: jnp.mean((z - y) ** 2))
    params, _ = fit(state, step, y, 60)
    assert_close(params, np.linalg.lstsq(X, y)[0], 1e-6)


@pytest.mark.slow
def test_examples_that_depend_on_their_neighbours_still_reach_the_solution():
    def forward_fn(params, batch):
        return jnp.roll(batch["x"] @ params, 1)

    state, step = stepper(forward_fn, squared_error)
    params, batch = np.zeros(SIZE), {"x": X, "y": np.roll(X @ TRUTH, 1)}
    for _ in range(80):
        params, state = step(params, state, batch)
    assert_close(params, TRUTH, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["zero_rate", "infinite_slope"])
def test_steps_that_show_nothing_do_not_count_against_shares(cause):
    def forward_fn(params, batch):
        return batch["x"] @ (jnp.sqrt(params) if cause == "infinite_slope" else params)

    rate = 0.0 if cause == "zero_rate" else 1.0
    state, step = stepper(forward_fn, squared_error, learning_rate=rate, init_damping=3.0)
    params, state = fit(state, step, X @ TRUTH, 13)
    assert (state.damping, state.last_step.idle_shares, abs(params).max()) == (3, 0, 0)


@pytest.mark.slow
def test_a_loss_that_is_nan_on_every_share_is_fitted_on_the_whole_batch():
    def by_position(outputs, batch):
        squares = (outputs - batch["y"]) ** 2
        return (jnp.mean(squares[: POINTS // 2]) + jnp.mean(squares[POINTS // 2 :])) / 2

    state, step = stepper(lambda params, batch: batch["x"] @ params, by_position)
    params, _ = fit(state, step, X @ TRUTH, 50)
    assert_close(params, TRUTH, 1e-5)
