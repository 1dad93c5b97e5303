"""The two Kronecker factors that even out a matrix's momentum M.

L and R are symmetric and block-diagonal, and are nudged until both the rows and the columns of LMR
have the covariance I. That is the fixed point of KL-Shampoo (Lin et al., 2025), reached by
multiplicative steps as in PSGD (Li, 2018), which need no inverse and no eigendecomposition.

They are kept as L − I and R − I, so that any shard of a new state is a new state. The products have
the device's default precision: a nudge adds only a small change, and later ones correct its error.
"""

import jax.numpy as jnp
from jax import Array, lax

from optimizers._descent.layout import Layout, block_width

Factors = tuple[Array, Array]

# The weight of one sample in the covariances that the factors undo.
_LEARNING_RATE = 0.2
# Directions without a gradient would be stretched for good, and weak ones hold mostly noise. The
# bound is this times the root of the narrower block's width, as a few strong directions outweigh
# the others by about that root.
_STRETCH, _LEAST_WIDTH = 0.5, 16


def whiten(layout: Layout, factors: Factors, matrices: Array) -> Array:
    left, right = blocks_of(layout, factors)
    layers, rows, columns = layout.view
    matrices = times(left, _row_blocks(matrices, left.shape[-1]))
    matrices = matrices.reshape(layers, -1, columns)[:, :rows]
    matrices = times(_column_blocks(matrices, right.shape[-1]), right)
    return matrices.swapaxes(1, 2).reshape(layers, rows, -1)[..., :columns]


def lesson(squares: Array, level: Array) -> tuple[Array, Array, Array]:
    """Return the numbers that `learn` needs.

    Take the mean square of what `whiten` returned, and the mean absolute entry of its argument.
    """
    # A matrix that the batch did not reach, or one behind LoRA's zeros, teaches nothing.
    teaches = (level > jnp.finfo(jnp.float32).eps) & (squares > 0)
    rate = jnp.where(teaches, _LEARNING_RATE, 0).astype(level.dtype)
    squares, level = jnp.where(teaches, squares, 1), jnp.where(teaches, level, 1)
    # The shape is learned from every sample alike, and the size apart from it.
    return 1 / squares, rate, (level * lax.rsqrt(squares)) ** rate


def learn(layout: Layout, factors: Factors, white: Array, *lesson: Array) -> Factors:
    scalars = [each[..., None].astype(white.dtype) for each in lesson]
    left, right = blocks_of(layout, factors)
    stretch = _STRETCH * max(min(left.shape[-1], right.shape[-1]), _LEAST_WIDTH) ** 0.5
    nudged = (
        _nudged(left, _row_blocks(white, left.shape[-1]), stretch, *scalars),
        _nudged(right, _column_blocks(white, right.shape[-1]).mT.conj(), stretch, *scalars),
    )
    return kept(layout, nudged, like=factors)


def blocks_of(layout: Layout, factors: Factors) -> Factors:
    """Return the blocks of L and of R, each of shape (layers, blocks, width, width)."""
    layers, rows, columns = layout.view

    def blocks(factor: Array, side: int, other: int) -> Array:
        # Under shard_map a device may hold shorter lines than its shard would have asked for.
        lines = factor.reshape(layers, side, -1)[..., : block_width(side, other)]
        blocks = _row_blocks(lines, lines.shape[2])
        return blocks + _identity(blocks)

    return blocks(factors[0], rows, columns), blocks(factors[1], columns, rows)


def kept(layout: Layout, blocks: Factors, *, like: Factors) -> Factors:
    """Undo `blocks_of`."""
    layers, *sides = layout.view

    def factor(blocks: Array, side: int, like: Array) -> Array:
        lines = (blocks - _identity(blocks)).reshape(layers, -1, blocks.shape[-1])[:, :side]
        return _padded(lines, 2, like.size // (layers * side)).reshape(like.shape)

    left, right = map(factor, blocks, sides, like)
    return left, right


def _nudged(
    blocks: Array, white: Array, stretch: float, weight: Array, rate: Array, size: Array
) -> Array:
    """Return EFE, where E is (I + rate·(C − I))^(−¼) to first order, and C the rows' covariance."""
    width, samples = blocks.shape[-1], white.shape[-1]
    covariance = times(white, white.mT.conj()) * (weight / samples)
    excess = covariance + blocks / stretch - _identity(blocks)
    # A covariance needs more samples than it has rows, so a narrow matrix's takes more steps.
    rate = rate.real * min(1, samples / width)
    # The norm bounds the largest eigenvalue, so E stays positive definite.
    norm = jnp.linalg.norm(excess, axis=(2, 3), keepdims=True)
    change = jnp.minimum(rate / 4, 0.5 / norm).astype(excess.dtype) * excess
    half = blocks - times(change, blocks)
    whole = half - times(half, change)
    return size / 2 * (whole + whole.mT.conj())


def _row_blocks(matrices: Array, width: int) -> Array:
    layers, _, columns = matrices.shape
    return _padded(matrices, 1, width).reshape(layers, -1, width, columns)


def _column_blocks(matrices: Array, width: int) -> Array:
    layers, rows, _ = matrices.shape
    return _padded(matrices, 2, width).reshape(layers, rows, -1, width).swapaxes(1, 2)


def _padded(matrices: Array, axis: int, multiple: int) -> Array:
    missing = -matrices.shape[axis] % multiple
    return jnp.pad(matrices, [(0, missing if each == axis else 0) for each in range(3)])


def _identity(blocks: Array) -> Array:
    return jnp.eye(blocks.shape[-1], dtype=blocks.dtype)[None, None]


def times(left: Array, right: Array) -> Array:
    """Multiply in the default precision, which will do for all of descent's products."""
    return jnp.matmul(left, right)
