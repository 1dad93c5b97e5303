"""Loops of fits, which also run under `vmap` and `shard_map`, and what they report to the host."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature import Status
from curvature.extend import PyTree, trees, validation, varying_as
from optimizers._problems.bounds import Box

RUNNING = -1
_MAX_HISTORY = 100_000
Carry = TypeVar("Carry", bound=Any)
Callback = Callable[[int, PyTree, float], Any]


def loop(
    goes_on: Callable[[Carry], Array], body: Callable[[Carry], Carry], start: Carry, *, like: Array
) -> Carry:
    """`lax.while_loop`, for a carry that differs between devices wherever `like` does."""
    start = varying_as(jax.tree.map(jnp.asarray, start), like)
    return lax.while_loop(goes_on, lambda carry: varying_as(body(carry), like), start)


class Minimum(NamedTuple):
    point: PyTree
    status: Array
    steps: Array
    history: Array


@dataclasses.dataclass(frozen=True)
class Watch:
    """The budget of a fit, and who is told of its steps."""

    max_steps: int
    progress: bool
    callback: Callback | None = dataclasses.field(compare=False)
    # Two callbacks that compare equal may still record into different lists.
    callback_id: int

    @classmethod
    def of(cls, max_steps: int, callback: Callback | None, progress: bool) -> "Watch":
        max_steps = validation.checked_count("max_steps", max_steps)
        return cls(max_steps, progress, callback, id(callback))

    def run(
        self,
        advance: Callable[[Carry], tuple[Carry, PyTree, Array]],
        start: Carry,
        box: Box | None,
        *,
        like: Array,
    ) -> tuple[Minimum, Carry]:
        """Take steps, each of which returns the parameters and the cost beside its carry.

        A carry has a `point` and a `status`, which is RUNNING until the fit has ended. A start
        outside the box takes no step. Return the outcome and the last carry.
        """

        def is_active(carry: Carry, is_stopped: Array) -> Array:
            return (carry.status == RUNNING) & ~is_stopped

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

        is_valid = jnp.array(True) if box is None else box.contains(trees.to_real(start.point))
        start = start._replace(
            point=jax.tree.map(lambda x: jnp.where(is_valid, x, jnp.nan), start.point),
            status=jnp.where(is_valid, start.status, jnp.int32(Status.NON_FINITE)),
        )
        history = jnp.full(min(self.max_steps, _MAX_HISTORY), jnp.nan, like.dtype)
        first = jnp.int32(0), start, jnp.int32(0), history, jnp.array(False)
        _, end, steps, history, is_stopped = loop(goes_on, step, first, like=like)
        unfinished = jnp.where(is_stopped, Status.STOPPED, Status.MAX_ITERATIONS).astype(jnp.int32)
        status = jnp.where(end.status == RUNNING, unfinished, end.status)
        return Minimum(end.point, status, steps, history), end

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
