"""How far each layer moves in a step: from its start, and from the way that it has come since."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from optimizers._descent.factors import times
from optimizers._descent.layers import Layers
from optimizers._descent.sizes import mean_absolute, mean_square, size_of

# docs/descent.md says what each of these buys.
_VECTOR_OVER_TYPICAL, _TYPICAL_WITHOUT_MATRICES = 4.0, 0.1
MAX_CAUTION, _PROBES = 10.0, 64
_GROWTH_POWER, _LEAST_SHARE, _REACH, _SLACK = 0.45, 0.4, 2.0, 1.5
_CONSISTENT, _GAIN_RATE, _MAX_GAIN = 0.72, 0.45, 7.0
_FREE_ROAMING, _CALM_POWER, _CALM_STEPS, _CALMEST = 0.77, 3.0, 150.0, 0.05
_MAX_SPARSITY_FACTOR, _LONG_RUN = 4.0, 2000.0
_SMALL_ENTRY, _MASK_OVER_TYPICAL = 1e-3, 1e4
# The root mean square of normal numbers, over their `size_of`.
_RMS_PER_SIZE = 2.5


class Start(NamedTuple):
    """What each layer's first values show.

    Attributes:
        floor: The spread that is usual for its shape.
        unit: Its own spread, or else the floor. Its steps are measured in this.
        size: Its root mean square, or else the unit.
        caution: How many times shorter it steps for being trained already.
    """

    floor: Array
    unit: Array
    size: Array
    caution: Array


class Survey(NamedTuple):
    """What is measured of each layer only in the steps in which the factors learn.

    Attributes:
        farthest: The largest root mean square that its recent travel has had, in its unit.
        extent: About how large it is now.
        roaming: That travel over what a random walk of the same steps would have.
        reached: The part of its rows that its gradient reaches, as few of a table's are.
    """

    farthest: Array
    extent: Array
    roaming: Array
    reached: Array


def start_of(layers: Layers, params: list[Array]) -> Start:
    spread, size, concentration = map(layers.join, zip(*map(_measure, params), strict=True))
    is_vector, views = layers.is_vector, [layout.view for layout in layers.layouts]
    # Either side may be the fan-in. Assume the longer, or a mean if there is all the way to go.
    longer = layers.constant([max(rows, columns) for _, rows, columns in views])
    mean_side = layers.constant([(rows * columns) ** 0.5 for _, rows, columns in views])
    floor = jnp.where(spread > 0, longer, mean_side) ** -0.5
    caution = jnp.clip(concentration**3, 1, MAX_CAUTION)

    def typical(values: Array, where: Array, otherwise: float) -> Array:
        mean = jnp.exp(jnp.mean(jnp.log(values), where=where))
        return jnp.where(jnp.any(where), mean, otherwise)

    unit = jnp.maximum(spread, floor)
    of_vectors = _VECTOR_OVER_TYPICAL * typical(unit, ~is_vector, _TYPICAL_WITHOUT_MATRICES)
    unit = jnp.where(is_vector, jnp.maximum(spread, of_vectors), unit)
    floor = jnp.where(is_vector, of_vectors, floor)
    caution = jnp.where(is_vector, typical(caution, ~is_vector & (spread > 0), 1), caution)
    return Start(floor, unit, jnp.maximum(size, unit), caution)


def first_survey(start: Start) -> Survey:
    # Every field gets a buffer of its own, so that the state can be donated.
    return Survey(0 * start.size, 1 * start.size, 0 * start.size + 1, 0 * start.size + 1)


def survey(
    layers: Layers,
    start: Start,
    old: Survey,
    *,
    gradients: list[Array],
    params: list[Array] | None,
    travel: Array,
    walk: Array,
    fall: Array,
) -> Survey:
    """Take the mean squares of the recent travel and of a random walk, and the rate's fall."""
    farthest = jnp.maximum(old.farthest, jnp.sqrt(travel))
    farthest = jnp.minimum(farthest, 1 / jnp.finfo(jnp.float32).eps)
    extent = jnp.hypot(start.size, _REACH * farthest * start.unit)
    if params is not None:
        # Bounds, a mask or a rate of zero may have held the parameters back, or they have shrunk.
        found = _RMS_PER_SIZE * layers.join(map(size_of, params))
        extent = jnp.minimum(extent, _SLACK * jnp.maximum(found, start.floor * fall))
    roaming = jnp.where(walk > 0, jnp.sqrt(travel / walk), 1)
    # A saturated unit has a column of zeros, and must not be driven further.
    rows = (jnp.max(abs(each), axis=2, keepdims=True) for each in gradients)
    reached = layers.join(mean_absolute(jnp.sign(each)) for each in rows)
    reached = jnp.where(~layers.is_vector & (reached > 0), reached, old.reached)
    return Survey(farthest, extent, roaming, reached)


def lengths(
    start: Start, survey: Survey, gain: Array, consistency: Array, age: Array
) -> tuple[Array, Array]:
    """Return each layer's length in its unit, and its next gain."""
    extent = survey.extent / start.unit
    growth = jnp.maximum(survey.extent / start.size, 1)
    grown = jnp.minimum(jnp.maximum(growth**_GROWTH_POWER, _LEAST_SHARE * growth), extent)
    gain = gain * jnp.exp(_GAIN_RATE * (jnp.minimum(consistency, 1) - _CONSISTENT))
    gain = jnp.clip(gain, 1, _MAX_GAIN * extent / grown)
    boldest = jnp.sqrt(jnp.maximum(age / _LONG_RUN, 1))
    calm = jnp.clip((survey.roaming / _FREE_ROAMING) ** _CALM_POWER, _CALMEST, boldest)
    calm **= jnp.minimum(age / _CALM_STEPS, 1)
    sparse = jnp.minimum(survey.reached**-0.5, _MAX_SPARSITY_FACTOR)
    return grown * gain * calm * sparse / start.caution, gain


def _measure(matrices: Array) -> tuple[Array, Array, Array]:
    """Return each layer's spread, its root mean square, and how concentrated it is.

    Training concentrates a matrix in a few directions. Independent entries of unit variance give
    WᵀW / rows a mean squared eigenvalue of 1 + columns / rows (Marchenko and Pastur, 1967).
    """
    matrices = matrices.mT if matrices.shape[1] < matrices.shape[2] else matrices
    _, rows, columns = matrices.shape
    matrices = _unmasked(matrices)
    centred = matrices - jnp.mean(matrices, axis=(1, 2), keepdims=True)
    size, spread = _RMS_PER_SIZE * size_of(matrices), _RMS_PER_SIZE * size_of(centred)
    # The rounding of a constant's mean is no spread.
    spread = jnp.where(spread > 1e-4 * size, spread, 0)
    if columns == 1:
        return spread, size, jnp.ones_like(size)
    standard = centred * jnp.where(spread > 0, 1 / spread, 0)[:, None, None].astype(centred.dtype)
    probed = standard
    if columns > _PROBES:
        # Hutchinson's estimate of the norm.
        signs = np.random.RandomState(0).choice([-1, 1], (1, columns, _PROBES))
        probed = times(standard, jnp.asarray(signs, standard.dtype)) / _PROBES**0.5
    gram = mean_square(times(standard.mT.conj(), probed) / rows) * probed.shape[2]
    concentration = jnp.where(spread > 0, gram / mean_square(standard) ** 2, 1)
    # In a small matrix, chance alone concentrates by a few times 1 / rows.
    return spread, size, concentration / (1 + (columns + 1) / rows) / (1 + 8 / rows)


def _unmasked(matrices: Array) -> Array:
    """Take for zero what is infinite or far beyond the rest, such as a banned class's logit."""
    sizes = jnp.where(jnp.isfinite(matrices), abs(matrices), 0)
    typical = jnp.exp(jnp.mean(jnp.log(sizes + _SMALL_ENTRY), axis=(1, 2), keepdims=True))
    return jnp.where(abs(matrices) / _MASK_OVER_TYPICAL < typical, matrices, 0)
