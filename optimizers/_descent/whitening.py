"""What evens out a gradient: two Kronecker factors for a tile, or a running size for an entry.

The factors L and R are symmetric, and are nudged until both the rows and the columns of LGR have
the covariance I. That is the fixed point of KL-Shampoo (Lin et al., 2025), reached by
multiplicative steps as in PSGD (Li, 2018), which need no inverse and no eigendecomposition.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# The weight of one gradient in the covariances that the factors undo. 0.1 to 0.3 do as well.
_LEARNING_RATE = 0.2
# Directions without a gradient would be stretched for good. More slows rare rows down.
_MAX_STRETCH = 10.0
# A gradient counts as at most this many times the usual size, so a corrupt one is soon forgotten.
_MAX_SURPRISE = 5.0
# The weight of one gradient in the usual size.
_SIZE_RATE = 0.1


class Factors(NamedTuple):
    """L and R for each tile of a stack."""

    left: Array
    right: Array

    def learn(self, gradient: Array, is_due: Array) -> "Factors":
        def nudged() -> Factors:
            white = self.whiten(gradient)
            squares = mean_square(white)
            # A tile that the batch did not reach, or one behind LoRA's zeros, teaches nothing.
            rate = jnp.where(squares > 0, _LEARNING_RATE, 0).astype(white.dtype)
            squares = jnp.where(squares > 0, squares, 1)
            # The shape is learned from every gradient alike, and the size apart from it.
            white, size = white * lax.rsqrt(squares), squares ** (-rate / 2)
            left, right = _nudged(self.left, white, rate), _nudged(self.right, white.mT, rate)
            return Factors(size * left, size * right)

        return lax.cond(is_due, nudged, lambda: self)

    def whiten(self, tiles: Array) -> Array:
        return _times(_times(self.left, tiles), self.right)


class NoFactors(NamedTuple):
    """Tiles of one entry are as white as they can be, once they are `normalized`."""

    def learn(self, gradient: Array, is_due: Array) -> "NoFactors":
        return self

    def whiten(self, tiles: Array) -> Array:
        return tiles


def first_factors(tiles: Array) -> Factors | NoFactors:
    count, *sides = tiles.shape
    if sides == [1, 1]:
        return NoFactors()
    return Factors(*(jnp.tile(jnp.eye(n, dtype=tiles.dtype), (count, 1, 1)) for n in sides))


def size_of(tiles: Array) -> Array:
    """Return each tile's mean absolute entry, which unlike a square cannot leave the range."""
    return jnp.mean(abs(tiles), axis=(1, 2), keepdims=True)


def normalized(tiles: Array, size: Array, usual: Array, is_finite: Array) -> tuple[Array, Array]:
    """Divide each tile by its usual size, and return the next such size. Zeros do not count."""
    is_sample = is_finite & (size >= jnp.finfo(size.dtype).tiny)
    size = jnp.where(is_sample, size, 1)
    before = jnp.where(usual > 0, usual, size)
    surprise = jnp.clip(size / before, 1 / _MAX_SURPRISE, _MAX_SURPRISE)
    change = 1 + _SIZE_RATE * (surprise - 1)
    # Powers of two bring the size near 1 first: a factor over a size near 1e-38 would overflow.
    fraction, exponent = jnp.frexp(size)
    sample = jnp.where(is_sample, jnp.ldexp(tiles, -exponent) * (surprise / change / fraction), 0)
    return sample, jnp.where(is_sample, before * change, usual)


def mean_square(tiles: Array) -> Array:
    return jnp.mean(tiles * tiles, axis=(1, 2), keepdims=True)


def _nudged(factor: Array, white: Array, rate: Array) -> Array:
    """Return EFE, where E is (I + rate·(C − I))^(−¼) to first order, and C the rows' covariance."""
    _, rows, columns = white.shape
    eye = jnp.eye(rows, dtype=white.dtype)[None]
    excess = _times(white, white.mT) / columns + factor / _MAX_STRETCH - eye
    # A covariance needs more columns than it has rows, so a narrow tile's takes more gradients.
    rate *= min(1, columns / rows)
    # The norm bounds the largest eigenvalue, so E stays positive definite.
    rate = jnp.minimum(rate, 2 / rows * lax.rsqrt(mean_square(excess)))
    nudge = eye - rate / 4 * excess
    product = _times(_times(nudge, factor), nudge)
    return (product + product.mT) / 2


def _times(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")
