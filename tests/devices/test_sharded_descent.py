"""The state of `kronecker_descent` shards by the recipes that Adam's does."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optimizers
from tests.collectives import collectives
from tests.oracles import assert_close, normal

OPTIMIZER, DEVICES = optimizers.kronecker_descent(), 4
SHAPES = {"up": (256, 1024), "down": (1024, 256), "odd": (68, 10), "bias": (12,), "gain": ()}
SPECS = {"up": P("x"), "down": P(None, "x"), "odd": P("x"), "bias": P("x"), "gain": P()}


def draw(seed, names=SHAPES):
    return {name: np.float32(normal(seed, *SHAPES[name])) for name in names}


def mesh_of(kind):
    return jax.make_mesh((DEVICES,), ("x",), (kind,), devices=jax.devices()[:DEVICES])


def specs_of(state, specs):
    return optax.tree_map_params(
        OPTIMIZER, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P()
    )


def held(tree):
    return sum(leaf.addressable_shards[0].data.size for leaf in jax.tree.leaves(tree))


def descend(params, state=None):
    def step(carry, _):
        params, state = carry
        updates, state = OPTIMIZER.update(jax.tree.map(lambda x: x - 1, params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, state or OPTIMIZER.init(params)), length=4)[0]


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_each_device_holds_its_share_and_a_step_gathers_no_leaf(kind):
    with jax.set_mesh(mesh_of(kind)):
        params = jax.device_put(draw(0), SPECS)
        state = OPTIMIZER.init(params)
        step = jax.jit(OPTIMIZER.update).lower(params, state, params).compile()
        for each in state, step(params, state, params)[1]:
            assert held(each) < 1.05 * optax.tree.size(each) / DEVICES
    assert max(each.entries for each in collectives(step)) < params["up"].size


def test_the_specs_of_the_parameters_fit_the_state():
    state, mesh = jax.eval_shape(OPTIMIZER.init, draw(0)), mesh_of(AxisType.Auto)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), specs_of(state, SPECS))
    state = jax.jit(OPTIMIZER.init, out_shardings=shardings)(draw(0))
    assert held(state) < 1.05 * optax.tree.size(state) / DEVICES


def test_flax_finds_the_names_of_the_axes_in_the_state():
    params = {"kernel": nn.Partitioned(jnp.ones((8, 4)), names=("x", None))}
    specs = nn.get_partition_spec(jax.eval_shape(OPTIMIZER.init, params))
    assert specs == specs_of(OPTIMIZER.init(nn.unbox(params)), {"kernel": P("x", None)})


@pytest.mark.parametrize("init", ["inside", "outside"])
def test_under_shard_map_sharded_and_replicated_leaves_descend(init):
    params = draw(0, ["odd", "bias", "gain"])
    specs = {name: SPECS[name] for name in params}
    state_specs = specs_of(jax.eval_shape(OPTIMIZER.init, params), specs)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        placed = jax.device_put(params, specs)
        arguments = (placed, OPTIMIZER.init(placed)) if init == "outside" else (placed,)
        found, state = jax.jit(jax.shard_map(descend, out_specs=(specs, state_specs)))(*arguments)
    assert state.descent.steps == 4
    for name, before in params.items():
        assert np.sum((np.asarray(found[name]) - 1) ** 2) < np.sum((before - 1) ** 2)


def test_under_shard_map_unrelated_models_do_not_affect_each_other():
    models = np.float32(normal(0, DEVICES, 6, 4) * np.geomspace(1, 1e3, DEVICES)[:, None, None])
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        each = jax.shard_map(lambda model: descend(model)[0], out_specs=P("x"))
        found = np.asarray(jax.jit(each)(jax.device_put(models, P("x"))))
    for model, end in zip(models, found, strict=True):
        assert_close(end - model, jax.jit(descend)(model)[0] - model, 1e-3)
