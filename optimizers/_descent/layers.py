"""One array for a number that each layer of each leaf has, so that its arithmetic is done once."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature.extend import trees, varying_axes
from optimizers._descent.layout import Layout


class Layers(NamedTuple):
    """The layers of some leaves, in order.

    Attributes:
        layouts: Of the leaves.
        dtypes: Of the leaves' real parts.
        own_axes: The `shard_map` axes along which each device runs an optimizer of its own. Along
            any other, a layer's numbers are averaged over its shards.
    """

    layouts: Sequence[Layout]
    dtypes: list[jnp.dtype]
    own_axes: frozenset[Hashable]

    @classmethod
    def of(
        cls, layouts: Sequence[Layout], leaves: list[Array], own_axes: frozenset[Hashable]
    ) -> "Layers":
        return cls(layouts, list(map(trees.scalar_dtype, leaves)), own_axes)

    @property
    def dtype(self) -> jnp.dtype:
        return max(self.dtypes, key=lambda dtype: dtype.itemsize)

    @property
    def counts(self) -> list[int]:
        return [layout.view[0] for layout in self.layouts]

    @property
    def is_vector(self) -> Array:
        return self.constant([layout.is_vector for layout in self.layouts]) > 0

    def matrices(self, leaves: Iterable[Array]) -> list[Array]:
        return list(map(Layout.matrices, self.layouts, leaves))

    def constant(self, of_leaves: Sequence[float]) -> Array:
        return jnp.asarray(np.repeat(of_leaves, self.counts), self.dtype)

    def join(self, of_leaves: Iterable[Array]) -> Array:
        def agreed(values: Array) -> Array:
            axes = tuple(sorted(varying_axes(values) - self.own_axes, key=str))
            return lax.psum(values / lax.axis_size(axes), axes) if axes else values

        return jnp.concatenate([agreed(values).astype(self.dtype) for values in of_leaves])

    def split(self, *values: Array) -> list[list[Array]]:
        """Undo `join` for each, into arrays that broadcast against `matrices`."""
        # Unless they are stacked, XLA compiles all that leads to them into each leaf's kernels.
        table = jnp.stack(values)[..., None, None]
        pieces = zip(lax.split(table, self.counts, axis=1), self.dtypes, strict=True)
        return list(map(list, zip(*(piece.astype(dtype) for piece, dtype in pieces), strict=True)))
