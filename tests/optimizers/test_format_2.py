"""States that release 0.2.0 saved. Keep the two files as they are."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optimizers
from optimizers._descent import factors, format_2, layout
from tests import saved_state
from tests.oracles import assert_close, flat, normal
from tests.saved_state import IN_FIXTURE, LAST_STEP, SAVED_AT, advance, batch_at, start
from tests.training import slow_except

DESCENT = optimizers.kronecker_descent()


def saved(name):
    path = saved_state.FIXTURE.with_name("saved_state_2.msgpack")
    return serialization.msgpack_restore(path.read_bytes())[name]


def pickled(name):
    return pickle.loads(saved_state.FIXTURE.with_name("saved_state_2.pickle").read_bytes())[name]


def migrated_descent():
    params = saved("descent")["params"]
    like = {"params": params, "state": DESCENT.init(params)}
    return optimizers.migrate_state(saved("descent"), like)


def even(blocks):
    return blocks * blocks.shape[-1] / np.trace(blocks, axis1=-2, axis2=-1)[..., None, None]


@jax.jit
def descend(run, batch):
    def loss(params):
        return saved_state.loss_fn(saved_state.forward_fn(params, batch), batch)

    value, grads = jax.value_and_grad(loss)(run["params"])
    updates, state = DESCENT.update(jax.tree.map(jnp.conj, grads), run["state"], run["params"])
    return {"params": optax.apply_updates(run["params"], updates), "state": state}, value


@pytest.mark.parametrize("name", slow_except(IN_FIXTURE, fast=["kronecker"]))
def test_hessian_free_keeps_every_value_outside_descent_and_trains_on(name):
    run = optimizers.migrate_state(saved(name), start(name))
    old, new = saved(name), serialization.to_state_dict(run)
    for each in old, new:
        del each["state"]["last_step"]["descent"]
        each["state"]["last_step"].pop("slopes", None)
        if name == "default":
            del each["state"]["preconditioner_state"]
    jax.tree.map(np.testing.assert_array_equal, old, new)
    saved_loss = float(run["state"].info.loss)
    assert advance(name, run, LAST_STEP)["state"].info.loss < saved_loss / 2


def test_descent_keeps_its_count_its_momentum_and_its_factors():
    old, new = pickled("descent")["state"], migrated_descent()["state"]
    assert new.count == new.descent.steps == SAVED_AT
    # The last stack holds the kernel alone, as four layers of 3 × 4 in tiles of 4 × 4.
    tiles = old.descent.stacks[-1]
    usual = 2 * new.descent.layers.sizes.usual[-4:, None, None]
    momentum = usual * new.descent.momentum["kernel"].reshape(4, 3, 4)
    assert_close(momentum, (tiles.usual_size * tiles.momentum).mT[:, :3], 1e-6)
    pair = new.descent.left["kernel"], new.descent.right["kernel"]
    left, right = factors.blocks_of(layout.layout_of((2, 2, 3, 4)), pair)
    assert_close(left[:, 0], even(tiles.factors.right[:, :3, :3]), 1e-6)
    assert_close(right[:, 0], even(tiles.factors.left), 1e-6)


def test_descent_trains_on_and_a_pickle_needs_no_call_of_the_migration():
    run, losses = migrated_descent(), []
    found, expected = (descend(each, batch_at(SAVED_AT))[0] for each in (pickled("descent"), run))
    assert_close(found["params"], expected["params"], 1e-6)
    for step in range(SAVED_AT, LAST_STEP):
        run, loss = descend(run, batch_at(step))
        losses.append(loss)
    assert max(losses) < 1.2 * losses[0] and losses[-1] < losses[0] / 2


def test_without_params_a_pickle_takes_no_length_from_the_gradient():
    run = pickled("descent")
    grads = jax.tree.map(lambda leaf: 1e3 * leaf, run["params"])
    assert np.abs(flat(jax.jit(DESCENT.update)(grads, run["state"])[0])).max() < 0.1


@pytest.mark.slow
def test_a_pickle_of_hessian_free_needs_no_call_of_the_migration():
    old = pickled("kronecker")
    like = {"params": old["params"], "state": start("kronecker")["state"]}
    found, expected = (
        advance("kronecker", run, SAVED_AT + 1)
        for run in (old, optimizers.migrate_state(saved("kronecker"), like))
    )
    assert_close(flat(found["params"]), flat(expected["params"]), 1e-2)


def test_the_tiles_of_a_large_leaf_are_merged_into_its_blocks():
    like = DESCENT.init(np.zeros((100, 192), np.float32)).descent
    old = jax.tree.map(jnp.ones_like, format_2.template(like))
    # Two tiles down and three across, each turned so that the leaf's columns are its rows.
    pair = type(old.stacks[0].factors)(*np.float32(1 + normal(0, 2, 6, 64, 64) ** 2))
    new = format_2.migrated(old._replace(stacks=[old.stacks[0]._replace(factors=pair)]), like)
    left, right = factors.blocks_of(layout.layout_of((100, 192)), (new.left, new.right))
    assert_close(left[0, 0, 64:, 64:], even(pair.right[3, :36, :36]), 1e-5)
    assert_close(right[0, 1, 32:, 32:], even(pair.left[2]), 1e-5)
    assert not left[0, 0, :64, 64:].any()
