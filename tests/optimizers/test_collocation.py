"""Points of a box, against integrals in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optimizers

COUNT = 4000


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
@pytest.mark.rotating
def test_points_crowd_where_the_residual_is_and_their_weights_undo_that(dimensions):
    upper = np.arange(1.0, dimensions + 1)

    def ridge(height, points):
        return height * jnp.exp(-20 * points[:, -1] / dimensions)

    @jax.jit
    def draw(key):
        return optimizers.collocation_points(
            key, COUNT, 0 * upper, upper, residual_fn=ridge, params=1.0
        )

    for seed in range(3):
        points, weights = map(np.asarray, draw(jax.random.key(seed)))
        assert ((points >= 0) & (points <= upper)).all()
        assert np.mean(points[:, -1] < dimensions / 5) > 0.55
        # Independent points would err by about 3%.
        np.testing.assert_allclose(weights**2 @ points**2 / COUNT, upper**2 / 3, rtol=0.01)


def test_a_side_keeps_its_coordinate_and_a_corner_is_one_point():
    key = jax.random.key(0)
    points, weights = map(np.asarray, optimizers.collocation_points(key, 100, [0, 5], [2, 5]))
    assert (points[:, 1] == 5).all() and (weights == 1).all()
    assert np.diff(np.r_[0, np.sort(points[:, 0]), 2]).max() < 0.03
    assert optimizers.collocation_points(key, 2, [3], [3])[0].tolist() == [[3], [3]]


@pytest.mark.parametrize(
    ("lower", "upper", "options", "message"),
    [
        (1, 0, {}, "empty or infinite"),
        (0, np.inf, {}, "empty or infinite"),
        (0, np.ones(5), {}, "5 dimensions"),
        (0, 1, {"params": 1.0}, "go together"),
    ],
)
def test_a_box_that_cannot_be_filled_is_an_error(lower, upper, options, message):
    with pytest.raises(ValueError, match=message):
        optimizers.collocation_points(jax.random.key(0), 10, lower, upper, **options)
