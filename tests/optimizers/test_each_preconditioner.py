"""What the optimizer must do with every preconditioner.

One classifier holds all the awkward features: `custom_vjp` in the model and in the loss, a logit
masked with −∞, and an unused parameter. What varies between tests is an input of the compiled step.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special

import optimizers
from curvature import Status, preconditioners
from tests import tiny_models
from tests.oracles import assert_close, flat, normal, shaped_as

PRECONDITIONERS = [
    preconditioners.Automatic(),
    preconditioners.Kronecker(),
    preconditioners.Diagonal(),
    preconditioners.SquaredGradients(),
    preconditioners.Nystrom(),
    preconditioners.OutputSpace(),
    None,
]
PARAMS = tiny_models.weights(b=(3,), unused=(2, 2), w=(3, 3))

warp = tiny_models.with_custom_vjp(lambda z: z + jnp.sin(z) / 2, lambda z: 1 + jnp.cos(z) / 2)
log = tiny_models.with_custom_vjp(jnp.log, jnp.reciprocal)


@pytest.fixture(params=PRECONDITIONERS, ids=lambda value: type(value).__name__)
def preconditioner(request, float64):
    return request.param


# For tests that compile a step of their own, or take hundreds.
rotating = pytest.mark.rotating("preconditioner")
slow_but_for_the_default = pytest.mark.parametrize(
    "preconditioner",
    [PRECONDITIONERS[0], *(pytest.param(p, marks=pytest.mark.slow) for p in PRECONDITIONERS[1:])],
    ids=lambda value: type(value).__name__,
    indirect=True,
)


def forward_fn(params, batch, context=None):
    """Class 0 has a logit of zero, which makes the minimum unique, and class 3 is masked."""
    logits = warp(batch["x"] @ params["w"] + params["b"]) + np.array([0, 0, -np.inf])
    return jnp.pad(logits, ((0, 0), (1, 0)))


def loss_fn(logits, batch, context=1.0):
    chosen = jnp.take_along_axis(logits, batch["y"][:, None], 1)[:, 0]
    return context * (log(jnp.exp(logits).sum(1)) - chosen).mean()


def loss(params, batch):
    return loss_fn(forward_fn(params, batch), batch)


loss_and_gradient = jax.jit(jax.value_and_grad(loss))


def numpy_loss(params, batch):
    z = batch["x"] @ np.asarray(params["w"])[:, :2] + np.asarray(params["b"])[:2]
    logits = np.pad(z + np.sin(z) / 2, ((0, 0), (1, 0)))
    return -scipy.special.log_softmax(logits, 1)[np.arange(len(z)), batch["y"]].mean()


@functools.cache
def examples(count):
    x = normal(10, count, 3)
    return {"x": x, "y": np.argmax(x / 2 + np.random.default_rng(0).gumbel(size=x.shape), 1)}


@functools.cache
def least_loss(count):
    def objective(point):
        return numpy_loss(shaped_as(PARAMS, point), examples(count))

    return scipy.optimize.minimize(objective, flat(PARAMS), jac="3-point", tol=1e-8).fun


BATCH = examples(40)


def build(preconditioner, first_rate=1.0):
    def schedule(count):
        return jnp.where(count == 0, first_rate, 1.0)

    optimizer = optimizers.hessian_free(
        forward_fn, loss_fn, preconditioner=preconditioner, learning_rate=schedule
    )
    return optax.chain(optax.scale(1.0), optimizer, optax.clip_by_global_norm(1e6))


@functools.partial(jax.jit, static_argnums=0)
def start(preconditioner):
    # JAX remembers the precision in which it first met a NumPy constant, so each trace gets a copy.
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf.copy()), PARAMS)
    return params, build(preconditioner).init(params)


@functools.partial(jax.jit, static_argnames=("preconditioner", "value_fn"))
def compiled_step(preconditioner, params, state, grads, first_rate, **keywords):
    updates, state = build(preconditioner, first_rate).update(grads, state, params, **keywords)
    return optax.apply_updates(params, updates), state


def step(preconditioner, params, state, batch=BATCH, grads=None, first_rate=1.0, scale=1.0, **more):
    return compiled_step(
        preconditioner, params, state, grads, first_rate, batch=batch, context=scale, **more
    )


def train(preconditioner, steps, carry=None, **options):
    """Return the parameters and the chain's state, before the first step and after each."""
    history = [carry or start(preconditioner)]
    for _ in range(steps):
        history.append(step(preconditioner, *history[-1], **options))
    return history


def own(state):
    return jax.device_get(state[1])


def assert_refused_cleanly(before, after):
    (params, state), (new_params, new_state) = before, after
    state, new_state = own(state), own(new_state)
    assert not new_state.info.accepted and new_state.info.step_norm == 0
    assert new_state.info.cg_status == Status.NON_FINITE
    np.testing.assert_array_equal(flat(new_params), flat(params))
    rest = new_state._replace(count=state.count, info=state.info)
    np.testing.assert_array_equal(flat(rest), flat(state))


def spoiled(batch, bad):
    x = batch["x"].copy()
    x[3, 1] = bad
    return batch | {"x": x}


@rotating
def test_the_fit_descends_to_the_minimum_that_scipy_finds(preconditioner):
    losses = np.array([numpy_loss(params, BATCH) for params, _ in train(preconditioner, 60)])
    assert np.all(np.diff(losses) <= 1e-14)
    assert_close(losses[-1], least_loss(40))


@rotating
def test_unused_parameters_and_those_of_a_masked_class_are_left_alone(preconditioner):
    params = jax.device_get(train(preconditioner, 10)[-1][0])
    np.testing.assert_array_equal(params["unused"], PARAMS["unused"])
    assert_close(params["w"][:, 2], PARAMS["w"][:, 2])


@slow_but_for_the_default
def test_in_a_chain_no_gradient_gives_the_steps_of_an_explicit_one(preconditioner):
    params, state = start(preconditioner)
    for expected, _ in train(preconditioner, 3)[1:]:
        grads = loss_and_gradient(params, BATCH)[1]
        params, state = step(preconditioner, params, state, grads=grads)
        assert_close(params, expected, 1e-7)


@rotating
def test_a_schedule_may_start_at_zero(preconditioner):
    history = train(preconditioner, 60, first_rate=0.0)
    params, state = history[1]
    np.testing.assert_array_equal(flat(params), flat(PARAMS))
    assert np.isfinite(flat(state)).all()
    assert_close(numpy_loss(history[-1][0], BATCH), least_loss(40))


@pytest.mark.parametrize("rate", [0.0, 1e-6])
@rotating
def test_a_small_rate_does_not_by_itself_move_the_damping(preconditioner, rate):
    slow, usual = (own(train(preconditioner, 1, first_rate=r)[1][1]) for r in (rate, 1.0))
    assert_close(slow.damping, usual.damping)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("steps_before", [0, 2])
@rotating
def test_a_non_finite_batch_is_skipped_and_training_goes_on(preconditioner, steps_before, bad):
    before = train(preconditioner, steps_before)[-1]
    after = step(preconditioner, *before, batch=spoiled(BATCH, bad))
    assert_refused_cleanly(before, after)
    history = train(preconditioner, 60, after)
    assert own(history[1][1]).info.accepted
    assert_close(numpy_loss(history[-1][0], BATCH), least_loss(40))


@rotating
def test_an_infinite_loss_with_a_finite_gradient_is_skipped(preconditioner):
    before = train(preconditioner, 2)[-1]
    masked_label = BATCH | {"y": np.append(3, BATCH["y"][1:])}
    assert_refused_cleanly(before, step(preconditioner, *before, batch=masked_label))


@slow_but_for_the_default
def test_a_thousand_steps_after_convergence_leave_everything_finite(preconditioner):
    params, state = train(preconditioner, 1060)[-1]
    assert np.isfinite(flat((params, state))).all()
    assert own(state).damping > 0 and own(state).info.cg_status != Status.NON_FINITE
    assert_close(numpy_loss(params, BATCH), least_loss(40))
    assert np.abs(flat(params)).max() < 10


@slow_but_for_the_default
def test_training_resumes_on_new_data_long_after_convergence(preconditioner):
    moved = BATCH | {"y": (BATCH["y"] + 1) % 3}
    converged = train(preconditioner, 300)[-1]
    params, _ = train(preconditioner, 100, converged, batch=moved)[-1]
    # Renaming the classes changes the least loss only through the warp.
    assert numpy_loss(params, moved) < least_loss(40) + 0.05 < numpy_loss(converged[0], moved)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@rotating
def test_scaling_the_loss_scales_the_damping_and_leaves_the_steps(preconditioner, scale):
    usual = scaled = start(preconditioner)
    # A changing batch, then a repeated one, since the damping rule tells them apart.
    for seed in 1, 2, 3, 4, 4, 4:
        batch = BATCH | {"x": BATCH["x"] + normal(seed, 40, 3) / 2}
        usual = step(preconditioner, *usual, batch=batch)
        scaled = step(preconditioner, *scaled, batch=batch, scale=scale)
        assert_close(scaled[0], usual[0], 1e-6)
        assert_close(own(scaled[1]).damping, scale * own(usual[1]).damping, 1e-6)


# About 1e∓9. Any other factor changes the rounding, which the eigenvectors of Kronecker's first,
# rank-deficient factors amplify to 3e-3 in float32. What is tested here is the range.
@pytest.mark.parametrize("scale", [2.0**-30, 2.0**30])
@pytest.mark.parametrize("chosen", PRECONDITIONERS[:2], ids=lambda value: type(value).__name__)
@pytest.mark.slow
def test_scaling_the_loss_leaves_the_steps_in_float32_too(chosen, scale):
    usual, scaled = (train(chosen, 4, scale=factor)[-1][0] for factor in (1.0, scale))
    assert usual["w"].dtype == np.float32
    assert_close(scaled, usual, 1e-5)


def step_on_20_000(preconditioner, params, state, **changes):
    """Step with the gradient of 20,000 examples and the curvature of 256."""
    batch = examples(20_000)
    arguments = dict(
        batch=batch,
        grads=loss_and_gradient(params, batch)[1],
        curvature_batch=jax.tree.map(lambda leaf: leaf[:256], batch),
    )
    return step(preconditioner, params, state, **arguments | changes)


@pytest.mark.slow
@slow_but_for_the_default
def test_with_a_curvature_batch_steps_are_judged_on_the_whole_batch(preconditioner):
    params, state = start(preconditioner)
    for _ in range(20):
        before = numpy_loss(params, examples(20_000))
        params, state = step_on_20_000(preconditioner, params, state)
        assert_close(own(state).info.loss, before)
        assert numpy_loss(params, examples(20_000)) <= before + 1e-14
    assert_close(numpy_loss(params, examples(20_000)), least_loss(20_000), 1e-7)


@pytest.mark.slow
@slow_but_for_the_default
def test_with_a_curvature_batch_the_own_gradient_is_that_of_the_whole_batch(preconditioner):
    found, _ = step_on_20_000(preconditioner, *start(preconditioner), grads=None)
    assert_close(found, step_on_20_000(preconditioner, *start(preconditioner))[0], 1e-7)


@pytest.mark.slow
@slow_but_for_the_default
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["grads", "curvature_batch"])
def test_a_non_finite_gradient_or_product_of_a_finite_loss_is_skipped(preconditioner, place, bad):
    before = step_on_20_000(preconditioner, *start(preconditioner))
    values = dict(
        grads=PARAMS | {"b": np.array([0, bad, 0])}, curvature_batch=spoiled(examples(256), bad)
    )
    assert_refused_cleanly(
        before, step_on_20_000(preconditioner, *before, **{place: values[place]})
    )


def other_objective(params):
    return loss(params, examples(60))


@slow_but_for_the_default
def test_value_fn_judges_the_steps_of_another_objective(preconditioner):
    params, state = start(preconditioner)
    for _ in range(60):
        value, grads = loss_and_gradient(params, examples(60))
        params, state = step(preconditioner, params, state, grads=grads, value_fn=other_objective)
        assert_close(own(state).info.loss, value)
        assert numpy_loss(params, examples(60)) <= float(value) + 1e-14
    assert_close(numpy_loss(params, examples(60)), least_loss(60), 1e-7)
