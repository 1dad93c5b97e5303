"""A dense B, which may be indefinite, solved by Cholesky factorization."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._linear.protocol import balancing


class Symmetric:
    """Each damping costs p³/3 operations."""

    def __init__(self, matrix: Array) -> None:
        self.matrix, self.columns = matrix, jnp.sqrt(abs(jnp.diag(matrix)))

    def times(self, vector: Array) -> Array:
        return trees.contract(self.matrix, vector)

    def factor(self, roots: Array) -> LinearMap:
        scales, roots = balancing(self.columns, roots)
        damping = jnp.diag(roots**2 + 4 * trees.epsilon(roots))
        factor = jnp.linalg.cholesky(scales[:, None] * self.matrix * scales[None] + damping)
        return lambda b: scales * cho_solve((factor, True), scales * b)

    def lowest_direction(self, scales: Array) -> tuple[Array, Array]:
        """Return Sv, for the lowest eigenvector v of SBS, and whether its eigenvalues are resolved.

        Those of a symmetry stand apart at zero. Those of an ill-conditioned B fall by degrees.
        """
        values, axes = jnp.linalg.eigh(scales[:, None] * self.matrix * scales[None])
        sizes, epsilon = abs(values) / jnp.max(abs(values)), trees.epsilon(values)
        is_null = sizes <= 8 * epsilon
        has_null = jnp.sum(is_null) > jnp.sum((scales == 0) | (self.columns == 0))
        return scales * axes[:, 0], ~(has_null & jnp.any(~is_null & (sizes < epsilon**0.5)))
