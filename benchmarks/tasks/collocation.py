"""Points of the unit square, evenly spread under a density that follows the solution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.signal import convolve2d

CELLS = 90
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def one_in_each_cell(key: Array) -> Array:
    corners = np.stack(np.meshgrid(*2 * [np.arange(CELLS)], indexing="ij"), axis=-1)
    return ((corners + jax.random.uniform(key, corners.shape)) / CELLS).reshape(-1, 2)


def density_of(*sizes: Array) -> Array:
    """Return a mixture of the uniform density and those of sizes at `one_in_each_cell`."""
    mixed = 1 + sum(jnp.abs(each) / jnp.abs(each).mean() for each in sizes)
    bell = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])
    smooth = convolve2d(jnp.pad(mixed.reshape(CELLS, CELLS), 2, "symmetric"), bell, "valid")
    return smooth / smooth.mean()


def inside(key: Array, count: int, density: Array) -> tuple[Array, Array]:
    """Return a randomly shifted golden lattice, warped to the density, and the density there.

    On a smooth function the mean over such points errs far less than that over independent ones.
    """
    shifts, index = jax.random.uniform(key, (2,)), np.arange(count)
    first, first_density = _quantiles((index + shifts[0]) / count, density.mean(axis=1))
    # Each point's second coordinate follows the rows of cells on either side of it.
    place = jnp.clip(first * CELLS - 0.5, 0, CELLS - 1)
    row = jnp.minimum(place.astype(int), CELLS - 2)
    rows, part = density / density.mean(axis=1, keepdims=True), (place - row)[:, None]
    blend = (1 - part) * rows[row] + part * rows[row + 1]
    second, second_density = jax.vmap(_quantiles)(
        (index * _GOLDEN_RATIO % 1 + shifts[1]) % 1, blend
    )
    return jnp.stack([first, second], axis=1), first_density * second_density


def along_side(key: Array, count: int) -> Array:
    """Return evenly spread points of [0, 1], closer toward its ends, where a fit is least held."""
    even = (np.arange(count) + jax.random.uniform(key)) / count
    return 0.3 * even + 0.7 * jnp.sin(np.pi * even / 2) ** 2


def _quantiles(levels: Array, density: Array) -> tuple[Array, Array]:
    """Invert the distribution function of a density of mean 1 that is constant in each cell."""
    ends = jnp.cumsum(density) / CELLS
    cell = jnp.minimum(jnp.searchsorted(ends, levels, method="compare_all"), CELLS - 1)
    return (cell + 1) / CELLS - (ends[cell] - levels) / density[cell], density[cell]
