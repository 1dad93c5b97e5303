"""The preconditioners that learn from random cotangent passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from curvature.preconditioners import Diagonal, Kronecker, SquaredGradients
from tests import oracles, tiny_models
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")
DAMPING = 1e-3
SHAPES = dict(scalar=(), vector=(5,), matrix=(4, 3), kernel=(2, 1, 3, 4), long=(9, 3))
LONGEST_FACTOR = 8


def learn(preconditioner, operator, updates):
    """Return the inverse after a number of updates, which may be traced."""

    def update(i, state):
        return preconditioner.update(state, operator, jax.random.fold_in(jax.random.key(0), i))

    state = jax.lax.fori_loop(0, updates, update, preconditioner.init(operator.like))
    return preconditioner.inverse(state, operator)


def mixing(length, is_rotated):
    """Return a matrix whose singular values span a factor of five."""
    rotation = np.linalg.qr(normal(length, length, length))[0] if is_rotated else np.eye(length)
    return np.geomspace(1, 5, length)[:, None] * rotation


def root_of_curvature(shape):
    """Return a Kronecker product that rotates the axes which a leaf's factors can follow."""
    factors = [mixing(n, len(shape) > 1 and n <= LONGEST_FACTOR) for n in shape]
    return functools.reduce(np.kron, factors, np.full((1, 1), 2.0))


@functools.cache
@jax.jit
def kronecker_inverse(updates):
    """Return dense blocks of the inverse for a loss whose curvature is Kronecker in each leaf."""
    params = {name: jnp.zeros(shape) for name, shape in SHAPES.items()}

    def forward_fn(params):
        return {name: root_of_curvature(x.shape) @ x.ravel() for name, x in params.items()}

    def loss_fn(outputs):
        return sum(y @ y for y in outputs.values()) / 2

    operator = curvature.gauss_newton(forward_fn, loss_fn, params, damping=DAMPING)
    preconditioner = Kronecker(max_factor_size=LONGEST_FACTOR, decay=0.999)
    return jax.vmap(learn(preconditioner, operator, updates))(jnp.eye(operator.shape[0]))


@pytest.mark.parametrize("updates", [0, 1, 2, 30])
def test_kronecker_is_symmetric_positive_definite_from_the_start(updates):
    inverse = np.asarray(kronecker_inverse(updates))
    assert_close(inverse, inverse.T)
    assert np.linalg.eigvalsh(inverse)[0] > 0


@pytest.mark.parametrize("name", SHAPES)
def test_kronecker_learns_the_inverse_of_a_kronecker_product_on_a_leaf_of_any_rank(name):
    is_mine = flat({key: np.full(shape, key == name) for key, shape in SHAPES.items()})
    inverse = np.asarray(kronecker_inverse(1000))[np.ix_(is_mine, is_mine)]
    root = root_of_curvature(SHAPES[name])
    values = np.linalg.eigvals(inverse @ (root.T @ root + DAMPING * np.eye(len(root)))).real
    # Unpreconditioned, they span up to 5⁶. The first updates, in poor bases, leave a little bias.
    assert 0.5 < values.min() <= values.max() < 2


def test_kronecker_holds_nothing_quadratic_in_an_axis_too_long_to_factor():
    table = jax.ShapeDtypeStruct((100_000, 8), np.float32)
    state = jax.eval_shape(Kronecker().init, table)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 3 * table.size


def test_kronecker_cuts_the_iterations_of_cg_on_a_network_with_correlated_inputs():
    params = tiny_models.weights(w1=(30, 4), b1=(4,), w2=(4, 8))
    inputs = normal(10, 300, 30) * np.geomspace(1, 0.01, 30) @ np.linalg.qr(normal(30, 30, 30))[0]
    batch = {"x": inputs, "y": tiny_models.labels(8, 300)}

    @jax.jit
    def solves(params):
        operator = curvature.gauss_newton(
            tiny_models.two_layers, tiny_models.softmax_loss, params, batch=batch, damping=1e-5
        )
        return [
            curvature.conjugate_gradient(
                operator, params, preconditioner=inverse, rtol=1e-8, max_iterations=2000
            )
            for inverse in (None, learn(Kronecker(), operator, 60))
        ]

    plain, preconditioned = jax.device_get(solves(params))
    assert plain.status == preconditioned.status == curvature.Status.CONVERGED
    assert_close(preconditioned.solution, plain.solution, 1e-5)
    assert preconditioned.iterations < plain.iterations / 3


def test_diagonal_converges_to_the_damped_diagonal():
    forward_fn, _, params, batch, _ = tiny_models.mlp()
    problem = forward_fn, tiny_models.sigmoid_loss, params
    batch = batch | {"y": np.eye(3)[batch["y"]]}

    @jax.jit
    def diagonals():
        operator = curvature.gauss_newton(*problem, batch=batch, damping=0.01)
        inverse = learn(Diagonal(decay=1.0), operator, 4000)
        expected = jnp.diag(oracles.dense_gauss_newton(*problem, batch)) + 0.01
        return 1 / inverse(jnp.ones_like(expected)), expected

    # The relative standard error is at most √(2 / 4000), and this is four of them.
    np.testing.assert_allclose(*diagonals(), rtol=0.09)


def test_squared_gradients_converges_to_the_formula_of_martens():
    forward_fn, loss_fn, params, batch, _ = tiny_models.mlp()

    def gradient_of(example):
        alone = jax.tree.map(lambda leaf: leaf[None], example)
        return oracles.dense_gradient(forward_fn, loss_fn, params, alone)

    @jax.jit
    def diagonals():
        operator = curvature.gauss_newton(forward_fn, loss_fn, params, batch=batch, damping=0.01)
        inverse = learn(SquaredGradients(num_samples=4000), operator, 1)
        expected = (jnp.mean(jax.vmap(gradient_of)(batch) ** 2, 0) + 0.01) ** 0.75
        return 1 / inverse(jnp.ones_like(expected)), expected

    np.testing.assert_allclose(*diagonals(), rtol=0.75 * 0.09)


def test_kronecker_goes_on_learning_where_a_mean_variance_underflows():
    # The first sample's squares are normal numbers in float32, but their mean is not.
    @jax.jit
    def learned(roots):
        def update(state, root):
            operator = curvature.gauss_newton(lambda w: root * w, half_square, params)
            return Kronecker().update(state, operator, jax.random.key(0)), None

        return jax.lax.scan(update, Kronecker().init(params), roots)[0]

    def half_square(outputs):
        return jnp.sum(outputs**2) / 2

    params = np.zeros((8, 8), np.float32)
    roots = np.ones((2, 8, 8), np.float32)
    roots[0] = 0
    roots[0, 0, 0] = np.sqrt(16 * np.finfo(np.float32).tiny)
    state = learned(roots)
    assert state.samples == 2 and np.isfinite(flat(state)).all()
