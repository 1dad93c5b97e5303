"""Solves with one matrix and many right sides, which keep their search directions for the next.

The directions V are conjugate, VᵀAV = I, so the best solution in their span takes no product. A
first solve is CG that never searches a direction twice, and all solves together take about as many
products as A has distinct eigenvalues at most.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import trees
from curvature._core.stacks import dot_each, mix
from curvature._core.trees import PyTree
from curvature._operators.operator import Operator, loops_for
from curvature._solvers.cg import Status, conjugate_gradient
from curvature._solvers.stopping import Residual

_MAX_BYTES = 2**28
# Directions are read in blocks, so that the work follows how many there are and not the room.
_BLOCK = 32


class Directions(NamedTuple):
    """V and AV, each a pytree whose leaves have two more leading axes: the block and the place."""

    vectors: PyTree
    images: PyTree
    used: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return jax.tree.leaves(self.vectors)[0].shape[:2]


class Solve(NamedTuple):
    solution: PyTree
    iterations: Array
    status: Array


class _Carry(NamedTuple):
    directions: Directions
    solution: PyTree
    residual: PyTree
    iterations: Array
    is_stuck: Array


def no_directions(like: PyTree, most: int) -> Directions:
    """Make room for so many directions shaped as a real pytree, or for as many as fit."""
    size = trees.size(like)
    room = min(most, size, _MAX_BYTES // (2 * size * trees.scalar_dtype(like).itemsize))
    block = min(room, _BLOCK)
    shape = -(-room // max(block, 1)), block

    def zeros() -> PyTree:
        return jax.tree.map(lambda x: jnp.broadcast_to(jnp.zeros_like(x), shape + x.shape), like)

    return Directions(zeros(), zeros(), jnp.zeros((), jnp.int32))


def solve_and_keep(
    operator: Operator,
    b: PyTree,
    directions: Directions,
    rule: Residual,
    report: Callable[[], None],
) -> tuple[Solve, Directions]:
    """Solve on real pytrees. When the room is used up, CG goes on beside the kept directions."""
    unit = trees.magnitude(b)
    b = trees.scale(1 / unit, b)
    target = jnp.maximum(rule.rtol, trees.epsilon(b)) * trees.norm(b)
    room = min(directions.shape[0] * directions.shape[1], trees.size(b))

    def is_open(carry: _Carry) -> Array:
        has_budget = (carry.iterations < rule.max_iterations) & (carry.directions.used < room)
        return has_budget & ~carry.is_stuck & (trees.norm(carry.residual) > target)

    def extend(carry: _Carry) -> _Carry:
        report()
        direction = _call(_conjugated, carry.directions, carry.residual)
        return _call(_extended, carry, direction, operator._apply(direction))

    def precondition(residual: PyTree) -> PyTree:
        report()
        return _call(_deflated, end.directions, residual) if room else residual

    zero = jnp.zeros_like(target, jnp.int32)
    end = _Carry(directions, trees.zeros_like(b), b, zero, zero > 0)
    if room:
        with loops_for(operator):
            end = lax.while_loop(is_open, extend, _call(_projected, end))
    missing = trees.norm(end.residual)
    rest = conjugate_gradient(
        operator,
        end.residual,
        preconditioner=precondition,
        stopping_rule=_Remaining(rule.max_iterations, end.iterations, target / missing),
    )
    solution, iterations = trees.add(end.solution, rest.solution), end.iterations + rest.iterations
    is_cut = (rest.status == Status.CONVERGED) & (rest.residual_norm > target) & (missing > target)
    is_cut &= iterations >= rule.max_iterations
    status = jnp.where(is_cut, jnp.int32(Status.MAX_ITERATIONS), rest.status)
    return Solve(trees.scale(unit, solution), iterations, status), end.directions


class _Remaining(NamedTuple):
    """The stopping rule for what is left of a tolerance and of a budget."""

    max_iterations: int
    spent: Array
    rtol: Array

    def init(self, progress: PyTree) -> None:
        return None

    def update(self, state: None, progress: PyTree) -> tuple[None, Array]:
        is_spent = progress.iteration + self.spent >= self.max_iterations
        return None, is_spent | (progress.relative_residual <= self.rtol)


def _call(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    # A solver over a Dataset switches jit off to run its loop in Python.
    with jax.disable_jit(False):
        return fn(*args)


def _sweep(directions: Directions, fn: Callable[..., PyTree], start: PyTree) -> PyTree:
    """Apply `fn(value, vectors, images)` for each block that is in use."""

    def visit(index: Array, value: PyTree) -> PyTree:
        return fn(value, *jax.tree.map(lambda x: x[index], directions[:2]))

    return lax.fori_loop(0, -(-directions.used // directions.shape[1]), visit, start)


@jax.jit
def _projected(carry: _Carry) -> _Carry:
    """Take all that the kept directions can give."""

    def take(both: PyTree, vectors: PyTree, images: PyTree) -> PyTree:
        solution, residual = both
        lengths = dot_each(vectors, residual)
        gain, cost = mix(lengths, vectors), mix(lengths, images)
        return trees.add(solution, gain), trees.subtract(residual, cost)

    solution, residual = _sweep(carry.directions, take, (carry.solution, carry.residual))
    return carry._replace(solution=solution, residual=residual)


@jax.jit
def _conjugated(directions: Directions, vector: PyTree) -> PyTree:
    def remove(vector: PyTree, vectors: PyTree, images: PyTree) -> PyTree:
        return trees.subtract(vector, mix(dot_each(images, vector), vectors))

    # The second sweep removes the rounding of the first.
    return _sweep(directions, remove, _sweep(directions, remove, vector))


def _extend(carry: _Carry, direction: PyTree, image: PyTree) -> _Carry:
    curvature = trees.dot(direction, image)
    is_sound = (curvature > 0) & jnp.isfinite(curvature)
    pair = trees.scale(lax.rsqrt(curvature), (direction, image))
    pair = trees.select(is_sound, pair, trees.zeros_like(pair))
    *kept, count = carry.directions
    place = jnp.divmod(count, carry.directions.shape[1])
    vectors, images = jax.tree.map(lambda stack, new: stack.at[place].set(new), tuple(kept), pair)
    directions = Directions(vectors, images, count + is_sound.astype(count.dtype))
    carry = carry._replace(directions=directions, iterations=carry.iterations + 1)
    return _projected(carry._replace(is_stuck=~is_sound))


# In a Python loop, each call would otherwise copy all the room.
_extended = jax.jit(_extend, donate_argnums=0)


@jax.jit
def _deflated(directions: Directions, residual: PyTree) -> PyTree:
    """Precondition by A⁻¹ along the directions, and by the last one's curvature beside them."""
    zero = jnp.zeros_like(directions.used)
    along = _projected(_Carry(directions, trees.zeros_like(residual), residual, zero, zero))
    place = jnp.divmod(jnp.maximum(directions.used - 1, 0), directions.shape[1])
    last = jax.tree.map(lambda stack: stack[place], directions.vectors)
    scale = jnp.where(directions.used > 0, trees.dot(last, last), 1)
    return trees.add_scaled(along.solution, scale, _conjugated(directions, along.residual))
