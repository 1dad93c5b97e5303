"""Inner products join small leaves on one device, and must not where they may be sharded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from curvature._core import trees
from tests.collectives import collectives
from tests.oracles import normal


def mixed_tree(seed):
    return {
        "scalar": np.float32(seed + 1),
        "empty": np.zeros((0, 3), np.float32),
        "half": normal(seed, 3, 2).astype(np.float16),
        "complex": (normal(seed + 1, 4) + 1j * normal(seed + 2, 4)).astype(np.complex64),
        "small": normal(seed + 3, 5).astype(np.float32),
        "large": normal(seed + 4, 200, 200).astype(np.float32) / 100,
    }


@pytest.mark.parametrize(("devices", "sums"), [(1, 3), (4, 6)])
def test_joining_saves_sums_and_keeps_the_result(monkeypatch, devices, sums):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    left, right = mixed_tree(0), mixed_tree(10)
    expected = sum(np.vdot(np.complex128(left[name]), right[name]).real for name in left)
    np.testing.assert_allclose(trees.dot(left, right), expected, rtol=1e-5)
    program = jax.make_jaxpr(lambda: trees.dot(left, right))()
    assert [each.primitive.name for each in program.eqns].count("reduce_sum") == sums


def test_leaves_that_only_jit_knows_to_be_sharded_are_not_gathered():
    columns = NamedSharding(Mesh(np.array(jax.devices()), ("devices",)), P(None, "devices"))
    tree = [jnp.ones((8, 16)), jnp.ones((4, 32))]
    square = jax.jit(lambda tree: trees.dot(tree, tree), in_shardings=columns)
    found = collectives(square.lower(tree).compile())
    assert {each.kind for each in found} == {"all-reduce"}
    assert sum(each.entries for each in found) <= len(tree)
