"""Several steps of descent in one update, against `kronecker_descent` and least squares."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimizers
from curvature.preconditioners import _automatic
from optimizers import _plan
from tests import parallel
from tests.collectives import collectives
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

EXAMPLES, SLICES, RATE = 131, 8, 0.5
X, TRUTH, START = (np.asarray(normal(i, *s)) for i, s in enumerate([(EXAMPLES, 6), (6, 5), (6, 5)]))
CLEAN, NOISE = (X, X @ TRUTH), np.asarray(normal(3, EXAMPLES, 5))


@pytest.fixture(autouse=True)
def descent_on_slices_of_any_cost(monkeypatch):
    monkeypatch.setattr(_automatic, "memory_budget", lambda _: 0)
    monkeypatch.setattr(_plan, "_UPDATE_PER_PARAMETER", 0)
    monkeypatch.setattr(_plan, "_LEAST_UPDATE", 1)


def forward(weights, batch):
    return batch[0] @ weights


def squares(outputs, batch):
    return jnp.mean((outputs - batch[1]) ** 2)


def make(loss_fn=squares, **options):
    return optimizers.hessian_free(forward, loss_fn, **options)


def first_step(params, batch, **options):
    optimizer = make(learning_rate=RATE, **options)
    updates, state = optimizer.update(
        None, optimizer.init(params), params, batch=batch, same_batch=False
    )
    return updates, state.info.cg_iterations


@functools.cache
def stepper():
    optimizer = make(learning_rate=RATE)
    return optimizer.init, jax.jit(lambda p, s, b: optimizer.update(None, s, p, batch=b))


@functools.cache
def by_hand(decay=0.0):
    descent = optimizers.kronecker_descent(RATE)
    params, state, update = START, descent.init(START), jax.jit(descent.update)
    for index in range(2 * SLICES):
        rows = (np.arange(index % SLICES, 128, SLICES) - 3 * (index // SLICES)) % EXAMPLES
        x, y = (leaf[rows] if index else leaf for leaf in CLEAN)
        updates, state = update(2 * x.T @ (x @ params - y) / y.size + decay * params, state, params)
        params = optax.apply_updates(params, updates)
    return params - START


def test_a_clean_batch_gives_two_passes_of_descent_over_its_slices():
    init, step = stepper()
    updates, state = step(START, init(START), CLEAN)
    assert state.info.cg_iterations == 2 * SLICES and state.count == 1
    assert_close(updates, by_hand(), 1e-9)


@pytest.mark.slow
def test_a_summed_loss_keeps_its_balance_with_weight_decay():
    def summed(outputs, batch):
        return jnp.sum((outputs - batch[1]) ** 2) / 5

    options = dict(loss_fn=summed, reduction="sum", weight_decay=0.1 * EXAMPLES)
    assert_close(first_step(START, CLEAN, **options)[0], by_hand(0.1), 1e-9)


def test_a_gradient_of_mere_noise_gets_few_steps():
    init, step = stepper()
    batches = ((X, X @ START + np.asarray(normal(seed, EXAMPLES, 5))) for seed in range(10, 30))
    assert np.median([step(START, init(START), b)[1].info.cg_iterations for b in batches]) == 1


@pytest.mark.parametrize("outlier", [0, 100], ids=["plain", "outlier_in_the_remainder"])
def test_a_fixed_batch_ends_in_single_steps_at_its_own_minimum(outlier):
    (init, step), batch = stepper(), (X, X @ TRUTH + NOISE)
    batch[1][-1] += outlier
    params, state = START, init(START)
    for _ in range(300):
        updates, state = step(params, state, batch)
        params = params + updates
    assert state.info.cg_iterations == 1
    assert_close(params, np.linalg.lstsq(*batch)[0], 1e-6)


def test_nan_in_one_example_changes_nothing():
    init, step = stepper()
    _, before = step(START, init(START), CLEAN)
    updates, after = step(
        START, before, (X, np.where(np.arange(EXAMPLES)[:, None] == 5, np.nan, X @ TRUTH))
    )
    assert not updates.any()
    jax.tree.map(np.testing.assert_array_equal, after.last_step, before.last_step)


def test_explain_names_the_slices_unless_the_batch_is_small():
    assert "16 steps on 8 slices" in optimizers.explain(make(), START, batch=CLEAN)
    assert "slices" not in optimizers.explain(make(), START, batch=(X[:60], X[:60] @ TRUTH))


@pytest.mark.parametrize(
    "loss_fn",
    [
        pytest.param(lambda z, b: squares(z, CLEAN), id="closed_over"),
        pytest.param(lambda z, b: jnp.sum((z - b[1]) ** 2), id="undeclared_sum"),
        pytest.param(lambda z, b: jax.nn.logsumexp(z @ b[1].T, axis=1).mean(), id="contrastive"),
    ],
)
def test_a_loss_that_slices_would_change_is_left_whole(loss_fn):
    assert "slices" not in optimizers.explain(make(loss_fn), START, batch=CLEAN)


@pytest.mark.slow
def test_a_given_gradient_is_the_only_one_that_is_followed():
    optimizer, gradient = make(), 2 * X.T @ (X @ START - CLEAN[1]) / CLEAN[1].size
    _, state = optimizer.update(gradient, optimizer.init(START), START, batch=CLEAN)
    assert state.info.cg_iterations == 1


@pytest.mark.slow
def test_a_weight_beside_the_total_gives_the_steps_of_the_weighted_mean():
    def total(outputs, batch):
        return jnp.sum(batch[2][:, None] * (outputs - batch[1]) ** 2)

    weights = np.where(np.arange(EXAMPLES) == 5, 100.0, 1.0)
    batch = *CLEAN, weights / weights.mean()
    of_pair, count = first_step(START, batch, loss_fn=lambda z, b: (total(z, b), b[2].sum()))
    of_mean, _ = first_step(START, batch, loss_fn=lambda z, b: total(z, b) / len(z))
    assert count > 1
    assert_close(of_pair, of_mean, 1e-9)


def test_a_slice_that_hides_the_noise_does_not_stall_a_fixed_batch():
    # Rows of zeros have no gradient, so their slice sees little noise even at the minimum.
    (init, step), is_kept = stepper(), np.arange(128)[:, None] % SLICES > 0
    batch, params, state = (is_kept * X[:128], (X @ TRUTH + NOISE)[:128]), START, init(START)
    for _ in range(300):
        updates, state = step(params, state, batch)
        params = params + updates
    assert_close(params, np.linalg.lstsq(*batch)[0], 1e-6)


@pytest.mark.slow
def test_a_slice_without_weight_is_passed_over():
    def masked(outputs, batch):
        return jnp.sum(batch[2][:, None] * (outputs - batch[1]) ** 2), batch[2].sum()

    optimizer, batch = make(masked), (X[:128], CLEAN[1][:128], np.arange(128) % SLICES != 3)
    _, state = optimizer.update(None, optimizer.init(START), START, batch=batch)
    assert state.last_step.descent.steps == 2 * (SLICES - 1)


@pytest.mark.rotating
@pytest.mark.parametrize("name", ["pmap", "shard_map", "auto_batch", "explicit_batch"])
def test_devices_take_the_same_steps_as_one(name):
    mode, batch = parallel.modes(devices=4)[name], tuple(leaf[:128] for leaf in CLEAN)
    on_devices = functools.partial(first_step, axis_name=mode.axis_name)
    updates, count = mode.run(on_devices, START, batch)
    assert count == 2 * SLICES
    assert_close(updates, jax.jit(first_step)(START, batch)[0], 1e-9)


def test_each_inner_step_sends_one_gradient_under_pmap():
    step = jax.pmap(functools.partial(first_step, axis_name="data"), "data", in_axes=(None, 0))
    compiled = step.lower(START, tuple(leaf[:128].reshape(4, 32, -1) for leaf in CLEAN)).compile()
    found = collectives(compiled)
    assert {each.kind for each in found} == {"all-reduce"}
    assert sorted(each.loop_depth for each in found if each.entries >= START.size) == [0, 1]
