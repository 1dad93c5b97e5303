"""Anderson's (1965) acceleration of an iteration x ← g(x), on flat vectors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from curvature.extend import trees

# Older secants were measured far from the fixed point, and mislead more than they help.
WINDOW = 5


class Secants(NamedTuple):
    """What the last evaluations of g have shown.

    Attributes:
        image: The last g(x).
        residual: The last g(x) − x.
        changes: Those of the residual, as rows of unit length. Unused rows are zero.
        responses: The change of the image that goes with each row.
    """

    image: Array
    residual: Array
    changes: Array
    responses: Array


def no_secants(like: Array) -> Secants:
    zero = jnp.zeros_like(like)
    rows = jnp.broadcast_to(zero, (WINDOW, len(zero)))
    return Secants(zero, zero, rows, rows)


def extrapolate(last: Secants, index: Array, point: Array, image: Array) -> tuple[Secants, Array]:
    """Record evaluation number `index`, from 0, and return the next point.

    That is the combination of the last images whose residual is least, to first order. For a linear
    g this starts as GMRES does, so it also finds fixed points that repel the plain iteration.
    """
    residual = image - point
    change = residual - last.residual
    with jax.default_matmul_precision("highest"):
        square = change @ change
        scale = jnp.where((index > 0) & (square > 0), lax.rsqrt(square), 0)
        changes = last.changes.at[index % WINDOW].set(scale * change)
        responses = last.responses.at[index % WINDOW].set(scale * (image - last.image))
        ridge = 16 * trees.epsilon(point) * jnp.eye(WINDOW, dtype=point.dtype)
        weights = cho_solve(cho_factor(changes @ changes.T + ridge), changes @ residual)
        return Secants(image, residual, changes, responses), image - weights @ responses
