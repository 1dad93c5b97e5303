"""Random probes belong to the example, not to its device or micro-batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from curvature._core.split import Split
from curvature.preconditioners import SquaredGradients
from tests import parallel
from tests.parallel import assert_close, forward

pytestmark = pytest.mark.usefixtures("float64")

MODES = parallel.modes(devices=2)
PARAMS, BATCH = parallel.make_params(), parallel.make_batch(10)


def many_layouts(params, batch):
    logits = forward(params, batch)
    return {
        "by_example": logits,
        "flattened": jnp.sin(logits).reshape(-1),
        "time_major": jnp.cos(logits).T,
        # Its length equals the size of a micro-batch, and still it holds no examples.
        "shared": jnp.tanh(params["first"].sum(axis=1))[:4],
    }


def coupled_loss(outputs, batch):
    terms = outputs["by_example"] + outputs["flattened"].reshape(-1, 4) + outputs["time_major"].T
    losses = jnp.exp(terms / 4 + outputs["shared"][None]).sum(axis=1)
    return jnp.sum(batch["mask"] * losses), jnp.sum(batch["mask"])


def probes(params, batch, **options):
    operator = curvature.gauss_newton(many_layouts, coupled_loss, params, batch=batch, **options)
    squares = SquaredGradients(num_samples=1)
    key = jax.random.key(1)
    return operator.sample(key), squares.update(squares.init(params), operator, key)


@functools.cache
def unsplit_probes():
    return jax.jit(probes)(PARAMS, BATCH)


@pytest.mark.parametrize(
    ("mode", "size"),
    [
        ("pmap", None),
        ("shard_map", 4),
        pytest.param("one_device", 4, marks=pytest.mark.slow),
        pytest.param("explicit_batch", 4, marks=pytest.mark.slow),
    ],
)
@pytest.mark.rotating
def test_samples_ignore_the_split_wherever_the_outputs_hold_their_examples(mode, size):
    split = functools.partial(probes, microbatch_size=size, axis_name=MODES[mode].axis_name)
    assert_close(MODES[mode].run(split, PARAMS, BATCH), unsplit_probes(), 1e-10)


@pytest.mark.parametrize("mode", ["one_device", "shard_map", "auto_batch", "explicit_params"])
def test_parts_number_their_rows_and_join_them_in_the_order_of_the_batch(mode):
    def rows(params, batch):
        split = Split(batch, 4, MODES[mode].axis_name)

        def of_part(part):
            assert part.size <= 4
            return part.batch["x"], part.row_indices(3 * part.size)

        return split.concatenate(of_part)

    x, numbers = MODES[mode].run(rows, PARAMS, BATCH)
    np.testing.assert_array_equal(x, BATCH["x"])
    np.testing.assert_array_equal(numbers, np.arange(30))


@pytest.mark.parametrize("mode", ["auto_batch", "explicit_batch"])
def test_keys_in_a_sharded_batch_stay_with_their_examples_in_tiny_micro_batches(mode):
    def total(params, batch, size=None):
        batch = batch["mask"], jax.vmap(jax.random.key)(batch["seed"])
        return Split(batch, size, None).sum(
            lambda part: jnp.sum(part.batch[0] * jax.vmap(jax.random.normal)(part.batch[1]))
        )

    batch = {**BATCH, "seed": np.arange(10)}
    found = MODES[mode].run(functools.partial(total, size=1), PARAMS, batch)
    assert_close(found, jax.jit(total)(PARAMS, batch), 1e-12)
