"""What `hessian_free` does with a model that is too large to solve exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers
from curvature import Status
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")
INPUTS, OUTPUTS, EXAMPLES = 40, 20, 64
START, TRUTH = normal(0, INPUTS, OUTPUTS) / 6, normal(1, INPUTS, OUTPUTS) / 6


def forward_fn(params, batch):
    return batch["x"] @ params


def loss_fn(outputs, batch):
    return jnp.mean((outputs - batch["y"]) ** 2)


def loss(params, batch):
    return np.mean((batch["x"] @ np.asarray(params) - batch["y"]) ** 2)


def make_batch(seed, examples=EXAMPLES):
    x = normal(seed, examples, INPUTS) * np.geomspace(1, 0.03, INPUTS)
    return {"x": x, "y": x @ TRUTH + 0.3 * normal(seed + 1000, examples, OUTPUTS)}


OPTIMIZER = optimizers.hessian_free(forward_fn, loss_fn)
update = jax.jit(OPTIMIZER.update)


@functools.cache
def first_state():
    return jax.jit(OPTIMIZER.init)(START)


def train(batches, carry=None, **keywords):
    history = [carry or (START, first_state())]
    for batch in batches:
        params, state = history[-1]
        updates, state = update(None, state, params, batch=batch, **keywords)
        history.append((params + np.asarray(updates), state))
    return history


def test_on_a_stream_it_takes_the_steps_of_kronecker_descent():
    batches = [make_batch(seed) for seed in range(10, 25)]
    descent = optimizers.kronecker_descent()
    params, state, step = START, descent.init(START), jax.jit(descent.update)
    for batch, (found, _) in zip(batches, train(batches)[1:], strict=True):
        grads = 2 * batch["x"].T @ (batch["x"] @ params - batch["y"]) / batch["y"].size
        updates, state = step(grads, state)
        params = params + np.asarray(updates)
        assert_close(found, params, 1e-9)


def test_no_step_raises_the_loss_on_its_own_batch_even_if_the_momentum_points_uphill():
    batches = [make_batch(seed) for seed in range(10, 40)]
    batches[20]["y"] = batches[20]["x"] @ (3 * START - 2 * TRUTH)
    history = [params for params, _ in train(batches)]
    for batch, before, after in zip(batches, history, history[1:], strict=False):
        assert loss(after, batch) <= loss(before, batch)
    assert loss(history[-1], batches[0]) < loss(START, batches[0])


def test_parameters_that_must_grow_ten_thousand_times_get_there():
    x = [normal(seed, EXAMPLES, INPUTS) for seed in range(600)]
    params, _ = train([{"x": each, "y": 1e4 * each @ TRUTH} for each in x])[-1]
    assert_close(params, 1e4 * TRUTH, 0.05)


@pytest.mark.slow
def test_without_a_line_search_the_steps_do_not_grow_beyond_those_of_kronecker_descent():
    unguarded = optimizers.hessian_free(forward_fn, loss_fn, line_search=None)
    found = []
    for optimizer in (unguarded, optimizers.kronecker_descent()):
        params, state, step = START, optimizer.init(START), jax.jit(optimizer.update)
        for x in (normal(seed, EXAMPLES, INPUTS) for seed in range(100)):
            batch = {"x": x, "y": 1e4 * x @ TRUTH}
            grads = 2 * x.T @ (x @ params - batch["y"]) / batch["y"].size
            updates, state = step(grads, state, params, batch=batch)
            params = params + np.asarray(updates)
        found.append(params)
    assert_close(*found, 1e-6)


def test_on_a_fixed_batch_it_converges_at_a_constant_rate():
    batch = make_batch(10)
    best = np.linalg.lstsq(batch["x"], batch["y"])[0]
    params, _ = train([batch] * 400)[-1]
    assert loss(params, batch) < (1 + 1e-6) * loss(best, batch)


def test_same_batch_overrides_what_would_be_inferred():
    batches = [make_batch(10)] * 60
    inferred, told, denied = (
        train(batches, same_batch=word)[-1][0] for word in (None, True, False)
    )
    assert_close(told, inferred, 1e-9)
    assert loss(inferred, batches[0]) < loss(denied, batches[0])
    with pytest.raises(TypeError, match="Pass True, False or None"):
        train(batches, same_batch=0.5)


def test_batches_whose_loss_is_zero_are_not_taken_for_repeats():
    batches = [batch | {"x": 0 * batch["x"], "y": 0 * batch["y"]} for batch in [make_batch(0)] * 40]
    for index, batch in enumerate(batches):
        batch["x"][:, 0] = index
    params = START.copy()
    params[0] = 0
    _, state = train(batches, (params, first_state()))[-1]
    assert state.info.loss == 0 and state.last_step.regime.repeats == 0


def test_a_short_last_batch_takes_an_ordinary_step_and_no_exact_solve():
    history = train([make_batch(seed) for seed in range(10, 30)])
    short = make_batch(30, examples=3)
    (before, state), (after, _) = train([short], history[-1])
    assert 0 < np.linalg.norm(after - before) < 1.5 * state.info.step_norm
    # On its own, the same batch is solved exactly.
    assert loss(train([short] * 5)[-1][0], short) < 1e-3 * loss(START, short)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_batch_leaves_no_trace(bad):
    before = train([make_batch(seed) for seed in range(10, 14)])[-1]
    batch = make_batch(14)
    batch["y"][3, 1] = bad
    params, state = train([batch], before)[-1]
    assert state.info.cg_status == Status.NON_FINITE and not state.info.accepted
    state = state._replace(count=before[1].count, info=before[1].info)
    np.testing.assert_array_equal(flat((params, state)), flat(before))


def test_a_step_on_a_stream_makes_one_backward_pass_and_none_if_it_is_given_the_gradient():
    passes = []

    @jax.custom_vjp
    def counted(x):
        return x

    def backward(_, cotangent):
        # A tangent pass is the transpose of this rule, and has no use for the count.
        jax.debug.callback(lambda: passes.append(1))
        return (cotangent,)

    counted.defvjp(lambda x: (x, None), backward)
    optimizer = optimizers.hessian_free(lambda *args: counted(forward_fn(*args)), loss_fn)
    step, counts = jax.jit(optimizer.update), []
    for grads in None, TRUTH:
        passes.clear()
        jax.block_until_ready(step(grads, first_state(), START, batch=make_batch(10)))
        jax.effects_barrier()
        counts.append(len(passes))
    assert counts[0] == counts[1] + 1


def test_a_batch_that_has_never_changed_is_solved_for_from_its_first_repeat():
    batch = make_batch(10)
    inferred, denied = (train([batch] * 10, same_batch=word)[-1][0] for word in (None, False))
    least = loss(np.linalg.lstsq(batch["x"], batch["y"])[0], batch)
    assert loss(inferred, batch) - least < (loss(denied, batch) - least) / 4
