"""`kronecker_descent` on given gradients: what it converges to, and what it must not depend on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import optimizers
from benchmarks.tasks import transformer
from curvature.extend import trees
from optimizers._descent import factors, layout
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


@pytest.mark.parametrize("rounding", ["float32", "bfloat16"])
def test_the_factors_tend_to_the_inverse_roots_of_a_kronecker_covariance(rounding, monkeypatch):
    def root(seed, size):
        axes = np.linalg.qr(normal(seed, size, size))[0]
        return axes * np.geomspace(1, 0.2, size) @ axes.T

    # An accelerator's default precision rounds the operands of a product.
    def times(*operands):
        return jnp.matmul(*(x.astype(rounding).astype(x.dtype) for x in operands))

    monkeypatch.setattr(factors, "times", times)
    left, right, shape = root(0, 16), root(1, 8), layout.layout_of((64, 16, 8))
    samples = np.float32(left @ normal(2, 300, 64, 16, 8) @ right)

    def learn(pair, sample):
        white = factors.whiten(shape, pair, sample)
        sizes = (jnp.mean(x, (1, 2), keepdims=True) for x in (white**2, abs(sample)))
        return factors.learn(shape, pair, white, *factors.lesson(*sizes)), None

    pair, _ = jax.lax.scan(learn, tuple(map(jnp.zeros, shape.factor_shapes())), samples)
    for found, truth in zip(factors.blocks_of(shape, pair), (left, right), strict=True):
        # At the fixed point, FCF + F / 2 = I up to a scale. Unwhitened, these would span 25 times.
        assert np.linalg.eigvalsh(found).min() > 0
        found = np.mean(found, axis=(0, 1))
        values = scipy.linalg.eigvals(found @ truth @ truth @ found, np.eye(len(found)) - found / 2)
        assert values.real.max() / values.real.min() < 1.5


def test_whitening_is_the_product_with_two_block_diagonal_matrices():
    shape, matrix = layout.layout_of((131, 67)), np.float32(normal(0, 1, 131, 67))
    pair = tuple(np.float32(normal(1, *each)) for each in shape.factor_shapes())
    left, right = (scipy.linalg.block_diag(*x[0]) for x in factors.blocks_of(shape, pair))
    expected = left[:131, :131] @ matrix[0] @ right[:67, :67]
    assert not left[0, -1] and right[0, -1]
    assert_close(factors.whiten(shape, pair, matrix)[0], expected, 1e-5)


MAGNITUDES = st.sampled_from([0, 1e-45, 1e-39, 1.2e-38, 1e-33, 1e-20, 1, 1e20, 1e33, 3.4e38])
BURSTS = st.lists(st.tuples(MAGNITUDES, MAGNITUDES, st.integers(1, 20)), min_size=3, max_size=12)


@given(BURSTS, st.sampled_from([0, 1e-30, 1, 1e25]), st.booleans())
def test_finite_gradients_of_any_size_give_finite_updates_and_states(bursts, start, is_even):
    """In each burst one entry has a size of its own."""
    *sizes, counts = np.transpose(bursts)
    most, first = (np.resize(np.repeat(each, counts.astype(int)), 60) for each in sizes)

    def sized(draws):
        entries = np.sign(draws) if is_even else np.tanh(draws)
        scales = np.where(np.arange(draws[0].size) == 0, first[:, None], most[:, None])
        return np.float32(entries * scales.reshape(draws.shape))

    params = jax.tree.map(lambda leaf: np.float32(start) * leaf, PARAMS)
    state, updates = scan(OPTIMIZER, params, jax.tree.map(sized, gradients(PARAMS, 60)))
    assert np.isfinite(flat((state, updates))).all() and state.descent.steps == 60


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_scale_of_the_loss_changes_no_step(scale):
    grads = gradients(PARAMS)
    scaled = jax.tree.map(lambda leaf: np.float32(scale) * leaf, grads)
    assert_close(updates_for(PARAMS, scaled), updates_for(PARAMS, grads), 1e-6)


def test_steps_are_proportional_to_parameters_of_at_least_the_usual_size():
    larger, grads = jax.tree.map(lambda leaf: 1000 * leaf, PARAMS), gradients(PARAMS)
    assert_close(flat(updates_for(larger, grads)), 1000 * flat(updates_for(PARAMS, grads)), 1e-5)


def test_a_placeholder_in_init_changes_no_step():
    def init(params):
        return OPTIMIZER.init(jax.tree.map(jnp.zeros_like, params))

    grads, blind = gradients(PARAMS), optax.GradientTransformation(init, OPTIMIZER.update)
    assert_close(updates_for(PARAMS, grads, blind), updates_for(PARAMS, grads), 1e-6)


def test_init_takes_what_adams_takes_and_an_integer_stays_as_it_is():
    params = {"kernel": PARAMS["kernel"], "counter": 3, "none": None, "empty": np.zeros((0, 2))}
    state = OPTIMIZER.init(params)
    described = jax.eval_shape(lambda: params)
    assert jax.tree.map(jnp.shape, OPTIMIZER.init(described)) == jax.tree.map(jnp.shape, state)
    grads = jax.grad(lambda p: p["counter"] * p["kernel"].sum(), allow_int=True)(params)
    after = optax.apply_updates(params, OPTIMIZER.update(grads, state, params)[0])
    assert after["counter"] == 3 and np.all(after["kernel"] < params["kernel"])
    assert OPTIMIZER.update({}, OPTIMIZER.init({}))[0] == {}


@pytest.mark.filterwarnings("error")
def test_a_constant_rate_that_was_meant_for_adam_is_warned_about():
    with pytest.warns(UserWarning, match="rate for Adam"):
        optimizers.kronecker_descent(1e-3)
    for rate in 0.0, 0.1, optax.constant_schedule(1e-3):
        optimizers.kronecker_descent(rate)


def test_gradients_that_stay_non_finite_end_in_nan_and_not_in_silence():
    grads = gradients(PARAMS, 60)
    grads["bias"][5:, 0] = np.inf
    state, updates = scan(OPTIMIZER, PARAMS, grads)
    assert not updates["kernel"][5:55].any() and np.isnan(updates["kernel"][55:]).all()
    assert state.refusals == 55 and np.isfinite(flat(state)).all()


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


@pytest.mark.parametrize("factor", [1e6, 1e30, 1e-20])
def test_a_huge_or_tiny_first_gradient_is_forgotten_at_the_second(factor):
    grads, other = gradients(PARAMS), gradients(PARAMS)
    for name in PARAMS:
        grads[name][0] *= np.float32(factor)
        other[name][0] *= np.float32(-1e12)
    found, expected = (updates_for(PARAMS, each)["kernel"][1:] for each in (grads, other))
    assert_close(found, expected, 0.05)


@pytest.mark.parametrize("mask", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_a_masked_entry_changes_the_steps_as_a_zero_would(mask):
    masked, zeroed = (jax.tree.map(np.copy, PARAMS) for _ in range(2))
    for name in PARAMS:
        masked[name].flat[0], zeroed[name].flat[0] = mask, 0
    grads = gradients(PARAMS)
    assert_close(updates_for(masked, grads), updates_for(zeroed, grads), 1e-5)


def test_a_step_promotes_no_dtype_and_no_rank():
    params = [np.ones((3, 2), dtype) for dtype in (jnp.bfloat16, np.float32, np.complex64)]
    params += [np.ones(3, np.complex64), np.ones((70, 70), np.float32)]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        updates, _ = jax.eval_shape(
            lambda: OPTIMIZER.update(params, OPTIMIZER.init(params), params)
        )
    assert [each.dtype for each in updates] == [each.dtype for each in params]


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
    early, late = (scan(OPTIMIZER, heads, grads[:n])[0].descent.left for n in (40, 200))
    assert np.all(np.any(early != late, axis=(1, 2)))


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((6, 64, 8, 8), (6, 64, 64)),
        ((8, 8, 32, 128), (64, 32, 128)),
        ((16, 16, 3, 96), (1, 768, 96)),
    ],
)
def test_scanned_heads_and_experts_are_told_from_convolutions(shape, view):
    assert layout.as_matrices(shape) == view


def test_params_may_hold_what_has_no_gradient_as_an_equinox_model_does():
    grads = {"kernel": PARAMS["kernel"], "activation": None}
    model = grads | {"activation": jnp.tanh}
    optimizer = optimizers.kronecker_descent(weight_decay=0.1)
    updates, _ = jax.eval_shape(lambda: optimizer.update(grads, optimizer.init(grads), model))
    assert jax.tree.structure(updates) == jax.tree.structure(grads)


def test_a_trained_matrix_takes_shorter_steps_than_a_random_one_of_its_spread():
    random = normal(0, 64, 64)
    trained = random + 0.5 * normal(1, 64, 3) @ normal(2, 3, 64)
    params = [np.float32(each / abs(each - each.mean()).mean()) for each in (random, trained)]
    first, second = updates_for(params, gradients(params))
    # Later on, the one that has travelled further takes longer steps.
    assert_close(10 * second[0], first[0], 1e-4)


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


def lowered(shapes):
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return jax.jit(OPTIMIZER.update).lower(params, jax.eval_shape(OPTIMIZER.init, params), params)


def test_the_number_of_matrix_products_does_not_grow_with_small_leaves_of_one_shape():
    few, many = (lowered([(40, 64)] * count).as_text().count("dot_general") for count in (1, 30))
    assert many == few > 0


def test_a_step_has_one_conditional_no_loop_and_no_product_in_full_precision():
    text = lowered([(300, 200), (200,), (3, 3, 4, 8), (20_000, 8)]).as_text()
    assert text.count("stablehlo.case") + text.count("stablehlo.if") == 1
    assert "stablehlo.while" not in text and "HIGHEST" not in text


def test_a_large_table_takes_no_factors_and_is_scaled_entry_by_entry():
    table = np.zeros((9000, 2), np.float32)
    grads = gradients(table)
    scales = np.float32(np.geomspace(1e-2, 1e2, table.size).reshape(table.shape))
    assert_close(updates_for(table, scales * grads), updates_for(table, grads), 1e-4)
