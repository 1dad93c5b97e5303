"""The best of the iterates of conjugate gradient."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature import StoppingRule
from curvature.extend import PyTree, is_flat, trees, validation
from optimizers._model import LocalModel
from optimizers._steps.last_iterate import downhill_proposal
from optimizers._steps.protocol import Proposal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backtracking:
    """Start CG near its last solution, then walk back along its iterates (Martens, 2010).

    It costs a product for the warm start, a forward pass for each iterate visited, and one
    tangent pass. It holds a number of iterates that is logarithmic in the CG budget.

    Attributes:
        warm_start: CG starts from this fraction of its last solution.
    """

    warm_start: float = 0.95

    def __post_init__(self) -> None:
        validation.check_fraction("warm_start", self.warm_start)

    def propose(self, model: LocalModel, memory: PyTree, stopping_rule: StoppingRule) -> Proposal:
        solve = model._solve(
            stopping_rule, x0=trees.scale(self.warm_start, memory), keep_iterates=True
        )
        step, _ = _walk_back(solve.iterates, model.value_at)
        return downhill_proposal(model, solve, step, solve.solution)


def cg_backtracking(
    iterates: PyTree, objective_fn: Callable[[PyTree], Array], params: PyTree
) -> tuple[PyTree, Array]:
    """Walk back from the last CG iterate for as long as the objective improves (Martens, 2010).

    It evaluates `objective_fn(params + iterate)` once for each iterate visited. The result is the
    first local minimum from the end, not always the best of all. NaN counts as infinitely bad.

    Args:
        iterates: Steps stacked on a leading axis: a pytree like `params`, or one matrix whose rows
            are in `ravel_pytree` order.
        objective_fn: `params -> scalar`.
        params: The point from which the steps start.

    Returns:
        The step, in the form of one of `iterates`, and the objective after it.
    """
    params = validation.checked_params(params)
    iterates = jax.tree.map(jnp.asarray, iterates)
    counts = {len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(iterates)}
    if len(counts) != 1 or 0 in counts:
        raise ValueError("iterates must hold one or more steps, stacked on a common leading axis.")

    def value_at(step: PyTree) -> Array:
        if is_flat(step, params) and step.size == trees.size(params):
            step = trees.unflatten(step, params)
        moved = trees.add(params, validation.checked_like("iterates[i]", step, params))
        return objective_fn(trees.cast_like(moved, params))

    return _walk_back(iterates, value_at)


def _walk_back(iterates: PyTree, value_at: Callable[[PyTree], Array]) -> tuple[PyTree, Array]:
    def iterate(index: Array) -> PyTree:
        return jax.tree.map(lambda stack: stack[index], iterates)

    def look_back(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, best_value, _ = carry
        value = value_at(iterate(best - 1))
        improves = (value < best_value) | ~(best_value < jnp.inf)
        return best - improves.astype(best.dtype), jnp.where(improves, value, best_value), improves

    # A solve that stopped early repeats its last iterate, and a tie would end the walk at once.
    differs = jnp.stack(
        [jnp.any(x[:-1] != x[-1:], tuple(range(1, x.ndim))) for x in jax.tree.leaves(iterates)]
    ).any(0)
    last = jnp.max(jnp.where(differs, jnp.arange(len(differs)) + 1, 0), initial=0)
    start = last, value_at(iterate(last)), jnp.array(True)
    best, value, _ = lax.while_loop(lambda carry: carry[2] & (carry[0] > 0), look_back, start)
    return iterate(best), value
