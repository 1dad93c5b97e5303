"""The kinds of Jacobian of a least-squares fit, and the choice among them."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import (
    Products,
    Split,
    Triangle,
    block_rows,
    example_counts,
    linearize,
    memory_budget,
    root_mean_squares,
    trees,
    triangle_by_products,
    triangle_of,
    varying_as,
)
from optimizers._fit.columns import columns_of
from optimizers._fit.gauss_newton import Linear
from optimizers._fit.inputs import Layout
from optimizers._fit.residuals import Residuals
from optimizers._fit.sparse import sparse_jacobian
from optimizers._problems.losses import Weighing

MAX_FACTORED_PARAMETERS = 2048
# A Jacobian of up to this many blocks is formed faster whole than it is compiled in parts.
_FEW_BLOCKS = 64


class Jacobian(Protocol):
    """A pytree that says how to linearize. It is chosen outside `jit`, and passed into it."""

    def linearized(
        self, residuals: Residuals, point: Array, weighing: Weighing, unit: Array
    ) -> Linear:
        """Return the derivatives of the residuals in this unit, weighted by `weighing.weights`."""


def chosen_jacobian(residuals: Residuals, start: Array, layout: Layout) -> Jacobian:
    size, rows = len(start), jax.eval_shape(residuals.values, start).size
    if in_blocks := sparse_jacobian(residuals, start, rows, layout):
        return in_blocks
    if size > MAX_FACTORED_PARAMETERS:
        return ByProducts()
    counts = set(example_counts((residuals.batch, residuals.masks)).values())
    if rows > _FEW_BLOCKS * block_rows(size) and len(counts) == 1:
        parts = InParts(max(counts.pop() * block_rows(size) // rows, 1))
        if parts.count_rows(residuals, start) == rows:
            return parts
    # J, its second derivatives, and the copy that is factored.
    return Whole() if 3 * rows * size * start.dtype.itemsize <= 4 * memory_budget() else ByColumns()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Whole:
    """Hold J, and factor it by QR at about 2mp² operations."""

    def linearized(
        self, residuals: Residuals, point: Array, weighing: Weighing, unit: Array
    ) -> Linear:
        first, second = (columns / unit for columns in columns_of(residuals.values, point))
        slopes = weighing.gradient

        def missed(change: Array, step: Array) -> Array:
            return trees.contract(first, weighing.weights * (change - trees.contract(step, first)))

        return Linear(
            system=Triangle(triangle_of((first * jnp.sqrt(weighing.weights)[None]).T)),
            gradient=trees.contract(first, slopes),
            pulls=trees.contract(abs(first), abs(slopes)),
            bends=trees.contract(abs(second), abs(slopes)),
            missed=missed,
            rows=jnp.sum((first != 0).any(axis=0) | (slopes != 0), dtype=jnp.int32),
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class InParts:
    """Factor the rows of some examples at a time, if each example has its own."""

    examples: int
    is_weighted: bool = True

    def count_rows(self, residuals: Residuals, point: Array) -> int | None:
        try:
            return jax.eval_shape(lambda: self._join(residuals, lambda p: p.values(point))).size
        except Exception:
            # The function is the user's, and may refuse a part of its batch in any way.
            return None

    def linearized(
        self, residuals: Residuals, point: Array, weighing: Weighing, unit: Array
    ) -> Linear:
        def of_part(part: Residuals) -> tuple[Array, ...]:
            _, own, _ = part.weighed(point, unit)
            own = own if self.is_weighted else own._replace(weights=jnp.ones_like(own.weights))
            matrix, *sums = _arrays_of(Whole().linearized(part, point, own, unit))
            return matrix, *(each[None] for each in (own.cost, *sums))

        stacked, *sums = self._join(residuals, of_part)
        cost, *sums = (each.sum(axis=0, dtype=each.dtype) for each in sums)
        joined = Triangle(triangle_of(stacked))

        # A residual may depend on other examples than its own, as through a mean or a convolution.
        blur = residuals.epsilon * jnp.linalg.norm(joined.columns * point) * jnp.sqrt(cost)
        is_wrong = abs(cost - weighing.cost) > residuals.epsilon**0.75 * cost + blur
        # Near a minimum the cost hardly shows a wrong column, so R is tried on a vector too.
        norms = lax.stop_gradient(jnp.where(joined.columns > 0, joined.columns, 1))
        probe = jnp.linspace(1, 2, len(point), dtype=point.dtype) / norms
        tangent = linearize(lambda x: (residuals.values(x) / unit, None), point).push(probe)
        missed = jnp.sum(trees.contract(joined.matrix, probe) ** 2) - jnp.sum(
            weighing.weights * tangent**2
        )
        is_wrong |= abs(missed) > residuals.epsilon**0.5 * len(point)

        def by_columns() -> tuple[Array, ...]:
            linear = ByColumns().linearized(residuals, point, weighing, unit)
            return varying_as(_arrays_of(linear), point)

        matrix, gradient, pulls, bends, rows = lax.cond(
            is_wrong, by_columns, lambda: (joined.matrix, *sums)
        )
        return Linear(Triangle(matrix), gradient, pulls, bends, None, rows)

    def _join(self, residuals: Residuals, fn: Any) -> Any:
        split = Split((residuals.batch, residuals.masks), self.examples, None)
        return split.concatenate(
            lambda part: fn(
                dataclasses.replace(residuals, batch=part.batch[0], masks=part.batch[1])
            )
        )


def _arrays_of(linear: Linear) -> tuple[Array, ...]:
    assert isinstance(linear.system, Triangle)
    return linear.system.matrix, linear.gradient, linear.pulls, linear.bends, linear.rows


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ByProducts:
    """Hold nothing, and solve by conjugate gradient."""

    def linearized(
        self, residuals: Residuals, point: Array, weighing: Weighing, unit: Array
    ) -> Linear:
        linear = linearize(lambda x: (residuals.values(x) / unit, None), point)

        def sample(key: Array) -> Array:
            noise = jax.random.normal(key, linear.value.shape, point.dtype)
            return linear.pull(jnp.sqrt(weighing.weights) * noise)

        def product(vector: Array) -> Array:
            return linear.pull(weighing.weights * linear.push(vector))

        is_moved = (
            linear.push(varying_as(jnp.linspace(1, 2, len(point), dtype=point.dtype) ** 0.5, point))
            != 0
        )
        return Linear(
            system=Products(product, root_mean_squares(sample, point)),
            gradient=linear.pull_alone(weighing.gradient),
            pulls=jnp.zeros_like(point),
            bends=jnp.zeros_like(point),
            missed=None,
            rows=jnp.sum(is_moved | (linear.value != 0), dtype=jnp.int32),
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ByColumns:
    """Hold one column at a time, at 3p products."""

    def linearized(
        self, residuals: Residuals, point: Array, weighing: Weighing, unit: Array
    ) -> Linear:
        linear = ByProducts().linearized(residuals, point, weighing, unit)
        return linear._replace(system=Triangle(triangle_by_products(linear.system.times, point)))
