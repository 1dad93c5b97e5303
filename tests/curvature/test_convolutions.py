"""Convolutions inside a solver's loop are put into the layout that the CPU has a kernel for."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import curvature
from curvature._convolutions import with_fast_convolutions
from tests import parallel, tiny_models
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

FAST = "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"


def layouts(fn, *args):
    text = jax.jit(fn).lower(*args).as_text()
    return set(re.findall(r"dim_numbers = (\[.*?\]x\[.*?\]->\[.*?\]),", text))


def test_rewriting_keeps_the_values_of_strided_dilated_and_grouped_convolutions():
    def loss(images, kernel):
        maps = lax.conv_general_dilated(
            images, kernel, (2, 1), ((1, 0), (2, 1)), rhs_dilation=(1, 2), feature_group_count=2
        )
        return jnp.sin(maps).sum()

    def gradients(*both):
        return lax.cond(True, jax.grad(jax.checkpoint(loss), (0, 1)), lambda *x: x, *both)

    def rewritten(*both):
        return with_fast_convolutions(lambda: gradients(*both))

    both = normal(0, 3, 4, 5, 7), normal(1, 6, 2, 3, 2)
    assert_close(jax.jit(rewritten)(*both), jax.jit(gradients)(*both), 1e-12)
    assert layouts(rewritten, *both) == {FAST} != layouts(gradients, *both)


def test_a_product_in_microbatches_on_devices_has_only_fast_convolutions():
    forward_fn, loss_fn, params, batch, _ = tiny_models.convolutional()
    batch = jax.tree.map(lambda leaf: leaf.repeat(4, axis=0), batch)
    runner = parallel.modes(4)["shard_map"]

    def product(params, batch):
        options = dict(batch=batch, microbatch_size=2, axis_name=runner.axis_name)
        return curvature.gvp(forward_fn, loss_fn, params, params, **options)

    with runner.context():
        assert layouts(runner.jit(product), *runner.place(params, batch)) == {FAST}
