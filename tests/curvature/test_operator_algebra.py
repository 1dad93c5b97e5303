"""Jacobians, and what can be built from operators: sums, products, inverses, SciPy's form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg

import curvature
from curvature import LinearOperator, Operator
from curvature._core.closures import with_arrays_exposed
from tests import oracles, parallel, tiny_models
from tests.oracles import assert_close, flat, normal, shaped_as

pytestmark = pytest.mark.usefixtures("float64")

MODEL = tiny_models.mlp()
SIZE = 28


def gauss_newton(params=MODEL.params, **options):
    return curvature.gauss_newton(*MODEL[:2], params, batch=MODEL.batch, **options)


def dense(oracle, model=MODEL):
    return np.asarray(jax.jit(lambda: oracle(*model[:4]))())


def from_matrix(matrix):
    return Operator(lambda v: matrix @ v, like=np.zeros(len(matrix)))


def test_the_jacobian_and_its_compositions_equal_the_dense_ones():
    forward_fn, loss_fn, params, batch = tiny_models.several_outputs()[:4]

    @jax.jit
    def both():
        J = curvature.jacobian(forward_fn, params, batch=batch)
        H = curvature.output_hessian(forward_fn, loss_fn, params, batch=batch)
        assert isinstance(J.T @ J, Operator) and isinstance(J @ J.T, Operator)
        assert jax.tree.structure(J @ params) == jax.tree.structure(forward_fn(params, batch))
        j = oracles.dense_jacobian(forward_fn, params, batch)
        h = oracles.dense_hessian(lambda f, _: f, loss_fn, forward_fn(params, batch), batch)
        pairs = [
            (J, j),
            (J.T @ J, j.T @ j),
            (J @ J.T, j @ j.T),
            (H @ J, h @ j),
            ((H @ J @ J.T).shifted(0.5), h @ j @ j.T + 0.5 * jnp.eye(len(h))),
            ((2 * J - H @ J).T, (2 * j - h @ j).T),
        ]
        return [(operator.to_dense(), expected) for operator, expected in pairs]

    for found, expected in both():
        assert found.shape == expected.shape
        assert_close(found, expected)


@pytest.mark.parametrize("mode", ["shard_map", "explicit_params"])
def test_output_vectors_cover_the_whole_batch_however_it_is_split(mode):
    params, batch, u = parallel.make_params(), parallel.make_batch(12), normal(0, 12, 4)

    def products(params, batch, **options):
        common = dict(params=params, batch=batch, **options)
        J = curvature.jacobian(parallel.forward, **common)
        H = curvature.output_hessian(parallel.forward, parallel.masked_loss, **common)
        return H @ J @ params, J.T @ u

    runner = parallel.modes(4)[mode]
    options = dict(axis_name=runner.axis_name, microbatch_size=2)
    found = runner.run(lambda *both: products(*both, **options), params, batch)
    parallel.assert_close(found, jax.jit(products)(params, batch), 1e-10)


def test_a_complex_jacobian_acts_on_real_and_imaginary_parts_and_leaves_integers_out():
    def products(z, u):
        J = curvature.jacobian(lambda z: (z**2, jnp.arange(2)), z)
        return J @ z, J.T @ (u, None)

    z, u = normal(0, 3) + 1j * normal(1, 3), normal(2, 3) + 1j * normal(3, 3)
    pushed, pulled = jax.jit(products)(z, u)
    assert pushed[1] is None
    assert_close((pushed, pulled), (2 * z * z, np.conj(2 * z) * u))


def test_on_an_axis_of_one_device_output_vectors_are_replicated_and_keep_their_shapes():
    def push(x):
        J = curvature.jacobian(lambda w, x: (w * x, w**2), 3.0, batch=x, axis_name="data")
        return J @ 1.0

    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    rows, scalar = jax.jit(
        jax.shard_map(push, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
    )(np.arange(4.0))
    assert scalar.shape == ()
    assert_close((rows, scalar), (np.arange(4.0), 6.0))


def test_a_shared_output_is_refused_when_the_batch_is_split():
    def build():
        curvature.jacobian(lambda w, x: (x * w, w), np.ones(1), batch=np.ones(4), microbatch_size=2)

    with pytest.raises(ValueError, match="Broadcast shared outputs"):
        jax.eval_shape(build)


def test_sums_scalings_and_shifts_equal_the_dense_ones():
    vectors = normal(0, 2, SIZE)

    @jax.jit
    def results(factor):
        G = gauss_newton(damping=0.25)
        H = curvature.hessian(MODEL.loss, MODEL.params, batch=MODEL.batch)
        A = (sum([factor * G, H / 4]) - np.float64(2) * G).shifted(-1.5).damped(0.5)
        return A.to_dense(), A.gram([shaped_as(MODEL.params, v) for v in vectors]), A.shift["w1"]

    matrix, gram, shift = results(3.0)
    expected = dense(oracles.dense_gauss_newton) + dense(oracles.dense_hessian) / 4
    expected = expected - 0.75 * np.eye(SIZE)
    assert_close(matrix, expected)
    assert_close(gram, vectors @ expected @ vectors.T)
    assert shift == -0.75


def test_the_samples_of_a_sum_have_the_sum_as_their_covariance():
    model = tiny_models.line_fit()

    def sample(key):
        G = curvature.gauss_newton(*model[:3], batch=model.batch)
        return jax.flatten_util.ravel_pytree((3 * G + G).sample(key))[0]

    draws = jax.jit(jax.vmap(sample))(jax.random.split(jax.random.key(0), 20_000))
    assert_close(draws.T @ draws / len(draws), 4 * dense(oracles.dense_gauss_newton, model), 0.05)


def test_many_products_at_once_come_back_stacked_as_they_were_given():
    rows = normal(0, 5, SIZE)
    stacked = jax.tree.map(lambda *x: np.stack(x), *(shaped_as(MODEL.params, row) for row in rows))
    from_rows, from_trees = jax.jit(
        lambda: (gauss_newton().apply_many(rows, at_once=2), gauss_newton().apply_many(stacked))
    )()
    expected = rows @ dense(oracles.dense_gauss_newton)
    assert_close(from_rows, expected)
    assert_close(jax.tree.map(lambda leaf: leaf[3], from_trees), expected[3])


def test_the_inverse_and_its_derivatives_equal_those_of_a_dense_solve():
    def by_cg(params, damping, b):
        return curvature.inverse(gauss_newton(params, damping=damping), rtol=1e-13) @ b

    def by_lu(params, damping, b):
        matrix = oracles.dense_gauss_newton(*MODEL[:2], params, MODEL.batch)
        return jnp.linalg.solve(matrix + damping * jnp.eye(SIZE), b)

    def with_derivatives(solve):
        score = jax.value_and_grad(lambda *args: solve(*args) @ normal(1, SIZE), (0, 1, 2))
        value, gradients = jax.jit(score)(MODEL.params, 0.1, normal(0, SIZE))
        return value, *gradients

    for found, expected in zip(with_derivatives(by_cg), with_derivatives(by_lu), strict=True):
        assert_close(found, expected)


def test_the_inverse_of_a_complex_operator_has_the_right_derivative():
    root = normal(0, 3, 3) + 1j * normal(1, 3, 3)
    matrix, b = root @ root.conj().T + np.eye(3), normal(2, 3) + 1j * normal(3, 3)
    inverse = curvature.inverse(lambda v: matrix @ v, like=b, rtol=1e-13)
    found = jax.jit(jax.grad(lambda b: (inverse @ b)[0].imag))(b)
    assert_close(found, -1j * np.linalg.inv(matrix)[0])


@pytest.mark.parametrize(("lowest", "budget"), [(1.0, 2), (-9.0, 100)])
def test_an_inverse_that_cg_cannot_find_is_nan(lowest, budget):
    inverse = curvature.inverse(from_matrix(np.diag([lowest, 2, 3, 4])), max_iterations=budget)
    assert np.isnan(jax.jit(inverse.__call__)(np.ones(4))).all()


def test_scipy_solves_and_decomposes_the_operators():
    operator = gauss_newton(damping=0.1).as_scipy()
    expected = dense(oracles.dense_gauss_newton) + 0.1 * np.eye(SIZE)
    values = scipy.sparse.linalg.eigsh(operator, k=3, which="LA", return_eigenvectors=False)
    assert_close(np.sort(values), np.linalg.eigvalsh(expected)[-3:])
    solution, failure = scipy.sparse.linalg.cg(operator, np.ones(SIZE), rtol=1e-13)
    assert not failure
    assert_close(solution, np.linalg.solve(expected, np.ones(SIZE)))

    j = normal(0, 7, 4)
    J = curvature.jacobian(lambda w: j @ w, np.ones(4))
    values = scipy.sparse.linalg.svds(J.as_scipy(), k=2, return_singular_vectors=False)
    assert_close(np.sort(values), np.linalg.svd(j, compute_uv=False)[1::-1])


@pytest.mark.parametrize("microbatch_size", [None, 100])
def test_weights_and_data_stay_out_of_the_compiled_program(microbatch_size):
    weights, x = normal(0, 200, 200), normal(1, 200, 200)
    G = curvature.gauss_newton(
        lambda w, x: x @ w @ w, lambda f, x: jnp.sum(f**2), weights, batch=x,
        microbatch_size=microbatch_size,
    )  # fmt: skip
    product = with_arrays_exposed(G._apply_flat, G._flat_example())
    program = jax.jit(lambda f, v: f(v)).lower(product, flat(weights)).as_text()
    assert len(program) < weights.nbytes / 10


SQUARE = np.eye(2)
SHAPES = dict(like=np.ones(2), result_like=np.ones(2))
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda A: A + 1.0, TypeError, "shifted"),
        (lambda A: A * A, TypeError, "use @"),
        (lambda A: np.ones(2) * A, TypeError, "one real number"),
        (lambda A: A + from_matrix(np.eye(3)), ValueError, "same pytrees"),
        (lambda A: A @ from_matrix(np.eye(3)), ValueError, "same pytrees"),
        (lambda A: A.apply_many(np.ones((0, 2))), ValueError, "one or more vectors"),
        (lambda A: curvature.inverse(A @ A), TypeError, "not known to be symmetric"),
        (lambda A: curvature.conjugate_gradient(A @ A, np.ones(2)), TypeError, "symmetric"),
        (lambda A: curvature.inverse(lambda v: v), ValueError, "like="),
        (lambda A: curvature.inverse(SQUARE), TypeError, "cannot be called"),
        (lambda A: Operator(jnp.sum, like=np.ones(2)) @ np.ones(2), ValueError, "operator.v."),
        (lambda A: Operator(A, like=np.ones(20_000)).to_dense(), ValueError, "limited to"),
        (lambda A: LinearOperator(jnp.sum, A, **SHAPES) @ np.ones(2), ValueError, "result_like"),
        (lambda A: curvature.hessian(jnp.square, 1.0).sample(KEY), TypeError, "nothing to sample"),
    ],
)
def test_a_mistake_with_an_operator_names_the_remedy(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(from_matrix(SQUARE))
