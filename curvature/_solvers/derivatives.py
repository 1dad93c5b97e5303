"""Derivatives of eigenpairs and of the log-determinant, from the equations that they satisfy.

Lanczos divides by zero at a repeated eigenvalue, so its iterations are never differentiated. Each
rule is made of differentiable parts, so that higher derivatives are right too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from curvature._core import trees
from curvature._core.trees import contract
from curvature._solvers.cg import Status, conjugate_gradient
from curvature._solvers.flat import FlatProduct
from curvature._solvers.implicit import solve_implicitly
from curvature._solvers.inverse import inverse


class Pairs(NamedTuple):
    values: Array
    vectors: Array
    resolutions: Array
    """Another eigenvalue within this distance cannot be told from a copy. ∞ if unconverged."""
    norm: Array
    rtol: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def differentiable_pairs(sign: int, budget: int, product: FlatProduct, found: Pairs) -> Any:
    """Return the values and vectors that were found at one end of the spectrum."""
    return found.values, found.vectors


@functools.partial(differentiable_pairs.defjvp, symbolic_zeros=True)
def _pairs_jvp(sign: int, budget: int, primals: Any, tangents: Any) -> Any:
    """dλ = vᵀ·dA·v, and (λ − A)dv = (dA − dλ)v with dv orthogonal to v."""
    product, found = primals
    values, vectors = differentiable_pairs(sign, budget, product, found)
    images = _tangent(lambda moved: lax.map(moved, vectors), product, tangents[0])
    slopes = jnp.sum(vectors * images, axis=1)
    unit = jnp.where(found.norm > 0, found.norm, 1)

    def turn(row: Array, right_side: Array) -> Array:
        value, vector, resolution = values[row], vectors[row], found.resolutions[row] / unit
        gaps = ((value - values) / unit).at[row].set(1)

        def matvec(x: Array) -> Array:
            return (value * x - product(x)) / unit + trees.dot(vector, x) * vector

        def outside(x: Array) -> Array:
            return x - contract(contract(vectors, x), vectors)

        def definite(x: Array) -> Array:
            return sign * outside(matvec(outside(x))) + x - outside(x)

        def solve(b: Array, *, is_reverse: bool = False) -> Array:
            size = trees.magnitude(b)
            inside, rest = contract(vectors, b / size), outside(b / size)
            result = conjugate_gradient(definite, rest, rtol=found.rtol, max_iterations=budget)
            x, is_copy = result.solution, jnp.abs(gaps) <= resolution
            # A copy beyond the pairs that were found shows in the Rayleigh quotient of x.
            is_hidden = trees.dot(x, rest) < resolution * trees.dot(x, x)
            is_hidden |= result.status == Status.NEGATIVE_CURVATURE
            is_solved = ~is_hidden & (result.status == Status.CONVERGED)
            shares = jnp.where(is_copy, 0, inside / gaps)
            x = jnp.where(is_solved, sign * x, 0) + contract(shares, vectors)
            # Copies do no harm if b has no part along them, as when the vector is not used.
            lost = trees.norm((jnp.where(is_copy, inside, 0), jnp.where(is_solved, 0, rest)))
            is_lost = ~(lost <= trees.epsilon(b) ** 0.5 * trees.norm(b / size))
            x = jnp.where(is_lost, jnp.nan, size * x)
            # Forward mode gets here for unused vectors too, so it must not raise.
            is_repeated = (is_hidden | is_copy.any()) & jnp.isfinite(resolution + lost)
            return _refused_if(is_lost & is_repeated, x) if is_reverse else x

        reverse = functools.partial(solve, is_reverse=True)
        return solve_implicitly(matvec, right_side, solve, reverse)

    turns = lax.map(lambda args: turn(*args), (jnp.arange(len(values)), images / unit))
    return (values, vectors), (slopes, turns - (slopes / unit)[:, None] * vectors)


def _refused_if(is_refused: Array, result: Array) -> Array:
    def refuse(flags: np.ndarray) -> np.ndarray:
        if np.any(flags):
            raise ValueError(
                "An eigenvector of a repeated eigenvalue has no derivative. Use the values alone, "
                "or put jax.lax.stop_gradient around the vectors."
            )
        return flags

    def call() -> Array:
        return jax.pure_callback(refuse, is_refused, is_refused, vmap_method="expand_dims")

    return jnp.where(lax.cond(is_refused, call, lambda: is_refused), jnp.nan, result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable_log_determinant(
    budget: int, product: FlatProduct, value: Array, probes: Array, scales: Array
) -> Array:
    """Return the value that was found for SAS from these rows of random signs."""
    return value


@functools.partial(differentiable_log_determinant.defjvp, symbolic_zeros=True)
def _log_determinant_jvp(budget: int, primals: Any, tangents: Any) -> Any:
    """d log det A = trace(A⁻¹·dA), which is the mean of (A⁻¹S⁻¹z)ᵀ·dA·Sz over the signs z."""
    product, value, probes, scales = primals
    solutions = lax.map(inverse(product, like=scales, max_iterations=budget), probes / scales[None])
    images = _tangent(lambda moved: lax.map(moved, probes * scales[None]), product, tangents[0])
    slope = trees.dot(solutions, images) / jnp.where(jnp.isnan(value), value, len(probes))
    return differentiable_log_determinant(budget, *primals), slope


def _tangent(fn: Callable[[FlatProduct], Array], product: FlatProduct, tangent: Any) -> Array:
    """Return the derivative of `fn`, in only those of the product's arrays that move."""
    arrays, structure = jax.tree.flatten(product)
    moves = {i: t for i, t in enumerate(jax.tree.leaves(tangent)) if type(t) is not SymbolicZero}

    def of_moved(moved: dict[int, Array]) -> Array:
        return fn(jax.tree.unflatten(structure, [moved.get(i, x) for i, x in enumerate(arrays)]))

    return jax.jvp(of_moved, ({i: arrays[i] for i in moves},), (moves,))[1]
