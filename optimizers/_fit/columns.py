"""The dense Jacobian of a function of a few parameters, by columns."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from curvature.extend import images_of_basis, linearize, trees, with_arrays_exposed
from optimizers._fit.loops import loop

_COLUMNS_AT_ONCE = 32


def columns_of(fn: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """Return Jᵀ, and each parameter's own second derivative, which is zero if JAX has none.

    Where the chain rule gives 0·∞, as at x = 0 in (x / a)**b or in a logistic that overflows, a
    finite difference takes its place.
    """

    def both(unit: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: jax.jvp(fn, (x,), (unit,))[1], (point,), (unit,))

    try:
        # This stands for the tangent of a custom_vjp, and would fail only once it is compiled.
        has_both = "custom_lin" not in str(jax.make_jaxpr(both)(point))
    except Exception:
        # The function is the user's, and may refuse a mode in any way.
        has_both = False
    if has_both:
        first, second = jnp.split(images_of_basis(both, point, _COLUMNS_AT_ONCE), 2, axis=1)
    else:
        push = linearize(lambda x: (fn(x), None), point).push
        first = images_of_basis(push, point, _COLUMNS_AT_ONCE)
        second = jnp.zeros_like(first)
    return _mended(fn, point, first), jnp.where(jnp.isfinite(second), second, 0)


def _mended(fn: Callable[[Array], Array], point: Array, columns: Array) -> Array:
    def differences(fn: Callable[[Array], Array], point: Array, is_needed: Array) -> Array:
        widths = trees.epsilon(point) ** (1 / 3) * jnp.where(point == 0, 1, abs(point))

        def add_side(last: tuple[Array, Array]) -> tuple[Array, Array]:
            index, found = last
            column, sign = index // 2, (1 - 2 * (index % 2)).astype(point.dtype)
            moved = fn(point.at[column].add(sign * widths[column]))
            return index + 1, found.at[column].add(sign * moved)

        start = jnp.int32(0), jnp.zeros_like(columns)
        _, found = loop(
            lambda last: is_needed & (last[0] < 2 * len(point)), add_side, start, like=point
        )
        return found / (2 * widths[:, None])

    is_finite = jnp.isfinite(columns)
    constant = jax.lax.stop_gradient((with_arrays_exposed(fn, point), point, ~is_finite.all()))
    return jnp.where(is_finite, columns, differences(*constant))
