"""Products do not depend on how the batch is split."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P

import curvature
from curvature.likelihoods import Categorical
from tests import parallel
from tests.parallel import assert_close, forward, masked_loss, mean_loss, summed_loss

pytestmark = pytest.mark.usefixtures("float64")

MODES = parallel.modes(devices=2)
PARAMS, VECTOR, BATCH = parallel.make_params(), parallel.make_params(1), parallel.make_batch(10)
LOSSES = {
    "mean": (mean_loss, Categorical(), "mean"),
    "sum": (summed_loss, Categorical(), "sum"),
    "masked": (masked_loss, Categorical(weights=lambda batch: batch["mask"]), "mean"),
}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@functools.cache
def dense_matrices(loss):
    """Return the Hessian and the Gauss-Newton matrix, which is also the Fisher matrix."""
    point, unravel = ravel_pytree(PARAMS)

    def model(point):
        return forward(unravel(point), BATCH)

    def value(logits):
        result = LOSSES[loss][0](logits, BATCH)
        return result[0] / result[1] if loss == "masked" else result

    @jax.jit
    def matrices(point):
        jacobian, inner = jax.jacfwd(model)(point), jax.hessian(value)(model(point))
        outer = jnp.einsum("abi,abcd,cdj->ij", jacobian, inner, jacobian)
        return jax.hessian(lambda point: value(model(point)))(point), outer

    return tuple(map(np.asarray, matrices(point)))


def products(params, batch, loss, **options):
    loss_fn, likelihood, reduction = LOSSES[loss]
    options.update(batch=batch, reduction=reduction, damping=0.1)
    return [
        curvature.hvp(lambda p, b: loss_fn(forward(p, b), b), params, VECTOR, **options),
        curvature.gvp(forward, loss_fn, params, VECTOR, **options),
        curvature.fvp(forward, likelihood, params, flat(VECTOR), **options),
    ]


# Each way to place arrays, and each loss, runs once in the quick suite.
QUICK_LOSS = {
    "one_device": "mean",
    "shard_map": "masked",
    "pmap": "sum",
    "auto_batch": "masked",
    "explicit_batch": "masked",
    "mixed_params": "mean",
}
ON_TWO_MODES = ["shard_map", pytest.param("explicit_params", marks=pytest.mark.slow)]


def product_cases():
    for mode in MODES:
        for size in (4, None) if MODES[mode].axis_name else (4,):
            for loss in LOSSES:
                is_quick = size == 4 and QUICK_LOSS.get(mode) == loss
                yield pytest.param(mode, size, loss, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("mode", "microbatch_size", "loss"), list(product_cases()))
@pytest.mark.rotating
def test_products_on_ten_examples_equal_the_unsplit_dense_ones(mode, microbatch_size, loss):
    options = dict(microbatch_size=microbatch_size, axis_name=MODES[mode].axis_name)
    found = MODES[mode].run(functools.partial(products, loss=loss, **options), PARAMS, BATCH)
    hessian, outer = dense_matrices(loss)
    expected = [matrix @ flat(VECTOR) + 0.1 * flat(VECTOR) for matrix in (hessian, outer, outer)]
    assert_close(list(map(flat, found)), expected, 1e-10)


@pytest.mark.parametrize("mode", ON_TWO_MODES)
def test_a_split_operator_is_solved_and_made_dense(mode):
    def use_operator(params, batch):
        options = dict(microbatch_size=4, axis_name=MODES[mode].axis_name, damping=0.1)
        operator = curvature.gauss_newton(forward, masked_loss, params, batch=batch, **options)
        solve = curvature.conjugate_gradient(operator, VECTOR, x0=params, rtol=1e-13)
        return operator.to_dense(), solve.solution

    dense, solution = MODES[mode].run(use_operator, PARAMS, BATCH)
    expected = dense_matrices("masked")[1] + 0.1 * np.eye(len(dense))
    assert_close(
        (dense, flat(solution)), (expected, np.linalg.solve(expected, flat(VECTOR))), 1e-10
    )


@pytest.mark.slow
def test_a_product_on_explicit_axes_needs_no_jit():
    mode = MODES["explicit_params"]
    params, batch = mode.place(PARAMS, BATCH)
    with mode.context():
        found = curvature.gvp(forward, mean_loss, params, VECTOR, batch=batch, microbatch_size=4)
    assert_close(flat(found), dense_matrices("mean")[1] @ flat(VECTOR), 1e-10)


@pytest.mark.parametrize("mode", ON_TWO_MODES)
def test_the_gradient_of_a_split_product_is_the_unsplit_one(mode):
    def gradient(params, batch, **options):
        def curvature_along_vector(params):
            product = curvature.gvp(forward, masked_loss, params, VECTOR, batch=batch, **options)
            return sum(jnp.sum(product[name] * VECTOR[name]) for name in VECTOR)

        return jax.grad(curvature_along_vector)(params)

    split = functools.partial(gradient, microbatch_size=4, axis_name=MODES[mode].axis_name)
    assert_close(MODES[mode].run(split, PARAMS, BATCH), jax.jit(gradient)(PARAMS, BATCH), 1e-10)


def centred(params, batch, axis_name=None):
    """A model that couples examples as batch norm does."""
    hidden = jnp.tanh(batch["x"] @ params["first"] + params["bias"])
    mean = hidden.mean(axis=0, keepdims=True)
    mean = mean if axis_name is None else jax.lax.pmean(mean, axis_name)
    return (hidden - mean) @ params["second"]


@jax.jit
def centred_product(batch):
    return curvature.gvp(centred, mean_loss, PARAMS, VECTOR, batch=batch)


def test_ghost_statistics_are_those_of_each_micro_batch_of_neighbours():
    halves = [jax.tree.map(lambda leaf, i=i: leaf[i : i + 5], BATCH) for i in (0, 5)]
    expected = sum(flat(centred_product(half)) for half in halves) / 2
    ghost = curvature.ghost_batches(centred)
    found = curvature.gvp(ghost, mean_loss, PARAMS, VECTOR, batch=BATCH, microbatch_size=5)
    assert_close(flat(found), expected, 1e-10)
    assert np.abs(expected - flat(centred_product(BATCH))).max() > 1e-3


@pytest.mark.parametrize("mode", ["pmap", "shard_map", "shard_map_unchecked"])
def test_batch_statistics_that_the_model_averages_over_devices_are_the_whole_batchs(mode):
    axis_name = MODES[mode].axis_name

    def product(params, batch):
        model = functools.partial(centred, axis_name=axis_name)
        return curvature.gvp(model, mean_loss, params, VECTOR, batch=batch, axis_name=axis_name)

    assert_close(MODES[mode].run(product, PARAMS, BATCH), centred_product(BATCH), 1e-10)


def test_independent_problems_may_lie_along_another_shard_map_axis():
    def product(params, batch):
        params = jax.tree.map(lambda leaf: leaf[0], params)
        options = dict(batch=batch, microbatch_size=4, axis_name="data")
        return curvature.gvp(forward, mean_loss, params, params, **options)["bias"][None]

    both = jax.tree.map(lambda *leaves: np.stack(leaves), VECTOR, PARAMS)
    mode = parallel.OnMesh((2, 2), specs=dict.fromkeys(PARAMS, P("model")))
    mapped = jax.shard_map(product, in_specs=(P("model"), P("data")), out_specs=P("model"))
    expected = dense_matrices("mean")[1] @ flat(PARAMS)
    assert_close(mode.run(mapped, both, BATCH)[1], expected[:8], 1e-10)


def product_with(**options):
    return lambda p, batch: curvature.gvp(forward, mean_loss, p, p, batch=batch, **options)


def test_a_forgotten_shard_map_axis_is_named():
    with pytest.raises(ValueError, match=r"too large.*axis_name='data'"):
        parallel.OnMesh((2, 1), axis_name="data").run(product_with(), PARAMS, BATCH)


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        (dict(axis_name="data"), BATCH, "axis_name.*not bound.*leave axis_name out"),
        (dict(microbatch_size=0), BATCH, "microbatch_size is 0"),
        (dict(microbatch_size=2.5), BATCH, "microbatch_size is 2.5"),
        (dict(microbatch_size=4), {**BATCH, "edges": np.ones(7)}, r"\['edges'\] has 7.*context"),
        (dict(microbatch_size=4), {"x": 1.0}, "needs a batch with examples"),
        (dict(reduction="none"), BATCH, "reduction is 'none'"),
    ],
)
def test_a_batch_that_cannot_be_split_as_asked_is_refused(options, batch, message):
    with pytest.raises(ValueError, match=message):
        product_with(**options)(PARAMS, batch)


@pytest.mark.parametrize("mode", ["pmap", "shard_map"])
def test_batch_statistics_that_each_device_takes_alone_are_refused(mode):
    def product(params, batch):
        options = dict(batch=batch, axis_name=MODES[mode].axis_name)
        return curvature.gvp(centred, mean_loss, params, VECTOR, **options)

    with pytest.raises(ValueError, match=r"couples the examples.*batch norm"):
        MODES[mode].run(product, PARAMS, BATCH)
