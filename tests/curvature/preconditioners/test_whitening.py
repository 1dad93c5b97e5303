"""Exact solves with enough parameters that J's strongest directions are shrunk first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import curvature
from curvature.extend import RootOperator
from curvature.preconditioners import ParameterSpace
from tests.oracles import normal

pytestmark = pytest.mark.usefixtures("float64")

ROWS, SIZE = 500, 400
WEIGHTS = np.geomspace(0.1, 10, ROWS)
# Over 10 decades: most of them within the deflated directions, or all beyond them.
STEEP = np.r_[np.geomspace(1, 1e-5, 60), np.geomspace(1e-5, 1e-10, SIZE - 60)]
LATE = np.r_[np.ones(200), np.geomspace(1, 1e-10, SIZE - 200)]


def with_values(values, seed=0):
    left, right = (np.linalg.qr(normal(seed + i, n, SIZE))[0] for i, n in enumerate([ROWS, SIZE]))
    return (left * values) @ right


def solve_with(jacobian, weights, earlier, weight, damping, vector, **options):
    operator = curvature.gauss_newton(
        lambda p, batch: batch[0] @ p,
        lambda y, batch: batch[1] @ y**2 / 2,
        vector,
        batch=(jacobian, weights),
        damping=damping,
        reduction="sum",
        **options,
    )
    inverse = ParameterSpace().inverse(None, operator + RootOperator(earlier, weight, like=vector))
    return inverse(vector), inverse.root


solve = jax.jit(solve_with)


def check(solve, values, damping, weight=0.0, units=1.0):
    jacobian = with_values(values) * units
    earlier = np.linalg.qr(with_values(values, seed=2) * units, mode="r").T
    stacked = [WEIGHTS[:, None] ** 0.5 * jacobian, weight**0.5 * earlier.T]
    triangle = np.linalg.qr(np.concatenate([*stacked, damping**0.5 * np.eye(SIZE)]), mode="r")
    # Where M is the identity, every direction counts alike.
    white = normal(4, SIZE)
    found, root = solve(jacobian, WEIGHTS, earlier, weight, damping, triangle.T @ white)
    np.testing.assert_allclose(triangle @ found, white, atol=1e-2)
    turned = np.linalg.solve(triangle.T, root)
    np.testing.assert_allclose(turned @ turned.T, np.eye(SIZE), atol=1e-2)


@pytest.mark.parametrize("values", [STEEP, LATE], ids=["steep", "late"])
@pytest.mark.parametrize(("damping", "weight"), [(1e-20, 0.0), (1e-20, 0.5), (1e-6, 0.5)])
def test_the_solve_and_the_root_are_those_of_a_qr_factorization(values, damping, weight):
    check(solve, values, damping, weight)


def test_the_units_of_the_parameters_do_not_matter():
    check(solve, STEEP, 0.0, units=np.geomspace(1e-12, 1e12, SIZE))


def test_rows_on_two_devices_give_the_same():
    mesh, rows, whole = jax.make_mesh((2,), ("data",)), PartitionSpec("data"), PartitionSpec()
    divided = jax.shard_map(
        lambda *args: solve_with(*args, axis_name="data"),
        in_specs=(rows, rows, *4 * [whole]),
        out_specs=whole,
    )

    def on_mesh(jacobian, weights, *rest):
        with jax.set_mesh(mesh):
            return jax.device_get(
                jax.jit(divided)(*jax.device_put((jacobian, weights), rows), *rest)
            )

    check(on_mesh, STEEP, 1e-20)


def test_a_well_damped_zero_matrix_and_an_undamped_one_stay_finite():
    zero, vector = np.zeros((ROWS, SIZE)), normal(0, SIZE)
    found, _ = solve(zero, WEIGHTS, zero[:SIZE], 0.0, 2.0, vector)
    np.testing.assert_allclose(found, vector / 2)
    assert jnp.isfinite(solve(zero, WEIGHTS, zero[:SIZE], 0.0, 0.0, vector)[0]).all()
