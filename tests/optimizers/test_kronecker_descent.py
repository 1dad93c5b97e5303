"""`kronecker_descent` on given gradients: what it converges to, and what it must not depend on."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

import optimizers
from benchmarks.tasks import transformer
from curvature.extend import trees
from optimizers._descent import tiles, whitening
from tests.oracles import assert_close, flat, normal

OPTIMIZER = optimizers.kronecker_descent()
PARAMS = {"bias": np.zeros(5, np.float32), "kernel": np.float32(normal(0, 7, 5))}


def gradients(params, steps=12):
    def draw(leaf):
        return normal(1, steps, *np.shape(leaf)).astype(np.result_type(leaf))

    return jax.tree.map(draw, params)


@functools.partial(jax.jit, static_argnums=0)
def scan(optimizer, params, grads):
    """Return the last state and all the updates, for gradients stacked on a leading axis."""

    def step(state, grads):
        return optimizer.update(grads, state, params)[::-1]

    return jax.lax.scan(step, optimizer.init(params), grads)


def updates_for(params, grads, optimizer=OPTIMIZER):
    return jax.device_get(scan(optimizer, params, grads)[1])


def test_the_factors_tend_to_the_inverse_roots_of_a_kronecker_covariance():
    def root(seed, size):
        axes = np.linalg.qr(normal(seed, size, size))[0]
        return axes * np.geomspace(1, 0.2, size) @ axes.T

    left, right = root(0, 16), root(1, 8)
    samples = np.float32(left @ normal(2, 300, 64, 16, 8) @ right)

    def learn(factors, sample):
        return factors.learn(sample, True), None

    factors, _ = jax.lax.scan(learn, whitening.first_factors(samples[0]), samples)
    for found, given in zip(factors, (left, right), strict=True):
        # At the fixed point, FCF + F / 10 = I up to a scale. Unwhitened, these would span 25 times.
        found = np.mean(found, axis=0)
        values = scipy.linalg.eigvals(
            found @ given @ given @ found, np.eye(len(found)) - found / 10
        )
        assert values.real.max() / values.real.min() < 1.5


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_scale_of_the_loss_changes_no_step(scale):
    grads = gradients(PARAMS)
    scaled = jax.tree.map(lambda leaf: np.float32(scale) * leaf, grads)
    assert_close(updates_for(PARAMS, scaled), updates_for(PARAMS, grads), 1e-6)


def test_a_gradient_that_falls_to_the_least_normal_number_gives_finite_steps():
    grads = np.float32([[1.0], [1.2e-38], [1.0]])
    assert np.all(updates_for(np.zeros(1, np.float32), grads) < 0)


def test_steps_are_proportional_to_the_initial_parameters():
    larger, grads = jax.tree.map(lambda leaf: 1000 * leaf, PARAMS), gradients(PARAMS)
    assert_close(flat(updates_for(larger, grads)), 1000 * flat(updates_for(PARAMS, grads)), 1e-5)


@pytest.mark.parametrize("leaf", ["bias", "kernel"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("when", [0, 5])
def test_a_non_finite_gradient_gives_a_zero_update_and_leaves_no_trace(leaf, bad, when):
    optimizer, grads = decaying(), gradients(PARAMS)
    grads[leaf][when].flat[3] = bad
    found = updates_for(PARAMS, grads, optimizer)
    # The same gradients, with the bad one last.
    order = [*np.delete(range(12), when), when]
    expected = updates_for(PARAMS, jax.tree.map(lambda x: x[order], grads), optimizer)
    for name in PARAMS:
        assert not found[name][when].any()
        np.testing.assert_array_equal(found[name][order], expected[name])


@pytest.mark.parametrize("factor", [1e6, 1e30])
def test_within_five_steps_of_a_huge_gradient_the_steps_are_of_their_usual_size(factor):
    grads = gradients(PARAMS, steps=12)
    usual = updates_for(PARAMS, grads)
    for leaf in grads.values():
        leaf[6] *= np.float32(factor)
    found = updates_for(PARAMS, grads)
    for name in PARAMS:
        ratios = [
            np.linalg.norm(a) / np.linalg.norm(b)
            for a, b in zip(found[name], usual[name], strict=True)
        ]
        assert max(ratios) < 2 and ratios[-1] > 1 / 2


@functools.cache
def decaying():
    mask = {"bias": False, "kernel": True}
    return optimizers.kronecker_descent(0.5, weight_decay=0.01, weight_decay_mask=mask)


def test_weight_decay_is_decoupled_and_scaled_by_the_rate():
    params, grads = PARAMS | {"bias": np.ones(5, np.float32)}, gradients(PARAMS)
    plain, found = updates_for(params, grads), updates_for(params, grads, decaying())
    assert_close(found["bias"], 0.5 * plain["bias"], 1e-6)
    assert_close(found["kernel"], 0.5 * (plain["kernel"] - 0.01 * params["kernel"]), 1e-6)
    with pytest.raises(ValueError, match="weight_decay needs params"):
        jax.eval_shape(lambda: decaying().update(params, decaying().init(params)))


def test_leaves_of_any_form_take_the_steps_of_their_matrices():
    given = {
        "stacked": np.float32(normal(0, 3, 6, 4)) * np.float32([1, 2, 3])[:, None, None],
        "window_first": np.float32(normal(1, 3, 3, 2, 4)),
        "window_last": np.float32(normal(2, 4, 2, 3, 3)),
        "heads": np.float32(normal(3, 8, 2, 2)),
        "wide": np.float32(normal(4, 4, 6)),
    }

    def as_matrices(tree):
        """Leave a leading axis of steps alone, where there is one."""
        lead = tree["wide"].shape[:-2]
        return [
            *np.moveaxis(tree["stacked"], -3, 0),
            tree["window_first"].reshape(*lead, 18, 4),
            tree["window_last"].reshape(*lead, 4, 18),
            tree["heads"].reshape(*lead, 8, 4),
            tree["wide"].swapaxes(-1, -2),
        ]

    grads = gradients(given)
    expected = updates_for(as_matrices(given), as_matrices(grads))
    assert_close(as_matrices(updates_for(given, grads)), expected, 1e-5)


def test_tiles_hold_each_entry_once_and_give_it_back():
    shapes = (), (0, 3), (70, 3), (3, 70), (2, 65, 130), (1, 9, 1), (3, 3, 5, 7), (2, 2, 4, 4)
    leaves = [np.arange(1.0, math.prod(shape) + 1).reshape(shape) for shape in shapes]

    @jax.jit
    def there_and_back(leaves):
        stacks = tiles.stacks_of(leaves)
        gathered = [stack.gather(leaves) for stack in stacks]
        return gathered, [s.scatter(x, leaves) for s, x in zip(stacks, gathered, strict=True)]

    gathered, scattered = jax.device_get(there_and_back(leaves))
    np.testing.assert_array_equal(
        np.sort(flat(gathered)[flat(gathered) > 0]), np.sort(flat(leaves))
    )
    returned = {index: leaf for part in scattered for index, leaf in part.items()}
    assert sorted(returned) == [0, 2, 3, 4, 5, 6, 7]
    for index, leaf in returned.items():
        np.testing.assert_array_equal(leaf, leaves[index])


def fit(loss, params, steps):
    optimizer = optimizers.kronecker_descent(
        optax.linear_schedule(1.0, 0.0, steps // 2, steps // 2)
    )

    def step(carry, index):
        params, state = carry
        grads = jax.tree.map(jnp.conj, jax.grad(loss)(params, index))
        updates, state = optimizer.update(grads, state, params)
        assert jax.tree.map(jnp.result_type, updates) == jax.tree.map(jnp.result_type, params)
        return (optax.apply_updates(params, updates), state), None

    run = jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), np.arange(steps))[0][0])
    return jax.device_get(run(params))


def test_half_precision_complex_and_scalar_leaves_reach_their_targets(float64):
    start = {
        "half": jnp.asarray(normal(0, 4, 3), jnp.bfloat16),
        "complex": np.complex64(normal(1, 4, 3) + 1j * normal(2, 4, 3)),
        "scalar": 0.3,
        "empty": np.zeros((0, 2)),
    }
    targets = {"half": 0.5, "complex": 1 - 0.5j, "scalar": -1.0, "empty": 0.0}

    def loss(params, _):
        errors = jax.tree.leaves(jax.tree.map(jnp.subtract, params, targets))
        return sum(jnp.sum(error.real**2 + error.imag**2) for error in errors)

    for name, leaf in fit(loss, start, 400).items():
        np.testing.assert_allclose(np.complex128(leaf), targets[name], atol=0.02)


def test_lora_factors_that_start_at_zero_fit_a_matrix_of_their_rank():
    target = normal(0, 20, 2) @ normal(1, 2, 12) / 10
    start = {"a": np.float32(normal(2, 20, 2) / 20**0.5), "b": np.zeros((2, 12), np.float32)}
    found = fit(lambda p, _: jnp.sum((p["a"] @ p["b"] - target) ** 2), start, 400)
    assert_close(found["a"] @ found["b"], target, 0.01)


def test_rows_of_an_embedding_that_no_batch_holds_stay_near_their_start():
    table, ids = (
        np.float32(normal(0, 200, 4)),
        np.random.default_rng(0).integers(100, size=(600, 8)),
    )
    found = fit(lambda p, index: jnp.sum((p[jnp.asarray(ids)[index]] - 1) ** 2), table, 600)
    np.testing.assert_allclose(found[:100], 1, atol=0.1)
    np.testing.assert_array_equal(found[100:], table[100:])


def test_a_gradient_that_never_changes_gives_ever_shorter_steps():
    # As at a bound, or while a schedule waits at zero.
    constant = jax.tree.map(lambda leaf: np.repeat(leaf, 2000, axis=0), gradients(PARAMS, 1))
    lengths = np.linalg.norm(updates_for(PARAMS, constant)["kernel"], axis=(1, 2))
    assert lengths[-1] < lengths[500] < np.linalg.norm(PARAMS["kernel"])


@pytest.mark.parametrize("cycle", [2, 4, 8])
def test_each_of_the_heads_that_take_turns_goes_on_learning_its_factors(cycle):
    heads = np.float32(normal(0, 8, 6, 4))
    is_active = np.arange(200)[:, None] % cycle == np.arange(8) % cycle
    grads = gradients(heads, 200) * is_active[:, :, None, None]
    early, late = (scan(OPTIMIZER, heads, grads[:n])[0].descent.stacks[0] for n in (40, 200))
    assert np.all(np.any(early.factors.left != late.factors.left, axis=(1, 2)))


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((6, 64, 8, 8), (6, 64, 64)),
        ((8, 8, 32, 128), (64, 32, 128)),
        ((16, 16, 3, 96), (1, 768, 96)),
    ],
)
def test_scanned_heads_and_experts_are_told_from_convolutions(shape, view):
    assert tiles.as_matrices(shape) == view


def test_params_may_hold_what_has_no_gradient_as_an_equinox_model_does():
    grads = {"kernel": PARAMS["kernel"], "activation": None}
    model = grads | {"activation": jnp.tanh}
    optimizer = optimizers.kronecker_descent(weight_decay=0.1)
    updates, _ = jax.eval_shape(lambda: optimizer.update(grads, optimizer.init(grads), model))
    assert jax.tree.structure(updates) == jax.tree.structure(grads)


def test_a_trained_matrix_takes_shorter_steps_than_a_random_one_of_its_spread():
    random = normal(0, 64, 64)
    trained = random + 0.5 * normal(1, 64, 3) @ normal(2, 3, 64)
    params = [np.float32(random / random.std()), np.float32(trained / trained.std())]
    first, second = updates_for(params, gradients(params))
    assert_close(10 * second, first, 1e-4)


def distilgpt2_shapes():
    matrices = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    vectors = [(768,)] * 4 + [shape[1:] for shape in matrices]
    return [(50257, 768), (1024, 768), (768,), (768,), *(matrices + vectors) * 6]


@pytest.mark.parametrize(
    "shapes",
    [
        [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(lambda: transformer.init(0)))],
        distilgpt2_shapes(),
        [(1_000_000, 4), (4,)],
    ],
    ids=["transformer", "distilgpt2", "narrow_embedding"],
)
def test_the_state_is_at_most_four_times_the_parameters(shapes):
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    assert trees.size(jax.eval_shape(OPTIMIZER.init, params)) <= 4 * trees.size(params)


def test_the_number_of_matrix_products_does_not_grow_with_the_leaves():
    def products(count):
        params = [jax.ShapeDtypeStruct((40 + i, 64), "float32") for i in range(count)]
        state = jax.eval_shape(OPTIMIZER.init, params)
        return str(jax.make_jaxpr(OPTIMIZER.update)(params, state)).count("dot_general")

    assert products(30) == products(1) > 0
