import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from curvature._check._program import Program


def test_a_float32_trace_is_replayed_in_float64_inside_every_kind_of_control_flow():
    def fn(x):
        x = x.astype(jnp.bfloat16).astype(jnp.float32)
        x, _ = lax.scan(lambda carry, _: (jnp.sin(carry), None), x, length=2)
        x = lax.cond(x[0] > 0, jnp.exp, jnp.cos, x)
        x = lax.while_loop(lambda x: x[0] < 3, lambda x: 2 * x, x)
        x = jax.grad(lambda x: jax.checkpoint(jnp.sin)(x).sum())(x)
        x = jax.custom_batching.sequential_vmap(jax.nn.softplus)(x)
        x = x.at[jnp.array([0, 0])].add(x)
        return jnp.linalg.solve(jnp.diag(x) + 1, x)

    start = np.array([0.3, 0.7])
    x = np.logaddexp(np.cos(4 * np.exp(np.sin(np.sin(start)))), 0)
    x[0] += x.sum()
    program = Program(fn, jax.ShapeDtypeStruct((2,), jnp.float32))
    assert program.precision.is_double
    np.testing.assert_allclose(program(start), np.linalg.solve(np.diag(x) + 1, x), rtol=1e-13)


def test_a_replay_keeps_the_random_numbers_of_float32():
    key = jax.random.key(0)

    def fn(x):
        return x * jax.random.uniform(key, x.shape)

    ones = np.ones(5, np.float32)
    np.testing.assert_array_equal(Program(fn, ones)(ones), jax.jit(fn)(ones))


def sharded(fn):
    mesh, rows = Mesh(jax.devices()[:2], ("devices",)), PartitionSpec("devices")
    return jax.shard_map(fn, mesh=mesh, in_specs=rows, out_specs=rows)


@pytest.mark.parametrize("spread", [sharded, lambda fn: jax.pmap(fn, "devices")])
def test_work_that_is_spread_over_devices_is_replayed_in_float64(spread):
    def on_device(x):
        x, _ = lax.scan(lambda carry, _: (jnp.sin(carry), None), x, length=2)
        return x * lax.psum(x, "devices")

    start = np.array([0.3, 0.7])
    program = Program(jax.grad(lambda x: spread(on_device)(x).sum()), start.astype(np.float32))
    expected = 2 * np.sin(np.sin(start)).sum() * np.cos(np.sin(start)) * np.cos(start)
    assert program.precision.is_double, program.not_widened
    np.testing.assert_allclose(program(start), expected, rtol=1e-13)
