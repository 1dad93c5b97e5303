"""When conjugate gradient stops."""

import dataclasses
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from curvature._core.trees import PyTree
from curvature._core.validation import check_nonnegative, checked_count


class Progress(NamedTuple):
    """What a stopping rule sees, at the start and after each iteration.

    Attributes:
        iteration: The number of iterations done.
        relative_residual: ‖b − Ax‖ / ‖b‖.
        objective: φ(x) = ½xᵀAx − bᵀx, times a positive constant that keeps it in range.
    """

    iteration: Array
    relative_residual: Array
    objective: Array


class StoppingRule(Protocol):
    """A budget of iterations, and a test that may stop the solve sooner."""

    @property
    def max_iterations(self) -> int: ...

    def init(self, progress: Progress) -> PyTree:
        """Return whatever the rule needs to remember."""

    def update(self, state: PyTree, progress: Progress) -> tuple[PyTree, Array]:
        """Return the next state, and whether the solve has converged."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Residual:
    """Stop when ‖b − Ax‖ ≤ rtol·‖b‖, or after `max_iterations`. It costs no product."""

    rtol: ArrayLike = 1e-5
    max_iterations: int = 100

    def __post_init__(self) -> None:
        check_nonnegative("rtol", self.rtol)
        checked_count("max_iterations", self.max_iterations, minimum=0)

    def init(self, progress: Progress) -> None:
        return None

    def update(self, state: None, progress: Progress) -> tuple[None, Array]:
        return None, progress.relative_residual <= self.rtol


@dataclasses.dataclass(frozen=True, kw_only=True)
class RelativeProgress:
    """Stop when the quadratic objective φ has stopped improving (Martens, 2010).

    With k = max(10, ⌈i/10⌉), iteration i is the last if i > k, φ(i) < 0 and
    (φ(i) − φ(i−k)) / φ(i) < tolerance·k. The residual may then still be large. It costs no
    product, and keeps one number for each of `max_iterations`.
    """

    tolerance: float = 5e-4
    max_iterations: int = 250

    def __post_init__(self) -> None:
        check_nonnegative("tolerance", self.tolerance)
        checked_count("max_iterations", self.max_iterations, minimum=0)

    def init(self, progress: Progress) -> Array:
        return jnp.full(self.max_iterations + 1, progress.objective)

    def update(self, state: Array, progress: Progress) -> tuple[Array, Array]:
        iteration, objective = progress.iteration, progress.objective
        history = state.at[iteration].set(objective)
        window = jnp.maximum(10, (iteration + 9) // 10)
        gain = (objective - history[jnp.maximum(iteration - window, 0)]) / objective
        is_slow = gain < self.tolerance * window.astype(gain.dtype)
        return history, (iteration > window) & (objective < 0) & is_slow
