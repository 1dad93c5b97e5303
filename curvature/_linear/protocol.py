"""What a linear solver is."""

from typing import Protocol

import jax.numpy as jnp
from jax import Array

from curvature._core.linearize import LinearMap


class System(Protocol):
    """A symmetric matrix B at one point, in the form that suits a solver. Its vectors are flat."""

    @property
    def columns(self) -> Array:
        """The roots of B's diagonal, or an estimate: for B = JᵀJ, the lengths of J's columns."""

    def times(self, vector: Array) -> Array:
        """Return Bv."""

    def factor(self, roots: Array) -> LinearMap:
        """Return b ↦ (B + diag(roots²))⁻¹b, which is NaN if that matrix is not positive definite.

        A root of ∞ holds its entry of the solution at zero. A solver raises the roots to the level
        of its own rounding.
        """


def balancing(columns: Array, roots: Array) -> tuple[Array, Array]:
    """Return S, which gives S(B + diag(roots²))S a unit diagonal, and the roots times S.

    An entry that is held, or that has no curvature, gets a scale of 0 and a root of 1.
    """
    norms = jnp.hypot(columns, roots)
    is_free = (norms > jnp.finfo(norms.dtype).tiny) & (roots < jnp.inf)
    scales = jnp.where(is_free, 1 / norms, 0)
    return scales, jnp.where(is_free, roots * scales, 1)
