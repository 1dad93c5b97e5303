"""The optimizers as optax transformations, on a linear fit whose steps have a closed form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvature
import optimizers
from tests import tiny_models
from tests.oracles import assert_close, flat

pytestmark = pytest.mark.usefixtures("float64")
both_optimizers = pytest.mark.parametrize(
    "named_optimizer", [optimizers.hessian_free, optimizers.martens_hessian_free]
)
FORWARD_FN, LOSS_FN, PARAMS, BATCH, _ = MODEL = tiny_models.line_fit()
START = flat(PARAMS)
DESIGN = np.column_stack([np.ones(8), BATCH["x"]])
CURVATURE = DESIGN.T @ DESIGN / 8


def gradient(point):
    return DESIGN.T @ (DESIGN @ point - BATCH["y"]) / 8


def newton_step(point, damping, decay=0.0):
    matrix = CURVATURE + np.diag(np.full(3, damping) + decay)
    return -np.linalg.solve(matrix, gradient(point) + decay * point)


def run(optimizer, steps, **keywords):
    """Return the stacked updates and states of a scan."""

    def step(carry, _):
        params, state = carry
        grads = jax.grad(MODEL.loss)(params, BATCH)
        updates, state = optimizer.update(grads, state, params, batch=BATCH, **keywords)
        stacked = jnp.append(updates["b"], updates["w"])
        return (optax.apply_updates(params, updates), state), (stacked, state)

    return jax.lax.scan(step, (PARAMS, optimizer.init(PARAMS)), length=steps)[1]


def compiled_run(optimizer, steps, **keywords):
    return jax.device_get(jax.jit(lambda: run(optimizer, steps, **keywords))())


@jax.jit
def run_with(rates, weight_decay, mask):
    optimizer = optimizers.hessian_free(
        FORWARD_FN,
        LOSS_FN,
        learning_rate=lambda count: rates[count],
        init_damping=0.5,
        weight_decay=weight_decay,
        weight_decay_mask=mask,
    )
    return run(optimizer, len(rates), value=1.0, some_other_keyword="ignored")


def twenty_steps(rates=1.0, weight_decay=0.0, b=True, w=True):
    return jax.device_get(run_with(np.full(20, rates), weight_decay, dict(b=b, w=w)))


def test_a_schedule_is_read_at_each_count_inside_scan_and_unknown_keywords_are_ignored():
    rates = np.resize([0.5, 0.0, 0.25, 1.0], 20)
    updates, states = twenty_steps(rates)
    np.testing.assert_array_equal(states.count, np.arange(1, 21))
    point, dampings = START, np.append(0.5, states.damping)
    for i in range(4):
        assert_close(updates[i], rates[i] * newton_step(point, dampings[i]))
        point = point + updates[i]


@pytest.mark.parametrize(("b", "w"), [(True, True), (False, True), (True, False)])
def test_weight_decay_enters_gradient_and_curvature_and_leads_to_the_ridge_solution(b, w):
    updates, _ = twenty_steps(weight_decay=0.3, b=b, w=w)
    decay = 0.3 * np.array([b, w, w])
    assert_close(updates[0], newton_step(START, 0.5, decay))
    ridge = np.linalg.solve(CURVATURE + np.diag(decay), DESIGN.T @ BATCH["y"] / 8)
    assert_close(START + updates.sum(0), ridge, 1e-7)


def test_info_describes_the_step_without_weight_decay():
    updates, states = twenty_steps(0.5, weight_decay=0.3)
    info = jax.tree.map(lambda stack: stack[0], states.info)
    assert_close(info.loss, np.mean((DESIGN @ START - BATCH["y"]) ** 2) / 2)
    assert_close(info.gradient_norm, np.linalg.norm(gradient(START)))
    assert_close(info.step_norm, np.linalg.norm(updates[0]))
    # The quadratic model of a linear fit is exact.
    assert_close(info.reduction_ratio, 1.0)
    assert info.accepted and info.accepted.dtype == bool
    assert 1 <= info.cg_iterations <= 3
    assert info.cg_status == curvature.Status.CONVERGED


def test_a_chain_transforms_the_gradient_before_and_the_step_after_and_a_mask_may_be_a_function():
    inner = optimizers.hessian_free(
        FORWARD_FN,
        LOSS_FN,
        init_damping=0.5,
        weight_decay=0.3,
        weight_decay_mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 0, params),
    )
    assert isinstance(inner, optax.GradientTransformationExtraArgs)
    chain = optax.chain(optax.scale(0.5), inner, optax.clip_by_global_norm(0.01))
    decay = np.array([0, 0.3, 0.3])
    step = -np.linalg.solve(CURVATURE + np.diag(0.5 + decay), gradient(START) / 2 + decay * START)
    assert_close(compiled_run(chain, 1)[0], 0.01 * step / np.linalg.norm(step))


@both_optimizers
@pytest.mark.rotating
def test_inject_hyperparams_changes_the_numbers_without_tracing_again(named_optimizer):
    injected = optax.inject_hyperparams(named_optimizer, static_args=("forward_fn", "loss_fn"))
    optimizer, traces = injected(FORWARD_FN, LOSS_FN, init_damping=0.5), []

    @jax.jit
    def update(state):
        traces.append(1)
        return optimizer.update(None, state, PARAMS, batch=BATCH)

    def set_numbers(state, **numbers):
        numbers = jax.tree.map(np.float64, numbers)
        return state._replace(hyperparams=state.hyperparams | numbers)

    state = jax.device_get(jax.jit(optimizer.init)(PARAMS))
    updates, state = jax.device_get(update(set_numbers(state, learning_rate=0.5)))
    assert_close(updates, 0.5 * newton_step(START, 0.5))
    damping = optax.tree.get(state, "damping")
    updates, _ = update(set_numbers(state, learning_rate=1.0, weight_decay=0.3))
    assert_close(updates, newton_step(START, damping, 0.3))
    assert len(traces) == 1


@both_optimizers
def test_the_state_keeps_its_structure_shapes_and_dtypes(named_optimizer):
    optimizer = named_optimizer(FORWARD_FN, LOSS_FN)
    before = jax.eval_shape(optimizer.init, PARAMS)
    _, after = jax.eval_shape(
        functools.partial(optimizer.update, batch=BATCH), None, before, PARAMS
    )
    assert after == before


def first_step(optimizer, **keywords):
    step = jax.jit(lambda p: optimizer.update(None, optimizer.init(p), p, batch=BATCH, **keywords))
    return step(PARAMS)


def test_a_mask_that_is_a_function_survives_inject_hyperparams_or_is_refused():
    options = dict(
        init_damping=0.5,
        weight_decay=0.3,
        weight_decay_mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 0, params),
    )

    def injected(*static_args):
        factory = optax.inject_hyperparams(optimizers.hessian_free, static_args=static_args)
        return first_step(factory(FORWARD_FN, LOSS_FN, **options))[0]

    expected = newton_step(START, 0.5, np.array([0, 0.3, 0.3]))
    assert_close(injected("forward_fn", "loss_fn", "weight_decay_mask"), expected)
    with pytest.raises(TypeError, match='Add "weight_decay_mask" to its static_args'):
        injected("forward_fn", "loss_fn")


@pytest.mark.parametrize(
    "optimizer",
    [optimizers.hessian_free(FORWARD_FN, LOSS_FN), optimizers.martens_hessian_free(abs, abs)],
)
def test_tree_map_params_maps_what_is_shaped_like_the_parameters(optimizer):
    state = jax.jit(optimizer.init)(PARAMS)
    mapped = optax.tree_map_params(optimizer, lambda leaf: leaf + 7, state)
    assert jax.tree.structure(mapped) == jax.tree.structure(state)
    assert np.sum(flat(mapped) == 7) == len(START) == np.sum(flat(mapped) != flat(state))


def test_value_fn_gets_the_keywords_that_it_names():
    def value_fn(params, batch, *, offset, context=3.0):
        return MODEL.loss(params, batch) + offset + context

    optimizer = optimizers.hessian_free(FORWARD_FN, LOSS_FN, init_damping=0.5)
    updates, state = first_step(optimizer, value_fn=value_fn, offset=10.0, context=None, other=1)
    assert_close(updates, newton_step(START, 0.5))
    assert_close(state.info.loss, np.mean((DESIGN @ START - BATCH["y"]) ** 2) / 2 + 13)


def test_apply_if_finite_passes_a_given_gradient_and_the_batch_on():
    inner = optimizers.hessian_free(FORWARD_FN, LOSS_FN, init_damping=0.5)
    assert_close(compiled_run(optax.apply_if_finite(inner, 3), 1)[0][0], newton_step(START, 0.5))


@pytest.mark.parametrize("weight", [None, 2.0])
@pytest.mark.rotating
def test_has_aux_drops_the_second_result_of_the_loss(weight):
    def loss_fn(outputs, batch):
        loss = LOSS_FN(outputs, batch)
        return loss if weight is None else (weight * loss, weight), {"mean": outputs.mean()}

    optimizer = optimizers.hessian_free(FORWARD_FN, loss_fn, init_damping=0.5, has_aux=True)
    assert_close(first_step(optimizer)[0], newton_step(START, 0.5))


def test_a_line_search_of_ones_own_decides_the_step():
    class Third:
        def search(self, model, proposal, learning_rate):
            step = optax.tree.scale(learning_rate / 3, proposal.step)
            value, rate = model.value_at(step), learning_rate / 3
            return optimizers.SearchResult(
                step=step, fraction=1 / 3, value=value, trial_rate=rate, trial_value=value
            )

    optimizer = optimizers.hessian_free(FORWARD_FN, LOSS_FN, init_damping=0.5, line_search=Third())
    updates, state = first_step(optimizer)
    assert_close(updates, newton_step(START, 0.5) / 3)
    assert_close(state.info.reduction_ratio, 1.0)


def test_a_plain_function_serves_as_the_damping_rule():
    optimizer = optimizers.hessian_free(
        FORWARD_FN,
        LOSS_FN,
        init_damping=8.0,
        damping_rule=lambda damping, ratio: damping - 2 * ratio,
    )
    assert_close(compiled_run(optimizer, 3)[1].damping, [6, 4, 2])


def test_with_every_part_off_each_step_solves_at_a_fixed_damping():
    parts = "preconditioner", "stopping_rule", "step_rule", "line_search", "damping_rule"
    optimizer = optimizers.martens_hessian_free(
        FORWARD_FN, LOSS_FN, init_damping=0.5, learning_rate=10.0, **dict.fromkeys(parts)
    )
    updates, states = compiled_run(optimizer, 2)
    assert_close(updates, [10 * newton_step(x, 0.5) for x in (START, START + updates[0])])
    np.testing.assert_array_equal(states.damping, 0.5)
    # Without a line search, the overshooting step is taken.
    assert states.info.accepted.all() and states.info.loss[1] > states.info.loss[0]


@pytest.mark.parametrize("part", ["step_rule", "line_search", "damping_rule"])
@pytest.mark.rotating
def test_one_part_may_be_switched_off_alone(part):
    optimizer = optimizers.hessian_free(
        FORWARD_FN, LOSS_FN, init_damping=0.5, learning_rate=10.0, **{part: None}
    )
    updates, states = compiled_run(optimizer, 2)
    lengths = updates[0] / newton_step(START, 0.5)
    assert_close(lengths, np.full(3, lengths[0]))
    assert (states.info.loss[1] > states.info.loss[0]) == (part == "line_search")
    assert (states.damping[0] == 0.5) == (part == "damping_rule")


def test_without_a_line_search_a_non_finite_batch_is_still_refused():
    optimizer = optimizers.martens_hessian_free(FORWARD_FN, LOSS_FN, line_search=None)
    batch = BATCH | {"y": np.append(np.nan, BATCH["y"][1:])}
    updates, state = jax.jit(lambda p: optimizer.update(None, optimizer.init(p), p, batch=batch))(
        PARAMS
    )
    assert not flat(updates).any() and not state.info.accepted
    assert np.isfinite(flat(state._replace(info=None))).all()
