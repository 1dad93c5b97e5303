"""Points of a box, evenly spread under a density that follows a PDE's solution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from curvature.extend import PyTree, trees, validation

# The density is measured at about this many points, one in each cell of a grid.
_CELLS = 8100
_MAX_DIMENSIONS = 4


def collocation_points(
    key: Array,
    count: int,
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    residual_fn: Callable[[PyTree, Array], Array] | None = None,
    params: PyTree = None,
) -> tuple[Array, Array]:
    """Return points of a box for a physics-informed network, and a weight for each.

    They are a randomly shifted lattice, over which the mean of a smooth function errs far less than
    over independent points. With `residual_fn`, the lattice is warped to a density that is a third
    each uniform, the size of the residual, and that of its response to the parameters. That costs
    a forward and a tangent pass on 8,100 points. Multiply each residual by its weight, and their
    mean square stays that of the whole box.

    Where `lower` equals `upper` on an axis, the box is a side of a larger one. Its points then
    crowd toward its ends, where a fit is least held, and their weights do not undo that.

    >>> import jax
    >>> import optimizers
    >>> points, weights = optimizers.collocation_points(jax.random.key(0), 500, [0, -1], [1, 1])
    >>> print(points.shape, f"{(points[:, 1] ** 2).mean():.2f}")
    (500, 2) 0.33

    Args:
        key: Use a new one at each step.
        count: The number of points.
        lower: A corner of the box: a number for each axis, not traced. At most 4 axes may vary.
        upper: The opposite corner.
        residual_fn: `(params, points) -> residuals`, with a row for each point.
        params: The present parameters, for `residual_fn`.
    """
    count = validation.checked_count("count", count)
    low, high = np.broadcast_arrays(*(np.atleast_1d(np.asarray(x, float)) for x in (lower, upper)))
    if low.ndim != 1 or not (np.isfinite(high - low) & (low <= high)).all():
        raise ValueError(f"The box from {lower} to {upper} is empty or infinite. Pass two corners.")
    (free,) = np.nonzero(low < high)
    if len(free) > _MAX_DIMENSIONS:
        raise ValueError(f"The box has {len(free)} dimensions. Beyond 4, draw uniform points.")
    if (residual_fn is None) != (params is None):
        raise ValueError("residual_fn and params go together. Pass both, or neither.")

    def placed(unit: Array) -> Array:
        return jnp.tile(low, (len(unit), 1)).at[:, free].add((high - low)[free][None] * unit)

    keys, weights = jax.random.split(key, 3), jnp.ones(count)
    unit = _lattice(keys[0], count, len(free))
    if residual_fn is not None and len(free):
        side = round(_CELLS ** (1 / len(free)))
        corners = np.indices(len(free) * [side], float).reshape(len(free), -1).T
        cells = placed((corners + jax.random.uniform(keys[1], corners.shape)) / side)
        params = validation.checked_params(params)
        probe = jax.random.rademacher(keys[2], (trees.size(params),), trees.scalar_dtype(params))
        tangent = trees.cast_like(trees.unflatten(probe, params), params)
        sizes = jax.jvp(lambda params: residual_fn(params, cells), (params,), (tangent,))
        density = _smoothed(
            (1 + _relative(sizes[0]) + _relative(sizes[1])).reshape(len(free) * [side])
        )
        unit, at_points = _warped(unit, jax.lax.stop_gradient(density))
        weights = at_points**-0.5
    elif len(free) < len(low):
        unit = 0.3 * unit + 0.7 * jnp.sin(np.pi * unit / 2) ** 2
    return placed(unit), weights


def _lattice(key: Array, count: int, dimensions: int) -> Array:
    """The first axis is evenly spaced, and the others turn by powers of a golden ratio."""
    # The root of xᵈ = x + 1.
    ratio = np.roots([1, *[0] * (dimensions - 2), -1, -1]).real.max() if dimensions > 1 else 1
    turns = np.r_[1 / count, ratio ** -np.arange(1.0, dimensions)][:dimensions]
    widths = np.r_[1 / count, np.ones(dimensions)][:dimensions]
    shifts = widths * jax.random.uniform(key, (dimensions,))
    return (np.outer(np.arange(count), turns) % 1 + shifts[None]) % 1


def _relative(residuals: Array) -> Array:
    sizes = jnp.nan_to_num(abs(residuals), posinf=0).reshape(len(residuals), -1)
    means = sizes.mean(axis=0, keepdims=True)
    return jnp.where(means > 0, sizes / means, 1).mean(axis=1)


def _smoothed(density: Array) -> Array:
    for _ in range(density.ndim):
        padded = jnp.pad(density, [(2, 2)] + [(0, 0)] * (density.ndim - 1), "symmetric")
        shifted = jnp.stack(
            [w * padded[i : i + len(density)] for i, w in enumerate([1, 4, 6, 4, 1])]
        )
        density = jnp.moveaxis(shifted.sum(axis=0), 0, -1)
    return density


def _warped(unit: Array, density: Array) -> tuple[Array, Array]:
    """Move each coordinate to its quantile given those before it. Return the density there too."""
    side = len(density)
    marginals = (density.mean(range(axis + 1, density.ndim)) for axis in range(density.ndim))
    tables = [each / each.mean(axis=-1, keepdims=True) for each in marginals]

    def warp(levels: Array) -> tuple[Array, Array]:
        point: list[Array] = []
        at_point = jnp.ones_like(levels[0])
        for level, table in zip(levels, tables, strict=True):
            # Blending the cells on either side keeps the map continuous, and so the lattice even.
            for place in (jnp.clip(x * side - 0.5, 0, side - 1) for x in point):
                row = jnp.minimum(jnp.floor(place), side - 2)
                below, above = (table[row.astype(jnp.int32) + i] for i in (0, 1))
                table = below + (place - row) * (above - below)
            ends = jnp.cumsum(table) / side
            method = "compare_all" if point else "scan"
            cell = jnp.minimum(jnp.searchsorted(ends, level, method=method), side - 1)
            point.append((cell + 1).astype(level.dtype) / side - (ends[cell] - level) / table[cell])
            at_point *= table[cell]
        return jnp.clip(jnp.stack(point), 0, 1), at_point

    return jax.vmap(warp)(unit)
