"""Steps from a random share of a very large batch, for as long as the whole batch gains by them."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from curvature import Status
from curvature.extend import (
    PyTree,
    entries_computed,
    expansion_of,
    has_examples,
    memory_budget,
    sharding,
    sketch_rows,
    trees,
)
from curvature.preconditioners import Sketch
from optimizers._damping.review import Review
from optimizers._model import LocalModel
from optimizers._search.protocol import LineSearch, SearchResult
from optimizers._state import HessianFreeState
from optimizers._steps.protocol import Proposal

Step = tuple[PyTree, HessianFreeState]

# Outputs for each row of the sketch. With one, a share often misses the worst residuals.
_OUTPUTS_PER_ROW = 2
# A larger part of the batch saves too little to be worth compiling a second step.
_LARGEST_SHARE = 1 / 4
# A step pays if the whole batch gains a part of what was predicted, or a part of its objective.
_GOOD_RATIO = 1 / 4
_GOOD_GAIN = 0.02
# Shares are given up after so many steps in a row that did not. A first λ may need as many rises.
_PATIENCE = 12
_RISE = 2


def share_of(whole: LocalModel, sketch: Any, key: Array) -> PyTree:
    """Return a batch of a few outputs for each row of the sketch, or None if it would not pay."""
    expansion = expansion_of(whole.operator)
    shapes, wanted = expansion.output_shapes, _OUTPUTS_PER_ROW * sketch_rows(sketch, whole.params)
    if expansion.split.axes or wanted > _LARGEST_SHARE * trees.size(shapes):
        return None
    sizes = collections.Counter[int]()
    for shape in shapes:
        sizes[len(shape)] += shape.size
    # As in the sketch, a boundary gets more than its proportion.
    picks, roots = {}, sum(size**0.5 for size in sizes.values())
    for length, size in sizes.items():
        count = max(int(length * wanted / (roots * size**0.5)), 1) if size else 0
        if count < length:
            picks[length] = jax.random.permutation(jax.random.fold_in(key, length), length)[:count]

    def pick(leaf: Any) -> Any:
        is_thinned = has_examples(leaf) and len(leaf) in picks
        return sharding.replicated(leaf)[picks[len(leaf)]] if is_thinned else leaf

    return jax.tree.map(pick, expansion.split.batch)


def with_spare_room(sketch: Sketch, whole: LocalModel) -> Sketch:
    """Lend a share's sketch the room of the whole batch's activations, to be held in one piece."""
    size = trees.scalar_dtype(whole.params).itemsize
    room = memory_budget(sketch.memory_budget) + size * entries_computed(
        whole.value_at, whole.params
    )
    return Sketch(rows=sketch_rows(sketch, whole.params), memory_budget=room)


@dataclasses.dataclass(frozen=True)
class Guarded:
    """Search on a share, and refuse the step unless it lowers the whole batch's objective."""

    line_search: LineSearch
    whole: LocalModel

    def search(self, model: LocalModel, proposal: Proposal, learning_rate: Array) -> SearchResult:
        found = self.line_search.search(model, proposal, learning_rate)
        value = self.whole.value_at(found.step)
        return SearchResult(
            step=found.step,
            fraction=jnp.where(value < self.whole.value, found.fraction, 0),
            value=value,
            # ρ is then the whole batch's decrease over that which the share predicted.
            trial_rate=learning_rate * found.fraction,
            trial_value=model.value - (self.whole.value - value),
        )


class FollowWhole:
    """The damping on shares. It falls faster than it rises, since some shares fail at any λ."""

    def update(self, damping: Array, review: Review) -> Array:
        cases = [review.search_fraction < 1, review.reduction_ratio > _GOOD_RATIO]
        return damping * jnp.select(cases, [_RISE, 1 / 4], 1)


def share_or_whole(
    on_share: Callable[[], Step],
    on_whole: Callable[[], Step],
    value: Array,
    share_value: Array,
    rate: ArrayLike,
    state: HessianFreeState,
) -> Step:
    """Step on a share until shares have stopped paying. `value` is the whole objective."""
    idle_shares = state.last_step.idle_shares

    def counted() -> Step:
        updates, after = on_share()
        last = after.last_step
        has_paid = last.regime.objective < value - _GOOD_GAIN * jnp.abs(value)
        has_paid |= after.info.reduction_ratio > _GOOD_RATIO
        idle = jnp.where(after.info.accepted & has_paid, 0, idle_shares + 1)
        # λ rose in vain, and on a stream it would be slow to come down again.
        damping = after.damping / jnp.where(idle < _PATIENCE, 1, _RISE**_PATIENCE)
        is_evidence = (rate != 0) & (after.info.cg_status != Status.NON_FINITE)
        damping, idle = trees.select(is_evidence, (damping, idle), (state.damping, idle_shares))
        return updates, after._replace(damping=damping, last_step=last._replace(idle_shares=idle))

    # A share may miss the example that spoils a batch, which must leave no trace. And a loss that
    # cuts its terms out of one array may take the mean of nothing on a share.
    is_usable = jnp.isfinite(value + share_value)
    return lax.cond((idle_shares < _PATIENCE) & is_usable, counted, on_whole)
