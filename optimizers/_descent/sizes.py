"""The size of gradients, in which all else is measured so that nothing can overflow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# The usual size covers about the last 1 / _FORGETTING of the run. A fixed memory would forget rare
# events between two of them, and would keep the steps long while the gradient dies away.
_FORGETTING = 3.5
# A gradient counts in full up to this many times the largest usual size. One that recurs raises
# that size until it does, so no lasting bias is left.
_MAX_SURPRISE = 30.0
# This far beyond it, a gradient is taken for corrupt, and counts as a slightly large ordinary one.
_CORRUPT, _CORRUPT_COUNTS_AS = 1e4, 1.5
_MAX_PEAK = 1e6
# The first gradients have nothing to be judged by. A fall this steep, so early, shows them corrupt.
_FALSE_START, _PROBATION_STEPS, _FIRST_STEPS = 1e-3, 50, 5


class Sizes(NamedTuple):
    """For each layer.

    Attributes:
        usual: The root mean square, over the steps, of `size_of` its gradients. Zeros do not count.
        peak: The largest such value lately, over the present one.
    """

    usual: Array
    peak: Array


class Sample(NamedTuple):
    """How each layer's new gradient enters.

    Attributes:
        factor: Takes it to the new usual size.
        size: Its size after that, or 0 if it does not count.
        rescale: Takes what was in the last usual size to the new one.
    """

    factor: Array
    size: Array
    rescale: Array


def size_of(matrices: Array) -> Array:
    """Return half of each layer's mean absolute entry, which is finite if the entries are."""
    _, rows, columns = matrices.shape
    return jnp.sum(abs(matrices * (0.5 / (rows * columns))), axis=2).sum(1)


def mean_absolute(matrices: Array) -> Array:
    # One axis at a time is several times faster on the CPU.
    return jnp.mean(abs(matrices), axis=2).mean(1)


def mean_square(matrices: Array) -> Array:
    return jnp.mean((matrices * matrices.conj()).real, axis=(1, 2))


def newest_weight(age: Array, forgetting: float) -> Array:
    """Return a step's weight in a mean over about the last 1 / `forgetting` of the run."""
    return forgetting / (age - 1 + forgetting)


def observe(old: Sizes, size: Array, is_sample: Array, age: Array) -> tuple[Sample, Sizes]:
    restarts = (size < _FALSE_START * old.usual) & (age <= _PROBATION_STEPS)
    # Or the very first were mere rounding, and all later ones would pass for corrupt.
    restarts |= (size > _CORRUPT * old.usual) & (age <= _FIRST_STEPS)
    usual = jnp.where((old.usual > 0) & ~restarts, old.usual, size)
    peak = jnp.clip(old.peak * jnp.where(restarts, old.usual / size, 1 - 1 / age), 1, _MAX_PEAK)
    surprise = size / usual
    counted = jnp.minimum(surprise, _MAX_SURPRISE * peak)
    counted = jnp.where(surprise > _CORRUPT * peak, _CORRUPT_COUNTS_AS, counted)
    change = jnp.sqrt(1 + newest_weight(age, _FORGETTING) * (counted**2 - 1))
    sample = Sample(
        factor=jnp.where(is_sample, counted / change / 2 / size, 0),
        size=jnp.where(is_sample, counted / change, 0),
        rescale=jnp.where(is_sample, jnp.where(restarts, 0, 1 / change), 1),
    )
    usual, peak = usual * change, jnp.maximum(peak / change, 1)
    return sample, Sizes(
        jnp.where(is_sample, usual, old.usual), jnp.where(is_sample, peak, old.peak)
    )


def least_size(dtype: jnp.dtype) -> float:
    """Return the size below which a gradient counts as zero, since its factor could overflow."""
    return float(jnp.finfo(dtype).tiny) * 2**16
