"""A B that is known by its products alone, solved by conjugate gradient."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._linear.protocol import balancing
from curvature._solvers.cg import Status, conjugate_gradient

MAX_ITERATIONS = 1000
# The columns need to be right only within a small factor.
_SAMPLES = 8


@dataclasses.dataclass(frozen=True)
class Products:
    """CG runs in the units of the columns, to `rtol` or for `MAX_ITERATIONS`.

    Attributes:
        times: v ↦ Bv.
        columns: See `System`.
        rtol: Of each solve.
        is_strict: Whether a solve that runs out of iterations is NaN, or its last iterate.
    """

    times: LinearMap
    columns: Array
    rtol: float = 1e-3
    is_strict: bool = False

    def factor(self, roots: Array) -> LinearMap:
        scales, roots = balancing(self.columns, roots)
        damping = roots**2 + trees.epsilon(roots)

        def solve(b: Array) -> Array:
            result = conjugate_gradient(
                lambda v: scales * self.times(scales * v) + damping * v,
                scales * b,
                rtol=self.rtol,
                max_iterations=MAX_ITERATIONS,
            )
            is_usable = result.status <= (
                Status.CONVERGED if self.is_strict else Status.MAX_ITERATIONS
            )
            return jnp.where(is_usable, scales * result.solution, jnp.nan)

        return solve

    def lowest_direction(self, scales: Array) -> tuple[Array, Array]:
        """Return Sv for a v along which SBS curves down, if CG comes across one, and True."""
        slack = trees.epsilon(scales) ** 0.5
        result = conjugate_gradient(
            lambda v: scales * self.times(scales * v) + slack * v,
            (scales > 0) * jax.random.normal(_key(), scales.shape, scales.dtype),
            rtol=self.rtol / len(scales) ** 0.5,
            max_iterations=MAX_ITERATIONS,
        )
        return scales * result.direction / trees.norm(result.direction), jnp.array(True)


def root_mean_squares(sample: Callable[[Array], Array], like: Array) -> Array:
    """Return each entry's root mean square, over a few calls of `sample(key)`."""

    def add(norms: Array, key: Array) -> tuple[Array, None]:
        return jnp.hypot(norms, sample(key) / _SAMPLES**0.5), None

    return lax.scan(add, jnp.zeros_like(like), jax.random.split(_key(), _SAMPLES))[0]


def _key() -> Array:
    return jax.random.key(0, impl="threefry2x32")
