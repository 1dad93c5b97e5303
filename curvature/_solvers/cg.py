"""The one conjugate gradient loop."""

import enum
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._core.trees import PyTree
from curvature._core.validation import checked_like
from curvature._operators.linear_operator import is_flat
from curvature._operators.operator import Operator, check_symmetric, loops_for
from curvature._solvers.stopping import Progress, Residual, StoppingRule
from curvature._structured.form import Form


class Status(enum.IntEnum):
    """Why an iteration stopped. Results hold it as an integer array: `Status(int(status))`."""

    CONVERGED = 0
    """The stopping rule was met, or the residual is of rounding size."""
    MAX_ITERATIONS = 1
    """The budget ran out. Raise it, add damping, or precondition."""
    NEGATIVE_CURVATURE = 2
    """A direction had pᵀAp ≤ 0. Add damping, or use the Gauss-Newton matrix."""
    NON_FINITE = 3
    """NaN or ∞ appeared. Check the batch, the model and the preconditioner."""
    INDEFINITE_PRECONDITIONER = 4
    """A residual had rᵀM⁻¹r ≤ 0. Make the preconditioner positive definite."""
    PRECISION_LIMIT = 5
    """Rounding hides a fit's minimum. Use float64, or centre and scale the inputs."""
    STALLED = 6
    """No step of a fit gains, on a plateau or at a kink. Start elsewhere, or check the model."""
    STOPPED = 7
    """The callback ended a fit."""


_RUNNING = -1


class CGResult(NamedTuple):
    """The outcome of `conjugate_gradient`.

    Attributes:
        solution: The last finite iterate x.
        iterations: The number of steps taken.
        residual_norm: The norm of `residual`.
        status: A `Status`.
        residual: b − Ax, as the recurrence has it. A fresh product differs by the rounding of Ax,
            about ε·‖A‖·‖x‖, which for an ill-conditioned A can be far above rtol·‖b‖.
        direction: The next search direction; at negative curvature, the one that showed it.
        iterates: With `keep_iterates`, iterates ⌈5·1.3ʲ⌉ and the last, stacked on a leading axis.
            Those that were not reached repeat the last, `solution`.
    """

    solution: PyTree
    iterations: Array
    residual_norm: Array
    status: Array
    residual: PyTree
    direction: PyTree
    iterates: PyTree | None


class _Carry(NamedTuple):
    iteration: Array
    solution: PyTree
    residual: PyTree
    direction: PyTree
    alignment: Array
    """rᵀM⁻¹r"""
    status: Array
    rule_state: PyTree
    iterates: PyTree | None


def conjugate_gradient(
    operator: Operator | LinearMap,
    b: PyTree,
    *,
    x0: PyTree | None = None,
    preconditioner: LinearMap | None = None,
    max_iterations: int = 100,
    rtol: ArrayLike = 1e-5,
    stopping_rule: StoppingRule | None = None,
    keep_iterates: bool = False,
) -> CGResult:
    """Solve Ax = b for a symmetric positive definite A, by minimizing ½xᵀAx − bᵀx.

    An iteration costs one product and one use of the preconditioner; a warm start costs one more
    product. Numerical trouble never raises: check `status`. Half-precision input is solved, and
    returned, in float32. The loop has no reverse-mode derivative: for that, use `inverse`.

    Args:
        operator: An `Operator`, or a function v ↦ Av.
        b: Any pytree. For an `Operator`, a pytree like its parameters or one flat vector.
        x0: A starting point, in the form of `b`. The default is zero, which also replaces a start
            so far off that cancelling it would cost half of the digits.
        preconditioner: A `Form` M ≈ A, or a positive definite function r ↦ M⁻¹r shaped as `b`.
        max_iterations: The budget.
        rtol: Stop when ‖b − Ax‖ ≤ rtol·‖b‖.
        stopping_rule: Replaces `max_iterations` and `rtol`; for example `RelativeProgress()`.
        keep_iterates: Keep a number of iterates that is logarithmic in the budget.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> A = jnp.array([[2.0, 1.0], [1.0, 3.0]])
        >>> result = curvature.conjugate_gradient(lambda v: A @ v, jnp.array([4.0, 7.0]))
        >>> print(result.solution.round(4), result.iterations)
        [1. 2.] 2
        >>> curvature.Status(int(result.status)).name
        'CONVERGED'
    """
    check_symmetric(operator)
    preconditioner = checked_preconditioner(preconditioner)
    if not jax.tree.leaves(b):
        raise ValueError("b has no leaves. Pass the right side as an array or a pytree of arrays.")
    rule = stopping_rule or Residual(rtol=rtol, max_iterations=max_iterations)
    if isinstance(operator, Operator) and not is_flat(b, operator.like):
        b = checked_like("b", b, operator.like)
    b = jax.tree.map(_as_inexact, b)
    # Squares of a very small or large b would leave the range of float32.
    unit = trees.magnitude(b)
    b = trees.scale(1 / unit, b)
    b_norm = jnp.sqrt(trees.dot(b, b))
    keeper = _IterateKeeper(rule.max_iterations) if keep_iterates else None

    def multiply(vector: PyTree) -> PyTree:
        return checked_like("operator(v)", operator(vector), b, "b")

    def precondition(residual: PyTree) -> PyTree:
        if preconditioner is None:
            return residual
        return checked_like("preconditioner(r)", preconditioner(residual), b, "b")

    def measure(iteration: Array, solution: PyTree, residual: PyTree) -> Progress:
        residual_norm = jnp.sqrt(trees.dot(residual, residual))
        objective = -trees.dot(solution, trees.add(b, residual)) / 2
        return Progress(iteration, residual_norm / jnp.where(b_norm == 0, 1, b_norm), objective)

    def judge(rule_state: PyTree, progress: Progress, alignment: Array) -> tuple[PyTree, Array]:
        rule_state, is_met = rule.update(rule_state, progress)
        return rule_state, _first_that_holds(
            (~jnp.isfinite(progress.relative_residual + alignment), Status.NON_FINITE),
            (is_met | (progress.relative_residual <= trees.epsilon(b)), Status.CONVERGED),
            (alignment <= 0, Status.INDEFINITE_PRECONDITIONER),
            (progress.iteration >= rule.max_iterations, Status.MAX_ITERATIONS),
        )

    def warm_start(guess: PyTree) -> tuple[PyTree, PyTree]:
        solution = trees.scale(1 / unit, guess)
        residual = trees.subtract(b, multiply(solution))
        # The recurrence keeps the rounding error of its first residual, and would not report it.
        is_near = trees.dot(residual, residual) * trees.epsilon(b) < b_norm**2
        is_better_than_zero = (trees.dot(solution, trees.add(b, residual)) > 0) & (b_norm > 0)
        is_kept = is_near | is_better_than_zero | ~trees.all_finite(guess)
        return trees.select(is_kept, (solution, residual), (trees.zeros_like(b), b))

    def start() -> _Carry:
        solution, residual = trees.zeros_like(b), b
        if x0 is not None:
            solution, residual = warm_start(checked_like("x0", x0, b, "b"))
        direction = precondition(residual)
        alignment = trees.dot(residual, direction)
        progress = measure(jnp.zeros_like(b_norm, jnp.int32), solution, residual)
        rule_state, status = judge(rule.init(progress), progress, alignment)
        iterates = keeper and keeper.start(solution)
        return _Carry(
            progress.iteration, solution, residual, direction, alignment, status, rule_state,
            iterates,
        )  # fmt: skip

    def iterate(carry: _Carry) -> _Carry:
        product = multiply(carry.direction)
        curvature = trees.dot(carry.direction, product)
        length = carry.alignment / curvature
        failure = _first_that_holds(
            (~jnp.isfinite(curvature), Status.NON_FINITE),
            (curvature <= 0, Status.NEGATIVE_CURVATURE),
            (~jnp.isfinite(length), Status.NON_FINITE),
        )
        moves = failure == _RUNNING
        solution, residual = trees.select(
            moves,
            (
                trees.add_scaled(carry.solution, length, carry.direction),
                trees.add_scaled(carry.residual, -length, product),
            ),
            (carry.solution, carry.residual),
        )
        preconditioned = precondition(residual)
        alignment = trees.dot(residual, preconditioned)
        direction = trees.add_scaled(preconditioned, alignment / carry.alignment, carry.direction)
        direction = trees.select(moves, direction, carry.direction)
        iteration = carry.iteration + moves.astype(jnp.int32)
        progress = measure(iteration, solution, residual)
        rule_state, status = judge(carry.rule_state, progress, alignment)
        iterates = keeper and keeper.add(carry.iterates, iteration, solution)
        status = jnp.where(moves, status, failure)
        return _Carry(
            iteration, solution, residual, direction, alignment, status, rule_state, iterates
        )

    with loops_for(operator):
        end = start()
        if rule.max_iterations > 0:
            end = lax.while_loop(lambda carry: carry.status == _RUNNING, iterate, end)
    solution = trees.scale(unit, end.solution)
    iterates = keeper and keeper.finish(end)
    return CGResult(
        solution=solution,
        iterations=end.iteration,
        residual_norm=unit * jnp.sqrt(trees.dot(end.residual, end.residual)),
        status=jnp.where(trees.all_finite(solution), end.status, jnp.int32(Status.NON_FINITE)),
        residual=trees.scale(unit, end.residual),
        direction=trees.scale(unit, end.direction),
        iterates=trees.scale(unit, iterates),
    )


class _IterateKeeper:
    """Slots for the iterates that Martens (2010) backtracks over.

    A slot is overwritten until its milestone has passed, so the last iterate is always kept.
    """

    def __init__(self, budget: int) -> None:
        candidates = (math.ceil(5 * 1.3**power) for power in itertools.count())
        milestones = itertools.takewhile(lambda iteration: iteration < budget, candidates)
        self._milestones = jnp.array(list(milestones), jnp.int32)

    def start(self, solution: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.stack([x] * (len(self._milestones) + 1)), solution)

    def add(self, iterates: PyTree, iteration: Array, solution: PyTree) -> PyTree:
        slot = jnp.sum(self._milestones < iteration)
        return jax.tree.map(lambda kept, x: kept.at[slot].set(x), iterates, solution)

    def finish(self, end: _Carry) -> PyTree:
        """Return the slots, with the last iterate in those not reached."""
        count = jnp.sum(self._milestones < end.iteration) + 1

        def fill(kept: Array, last: Array) -> Array:
            is_reached = jnp.arange(len(kept)) < count
            return jnp.where(jnp.expand_dims(is_reached, range(1, kept.ndim)), kept, last[None])

        return jax.tree.map(fill, end.iterates, end.solution)


def checked_preconditioner(preconditioner: LinearMap | None) -> LinearMap | None:
    """Return r ↦ M⁻¹r. A form is M itself."""
    if preconditioner is not None and not callable(preconditioner):
        raise TypeError(
            f"preconditioner is of type {type(preconditioner).__name__}, which cannot be called. "
            "Pass a form, or a function r ↦ M⁻¹r such as preconditioner.inverse(state, operator)."
        )
    if isinstance(preconditioner, Form):
        return preconditioner.solve
    terms = preconditioner._summands() if isinstance(preconditioner, Operator) else []
    if any(isinstance(term, Form) for _, term in terms):
        raise TypeError(
            "preconditioner is a multiple or a sum of forms, which has no solve, so it would be "
            "applied and not inverted. Pass one form, built from the scaled or summed operator."
        )
    return preconditioner


def _as_inexact(leaf: ArrayLike) -> Array:
    array = jnp.asarray(leaf)
    return trees.widen(array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float))


def _first_that_holds(*cases: tuple[Array, Status]) -> Array:
    status = jnp.int32(_RUNNING)
    for condition, value in reversed(cases):
        status = jnp.where(condition, jnp.int32(value), status)
    return status
