"""The preconditioners that can be exact, against a dense inverse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from curvature.preconditioners import Automatic, Nystrom, OutputSpace, ParameterSpace
from tests import oracles, tiny_models
from tests.oracles import assert_close, flat, normal
from tests.tiny_models import Model, squared_error

pytestmark = pytest.mark.usefixtures("float64")
DAMPING = 0.01


def few_parameters():
    return tiny_models.mlp(hidden=2)


def softmax():
    return tiny_models.mlp(hidden=6)


def masked_logit():
    model = softmax()
    return model._replace(
        forward_fn=lambda params, batch: (
            model.forward_fn(params, batch) + np.array([0, 0, -np.inf])
        ),
        batch=model.batch | {"y": model.batch["y"] % 2},
    )


def grouped(boundary_points=3):
    def forward_fn(params, batch):
        inside, edge = (tiny_models.two_layers(params, {"x": x}) for x in batch["points"])
        return jnp.sin(inside).sum(-1), edge

    points = normal(10, 5, 3), normal(11, boundary_points, 3)
    batch = {"points": points, "y": (normal(12, 5), normal(13, boundary_points, 3))}
    return Model(forward_fn, squared_error, softmax().params, batch)


def groups_of_equal_length():
    return grouped(boundary_points=5)


def batch_norm(examples=6):
    def forward_fn(params, batch):
        hidden = jax.nn.standardize(batch["x"] @ params["w1"], axis=0) + params["b1"]
        return jnp.tanh(hidden) @ params["w2"]

    return tiny_models.mlp(hidden=6, examples=examples)._replace(forward_fn=forward_fn)


def batch_norm_with_more_outputs_than_parameters():
    return batch_norm(examples=16)


def loss_that_couples_examples():
    def loss_fn(outputs, batch):
        return jax.nn.logsumexp(outputs)

    return softmax()._replace(loss_fn=loss_fn)


def inverses_and_matrix(model, *preconditioners):
    forward_fn, loss_fn, params, batch, _ = model

    @jax.jit
    def compute(params):
        operator = curvature.gauss_newton(forward_fn, loss_fn, params, batch=batch, damping=DAMPING)

        def inverse_of(preconditioner):
            state = preconditioner.update(preconditioner.init(params), operator, jax.random.key(0))
            return jax.vmap(preconditioner.inverse(state, operator))(jnp.eye(operator.shape[0]))

        matrix = oracles.dense_gauss_newton(forward_fn, loss_fn, params, batch)
        return list(map(inverse_of, preconditioners)), matrix

    inverses, matrix = jax.device_get(compute(params))
    return inverses, matrix + DAMPING * np.eye(flat(params).size)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(few_parameters, marks=pytest.mark.slow),
        softmax,
        pytest.param(masked_logit, marks=pytest.mark.slow),
        pytest.param(grouped, marks=pytest.mark.slow),
        groups_of_equal_length,
        batch_norm,
        pytest.param(batch_norm_with_more_outputs_than_parameters, marks=pytest.mark.slow),
        pytest.param(loss_that_couples_examples, marks=pytest.mark.slow),
    ],
)
def test_both_exact_preconditioners_equal_the_dense_inverse(build):
    inverses, matrix = inverses_and_matrix(build(), ParameterSpace(), OutputSpace())
    for inverse in inverses:
        assert_close(inverse, np.linalg.inv(matrix))


@pytest.mark.parametrize("microbatch_size", [None, 4])
def test_a_solve_from_the_outputs_keeps_its_digits_under_tiny_damping(microbatch_size):
    _, _, params, batch, _ = tiny_models.mlp(hidden=6)
    batch, damping = batch | {"y": normal(12, 6, 3)}, 1e-12

    def loss_fn(outputs, batch):
        return jnp.mean(jnp.sum((outputs - batch["y"]) ** 2, axis=1)) / 2

    @jax.jit
    def compute(params):
        options = dict(batch=batch, damping=damping, microbatch_size=microbatch_size)
        operator = curvature.gauss_newton(tiny_models.two_layers, loss_fn, params, **options)
        inverse = OutputSpace().inverse(None, operator)
        found = inverse.solve_pulled(lambda piece: piece.loss_gradient)
        residuals = jnp.ravel(tiny_models.two_layers(params, batch) - batch["y"])
        return found, residuals, oracles.dense_jacobian(tiny_models.two_layers, params, batch)

    found, residuals, jacobian = jax.device_get(compute(params))
    left, values, right = np.linalg.svd(jacobian, full_matrices=False)
    assert_close(flat(found), (values / (values**2 + 6 * damping) * (residuals @ left)) @ right)


@pytest.mark.parametrize("microbatch_size", [None, pytest.param(50, marks=pytest.mark.slow)])
def test_in_float32_a_solve_loses_digits_as_the_jacobian_and_not_as_its_square(microbatch_size):
    # κ(J)² is 10⁹, so JᵀJ in float32 has no digit of its smaller eigenvalues.
    left, right = np.linalg.qr(normal(0, 200, 40))[0], np.linalg.qr(normal(1, 40, 40))[0]
    jacobian = ((left * np.geomspace(1, 3e-5, 40)) @ right).astype(np.float32)
    damping = 1e-9

    @jax.jit
    def solve(params):
        options = dict(damping=damping, reduction="sum", microbatch_size=microbatch_size)
        operator = curvature.gauss_newton(
            lambda p, rows: rows @ p, lambda y, _: y @ y / 2, params, batch=jacobian, **options
        )
        return ParameterSpace().inverse(None, operator)(params)

    vector = normal(2, 40).astype(np.float32)
    with jax.enable_x64(False):
        found = solve(vector)
    matrix = jacobian.astype(float).T @ jacobian + damping * np.eye(40)
    assert_close(found, np.linalg.solve(matrix, vector), 1e-2)


def test_nystrom_is_exact_beyond_the_rank_of_the_matrix_and_helps_below_it():
    # Six examples of three classes give a rank of 12.
    (exact, partial), matrix = inverses_and_matrix(softmax(), Nystrom(rank=16), Nystrom(rank=9))
    assert_close(exact, np.linalg.inv(matrix), 1e-7)
    assert_close(partial, partial.T)
    values = np.linalg.eigvals(partial @ matrix).real
    assert 0 < values.max() / values.min() < np.linalg.cond(matrix) / 5


@pytest.mark.parametrize("preconditioner", [ParameterSpace(), OutputSpace()], ids=repr)
def test_a_problem_too_large_to_factor_is_refused(preconditioner):
    def invert(params):
        operator = curvature.gauss_newton(jnp.tanh, lambda y: y @ y, params, damping=1.0)
        preconditioner.inverse(None, operator)

    with pytest.raises(ValueError, match="Use the Kronecker"):
        jax.eval_shape(invert, np.zeros(100_000))


COMPOUNDS = {
    "multiple": lambda G, F, D, eye: 1000 * G,
    "nested sum": lambda G, F, D, eye: (G + 3 * F) / 50 + 0.5 * eye,
    "term without a model": lambda G, F, D, eye: D + 2 * G,
    "difference": lambda G, F, D, eye: G - F / 2,
    "negative": lambda G, F, D, eye: -G,
}


@pytest.mark.parametrize(
    "name",
    [
        *list(COMPOUNDS)[:3],
        *(pytest.param(name, marks=pytest.mark.slow) for name in list(COMPOUNDS)[3:]),
    ],
)
def test_both_exact_preconditioners_invert_the_whole_of_a_compound_operator(name):
    x, z, diagonal, v = normal(0, 3, 5), normal(1, 4, 5), 1 + normal(2, 5) ** 2, normal(3, 5)

    @jax.jit
    def solve(params):
        def of_rows(rows, **options):
            return curvature.gauss_newton(
                lambda p, rows: rows @ p, lambda y, _: y @ y / 2, params, batch=rows, **options
            )

        G = of_rows(x, damping=DAMPING)
        F = of_rows(z, reduction="sum", microbatch_size=2)
        D = curvature.hessian(lambda p: diagonal @ p**2 / 2, params)
        compound = COMPOUNDS[name](G, F, D, (0 * G).shifted(1.0))
        return [kind().inverse(None, compound)(v) for kind in (ParameterSpace, OutputSpace)]

    eye = np.eye(5)
    matrix = COMPOUNDS[name](x.T @ x + DAMPING * eye, z.T @ z, np.diag(diagonal), eye)
    assert_close(solve(np.ones(5)), [np.linalg.solve(matrix, v)] * 2)


def test_the_inverse_of_one_term_does_not_pass_for_that_of_a_sum():
    forward_fn, loss_fn, params, batch, _ = tiny_models.mlp(hidden=6)

    def check(params):
        term = curvature.gauss_newton(forward_fn, loss_fn, params, batch=batch, damping=DAMPING)
        automatic = Automatic()
        assert automatic.inverse(automatic.init(params), term).exact
        assert not automatic.inverse(automatic.init(params), term + 2 * term).exact

    jax.eval_shape(check, params)
