"""The residuals of a least-squares fit as one flat vector, and their cost."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature.extend import PyTree, trees, validation
from optimizers._fit.inputs import as_data
from optimizers._problems.bounds import Box, confined
from optimizers._problems.losses import Loss, Weighing, weigh


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Residuals:
    """Residuals as a function of one real vector.

    Attributes:
        fn: `(point, batch) -> pytree`.
        batch: The arrays of the data.
        masks: For each leaf of the residuals, None or which entries count.
        loss: Their loss.
        epsilon: The rounding unit of the coarsest parameter or residual.
        box: The bounds that `fn` is kept just inside of.
    """

    fn: Callable[[Array, PyTree], PyTree]
    batch: PyTree
    masks: list[Array | None]
    loss: Loss
    epsilon: float = dataclasses.field(metadata={"static": True})
    box: Box | None = None

    def blocks(self, point: Array) -> list[Array]:
        """Return each leaf as a matrix, whose rows are real numbers or a complex one's parts."""
        leaves = jax.tree.leaves(confined(self.fn, self.box)(point, self.batch))
        kept = (
            x if m is None else jnp.where(m, x, 0) for x, m in zip(leaves, self.masks, strict=True)
        )
        return [
            trees.to_real(x).astype(point.dtype).reshape(-1, 1 + trees.is_complex(x)) for x in kept
        ]

    def within(self, box: Box | None) -> "Residuals":
        return dataclasses.replace(self, box=box)

    def values(self, point: Array) -> Array:
        return trees.flatten(self.blocks(point))

    def weighed(self, point: Array, unit: Array | None = None) -> tuple[Array, Weighing, Array]:
        """Return the residuals and their weighing in a unit, by default their size, and that."""
        blocks = self.blocks(point)
        if unit is None:
            peak = lax.stop_gradient(jnp.max(abs(trees.flatten(blocks))))
            unit = jnp.where(peak > jnp.finfo(peak.dtype).tiny, peak, 1)
        blocks = [block / unit for block in blocks]
        costs, *rest = zip(*(weigh(self.loss, block, unit) for block in blocks), strict=True)
        return (
            trees.flatten(blocks),
            Weighing(jnp.stack(costs).sum(), *map(trees.flatten, rest)),
            unit,
        )

    def cost(self, point: Array) -> Array:
        _, weighing, unit = self.weighed(point)
        return weighing.cost * unit * unit


def checked_masks(where: PyTree, residuals: PyTree) -> list[Any]:
    """Return None or a mask of its shape for each leaf, having checked the residuals too."""
    leaves = jax.tree.leaves(residuals)
    if not trees.size(leaves) or not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves):
        raise ValueError("residual_fn returned no floating-point values. Return model − data.")
    if where is None:
        return [None] * len(leaves)
    try:
        masks = jax.tree.leaves(jax.tree.broadcast(as_data(where), residuals))
    except ValueError as error:
        raise ValueError(
            "where does not match the residuals. Pass booleans in a pytree with their structure, "
            "or a prefix of it."
        ) from error

    def spread(mask: Any, leaf: Any) -> Any:
        if (
            not (validation.is_array(mask) or isinstance(mask, bool))
            or jnp.result_type(mask).kind != "b"
        ):
            raise TypeError(
                "where holds no booleans. Pass True for the residuals that count, such as "
                "np.isfinite(y). To weight residuals, multiply them."
            )
        shape = np.shape(mask)
        # A mask of rows would silently be taken for one of columns, were both as many.
        if shape and (
            len(shape) != leaf.ndim
            or any(n not in (1, m) for n, m in zip(shape, leaf.shape, strict=True))
        ):
            raise ValueError(
                f"where has shape {shape}, but its residuals have shape {leaf.shape}. Give it the "
                "same axes, of length 1 where it does not vary, as in mask[:, None]."
            )
        return (jnp if isinstance(mask, Array) else np).broadcast_to(mask, leaf.shape)

    return list(map(spread, masks, leaves))
