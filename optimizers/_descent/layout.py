"""How a leaf is seen as matrices, and the shapes in which its factors are kept."""

import math
from typing import NamedTuple

from jax import Array

Shape = tuple[int, ...]

# The widest block of a factor. A side that faces a narrow one gets less, since it has few samples.
_WIDEST, _WIDEST_IF_NARROW = 128, 64
# A table has more rows than this, and that many times more than it has columns. Its products in a
# step would cost far more than the lookups that the model makes in it.
_TABLE_ROWS, _TABLE_ASPECT = 8192, 16
# Any number of devices that divides this and an axis of a leaf also divides that axis of its state.
_DEVICE_COUNTS = 128 * 3 * 5 * 7
# An even window is taken for a convolution's only over as few channels as an image has. Otherwise
# the pair is more likely layers and heads, or layers and experts.
_IMAGE_CHANNELS = 4


class Layout(NamedTuple):
    """A leaf's axes, in three groups."""

    layers: Shape
    rows: Shape
    columns: Shape

    @property
    def view(self) -> tuple[int, int, int]:
        return math.prod(self.layers), math.prod(self.rows), math.prod(self.columns)

    @property
    def is_vector(self) -> bool:
        return min(self.view[1:]) == 1

    @property
    def is_factored(self) -> bool:
        """Vectors and tables are scaled entry by entry."""
        short, long = sorted(self.view[1:])
        return short > 1 and long <= max(_TABLE_ROWS, _TABLE_ASPECT * short)

    def factor_shapes(self) -> tuple[Shape, Shape]:
        """Return shapes for the left and the right factor that the leaf's own sharding fits.

        Each has room for a line of a block for every row, or every column, of the leaf. A leaf
        without factors has a mean square for each entry in its place, and a stub for the other.
        """
        shape = self.layers + self.rows + self.columns
        if not self.is_factored:
            return shape, tuple(map(_unit, shape))
        _, rows, columns = self.view
        return (
            self.layers + self.rows + _holding(self.columns, block_width(rows, columns)),
            self.layers + _holding(self.rows, block_width(columns, rows)) + self.columns,
        )

    def matrices(self, array: Array) -> Array:
        return array.reshape(self.view)


def layout_of(shape: Shape) -> Layout:
    layers, rows, _ = as_matrices(shape)

    def axes_of(count: int) -> int:
        return next(i for i in range(len(shape) + 1) if math.prod(shape[:i]) == count)

    first, second = axes_of(layers), axes_of(layers * rows)
    return Layout(shape[:first], shape[first:second], shape[second:])


def as_matrices(shape: Shape) -> tuple[int, int, int]:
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


def block_width(side: int, other: int) -> int:
    """Return the width of the fewest equal blocks that cover a side."""
    blocks = math.ceil(side / min(_WIDEST, max(_WIDEST_IF_NARROW, other)))
    return math.ceil(side / blocks)


def _is_window(side: int, channels: int) -> bool:
    return side > 2 and (side % 2 == 1 or channels <= _IMAGE_CHANNELS)


def _unit(length: int) -> int:
    return math.gcd(length, _DEVICE_COUNTS)


def _holding(axes: Shape, entries: int) -> Shape:
    """Resize the longest axis, so that together they have at least this many entries."""
    index = axes.index(max(axes))
    unit, others = _unit(axes[index]), math.prod(axes) // axes[index]
    return *axes[:index], unit * math.ceil(entries / (others * unit)), *axes[index + 1 :]
