"""Loops of fits, which also run under `vmap` and `shard_map`, and what they report to the host."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature.extend import PyTree, trees, varying_as

_MAX_HISTORY = 100_000
Carry = TypeVar("Carry")
Callback = Callable[[int, PyTree, float], Any]


def loop(
    goes_on: Callable[[Carry], Array], body: Callable[[Carry], Carry], start: Carry, *, like: Array
) -> Carry:
    """`lax.while_loop`, for a carry that differs between devices wherever `like` does."""
    start = varying_as(jax.tree.map(jnp.asarray, start), like)
    return lax.while_loop(goes_on, lambda carry: varying_as(body(carry), like), start)


@dataclasses.dataclass(frozen=True)
class Watch:
    """The budget of a fit, and who is told of its steps."""

    max_steps: int
    callback: Callback | None
    progress: bool

    def __hash__(self) -> int:
        return hash((self.max_steps, self.progress))

    def __eq__(self, other: Any) -> bool:
        # Two callbacks that compare equal may still record into different lists.
        is_alike = isinstance(other, Watch) and (self.max_steps, self.progress) == (
            other.max_steps,
            other.progress,
        )
        return is_alike and self.callback is other.callback

    def run(
        self,
        is_open: Callable[[Carry], Array],
        advance: Callable[[Carry], tuple[Carry, PyTree, Array]],
        start: Carry,
        *,
        like: Array,
    ) -> tuple[Carry, Array, Array, Array]:
        """Take steps, each of which returns the parameters and the cost beside its carry.

        Return the last carry, the number of steps, their costs, and whether the callback ended it.
        """

        def is_active(carry: Carry, is_stopped: Array) -> Array:
            return is_open(carry) & ~is_stopped

        # Under vmap all fits share one counter, or each step would copy their whole histories.
        def goes_on(state: tuple[Any, ...]) -> Array:
            turn, carry, _, _, is_stopped = state
            return (turn < self.max_steps) & _in_any_fit(is_active(carry, is_stopped))

        def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
            turn, carry, steps, history, is_stopped = state
            moves, (moved, params, cost) = is_active(carry, is_stopped), advance(carry)
            history = lax.dynamic_update_index_in_dim(
                history, jnp.where(moves, cost, jnp.nan).astype(history.dtype), turn, 0
            )
            is_stopped |= self._report(moves, turn + 1, params, cost)
            carry = trees.select(moves, moved, carry)
            return turn + 1, carry, steps + moves.astype(jnp.int32), history, is_stopped

        history = jnp.full(min(self.max_steps, _MAX_HISTORY), jnp.nan, like.dtype)
        first = jnp.int32(0), start, jnp.int32(0), history, jnp.array(False)
        return loop(goes_on, step, first, like=like)[1:]

    def _report(self, moves: Array, step: Array, params: PyTree, cost: Array) -> Array | bool:
        if self.callback is None and not self.progress:
            return False

        def on_host(moves: Any, step: Any, params: PyTree, cost: Any) -> np.bool_:
            if moves and self.progress:
                print(f"step {int(step):4}  cost {float(cost):.9g}", flush=True)
            if not moves or self.callback is None:
                return np.False_
            answer = self.callback(int(step), jax.device_get(params), float(cost))
            # What a call such as file.write returns is no wish to stop.
            return np.bool_(np.asarray(answer).dtype == bool and np.all(answer))

        # The answer is used, so the call is made. Unlike io_callback, this one runs under vmap.
        answer = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(
            on_host, answer, moves, step, params, cost, vmap_method="sequential"
        )


@jax.custom_batching.custom_vmap
def _in_any_fit(flag: Array) -> Array:
    return flag


@_in_any_fit.def_vmap
def _over_fits(size: int, is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_fit(flags.any()), False
