"""The cost of a least-squares fit, its gradient, and the triangular factor of its Jacobian."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import PyTree, Split, example_counts, images_of_basis, linearize, trees
from optimizers._fit.losses import Loss, Weighing

# A Jacobian with more entries is formed in parts of about `_PART_ENTRIES`, which fit in the cache.
_SPLIT_ENTRIES = 2**22
_PART_ENTRIES = 2**16
# One with more is never held whole.
_MAX_ENTRIES = 2**26
_COLUMNS_AT_ONCE = 32


class Factored(NamedTuple):
    """RᵀR = JᵀWJ, for the square `triangle` R and the loss's curvature W."""

    cost: Array
    gradient: Array
    triangle: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Residuals:
    """Residuals as a function of one real vector.

    Attributes:
        fn: `(point, batch) -> pytree`.
        batch: The data, or None.
        loss: Their loss.
        unit: What they are divided by, so that their squares stay in range.
        rows: Their number. A complex one counts twice.
        epsilon: The rounding unit of the coarsest parameter or residual.
    """

    fn: Callable[[Array, PyTree], PyTree]
    batch: PyTree
    loss: Loss
    unit: Array
    rows: int
    epsilon: float

    @property
    def rank_tolerance(self) -> float:
        """The factor's relative rounding, which grows with the rows that are factored at once."""
        return self.epsilon * min(max(self.rows**0.5, 16), 256)

    def values(self, point: Array, batch: PyTree = None) -> list[Array]:
        """Return each leaf as a matrix, whose rows are real numbers or a complex one's parts."""
        return [
            trees.to_real(leaf).astype(point.dtype).reshape(-1, 1 + trees.is_complex(leaf))
            / self.unit
            for leaf in jax.tree.leaves(self.fn(point, batch))
        ]

    def weigh(self, values: list[Array], floor: float = 1.0) -> Weighing:
        """Return the whole cost, with a gradient and a curvature that are lists like `values`."""
        costs, *rest = zip(*(self.loss._weigh(x, self.unit, floor) for x in values), strict=True)
        return Weighing(jnp.stack(costs).sum(), *map(list, rest))

    def cost(self, point: Array) -> Array:
        return self.weigh(self.values(point, self.batch)).cost

    def gradient(self, point: Array) -> Array:
        linear = linearize(lambda x: (self.values(x, self.batch), None), point)
        return linear.pull_alone(self.weigh(linear.value).gradient)

    def blur(self, triangle: Array, point: Array) -> Array:
        """Return the change in the residuals that rounding each parameter could make."""
        return self.epsilon * jnp.linalg.norm(column_norms(triangle) * point)

    def factored(self, point: Array, floor: float) -> Factored:
        """Factor J by QR, in memory that is bounded whatever the number of rows."""
        entries = self.rows * len(point)
        by_rows = functools.partial(self._by_rows, point, floor)

        def whole() -> Factored:
            return (
                by_rows(self.batch) if entries <= _MAX_ENTRIES else self._by_products(point, floor)
            )

        split = self._split(point) if entries > _SPLIT_ENTRIES else None
        if split is None:
            return whole()
        parts = split.concatenate(lambda part: jax.tree.map(lambda x: x[None], by_rows(part.batch)))
        stacked = parts.triangle.reshape(-1, len(point))
        joined = Factored(parts.cost.sum(), parts.gradient.sum(axis=0), _triangle(stacked))
        # A residual may depend on other examples than its own, as through a mean or a convolution.
        linear = linearize(lambda x: (self.values(x, self.batch), None), point)
        cost, _, curvature = self.weigh(linear.value, floor)
        rounding = jnp.sqrt(cost) * self.blur(joined.triangle, point)
        is_wrong = abs(joined.cost - cost) > self.epsilon**0.75 * cost + rounding
        # Near a minimum the cost hardly shows a wrong column, so R is tried on a vector too.
        norms = column_norms(joined.triangle)
        probe = jnp.linspace(1, 2, len(point), dtype=point.dtype) / jnp.where(norms > 0, norms, 1)
        image, tangent = trees.contract(joined.triangle, probe), linear.push(probe)
        missed = trees.dot(image, image) - trees.dot(tangent, trees.multiply(curvature, tangent))
        is_wrong |= abs(missed) > self.epsilon**0.5 * len(point)
        return lax.cond(is_wrong, whole, lambda: joined._replace(cost=cost))

    def _split(self, point: Array) -> Split | None:
        """Return a split of the batch, if the shapes say that each example has its own rows."""
        counts = set(example_counts(self.batch).values())
        if len(counts) != 1:
            return None
        examples, rows = counts.pop(), max(_PART_ENTRIES // len(point), 8 * len(point))
        split = Split(self.batch, max(examples * rows // self.rows, 1), None)

        def all_values() -> Array:
            return split.concatenate(lambda part: trees.flatten(self.values(point, part.batch)))

        try:
            return split if jax.eval_shape(all_values).size == self.rows else None
        except Exception:
            # The function is the user's, and may refuse a part of its batch in any way.
            return None

    def _by_rows(self, point: Array, floor: float, batch: PyTree) -> Factored:
        linear = linearize(lambda x: (self.values(x, batch), None), point)
        cost, gradient, curvature = self.weigh(linear.value, floor)
        columns = images_of_basis(linear.push, point, _COLUMNS_AT_ONCE)
        weighted = columns * jnp.sqrt(trees.flatten(curvature))[None, :]
        gradient = trees.contract(columns, trees.flatten(gradient))
        return Factored(cost, gradient, _triangle(weighted.T))

    def _by_products(self, point: Array, floor: float) -> Factored:
        """Hold one column at a time. This squares the condition number."""
        linear = linearize(lambda x: (self.values(x, self.batch), None), point)
        cost, gradient, curvature = self.weigh(linear.value, floor)

        def product(vector: Array) -> Array:
            return linear.pull(trees.multiply(curvature, linear.push(vector)))

        matrix = images_of_basis(product, point, 1)
        norms = jnp.sqrt(jnp.diag(matrix))
        divisors = jnp.where(norms > 0, norms, 1)
        values, axes = jnp.linalg.eigh(matrix / divisors[:, None] / divisors[None, :])
        roots = jnp.sqrt(jnp.where(values <= 64 * self.epsilon * values[-1], 0, values))
        root = roots[:, None] * axes.T * norms[None, :]
        return Factored(cost, linear.pull(gradient), _triangle(root))


def column_norms(matrix: Array) -> Array:
    """Return them even where their squares would overflow or vanish."""
    peaks = jnp.max(abs(matrix), axis=0)
    return peaks * jnp.linalg.norm(matrix / jnp.where(peaks > 0, peaks, 1)[None, :], axis=0)


def _triangle(matrix: Array) -> Array:
    rows, columns = matrix.shape
    return _qr_factor(jnp.pad(matrix, [(0, max(columns - rows, 0)), (0, 0)]))


@jax.custom_jvp
def _qr_factor(matrix: Array) -> Array:
    return jnp.linalg.qr(matrix, mode="r")


@_qr_factor.defjvp
def _qr_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Only RᵀR matters, so Q may stand still. Unlike R's own derivative, that needs no R⁻¹."""
    orthogonal, triangle = jnp.linalg.qr(*primals)
    return triangle, trees.contract(orthogonal.T, *tangents)
