"""The least of the damped model within bounds, by an active-set method."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature import Residual, StoppingRule
from curvature.extend import PyTree, trees
from optimizers._model import LocalModel, masked
from optimizers._steps.protocol import Proposal, StepRule

# After this many halvings, the search settles for the first bound in its way.
_MAX_HALVINGS = 4
# Each entry that a round holds costs CG one more iteration with an exact preconditioner.
_EXACT_ITERATIONS = 50


class _Round(NamedTuple):
    step: PyTree
    gradient: PyTree
    is_free: PyTree
    is_blocked: Array
    has_released: Array
    cg_iterations: Array
    cg_status: Array


def _pulled_in(is_free: Array, step: Array, slope: Array, lower: Array, upper: Array) -> Array:
    return ~is_free & (((slope < 0) & (step < upper)) | ((slope > 0) & (step > lower)))


@dataclasses.dataclass(frozen=True)
class WithinBounds:
    """Let a rule solve for the free entries, hold those that meet a bound, and solve again.

    Every round lowers the model, and holds at least one more entry unless it is not blocked. The
    projected search of Moré and Toraldo (1991) can hold many at once. Entries that the model then
    pulls back inside are released once: the next step may start just short of the bounds, and hold
    the same ones again.

    Attributes:
        rule: Solves the model of the free entries.
        lower, upper: The bounds on the step. Where both are zero, an entry is held from the start.
    """

    rule: StepRule
    lower: PyTree
    upper: PyTree

    def propose(self, model: LocalModel, memory: PyTree, stopping_rule: StoppingRule) -> Proposal:
        if model._is_exact and isinstance(stopping_rule, Residual):
            budget = max(stopping_rule.max_iterations, _EXACT_ITERATIONS)
            stopping_rule = dataclasses.replace(stopping_rule, max_iterations=budget)

        def solve(last: _Round) -> _Round:
            face = model._restricted(last.is_free, last.step, last.gradient)
            proposal = self.rule.propose(face, masked(last.is_free, memory), stopping_rule)
            direction = masked(last.is_free, proposal.step)
            step, is_hit, is_blocked = self._search(face, last.step, direction)
            gradient = trees.add(model.gradient, model.operator(step))
            is_free = jax.tree.map(lambda free, hit: free & ~hit, last.is_free, is_hit)
            is_pulled = jax.tree.map(_pulled_in, is_free, step, gradient, self.lower, self.upper)
            releases = jnp.stack([leaf.any() for leaf in jax.tree.leaves(is_pulled)]).any()
            releases &= ~is_blocked & ~last.has_released
            return _Round(
                step=step,
                gradient=gradient,
                is_free=jax.tree.map(lambda a, b: a | (releases & b), is_free, is_pulled),
                is_blocked=is_blocked | releases,
                has_released=last.has_released | releases,
                cg_iterations=last.cg_iterations + proposal.cg_iterations,
                cg_status=proposal.cg_status,
            )

        is_free, none = jax.tree.map(jnp.less, self.lower, self.upper), jnp.int32(0)
        zero = trees.zeros_like(model.gradient)
        start = _Round(zero, model.gradient, is_free, jnp.array(True), jnp.array(False), none, none)
        end = lax.while_loop(lambda last: last.is_blocked, solve, start)
        return Proposal(
            step=end.step,
            curvature=model.operator.gram([end.step])[0, 0],
            memory=end.step,
            cg_iterations=end.cg_iterations,
            cg_status=end.cg_status,
            _is_free=end.is_free,
        )

    def _search(
        self, face: LocalModel, start: PyTree, direction: PyTree
    ) -> tuple[PyTree, PyTree, Array]:
        """Follow a direction, bent along the bounds. Return the end, its hits, and if any."""
        ahead = jax.tree.map(
            lambda d, low, high: jnp.where(d < 0, low, high), direction, self.lower, self.upper
        )
        reaches = jax.tree.map(
            lambda bound, x, d: jnp.where(d == 0, jnp.inf, (bound - x) / d), ahead, start, direction
        )
        least = (leaf.min(initial=jnp.inf) for leaf in jax.tree.leaves(reaches))
        first = functools.reduce(jnp.minimum, (x.astype(face.value.dtype) for x in least))

        def point(rate: Array) -> tuple[PyTree, PyTree]:
            is_hit = jax.tree.map(lambda reach: reach <= rate, reaches)
            straight = trees.add_scaled(start, rate, direction)
            return jax.tree.map(jnp.where, is_hit, ahead, straight), is_hit

        def overshoots(rate: Array) -> Array:
            move = trees.subtract(point(rate)[0], start)
            change = trees.dot(face.gradient, move) + face.operator.gram([move])[0, 0] / 2
            return (rate > first) & ~(change < 0)

        def shorten(rate: Array) -> Array:
            return jnp.where(rate > 0.5**_MAX_HALVINGS, jnp.maximum(rate / 2, first), first)

        return *point(lax.while_loop(overshoots, shorten, jnp.ones_like(first))), first < 1
