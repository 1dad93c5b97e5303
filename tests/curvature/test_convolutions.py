"""Convolutions inside a solver's loop are put into the layout that the CPU has a kernel for."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import curvature
from curvature._core.convolutions import with_fast_convolutions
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


def strided_loss(kernels, images):
    for kernel in kernels:
        images = jnp.tanh(lax.conv(images, kernel, (2, 2), "SAME"))
    return (images**2).mean()


def strided_product(kernels, images):
    return curvature.hvp(strided_loss, kernels, kernels, batch=images)


def strided_problem():
    return [normal(0, 4, 1, 3, 3), normal(1, 5, 4, 3, 3)], normal(2, 8, 1, 12, 12)


def test_the_compiler_keeps_the_layouts_of_a_hessian_product_in_a_loop():
    def solve(kernels, images, count):
        A = curvature.hessian(strided_loss, kernels, batch=images)
        return lax.fori_loop(0, count, lambda _, vector: A @ vector, kernels)

    text = jax.jit(solve).lower(*strided_problem(), 2).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}


def test_a_hessian_product_does_not_gather_a_sharded_batch():
    kernels, images = strided_problem()
    rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    sharded = jax.device_put(images, rows)
    compiled = jax.jit(strided_product).lower(kernels, sharded).compile()
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    gradient = jax.grad(lambda kernels: strided_loss(kernels, images))
    expected = jax.jit(lambda: jax.jvp(gradient, (kernels,), (kernels,))[1])()
    assert_close(compiled(kernels, sharded), expected, 1e-11)


@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
def test_a_hessian_product_is_the_same_on_parts_of_the_batch(transform):
    kernels, images = strided_problem()

    def product(part):
        return curvature.hvp(strided_loss, kernels, kernels, batch=part, axis_name="rows")

    def on_parts(images):
        if transform == "vmap":
            parts = images.reshape(4, -1, *images.shape[1:])
            return jax.vmap(product, axis_name="rows", out_axes=None)(parts)
        specs = dict(in_specs=PartitionSpec("rows"), out_specs=PartitionSpec())
        return jax.shard_map(product, mesh=Mesh(jax.devices(), "rows"), **specs)(images)

    assert_close(jax.jit(on_parts)(images), jax.jit(strided_product)(kernels, images), 1e-11)
