"""What the optimizer carries between steps. Saved states depend on these names and their order."""

from typing import NamedTuple

from jax import Array

from curvature.extend import PyTree
from optimizers._regime import Regime


class HessianFreeInfo(NamedTuple):
    """What the last step did.

    Attributes:
        loss: The loss before the step, without weight decay.
        accepted: False if the update was zero because of NaN, ∞ or a failed line search.
        reduction_ratio: Actual over predicted decrease, for the first length that was tried. It is
            0 after NaN or ∞, and 1 for a step too short to measure. A step that made no product
            predicts by its slope alone.
        cg_iterations: The number of CG iterations, or of steps of descent.
        cg_status: A `curvature.Status`. `NON_FINITE` also marks a bad loss or gradient.
        gradient_norm: The norm of the gradient, without weight decay. A step on a share of a very
            large batch reports the share's.
        step_norm: The norm of the returned update.
    """

    loss: Array
    accepted: Array
    reduction_ratio: Array
    cg_iterations: Array
    cg_status: Array
    gradient_norm: Array
    step_norm: Array


class Memory(NamedTuple):
    """What the next step needs to know of the last one.

    Attributes:
        memory: The vector that the step rule keeps, in working form.
        rate: The fraction of the proposed step that was taken.
        predicted_decrease: What the quadratic model promised for the whole proposed step.
        was_exact: Whether the preconditioner was the damped matrix itself.
        wins: How many steps in a row have clearly helped the next batch.
        idle_shares: How many steps in a row on a share of their batch have gained little.
        regime: The evidence on whether the batch changes.
        descent: The state of Kronecker descent, or None if the preconditioner rules it out.
        past: The curvature of earlier batches, or None if there is no room for it.
        slopes: The steepest of each flat parameter so far, or None if there is no room for them.
    """

    memory: PyTree
    rate: Array
    predicted_decrease: Array
    was_exact: Array
    wins: Array
    idle_shares: Array
    regime: Regime
    descent: PyTree
    past: PyTree
    slopes: PyTree = None


class HessianFreeState(NamedTuple):
    """The state of `hessian_free` and `martens_hessian_free`.

    Attributes:
        count: The number of updates, refused ones included; a schedule is read at this count.
        damping: λ. With `init_damping=None` it is zero until the first step has set it.
        last_step: Opaque. Save it with the rest; its fields are not public.
        preconditioner_state: The preconditioner's own state. With `balance`, it is opaque.
        info: A `HessianFreeInfo`.
    """

    count: Array  # type: ignore[assignment]  # optax's name for it hides tuple.count
    damping: Array
    last_step: Memory
    preconditioner_state: PyTree
    info: HessianFreeInfo


class Sizes(NamedTuple):
    """For `BalanceTerms`: the running mean of each log nᵢ, and how many steps have measured it."""

    logs: Array
    counts: Array


class Learned(NamedTuple):
    """Takes the place of the preconditioner's state, so that other states keep their layout."""

    preconditioner: PyTree
    sizes: Sizes


class LastStep(NamedTuple):
    """What format 1 had in place of `Memory`. Its pickles look for it, and for `Pace`, here."""

    memory: PyTree
    rate: Array
    predicted_decrease: Array
    was_exact: Array
    objective: Array
    changed_batches: Array
    noisy_steps: Array
    pace: "Pace"


class Pace(NamedTuple):
    stiffness: Array
    movement: Array
