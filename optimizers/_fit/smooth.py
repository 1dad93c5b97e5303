"""The models of `minimize`: Newton's of any function, and Gauss-Newton's of a loss of outputs."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from curvature.extend import (
    LinearMap,
    Products,
    Symmetric,
    Triangle,
    gradient_of_total,
    gradient_operations,
    images_of_basis,
    linearize_gradient,
    root_mean_squares,
    trees,
    triangle_of,
    varying_as,
)
from optimizers._fit import exits, gauss_newton
from optimizers._fit.columns import columns_of
from optimizers._fit.local import Local
from optimizers._problems.bounds import Box, confined

# About the products of a step by CG, and the operations that their overhead stands for.
_USUAL_PRODUCTS, _OVERHEAD = 100, 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function:
    """A scalar function of one flat vector, with its exact Hessian."""

    fn: Callable[[Array], Array]

    def within(self, box: Box | None) -> "Function":
        return Function(confined(self.fn, box))

    def gradient(self, point: Array) -> Array:
        return _gradient_and_value(self.fn, point)[0]

    def local(self, point: Array) -> Local:
        gradient, product, cost = _second_order(self.fn, point)
        size, epsilon = len(point), trees.epsilon((point, cost))
        one = gradient_operations(self.fn, point)
        system: Symmetric | Products
        if size * one + size**3 / 3 <= _USUAL_PRODUCTS * (one + _OVERHEAD):
            system = Symmetric(images_of_basis(product, point, 64))
        else:

            def sample(key: Array) -> Array:
                return product(varying_as(jax.random.normal(key, (size,), point.dtype), point))

            system = Products(product, jnp.sqrt(root_mean_squares(sample, point)))
        # Where the function is straight, only the slope tells how much a parameter matters.
        scales = jnp.maximum(
            system.columns, abs(gradient) / jnp.sqrt(jnp.where(cost == 0, 1, abs(cost)))
        )
        lengths = jnp.full_like(point, jnp.inf)
        terms = jnp.sum((system.columns * point) ** 2)

        def way_down(is_free: Array, is_wanted: Array) -> exits.Exits:
            units = jnp.where(is_free, 1 / jnp.where(scales > 0, scales, 1), 0)
            is_faint = (
                is_free & (scales * abs(point) <= epsilon * jnp.sqrt(abs(cost))) & (cost != 0)
            )
            scaled = exits.by_scaling(point, scales, lengths, is_faint)
            return exits.and_along(scaled, point, lambda: system.lowest_direction(units), is_wanted)

        return Local(
            unit=jnp.ones_like(cost),
            cost=cost,
            stake=abs(cost),
            gradient=gradient,
            system=system,
            scales=scales,
            lengths=lengths,
            rounding=8 * epsilon * (abs(cost) + jnp.max(abs(gradient * point))),
            noise=epsilon**2 * terms / 2,
            doubt=epsilon * terms,
            is_resolved=jnp.array(True),
            arrive=lambda end: (self.fn(end), None),
            exits=way_down,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossOfOutputs:
    """loss(outputs(point), point), with a dense Jacobian. The second argument is a constant."""

    outputs: Callable[[Array], Array]
    loss: Callable[[Array, Array], Array]

    def within(self, box: Box | None) -> "LossOfOutputs":
        return LossOfOutputs(confined(self.outputs, box), self.loss)

    def gradient(self, point: Array) -> Array:
        return _gradient_and_value(lambda x: self.loss(self.outputs(x), x), point)[0]

    def local(self, point: Array) -> Local:
        outputs, epsilon = self.outputs(point), trees.epsilon(point)
        slopes, weigh, cost = _second_order(lambda y: self.loss(y, point), outputs)
        unit = jnp.sqrt(jnp.where(abs(cost) > jnp.finfo(cost.dtype).tiny, abs(cost), 1))
        first, second = (columns / unit for columns in columns_of(self.outputs, point))
        slopes /= unit
        # With J = QR, only the small QᵀHQ is squared. Along negative curvature its size is used.
        basis, triangle = jnp.linalg.qr(first.T)
        inner = trees.contract(jax.lax.map(weigh, basis.T, batch_size=len(triangle)), basis)
        size = jnp.maximum(jnp.max(abs(inner)), jnp.finfo(inner.dtype).tiny)
        values, axes = jnp.linalg.eigh(inner / size)
        root = (jnp.sqrt(abs(values)) * jnp.sqrt(size))[:, None] * trees.contract(axes.T, triangle)

        def missed(change: Array, step: Array) -> Array:
            return trees.contract(first, weigh(change / unit - trees.contract(step, first)))

        def evaluate(end: Array) -> tuple[Array, Array]:
            moved = self.outputs(end)
            return moved, self.loss(moved, end) / unit / unit

        linear = gauss_newton.Linear(
            system=Triangle(triangle_of(root)),
            gradient=trees.contract(first, slopes),
            pulls=trees.contract(abs(first), abs(slopes)),
            bends=trees.contract(abs(second), abs(slopes)),
            missed=missed,
            rows=jnp.int32(len(outputs)),
        )
        rounding = 2 * epsilon * jnp.linalg.norm(slopes * (outputs / unit))
        return gauss_newton.local_model(
            linear, point, outputs, cost / unit / unit, unit, evaluate, epsilon, rounding
        )


def _gradient_and_value(fn: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    gradient, (value, _) = gradient_of_total(lambda x: (fn(x), jnp.zeros(())), point)
    return gradient, value


def _second_order(fn: Callable[[Array], Array], point: Array) -> tuple[Array, LinearMap, Array]:
    return linearize_gradient(lambda x: _gradient_and_value(fn, x), point)
