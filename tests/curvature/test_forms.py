"""The four structured forms, against dense matrices."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvature
from curvature import likelihoods
from tests import oracles, parallel
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

KEY = jax.random.key(0)
PARAMS = parallel.make_params(inputs=3, hidden=4, classes=3)
BATCH = parallel.make_batch(20, inputs=3, classes=3)
SIZE = len(flat(PARAMS))
FORMS = {
    "kronecker": curvature.kronecker,
    "low_rank": functools.partial(curvature.low_rank, rank=8),
    "diagonal": curvature.diagonal_form,
    "dense": curvature.dense_form,
}
MANY = 20_000
# An entry from this many samples is right to about 1%, and the worst of them to a few times that.
NOISE = 0.04


def matrix(params=PARAMS, batch=BATCH, **options):
    problem = parallel.forward, parallel.masked_loss, params
    return curvature.gauss_newton(*problem, batch=batch, **options)


@functools.cache
def exact():
    def loss(logits, batch):
        return jnp.divide(*parallel.masked_loss(logits, batch))

    oracle = functools.partial(oracles.dense_gauss_newton, parallel.forward, loss)
    return np.asarray(jax.jit(oracle)(PARAMS, BATCH))


@functools.cache
def built(name):
    return jax.jit(lambda: FORMS[name](matrix(damping=0.01), key=KEY))()


def dense(form):
    return np.asarray(jax.jit(lambda form: form.to_dense())(form))


def pieces(batch, *ends):
    bounds = zip((0, *ends), (*ends, None), strict=True)
    return curvature.Dataset([jax.tree.map(lambda x: x[a:b], batch) for a, b in bounds])  # noqa: B023


@pytest.mark.parametrize("name", ["kronecker", "low_rank", slow("diagonal"), "dense"])
def test_the_methods_of_a_form_agree_with_its_matrix(name):
    v = oracles.shaped_as(PARAMS, normal(0, SIZE))

    @jax.jit
    def methods(form, damping):
        K = form.damped(damping)
        slope = jax.grad(lambda d: form.damped(d).log_determinant())(damping)
        return form.to_dense(), K @ v, K.solve(v), K.log_determinant(), K.trace(), slope

    undamped, *found = methods(built(name), 0.02)
    K = np.asarray(undamped) + 0.02 * np.eye(SIZE)
    inverse = np.linalg.inv(K)
    expected = K @ flat(v), inverse @ flat(v), np.linalg.slogdet(K)[1], K.trace(), inverse.trace()
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other)
    assert np.linalg.eigvalsh(undamped).min() > 0.01 - 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_draws_have_the_inverse_as_their_covariance(name):
    K = built(name)
    draws = jax.jit(jax.vmap(K.sample_inverse))(jax.random.split(KEY, MANY))
    rows = np.concatenate([leaf.reshape(MANY, -1) for leaf in jax.tree.leaves(draws)], axis=1)
    whitened = rows @ np.linalg.cholesky(dense(K))
    assert_close(whitened.T @ whitened / MANY, np.eye(SIZE), NOISE)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_a_saved_form_preconditions_both_solvers_and_has_a_derivative(name):
    K = pickle.loads(pickle.dumps(jax.device_get(built(name))))
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(K))
    b, G = normal(1, SIZE), matrix(damping=0.01)
    expected = np.linalg.solve(exact() + 0.01 * np.eye(SIZE), b)
    assert curvature.conjugate_gradient(K, b, preconditioner=K).iterations == 1
    assert_close(curvature.inverse(G, preconditioner=K, rtol=1e-11) @ b, expected)
    slope = jax.jacrev(lambda d: K.damped(d).solve(b))(0.0)
    assert_close(slope, -np.linalg.matrix_power(dense(K), -2) @ b)

    def quadratic(d):
        return b @ (curvature.inverse(G.damped(d), preconditioner=K.damped(d), rtol=1e-11) @ b)

    assert_close(jax.jit(jax.grad(quadratic))(0.0), -expected @ expected)


@pytest.mark.parametrize("shape", [(3, 2), slow((3,)), slow((3, 1))])
def test_the_kronecker_form_of_a_linear_layer_tends_to_the_exact_matrix(shape):
    x = normal(0, 10, 3) @ normal(1, 3, 3)
    expected = np.kron(2 * x.T @ x, np.eye(np.prod(shape[1:], dtype=int)))

    def error(count):
        G = curvature.gauss_newton(lambda w: x @ w, lambda f: jnp.sum(f**2), jnp.ones(shape))
        found = curvature.kronecker(G, key=KEY, num_samples=count).to_dense()
        return jnp.linalg.norm(found - expected) / np.linalg.norm(expected)

    assert jax.jit(error, static_argnums=0)(MANY) < 2 * (2 / MANY) ** 0.5


@pytest.mark.slow
def test_the_kronecker_form_of_a_softmax_layer_has_the_coupling_of_the_classes():
    x, p = normal(0, 10, 3), np.array([0.7, 0.2, 0.1])
    model = lambda w, x: x @ w + np.log(p)  # noqa: E731
    F = curvature.fisher(model, likelihoods.Categorical(), jnp.zeros((3, 3)), batch=x)
    expected = np.kron(x.T @ x / 10, np.diag(p) - np.outer(p, p))
    assert_close(dense(curvature.kronecker(F, key=KEY, num_samples=MANY)), expected, NOISE)


@pytest.mark.slow
def test_a_softmax_over_many_classes_keeps_their_coupling_also_with_masks():
    x, offsets = normal(0, 4, 3, 200, 3) + 3, 4 * normal(1, 4, 3, 200)
    offsets[0, 0], offsets[1, :, :50] = -np.inf, -np.inf
    batch = {"x": x, "offsets": offsets, "mask": np.arange(12).reshape(4, 3) % 4}
    classes = likelihoods.Categorical(weights=lambda batch: batch["mask"])
    model = lambda w, batch: batch["x"] @ w + batch["offsets"]  # noqa: E731
    F = curvature.fisher(model, classes, jnp.zeros(3), batch=batch, reduction="sum")
    p = np.nan_to_num(jax.nn.softmax(offsets))[..., None]
    variances = np.sum(p * x**2, axis=2) - np.sum(p * x, axis=2) ** 2
    expected = np.einsum("nt,nti->i", batch["mask"], variances)
    found = dense(curvature.diagonal_form(F, key=KEY, num_samples=MANY))
    assert_close(found / expected, np.eye(3), NOISE)


@pytest.mark.slow
def test_a_poisson_loss_is_not_taken_for_a_softmax():
    G = curvature.gauss_newton(lambda w: jnp.full(1000, w), lambda f: jnp.exp(f).mean(), 0.0)
    assert_close(curvature.diagonal_form(G, key=KEY, num_samples=MANY).trace(), 1.0, NOISE)


@pytest.mark.parametrize("shape", [(300,), slow((20, 15))])
def test_the_empirical_fisher_of_many_outputs_has_its_own_scale(shape):
    x, bias = normal(0, 5, *shape) * np.linspace(0.1, 3, shape[-1]), jnp.zeros(shape)
    loss = lambda outputs, x: jnp.sum(outputs**2) / 10  # noqa: E731
    E = curvature.empirical_fisher(lambda b, x: x + b, loss, bias, batch=x)
    found = curvature.diagonal_form(E, key=KEY, num_samples=16) @ jnp.ones(shape)
    assert_close(found.sum(), np.sum(x**2) / 5, 0.5)
    one = curvature.empirical_fisher(lambda b, x: x + b, loss, bias, batch=x[:1])
    found = curvature.diagonal_form(one, key=KEY, num_samples=16) @ jnp.ones(shape)
    assert_close(found / found.sum(), x[0] ** 2 / np.sum(x[0] ** 2), 1e-9)


def test_a_multiple_of_a_form_is_refused_as_a_preconditioner():
    with pytest.raises(TypeError, match="multiple or a sum of forms"):
        curvature.conjugate_gradient(built("dense"), PARAMS, preconditioner=2 * built("dense"))


@pytest.mark.slow
def test_a_loss_that_couples_rows_falls_back_on_its_diagonal():
    loss = lambda f: jax.nn.logsumexp(f, axis=0).sum()  # noqa: E731
    G = curvature.gauss_newton(lambda w: w, loss, jnp.zeros((4, 2)))
    found = dense(curvature.diagonal_form(G, key=KEY, num_samples=MANY))
    assert_close(found, np.eye(8) * 3 / 16, NOISE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["batch", "dataset", "many_micro_batches", "sum"])
def test_the_diagonal_form_tends_to_the_diagonal(kind):
    copies = jax.tree.map(lambda x: np.concatenate([x] * 103), BATCH)
    G = {
        "batch": matrix,
        # The first batch is all padding.
        "dataset": lambda: matrix(batch=pieces(BATCH, 2, 11)),
        "many_micro_batches": lambda: matrix(batch=copies, microbatch_size=50),
        "sum": lambda: 0.25 * matrix() + 0.75 * matrix(batch=pieces(BATCH, 10)),
    }[kind]()
    found = dense(curvature.diagonal_form(G, key=KEY, num_samples=MANY))
    assert_close(found / np.diag(exact()), np.eye(SIZE), NOISE)


@pytest.mark.slow
def test_an_output_that_the_examples_share_is_counted_once_in_micro_batches():
    def model(params, x):
        return x[:, None] * params["slope"], params["log_std"]

    params, x = {"log_std": jnp.zeros(2), "slope": jnp.ones(2)}, normal(0, 10)
    F = curvature.fisher(model, likelihoods.DiagonalGaussian(), params, batch=x, microbatch_size=4)
    found = dense(curvature.diagonal_form(F, key=KEY, num_samples=MANY))
    assert_close(found, np.diag([2, 2, np.mean(x**2), np.mean(x**2)]), NOISE)


@pytest.mark.slow
def test_the_kronecker_form_of_a_linear_layer_over_a_ragged_dataset_tends_to_it_too():
    x, weights = normal(0, 10, 3) @ normal(1, 3, 3), jnp.ones((2, 3))
    problem = lambda w, x: x @ w.T, lambda f, _: jnp.sum(f**2), weights
    G = curvature.gauss_newton(*problem, batch=pieces(x, 4, 8), reduction="sum")
    found = dense(curvature.kronecker(G, key=KEY, num_samples=MANY))
    assert_close(found, np.kron(np.eye(2), 2 * x.T @ x), NOISE)


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("form", ["dense_form", "low_rank"])
def test_the_dense_form_and_a_full_rank_are_the_matrix_itself(form, streamed):
    G = matrix(batch=pieces(BATCH, 2, 11) if streamed else BATCH, damping=0.5)
    found = dense(getattr(curvature, form)(3 * G, key=KEY))
    assert_close(found, 3 * exact() + 1.5 * np.eye(SIZE), 1e-12)


@pytest.mark.slow
def test_a_full_rank_loses_no_direction_in_float32():
    values = np.logspace(-2, 0, 100, dtype=np.float32)
    with jax.enable_x64(False):
        K = curvature.low_rank(curvature.Operator(lambda v: values * v, like=values), key=KEY)
        assert_close(K.solve(values), np.ones(100), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["low_rank", "dense_form"])
def test_a_wide_spectrum_is_solved_with_as_accurately_as_its_condition_allows(name):
    turn = np.linalg.qr(normal(0, 12, 12))[0]
    A = turn * np.logspace(-12, 0, 12) @ turn.T
    K = getattr(curvature, name)(curvature.Operator(lambda v: A @ v, like=A[0]), key=KEY)
    assert_close(K.damped(1e-6).solve(A[0] + 1), np.linalg.solve(dense(K.damped(1e-6)), A[0] + 1))


@pytest.mark.slow
def test_the_dense_form_solves_in_any_units():
    units = np.logspace(-12, 12, 4)
    A = np.eye(4) + np.ones((4, 4))
    scaled = curvature.Operator(lambda v: units * (A @ (units * v)), like=units)
    assert_close(units * curvature.dense_form(scaled).solve(units), np.linalg.solve(A, np.ones(4)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pmap", "shard_map", "auto_params", "explicit_params"])
@pytest.mark.parametrize("name", ["kronecker", "low_rank", "dense"])
def test_a_form_does_not_depend_on_devices_and_micro_batches(name, mode):
    mode = parallel.modes(4)[mode]
    params, batch = parallel.make_params(), parallel.make_batch(20)

    def results(params, batch, **options):
        K = FORMS[name](matrix(params, batch, damping=0.1, **options), key=KEY)
        return K @ params, K.solve(params), K.log_determinant(), K.trace(), K.sample_inverse(KEY)

    split = functools.partial(results, axis_name=mode.axis_name, microbatch_size=4)
    # The root of a softmax's zero eigenvalue is the root of its rounding.
    tolerance = 1e-6 if name == "kronecker" else 1e-9
    found, expected = mode.run(split, params, batch), jax.jit(results)(params, batch)
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_complex_scalar_and_half_precision_leaves_have_forms(name):
    params = {"z": np.array([1 + 1j, 2]), "s": 0.5, "h": jnp.ones((2, 2), jnp.bfloat16)}

    def model(p):
        return 2 * p["z"], 3 * p["s"], 4 * p["h"]

    def loss(outputs):
        return sum(jnp.sum(jnp.real(f * jnp.conj(f))).astype(float) for f in outputs) / 2

    form = curvature.low_rank if name == "low_rank" else FORMS[name]
    K = form(curvature.gauss_newton(model, loss, params, damping=1.0), key=KEY)
    assert_close(K.trace(), 4 * 17 + 10 + 4 * 5, 0.01)
    assert_close(K.solve(K @ params)["z"], params["z"], 1e-4)
    assert K.sample_inverse(KEY)["z"].dtype == jnp.complex128


@pytest.mark.slow
def test_a_matrix_that_is_not_positive_definite_gives_no_finite_solve():
    indefinite = curvature.Operator(lambda v: jnp.array([1.0, -1.0]) * v, like=np.ones(2))
    for form in (
        curvature.dense_form(indefinite),
        curvature.low_rank(indefinite, key=KEY).damped(5.0),
        curvature.dense_form(matrix()),
        curvature.low_rank(matrix(), key=KEY, rank=4),
    ):
        assert not np.isfinite(flat(form.solve(form.like))).any()


def test_what_cannot_be_built_is_refused_with_the_remedy():
    large = curvature.Operator(lambda v: 1 / 0, like=np.zeros((200, 100)))
    with pytest.raises(ValueError, match=r"16,384 parameters.*20,000.*kronecker"):
        curvature.dense_form(large)
    with pytest.raises(ValueError, match="Lower the rank"):
        curvature.low_rank(large, key=KEY, memory_budget=1000)
    with pytest.raises(ValueError, match="Lower max_factor_size"):
        curvature.kronecker(large, key=KEY, memory_budget=1000)
    with pytest.raises(TypeError, match="low_rank or dense_form"):
        curvature.diagonal_form(large, key=KEY)
    with pytest.raises(ValueError, match="factor -1"):
        curvature.diagonal_form(-large, key=KEY)
    with pytest.raises(TypeError, match=r"Operator\(fn"):
        curvature.dense_form(lambda v: v)


@pytest.mark.slow
def test_the_kronecker_form_cuts_the_iterations_of_an_ill_conditioned_network():
    params = parallel.make_params(inputs=30, hidden=12)
    x = normal(0, 300, 30) * np.logspace(-1, 1, 30) @ np.linalg.qr(normal(1, 30, 30))[0]
    loss = lambda f, _: optax.softmax_cross_entropy(f, jnp.full_like(f, 0.25)).mean()  # noqa: E731
    G = curvature.gauss_newton(parallel.forward, loss, params, batch={"x": x}, damping=1e-5)
    solve = functools.partial(curvature.conjugate_gradient, G, params, max_iterations=2000)
    helped = solve(preconditioner=curvature.kronecker(G, key=KEY))
    assert helped.status == curvature.Status.CONVERGED
    assert helped.iterations < solve().iterations / 2


def test_sampling_a_form_points_to_sample_inverse():
    with pytest.raises(TypeError, match="sample_inverse"):
        built("dense").sample(KEY)
