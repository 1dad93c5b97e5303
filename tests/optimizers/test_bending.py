"""The curve along which the line search goes after an exact solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers
from curvature.preconditioners import OutputSpace, ParameterSpace
from optimizers._search.anderson import extrapolate, no_secants
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")


def test_anderson_acceleration_finds_a_repelling_fixed_point_and_stays_there():
    matrix, offset = 3 * np.eye(4) + normal(0, 4, 4), normal(1, 4)
    assert np.abs(np.linalg.eigvals(matrix)).max() > 1
    expected = np.linalg.solve(np.eye(4) - matrix, offset)
    secants, point = no_secants(offset), np.zeros(4)
    advance = jax.jit(extrapolate)
    for index in range(8):
        secants, point = advance(secants, index, point, matrix @ point + offset)
        if index >= 4:
            assert_close(point, expected)


@pytest.mark.parametrize("preconditioner", [OutputSpace(), ParameterSpace()], ids=repr)
def test_one_step_follows_a_curved_valley_on_which_plain_rounds_diverge(preconditioner):
    # The straight step is (1, 0), and leaves the valley. Its floor at x = 1 has y = 1/13, and is
    # 3.25 times as steep across as at the start, so a plain round would overshoot it.
    def forward_fn(params):
        x, y = params
        return jnp.stack([x - 1, 100 * (y * (1 + 2.25 * x) - x**2 / 4)])

    optimizer = optimizers.hessian_free(
        forward_fn, lambda r: r @ r / 2, preconditioner=preconditioner, init_damping=1e-10
    )
    start = np.zeros(2)
    step, _ = jax.jit(optimizer.update)(None, optimizer.init(start), start)
    assert_close(step, np.array([1, 1 / 13]), 1e-8)


def test_a_step_whose_bend_is_not_found_is_halved_and_bent_again():
    # The valley is a circle of radius 1. The straight step runs 1.5 along its tangent, where no
    # point of the circle lies, and half of it has the floor at y = √(1 − 0.75²).
    def forward_fn(params):
        return jnp.stack([params[0] - 1.5, 1e4 * (params @ params - 1)])

    optimizer = optimizers.hessian_free(forward_fn, lambda r: r @ r / 2, init_damping=1e-10)
    start = np.array([0.0, 1.0])
    step, _ = jax.jit(optimizer.update)(None, optimizer.init(start), start)
    assert_close(start + step, np.array([0.75, (1 - 0.75**2) ** 0.5]), 1e-4)


def test_the_bend_is_found_although_the_squared_jacobian_has_hardly_a_digit_of_the_valley():
    # Along x the valley is 10⁷ times flatter than across, and its floor is at y = x² / 10.
    turn, half = np.linalg.qr(normal(0, 40, 40))[0], 20

    def forward_fn(params):
        x, y = jnp.split(turn @ params, 2)
        return turn @ jnp.concatenate([1e-7 * (x - 1), y - x**2 / 10])

    optimizer = optimizers.hessian_free(
        forward_fn, lambda r: r @ r / 2, preconditioner=ParameterSpace(), init_damping=1e-26
    )
    start = np.zeros(2 * half)
    step, _ = jax.jit(optimizer.update)(None, optimizer.init(start), start)
    assert_close(turn @ step, np.repeat([1, 0.1], half), 1e-4)


def test_with_a_single_correction_the_damping_falls_as_it_does_without_one():
    def damping_after(corrections):
        search = optimizers.Armijo(corrections=corrections)
        optimizer = optimizers.hessian_free(
            lambda p: p - 1, lambda r: r @ r / 2, init_damping=1.0, line_search=search
        )
        return jax.jit(optimizer.update)(None, optimizer.init(np.zeros(2)), np.zeros(2))[1].damping

    assert damping_after(1) == damping_after(0) == 0.25
