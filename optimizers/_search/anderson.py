"""Anderson's (1965) acceleration of an iteration x ← g(x), on flat vectors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature.extend import trees


class Secants(NamedTuple):
    """What the evaluations of g have shown so far.

    Attributes:
        image: The last g(x).
        residual: The last g(x) − x.
        basis: Orthonormal rows that span the changes of the residual. Unused rows are zero.
        responses: The change of the image that goes with each row.
    """

    image: Array
    residual: Array
    basis: Array
    responses: Array


def no_secants(like: Array, evaluations: int) -> Secants:
    zero = jnp.zeros_like(like)
    rows = jnp.broadcast_to(zero, (evaluations, len(zero)))
    return Secants(zero, zero, rows, rows)


def extrapolate(last: Secants, index: Array, point: Array, image: Array) -> tuple[Secants, Array]:
    """Record evaluation number `index`, from 0, and return the next point.

    That is the combination of all images whose residual is least, to first order. For a linear g
    this is GMRES, so it also finds fixed points that repel the plain iteration.
    """
    residual = image - point
    change = residual - last.residual
    with jax.default_matmul_precision("highest"):
        overlaps = last.basis @ change
        novel = change - overlaps @ last.basis
        response = image - last.image - overlaps @ last.responses
        is_new = (index > 0) & (novel @ novel > trees.epsilon(point) * (change @ change))
        scale = jnp.where(is_new, lax.rsqrt(novel @ novel), 0)
        basis = last.basis.at[index].set(scale * novel)
        responses = last.responses.at[index].set(scale * response)
        return Secants(image, residual, basis, responses), image - (basis @ residual) @ responses
