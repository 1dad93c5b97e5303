"""Opening the state of descent in format 2, which cut leaves into stacks of equal tiles.

Each tile had its own factors, size and length. A layer takes them from its first row and column of
tiles, which have the least padding.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature.extend import trees
from optimizers._descent import factors, lengths
from optimizers._descent.layout import Layout, layout_of
from optimizers._descent.sizes import Sizes
from optimizers._descent.state import Learned
from optimizers._descent.step import DescentState, StackState
from optimizers._descent.whitening import Factors, NoFactors

# The mean square of the momentum of noise whose mean absolute entry is 1.
_NOISE = 0.12


class _Part(NamedTuple):
    """A real leaf, or the real or the imaginary part of a complex one."""

    leaf: int
    layout: Layout
    dtype: jnp.dtype
    tile: tuple[int, int]

    @property
    def is_wide(self) -> bool:
        return self.layout.view[1] < self.layout.view[2]

    @property
    def grid(self) -> tuple[int, int, int, int, int]:
        """The layers, the tiles down and across each, and their height and width."""
        layers, rows, columns = self.layout.view
        height, width = self.tile[::-1] if self.is_wide else self.tile
        return layers, -(-rows // height), -(-columns // width), height, width

    @property
    def tile_count(self) -> int:
        return math.prod(self.grid[:3])


def template(like: Learned) -> DescentState:
    """Return zeros in the shapes that format 2 had for the same parameters."""

    def stack(parts: list[_Part]) -> StackState:
        def zeros(*shape: int) -> Array:
            return jnp.zeros((sum(part.tile_count for part in parts), *shape), parts[0].dtype)

        long, short = parts[0].tile
        pair = Factors(zeros(long, long), zeros(short, short)) if short > 1 else NoFactors()
        length = zeros(1, 1) if short > 1 else jnp.zeros((), parts[0].dtype)
        return StackState(length, zeros(1, short), zeros(1, 1), zeros(long, short), pair)

    gain = jnp.zeros((), like.layers.gain.dtype)
    return DescentState(jnp.zeros((), jnp.int32), gain, list(map(stack, _stacks(like))))


@jax.jit
def migrated(old: DescentState, like: Learned) -> Learned:
    """Return the old state in the form of `like`, which `init` made for the same parameters."""
    leaves, structure = jax.tree.flatten(like.momentum)
    left, right = jax.tree.leaves(like.left), jax.tree.leaves(like.right)
    of_leaves: dict[int, list[tuple[_Part, StackState]]] = {}
    for parts, stack in zip(_stacks(like), old.stacks, strict=True):
        stack = stack._replace(lengths=jnp.broadcast_to(stack.lengths, stack.usual_size.shape))
        for part, end in zip(parts, np.cumsum([part.tile_count for part in parts]), strict=True):
            of_leaves.setdefault(part.leaf, []).append((part, _tiles(stack, part, end)))

    numbers = []
    for index, halves in sorted(of_leaves.items()):
        part, shape = halves[0][0], leaves[index].shape
        tiles = jax.tree.map(lambda *each: sum(each) / len(each), *(tiles for _, tiles in halves))
        # Sizes and lengths were means over whole tiles, padding included.
        filled = math.prod(part.layout.view) / math.prod(part.grid)
        usual = jnp.mean(tiles.usual_size, axis=(1, 2, 3, 4)) / filled
        _, rows, columns = part.layout.view
        first_filled = min(rows / part.grid[3], 1) * min(columns / part.grid[4], 1)
        length = tiles.lengths[:, 0, 0, 0, 0] / first_filled**0.5
        travel = jnp.mean(tiles.travel[:, 0, 0] ** 2, axis=(1, 2))
        per_usual = jnp.where(usual > 0, 1 / usual, 0)[:, None, None, None, None]
        numbers.append((usual / 2, length, jnp.sqrt(travel)))
        pieces = [
            _joined(part, each.momentum * (each.usual_size * per_usual)) for _, each in halves
        ]
        leaves[index] = (jax.lax.complex(*pieces) if pieces[1:] else pieces[0]).reshape(shape)
        if part.layout.is_factored:
            pair = left[index], right[index]
            sides = (
                _even(tiles.factors.left[:, :, 0], rows),
                _even(tiles.factors.right[:, 0], columns),
            )
            blocks = tuple(map(_reblocked, sides, factors.blocks_of(part.layout, pair)))
            left[index], right[index] = factors.kept(part.layout, (blocks[0], blocks[1]), like=pair)
        else:
            squares = jnp.broadcast_to(_NOISE * (tiles.usual_size * per_usual) ** 2, part.grid)
            left[index] = _joined(part, squares).reshape(shape).astype(left[index].dtype)

    dtype, fresh = like.layers.gain.dtype, like.layers.start
    usual, length, travel = (
        jnp.concatenate([array.astype(dtype) for array in each])
        for each in zip(*numbers, strict=True)
    )
    # The old length allows for a trained matrix already, and a shorter one stays as short.
    unit = jnp.maximum(length, fresh.floor)
    caution = jnp.clip(unit / length, 1, lengths.MAX_CAUTION)
    start = lengths.Start(fresh.floor, unit, unit, caution)
    survey = lengths.first_survey(start)._replace(
        farthest=travel / 2, extent=unit * jnp.hypot(1, travel)
    )
    small = like.layers._replace(
        sizes=Sizes(usual, jnp.ones_like(usual)),
        gain=old.gain + 0 * usual,
        start=start,
        survey=survey,
    )
    momentum, left, right = (jax.tree.unflatten(structure, x) for x in (leaves, left, right))
    return Learned(old.steps, momentum, like.travel, left, right, small)


def _stacks(like: Learned) -> list[list[_Part]]:
    leaves = jax.tree.leaves(like.momentum)

    def grouped(max_aspect: int) -> list[list[_Part]]:
        groups: dict[object, list[_Part]] = {}
        for index, leaf in enumerate(leaves):
            if leaf.size:
                layout, dtype = layout_of(leaf.shape), trees.scalar_dtype(leaf)
                short, long = sorted(min(1 << (n - 1).bit_length(), 64) for n in layout.view[1:])
                tile = (1, 1) if short == 1 else (min(long, max_aspect * short), short)
                parts = [_Part(index, layout, dtype, tile)] * (1 + trees.is_complex(leaf))
                groups.setdefault((tile, dtype), []).extend(parts)
        return list(groups.values())

    parts = [part for stack in grouped(64) for part in stack]
    size = sum(part.tile_count * (sum(part.tile) ** 2 - math.prod(part.tile)) for part in parts)
    fits = size <= max(4 * sum(math.prod(part.layout.view) for part in parts), 2**22)
    return grouped(64 if fits else 2)


def _tiles(stack: StackState, part: _Part, end: int) -> StackState:
    """Return a part's tiles on its grid, and turned as the leaf is."""

    def on_grid(array: Array) -> Array:
        return array[end - part.tile_count : end].reshape(*part.grid[:3], *array.shape[1:])

    tiles = jax.tree.map(on_grid, stack)
    if not part.is_wide:
        return tiles
    return tiles._replace(
        momentum=tiles.momentum.mT, factors=type(tiles.factors)(*tiles.factors[::-1])
    )


def _even(blocks: Array, side: int) -> Array:
    """Scale each block to a mean diagonal of 1, since only the product of a pair had a scale."""
    _, count, width, _ = blocks.shape
    is_line = np.arange(count * width).reshape(1, count, width) < side
    means = jnp.mean(jnp.diagonal(blocks, axis1=2, axis2=3), axis=2, where=is_line)
    return blocks / means[..., None, None]


def _joined(part: _Part, tiles: Array) -> Array:
    layers, down, across, height, width = part.grid
    _, rows, columns = part.layout.view
    return tiles.swapaxes(2, 3).reshape(layers, down * height, across * width)[:, :rows, :columns]


def _reblocked(old: Array, like: Array) -> Array:
    """Cut a block-diagonal matrix into the blocks of `like`, dropping what lies outside them."""
    lines = np.arange(math.prod(like.shape[1:3])).reshape(like.shape[1:3])
    block, within = np.divmod(lines, old.shape[-1])
    is_kept = (block[..., None] == block[:, None]) & (block[..., None] < old.shape[1])
    found = old[
        :, np.minimum(block, old.shape[1] - 1)[..., None], within[..., None], within[:, None]
    ]
    return jnp.where(is_kept[None], found.astype(like.dtype), like)
