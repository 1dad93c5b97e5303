"""Which preconditioner the default chooses."""

import jax
import numpy as np
import pytest

import curvature
from curvature.preconditioners import (
    Automatic,
    Kronecker,
    Nystrom,
    OutputSpace,
    ParameterSpace,
    Sketch,
)
from tests import tiny_models


def choice(automatic, inputs, hidden, outputs, examples, dtype, **options):
    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    def choose(params, batch):
        operator = curvature.gauss_newton(
            tiny_models.two_layers, tiny_models.squared_error, params, batch=batch, **options
        )
        chosen.append(type(automatic.choose(operator)))

    chosen = []
    params = dict(w1=shaped(inputs, hidden), b1=shaped(hidden), w2=shaped(hidden, outputs))
    with jax.enable_x64(dtype == np.float64):
        jax.eval_shape(
            choose, params, dict(x=shaped(examples, inputs), y=shaped(examples, outputs))
        )
    return chosen.pop()


@pytest.mark.parametrize("microbatch_size", [None, 16])
@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        pytest.param((1, 2, 1, 1_000_000, np.float64), ParameterSpace, id="classical_fit"),
        pytest.param((2, 64, 1, 1000, np.float64), ParameterSpace, id="few_parameters"),
        pytest.param((64, 64, 1, 500, np.float64), OutputSpace, id="few_outputs"),
        pytest.param((128, 128, 1, 20_000, np.float64), Sketch, id="many_of_both"),
        pytest.param((8, 10, 1, 1_000_000, np.float64), Nystrom, id="within_nystroms_rank"),
        pytest.param((784, 256, 784, 1000, np.float32), Kronecker, id="autoencoder"),
        pytest.param((784, 512, 10, 500, np.float32), Kronecker, id="classifier"),
        pytest.param((400, 250, 1, 256, np.float32), Kronecker, id="one_output_on_a_minibatch"),
        pytest.param((8, 8, 60_000, 256, np.float32), Kronecker, id="many_classes"),
    ],
)
def test_the_choice_follows_the_shapes_of_the_whole_problem(problem, expected, microbatch_size):
    assert choice(Automatic(), *problem, microbatch_size=microbatch_size) is expected


def test_a_jacobian_beyond_the_memory_budget_is_not_formed():
    problem = 64, 64, 1, 500, np.float64
    jacobian_bytes = 8 * 500 * (64 * 64 + 2 * 64)
    assert choice(Automatic(memory_budget=jacobian_bytes - 1), *problem) is not OutputSpace
    assert choice(Automatic(memory_budget=0), *problem) is Kronecker


def test_outputs_that_belong_to_no_examples_are_left_to_nystrom(float64):
    def choose(params):
        problem = lambda p, x: (p * x)[1:], lambda y, _: y @ y, params
        operator = curvature.gauss_newton(*problem, batch=params)
        assert Automatic().choose(operator) == Nystrom()

    jax.eval_shape(choose, np.zeros(20_000))


def test_a_system_of_four_equations_with_a_boundary_is_sketched(float64):
    def residuals(params, batch):
        return [points[:, None] * params[:4] for points in batch]

    def choose(params, batch):
        loss = lambda terms, _: sum((term**2).mean() for term in terms)  # noqa: E731
        operator = curvature.gauss_newton(residuals, loss, params, batch=batch)
        assert isinstance(Automatic().choose(operator), Sketch)

    jax.eval_shape(choose, np.zeros(20_000), (np.zeros(4000), np.zeros(500)))


def test_the_memory_budget_also_holds_the_vectors_that_bend_the_line_search():
    problem = 64, 64, 1, 4, np.float32
    vector_bytes = 4 * (64 * 64 + 2 * 64)
    assert choice(Automatic(memory_budget=20 * vector_bytes), *problem) is Kronecker
    assert choice(Automatic(memory_budget=50 * vector_bytes), *problem) is OutputSpace


def test_a_term_without_a_model_does_not_make_the_choice_too_large_to_factor():
    def solve(params):
        G = curvature.gauss_newton(lambda p: p[:2], lambda y: y @ y, params, damping=1.0)
        total = curvature.Operator(lambda v: 0 * v, like=params) + 3 * G
        return Automatic().inverse(None, total)(params)

    expected = np.where(np.arange(20_000) < 2, 1 / 9, 1 / 3)
    np.testing.assert_allclose(jax.jit(solve)(np.ones(20_000, "float32")), expected, rtol=1e-5)
