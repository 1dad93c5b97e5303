"""`kronecker_descent` goes wherever `optax.adam` goes, and takes the same steps there."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import optimizers
from tests import parallel
from tests.oracles import assert_close, flat

pytestmark = pytest.mark.usefixtures("float64")
OPTIMIZER = optimizers.kronecker_descent()
PARAMS, STEPS = parallel.make_params(), 3
BATCH = parallel.make_batch(8)
MODES = parallel.modes(devices=4)
gradient = jax.grad(lambda params, b: parallel.mean_loss(parallel.forward(params, b), b))


def train(optimizer, params, batch, steps=STEPS, gradient=gradient):
    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(gradient(params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0][0]


def compiled(optimizer, params=PARAMS, **options):
    return jax.jit(functools.partial(train, optimizer, **options))(params, BATCH)


@functools.cache
def expected():
    found = jax.device_get(compiled(OPTIMIZER))
    assert np.all(flat(found) != flat(PARAMS))
    return found


def test_multi_steps_takes_one_step_for_each_two_gradients():
    assert_close(compiled(optax.MultiSteps(OPTIMIZER, 2), steps=2 * STEPS), expected(), 1e-9)


@pytest.mark.parametrize("wrapper", ["masked", "partition"])
def test_a_mask_or_a_partition_shows_it_some_leaves_alone(wrapper):
    def with_extra(params, batch):
        return {"ours": gradient(params["ours"], batch), "extra": 0 * params["extra"]}

    nothing = optax.masked(OPTIMIZER, False)
    optimizer = {
        "masked": optax.chain(nothing, optax.masked(OPTIMIZER, {"ours": True, "extra": False})),
        "partition": optax.partition(
            {"ours": OPTIMIZER, "other": optax.adam(1.0)}, {"ours": "ours", "extra": "other"}
        ),
    }[wrapper]
    found = compiled(
        optimizer, {"ours": PARAMS, "extra": 99 * PARAMS["first"]}, gradient=with_extra
    )
    assert_close(found["ours"], expected(), 1e-9)


def test_linens_train_state_takes_the_same_steps_also_through_a_checkpoint():
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=OPTIMIZER)
    step = jax.jit(lambda state: state.apply_gradients(grads=gradient(state.params, BATCH)))
    for _ in range(STEPS):
        state = serialization.from_bytes(state, serialization.to_bytes(step(state)))
    assert_close(state.params, expected(), 1e-9)


def test_an_nnx_optimizer_takes_the_same_steps():
    model = nnx.Dict({name: nnx.Param(jax.numpy.array(leaf)) for name, leaf in PARAMS.items()})
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    def loss(model):
        params = {name: model[name][...] for name in PARAMS}
        return parallel.mean_loss(parallel.forward(params, BATCH), BATCH)

    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model)))
    for _ in range(STEPS):
        step(model, optimizer)
    assert_close({name: model[name][...] for name in PARAMS}, expected(), 1e-9)


def test_under_pmap_the_replicas_agree_and_take_the_same_steps():
    def averaged(params, batch):
        return jax.lax.pmean(gradient(params, batch), "data")

    found = MODES["pmap"].run(functools.partial(train, OPTIMIZER, gradient=averaged), PARAMS, BATCH)
    assert_close(found, expected(), 1e-9)


@pytest.mark.parametrize(
    "mode", ["explicit_params", "auto_params", pytest.param("mixed_params", marks=pytest.mark.slow)]
)
@pytest.mark.rotating
def test_sharded_leaves_take_the_same_steps(mode):
    found = MODES[mode].run(functools.partial(train, OPTIMIZER), PARAMS, BATCH)
    assert_close(found, expected(), 1e-9)


def test_a_state_that_was_restored_without_its_classes_is_refused():
    optimizer, params = optimizers.kronecker_descent(), np.ones((2, 2), np.float32)
    state = optimizer.init(params)
    with pytest.raises(ValueError, match=r"init\(params\)"):
        optimizer.update(params, state._replace(descent=state.descent._asdict()))
