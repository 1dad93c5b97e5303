"""The sketch of a Jacobian, against dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import curvature
import optimizers
from curvature.extend import shifted_by_leaf, solve_gradient
from curvature.preconditioners import Sketch
from tests import oracles, tiny_models
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")

PARAMS = {"w1": normal(0, 3, 6), "b1": normal(1, 6), "w2": normal(2, 6, 2)}
SIZE, DAMPING = 36, 0.01
BATCH = {"inside": normal(3, 9, 3), "edge": normal(4, 4, 3)}
# Room for the line search, and for the kernel of 22 rows, but only for blocks of 8 of them.
SMALL_BUDGET = 8 * (34 * SIZE + 2 * 22**2 + 3 * 8 * SIZE)


def two_terms(params, batch):
    inside, edge = (tiny_models.two_layers(params, {"x": batch[n]}) for n in ("inside", "edge"))
    return jnp.sin(inside), edge.sum(-1)


def coupled(params, batch):
    inside, edge = two_terms(params, batch)
    return inside - inside.mean(0) / 2, edge


def closed_over(params, _):
    inside, edge = two_terms(params, BATCH)
    return inside.ravel(), edge


def weighted_squares(outputs, _):
    return jnp.mean((outputs[0] - 1) ** 2) + 5 * jnp.mean(outputs[1] ** 2)


def dense(inverse):
    return jax.vmap(inverse)(jnp.eye(SIZE))


@pytest.mark.parametrize(
    ("forward_fn", "budget"),
    [
        (two_terms, SMALL_BUDGET),
        pytest.param(two_terms, 2**28, marks=pytest.mark.slow),
        pytest.param(coupled, SMALL_BUDGET, marks=pytest.mark.slow),
        pytest.param(closed_over, 2**28, marks=pytest.mark.slow),
    ],
)
def test_with_a_row_for_each_output_it_is_the_dense_inverse(forward_fn, budget):
    decay = {"w1": 0.1, "b1": 0.0, "w2": 0.1}

    @jax.jit
    def compute(params):
        G = curvature.gauss_newton(forward_fn, weighted_squares, params, batch=BATCH)
        operator = shifted_by_leaf((3 * G).damped(DAMPING), decay)
        inverse = Sketch(rows=22, memory_budget=budget).inverse(None, operator)
        matrix = oracles.dense_gauss_newton(forward_fn, weighted_squares, params, BATCH)
        # The outputs move by J·2θ after the step θ, so they miss the linear model by Jθ.
        twice = jax.tree.map(lambda leaf: 2 * leaf, params)
        missed = inverse.solve_miss(lambda piece: piece.push(twice), params)
        return dense(inverse), missed, matrix

    inverse, missed, matrix = jax.device_get(compute(PARAMS))
    shifts = DAMPING + flat(jax.tree.map(np.full_like, PARAMS, decay))
    expected = np.linalg.inv(3 * matrix + np.diag(shifts))
    assert_close(inverse, expected)
    assert_close(flat(missed), expected @ matrix @ flat(PARAMS))


@pytest.mark.parametrize("microbatch_size", [None, pytest.param(7, marks=pytest.mark.slow)])
def test_with_few_rows_it_projects_the_curvature_and_keeps_the_gradient(microbatch_size):
    batch = {"x": normal(5, 25, 3), "y": normal(6, 25, 2)}
    problem = tiny_models.two_layers, lambda y, batch: jnp.mean((y - batch["y"]) ** 2)

    @jax.jit
    def compute(params):
        options = dict(batch=batch, damping=DAMPING, microbatch_size=microbatch_size)
        G = curvature.gauss_newton(*problem, params, **options)
        inverse = Sketch(rows=8).inverse(None, G)
        gradient = jax.grad(lambda p: problem[1](problem[0](p, batch), batch))(params)
        # Weight decay adds a part that no row of J spans.
        gradient = jax.tree.map(jnp.add, gradient, params)
        pulled = solve_gradient(inverse, gradient)
        return dense(inverse), pulled, gradient, oracles.dense_gauss_newton(*problem, params, batch)

    inverse, pulled, gradient, matrix = jax.device_get(compute(PARAMS))
    sketched = np.linalg.inv(inverse) - DAMPING * np.eye(SIZE)
    assert np.linalg.matrix_rank(sketched, tol=1e-9) == 8 < np.linalg.matrix_rank(matrix, tol=1e-9)
    assert np.linalg.eigvalsh(matrix - sketched).min() > -1e-9
    assert_close(flat(pulled), inverse @ flat(gradient))


@pytest.mark.slow
def test_a_fisher_matrix_is_sketched_although_it_has_no_residuals():
    @jax.jit
    def compute(params):
        problem = tiny_models.two_layers, curvature.likelihoods.Gaussian(), params
        F = curvature.fisher(*problem, batch={"x": BATCH["inside"]}, damping=DAMPING)
        return dense(Sketch().inverse(None, F)), F.to_dense()

    inverse, matrix = jax.device_get(compute(PARAMS))
    assert_close(inverse, np.linalg.inv(matrix))


@pytest.mark.slow
def test_a_linear_fit_to_noisy_data_reaches_numpys_solution_from_a_tenth_of_the_rows():
    x, y = normal(7, 1000, 40) * np.geomspace(1, 1e-2, 40), normal(8, 1000)
    optimizer = optimizers.hessian_free(
        lambda p, batch: batch[0] @ p - batch[1],
        lambda r, _: jnp.mean(r**2),
        preconditioner=Sketch(rows=100),
    )
    fit = optimizers.minimize(optimizer, np.zeros(40), batch=(x, y), max_steps=100)
    assert fit.status == curvature.Status.CONVERGED
    assert_close(fit.params, np.linalg.lstsq(x, y)[0], 1e-6)


@pytest.mark.slow
def test_a_jacobian_far_beyond_the_budget_is_never_held():
    params = {"w1": jnp.ones((200, 100)), "b1": jnp.ones(100), "w2": jnp.ones((100, 1))}
    budget = 2**25

    def solve(params, x):
        problem = tiny_models.two_layers, lambda y, _: jnp.mean(y**2), params
        G = curvature.gauss_newton(*problem, batch={"x": x}, damping=1.0)
        return Sketch(rows=512, memory_budget=budget).inverse(None, G)(params)

    compiled = jax.jit(solve).lower(params, jnp.ones((1000, 200))).compile()
    assert 512 * ravel_pytree(params)[0].nbytes > 2 * budget
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * budget
