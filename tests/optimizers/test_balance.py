"""Balanced terms, against scales from the dense Jacobian."""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimizers
from optimizers import BalanceTerms
from tests import parallel
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

START = normal(0, 3)
# The rows of each term are multiples of one orthogonal matrix, so any probe measures them exactly.
ROWS = {"a": 1e3 * np.linalg.qr(normal(1, 3, 3))[0], "b": 1e-2 * np.tile(np.eye(3), (2, 1))}
BATCH = {name: (rows, normal(2, len(rows))) for name, rows in ROWS.items()}


def linear(params, batch):
    return {name: rows @ params - targets for name, (rows, targets) in batch.items()}


def curved(params, batch):
    return linear(params, batch) | {"b": linear(jnp.sinh(params), batch)["b"]}


def squares(residuals, _):
    return sum(jnp.mean(term**2) for term in residuals.values()) / 2


@functools.cache
def stepper(forward_fn, **options):
    optimizer = optimizers.hessian_free(forward_fn, squares, balance=BalanceTerms(), **options)
    return optimizer.init, jax.jit(functools.partial(optimizer.update, None))


def train(batches, params=START, state=None):
    init, update = stepper(curved)
    state, history = state or init(params), []
    for batch in batches:
        updates, state = update(state, params, batch=batch)
        history.append((params := optax.apply_updates(params, updates), state))
    return history


def test_a_step_minimizes_the_terms_scaled_by_their_jacobians_and_reports_the_plain_loss():
    init, update = stepper(linear, init_damping=2.0)
    updates, state = update(init(START), START, batch=BATCH)

    sizes = {name: np.mean(np.sum(rows**2, axis=1)) for name, rows in ROWS.items()}
    mean, residuals = np.sqrt(sizes["a"] * sizes["b"]), linear(START, BATCH)
    weights = {name: mean / sizes[name] / len(rows) for name, rows in ROWS.items()}
    matrix = sum(weights[name] * rows.T @ rows for name, rows in ROWS.items())
    gradient = sum(weights[name] * rows.T @ residuals[name] for name, rows in ROWS.items())
    assert_close(updates, -np.linalg.solve(matrix + 2 * np.eye(3), gradient))
    assert_close(state.info.loss, squares(residuals, None))


def test_the_units_of_a_term_change_no_step():
    rescaled = BATCH | {"b": jax.tree.map(lambda x: 1e12 * x, BATCH["b"])}
    assert_close(train([rescaled] * 5)[-1][0], train([BATCH] * 5)[-1][0], 1e-8)


def test_moving_scales_are_not_taken_for_a_new_batch_but_new_targets_are():
    other = BATCH | {"b": (ROWS["b"], normal(3, 6))}
    states = [state for _, state in train([BATCH] * 4 + [other])]
    first, later = (states[i].preconditioner_state.sizes.logs[1] for i in (0, 3))
    assert abs(later - first) > 0.1
    assert [bool(s.last_step.regime.batch_changes) for s in states] == [False] * 4 + [True]


def test_a_batch_with_nan_leaves_no_trace_and_a_saved_state_trains_on():
    bad = BATCH | {"a": (ROWS["a"], np.full(3, np.nan))}
    params, state = train([BATCH, BATCH, bad])[-1]
    assert not state.info.accepted
    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    assert_close(train([BATCH], params, restored)[-1][0], train([BATCH] * 3)[-1][0], 1e-12)


def test_a_term_that_no_parameter_moves_leaves_the_others_as_they_are():
    fixed = BATCH | {"b": (0 * ROWS["b"], BATCH["b"][1])}
    assert_close(train([fixed] * 8)[-1][0], np.linalg.solve(*BATCH["a"]), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["one_device", "shard_map"])
def test_the_steps_do_not_depend_on_how_the_batch_is_split(mode):
    def forward_fn(params, batch):
        outputs = parallel.forward(params, batch) - batch["y"]
        return {"small": outputs[:, :1], "large": 100 * outputs[:, 1:]}

    def step(params, batch, **options):
        optimizer = optimizers.hessian_free(forward_fn, squares, balance=BalanceTerms(), **options)
        updates, state = optimizer.update(None, optimizer.init(params), params, batch=batch)
        return updates, state.info.loss

    modes, problem = parallel.modes(4), (parallel.make_params(hidden=2), parallel.make_batch(20))
    split = functools.partial(step, axis_name=modes[mode].axis_name, microbatch_size=4)
    expected = modes["one_device"].run(step, *problem)
    parallel.assert_close(modes[mode].run(split, *problem), expected, 1e-8)


def test_what_balance_cannot_honour_is_refused():
    optimizer = optimizers.hessian_free(linear, squares, balance=BalanceTerms())
    state, plain = optimizer.init(START), optimizers.hessian_free(linear, squares).init(START)
    with pytest.raises(ValueError, match=r"update\(None"):
        optimizer.update(START, state, START, batch=BATCH)
    with pytest.raises(ValueError, match="without value_fn"):
        optimizer.update(None, state, START, batch=BATCH, value_fn=jnp.sum)
    with pytest.raises(ValueError, match="made without balance"):
        optimizer.update(None, plain, START, batch=BATCH)
    with pytest.raises(ValueError, match="made with balance"):
        optimizers.hessian_free(linear, squares).update(None, state, START, batch=BATCH)
    with pytest.raises(ValueError, match="no one minimum"):
        optimizers.minimize(optimizer, START, batch=BATCH)
    with pytest.raises(ValueError, match="at most 64"):
        many = dict.fromkeys(range(65), BATCH["a"])
        jax.eval_shape(lambda: optimizer.update(None, state, START, batch=many))
    with pytest.raises(TypeError, match="Pass an instance"):
        optimizers.hessian_free(linear, squares, balance=BalanceTerms)
