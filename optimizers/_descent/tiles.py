"""Leaves of any shape, cut into a few stacks of equal tiles, so that one program serves all."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import PyTree, trees

# Tiles of 128 cost twice the arithmetic, and gained less than that.
_WIDTH = 64
# A narrow tile has a factor much larger than itself. Past this many numbers in all, and 4 for each
# parameter, tiles are at most twice as long as they are wide.
_SMALL_STATE = 2**22
# An even window is taken for a convolution's only over as few channels as an image has. Otherwise
# the pair is more likely layers and heads, or layers and experts.
_IMAGE_CHANNELS = 4


class Stack(NamedTuple):
    """The tiles of one shape, from all the leaves that have such tiles.

    Attributes:
        members: Indices into `real_leaves`.
        tile: Its long and its short side. Vectors and scalars have (1, 1).
    """

    members: tuple[int, ...]
    tile: tuple[int, int]

    @property
    def is_vector(self) -> bool:
        return self.tile == (1, 1)

    def gather(self, leaves: list[Array]) -> Array:
        """Return an array of tiles, padded with zeros where a leaf ends within one."""
        return jnp.concatenate([self._cut(leaves[i]) for i in self.members])

    def scatter(self, tiles: Array, like: list[Array]) -> dict[int, Array]:
        """Undo `gather`, into a leaf for each member."""
        pieces = lax.split(tiles, [self.count(like[i]) for i in self.members])
        return {i: self._join(x, like[i].shape) for i, x in zip(self.members, pieces, strict=True)}

    def count(self, leaf: Array) -> int:
        layers, down, _, across, _ = self._grid(leaf.shape)
        return layers * down * across

    def _grid(self, shape: tuple[int, ...]) -> tuple[int, int, int, int, int]:
        """Return the layers, then the number and length of the tiles along each side."""
        layers, rows, columns = as_matrices(shape)
        height, width = self.tile if rows >= columns else self.tile[::-1]
        return layers, -(-rows // height), height, -(-columns // width), width

    def _cut(self, leaf: Array) -> Array:
        _, down, height, across, width = grid = self._grid(leaf.shape)
        _, rows, columns = view = as_matrices(leaf.shape)
        padding = (0, 0), (0, down * height - rows), (0, across * width - columns)
        tiles = jnp.pad(leaf.reshape(view), padding).reshape(grid).swapaxes(2, 3)
        return (tiles.mT if height < width else tiles).reshape(-1, *self.tile)

    def _join(self, tiles: Array, shape: tuple[int, ...]) -> Array:
        layers, down, height, across, width = self._grid(shape)
        _, rows, columns = as_matrices(shape)
        tiles = (tiles.mT if height < width else tiles).reshape(layers, down, across, height, width)
        padded = tiles.swapaxes(2, 3).reshape(layers, down * height, across * width)
        return padded[:, :rows, :columns].reshape(shape)


def stacks_of(leaves: list[Array]) -> list[Stack]:
    """Group the leaves by their tile and their dtype."""

    def grouped(max_aspect: int) -> list[Stack]:
        groups: dict[tuple[tuple[int, int], object], list[int]] = {}
        for index, leaf in enumerate(leaves):
            if leaf.size:
                groups.setdefault((_tile(leaf.shape, max_aspect), leaf.dtype), []).append(index)
        return [Stack(tuple(members), tile) for (tile, _), members in groups.items()]

    def state_size(stack: Stack) -> int:
        long, short = stack.tile
        tiles = sum(stack.count(leaves[i]) for i in stack.members)
        return tiles * (long * short + long**2 + short**2)

    stacks = grouped(max_aspect=_WIDTH)
    fits = sum(map(state_size, stacks)) <= max(4 * trees.size(leaves), _SMALL_STATE)
    return stacks if fits else grouped(max_aspect=2)


def real_leaves(tree: PyTree) -> list[Array]:
    """Return the widened leaves, a complex one as its real and its imaginary part."""
    leaves = jax.tree.leaves(trees.widen(tree))
    return [part for x in leaves for part in ((x.real, x.imag) if trees.is_complex(x) else (x,))]


def from_real_leaves(leaves: list[Array], like: PyTree) -> PyTree:
    rest = iter(leaves)
    return jax.tree.map(
        lambda x: lax.complex(next(rest), next(rest)) if trees.is_complex(x) else next(rest), like
    )


def as_matrices(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return (layers, rows, columns) for a leaf. Leading axes that are left over are layers."""
    if len(shape) >= 4:
        first, second, third, last = shape[-4:]
        layers = math.prod(shape[:-4])
        # A square window is the smaller pair: Flax and Haiku put it first, Equinox last.
        if first == second <= max(third, last) and _is_window(first, third):
            return layers, first * second * third, last
        if third == last <= max(first, second) and _is_window(last, second):
            return layers, first, second * third * last
    lengths = [1, 1, 1] + [length for length in shape if length != 1]
    *leading, rows, columns = lengths
    if leading[-1] >= rows * columns > 1:
        # So many layers would be tiny. This is a projection onto (heads, features).
        return math.prod(leading[:-1]), leading[-1], rows * columns
    return math.prod(leading), rows, columns


def _is_window(side: int, channels: int) -> bool:
    return side > 2 and (side % 2 == 1 or channels <= _IMAGE_CHANNELS)


def _tile(shape: tuple[int, ...], max_aspect: int) -> tuple[int, int]:
    """Round the sides up to powers of two, so that few kinds of tile serve many shapes."""
    short, long = sorted(min(1 << (n - 1).bit_length(), _WIDTH) for n in as_matrices(shape)[1:])
    return (1, 1) if short == 1 else (min(long, max_aspect * short), short)
