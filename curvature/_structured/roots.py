"""Square roots of the loss's Hessian H, which is known only by its products."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.expansion import ExpandedPart
from curvature._core.probes import ExampleAxes, random_signs
from curvature._core.problem import Outputs

ArrayMap = Callable[[Array], Array]

# H is factored where its blocks hold at most this many numbers for an example: 128 classes.
_BLOCK_ENTRIES = 2**14


def root_of_hessian(
    piece: ExpandedPart, axes: ExampleAxes, signs: Callable[[Array], Outputs]
) -> Callable[[Array], Outputs]:
    """Return key ↦ a vector of covariance H. Each output takes the best way that a probe allows."""
    fixed = jax.random.split(jax.random.key(0, impl="threefry2x32"), 3)
    probe, other = signs(fixed[0]), signs(fixed[1])
    flips = random_signs(fixed[2], piece.outputs, piece.part, axes=axes, per_example=True)
    roots = [_root_of_output(piece, index, probe) for index in range(len(probe))]
    response = piece.loss_hessian(probe)

    def commutes_with(factors: Outputs) -> list[Array]:
        found = piece.loss_hessian(trees.multiply(factors, probe))
        return list(map(_agree, found, trees.multiply(factors, response)))

    is_diagonal = commutes_with([each + 2 for each in other])
    is_by_example = commutes_with(flips)
    is_coupled = [
        by_example & ~diagonal & ~is_exact
        for by_example, diagonal, (_, is_exact) in zip(
            is_by_example, is_diagonal, roots, strict=True
        )
    ]

    def draw(key: Array) -> Outputs:
        noise, probe = map(signs, jax.random.split(key))
        response = piece.loss_hessian(probe)
        coupled = _of_rank_one(probe, list(map(jnp.multiply, is_coupled, response)), axes)
        # As in `Expansion.sample`, the last way is exact for a loss that treats each output alone.
        return [
            jnp.where(
                is_exact,
                root(noise[i]),
                jnp.where(is_coupled[i], coupled[i], jnp.sqrt(jnp.abs(response[i])) * noise[i]),
            )
            for i, (root, is_exact) in enumerate(roots)
        ]

    return draw


def _agree(found: Array, expected: Array) -> Array:
    return trees.norm(found - expected) <= trees.epsilon(found) ** 0.5 * trees.norm(expected)


def _of_rank_one(noise: Outputs, response: Outputs, axes: ExampleAxes) -> Outputs:
    """Scale each example's Hε to the length of H^½ε, which it then is if its H has rank one."""
    unit = trees.magnitude(response)
    response = trees.scale(1 / unit, response)
    others = [[a for a in range(x.ndim) if a != axis] for x, axis in zip(noise, axes, strict=True)]

    def dots_by_example(left: Outputs) -> list[Array]:
        sums = list(map(jnp.sum, trees.multiply(left, response), others))
        totals = [sum(other for other in sums if other.shape == each.shape) for each in sums]
        return list(map(jnp.expand_dims, totals, others))

    def scaled(vector: Array, square: Array, length: Array) -> Array:
        factor = jnp.sqrt(jnp.abs(square) / jnp.where(length == 0, 1, length)) * jnp.sqrt(unit)
        return factor.astype(vector.dtype) * vector

    return list(map(scaled, response, dots_by_example(noise), dots_by_example(response)))


def _root_of_output(piece: ExpandedPart, index: int, signs: Outputs) -> tuple[ArrayMap, Array]:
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
    return root, _agree(square(probe[index]), piece.loss_hessian(probe)[index])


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
