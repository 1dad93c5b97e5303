"""Square roots of the loss's Hessian H, for outputs whose last axis it couples."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.expansion import ExpandedPart
from curvature._core.problem import Outputs

ArrayMap = Callable[[Array], Array]

# H is factored where its blocks hold at most this many numbers for an example: 128 classes.
_BLOCK_ENTRIES = 2**14


def root_of_output(piece: ExpandedPart, index: int, signs: Outputs) -> tuple[ArrayMap, Array]:
    """Return ε ↦ Rε for one output, and whether a product with H confirms that RRᵀ = H."""
    output = piece.outputs[index]
    if output.ndim == 0 or output.shape[-1] == 1:
        return jnp.zeros_like, jnp.array(False)

    def hessian(tangent: Array) -> Array:
        tangents = trees.zeros_like(piece.outputs)
        tangents[index] += tangent
        return piece.loss_hessian(tangents)[index]

    is_short = output.ndim > 1 and math.prod(output.shape[1:]) * output.shape[-1] <= _BLOCK_ENTRIES
    root, square = (_of_blocks if is_short else _of_softmax)(hessian, output)
    # Over many classes, signs alone would cancel in the term by which a softmax is not diagonal.
    probe = [each + 1 for each in signs]
    response = piece.loss_hessian(probe)[index]
    missed = trees.norm(square(probe[index]) - response)
    return root, missed <= trees.epsilon(output) ** 0.5 * trees.norm(response)


def _of_blocks(hessian: ArrayMap, output: Array) -> tuple[ArrayMap, ArrayMap]:
    """Return R and RRᵀ, if H has a block for each line along the last axis."""

    def times(blocks: Array, vector: Array) -> Array:
        multiply = functools.partial(jnp.einsum, "...ij,...j->...i", precision="highest")
        return sharding.automatic(multiply, blocks, vector, like=output)

    def symmetric_roots(blocks: Array) -> Array:
        values, vectors = jnp.linalg.eigh(blocks)
        scaled = vectors * jnp.sqrt(jnp.abs(values))[..., None, :]
        return jnp.matmul(scaled, vectors.mT, precision="highest")

    units = jnp.expand_dims(jnp.eye(output.shape[-1], dtype=output.dtype), range(1, output.ndim))
    blocks = jnp.moveaxis(lax.map(hessian, units), 0, -1)
    roots = sharding.automatic(symmetric_roots, blocks, like=blocks)
    return functools.partial(times, roots), functools.partial(times, blocks)


def _of_softmax(hessian: ArrayMap, logits: Array) -> tuple[ArrayMap, ArrayMap]:
    """Return R and RRᵀ, if each such block is c·(diag(p) − ppᵀ), with p the softmax of its line."""
    total = functools.partial(jnp.sum, axis=-1, keepdims=True)
    # Padding may have all its classes masked.
    p = jnp.nan_to_num(jax.nn.softmax(logits))
    # For the indicator t of all classes but the likeliest, tᵀHt = c·max(p)·(1 − max(p)).
    others = 1 - jax.nn.one_hot(jnp.argmax(p, axis=-1), p.shape[-1], dtype=p.dtype)
    spread = p.max(axis=-1, keepdims=True) * total(others * p)
    c = total(others * hessian(others)) / jnp.where(spread == 0, 1, spread)

    def root(noise: Array) -> Array:
        scaled = jnp.sqrt(p) * noise
        return jnp.sqrt(jnp.abs(c)) * (scaled - p * total(scaled))

    return root, lambda vector: c * p * (vector - total(p * vector))
