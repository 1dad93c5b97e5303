"""How well a step did, measured so that the scale of the loss does not matter."""

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array

from curvature.extend import trees
from optimizers._model import LocalModel
from optimizers._regime import Regime, is_reused
from optimizers._search.protocol import SearchResult
from optimizers._state import Memory
from optimizers._steps.protocol import Proposal

# As a fraction of the objective.
_CLEAR_PROMISE = 0.03


@dataclasses.dataclass(frozen=True, kw_only=True)
class Review:
    """The evidence that the optimizer gives to a damping rule.

    No field changes with the scale of the loss.

    Attributes:
        reduction_ratio: ρ, the actual over the predicted decrease on the step's own batch. It is
            NaN if the objective after the step is, and 1 if both decreases are lost in rounding.
        search_fraction: The part of the step that the line search kept; 0 if it was refused.
        damping_share: How much of the step's curvature is damping, from 0 to 1.
        batch_changes: Whether the batch changes from step to step.
        transfer_ratio: The last step's decrease on this batch, which it had not seen, over the
            decrease predicted on its own. It is 1 or more without noise, and below 0 where the step
            fitted noise. It is NaN with step rules other than `Subspace`.
    """

    reduction_ratio: Array
    search_fraction: Array
    damping_share: Array
    batch_changes: Array
    transfer_ratio: Array
    # Whether a stream of data has repeated its batch.
    _is_reused: Array | bool = False
    _last_rate: Array | float = 1.0
    # How many steps in a row have won half of a clear promise on the batch after their own.
    _wins: Array | int = 0
    # The decrease on the step's own batch, as a fraction of the objective. A rough solve can gain
    # little for other reasons than λ, and reports 1.
    _progress: Array | float = 1.0
    # λ over the mean curvature, from a preconditioner that estimates it.
    _damping_over_mean: Array | None = None
    # Whether the loss stays at zero although the gradient is not: the model gives only a metric.
    _is_blind: Array | bool = False
    # λ over the damped curvature as the gradient sees it, gᵀg / gᵀ(G + λ)⁻¹g.
    _gradient_share: Array | float = 1.0
    # Whether the curvature of earlier batches holds back the noise, so that λ need not.
    _recalls: bool = False
    _batches: Array | float = 1.0
    # How hard it was for the line search to bend the step, from 0 to 1.
    _effort: Array | float = 0.0


def review_step(
    model: LocalModel, proposal: Proposal, search: SearchResult, last: Memory, regime: Regime
) -> Review:
    share, mean = proposal._damping_share, model._mean_curvature
    if share is None:
        share = model.damping * trees.dot(proposal.step, proposal.step) / proposal.curvature
    # In half precision the objective is a staircase. If the search shortened a step that λ already
    # held back until it stayed on the same stair, more damping would only keep it there.
    is_stranded = (share > 1 / 2) & (search.value == model.value)
    is_stranded &= (search.fraction > 0) & (search.fraction < 1)
    # The trial does not depend on the learning rate.
    reached = jnp.where(search.fraction < 1, search.value, search.trial_value)
    slope = -trees.dot(model.gradient, proposal.step)
    transfer = transfer_ratio(model, proposal, last)
    is_clear = last.rate * last.predicted_decrease > _CLEAR_PROMISE * jnp.abs(model.value)
    return Review(
        reduction_ratio=jnp.where(is_stranded, 1, _reduction_ratio(model, proposal, search)),
        search_fraction=jnp.where(is_stranded, 1, search.fraction),
        # Without a step, or along negative curvature, λ is all that holds the step.
        damping_share=jnp.where(share >= 0, jnp.minimum(share, 1), 1),
        batch_changes=regime.batch_changes,
        _is_reused=is_reused(regime, model),
        transfer_ratio=transfer,
        _last_rate=last.rate,
        _wins=jnp.where(is_clear & (transfer > 1 / 2), optax.safe_increment(last.wins), 0),
        _effort=search._effort,
        _recalls=model._earlier is not None,
        _batches=model._batches,
        _progress=jnp.abs(1 - reached / model.value) if model._is_exact else 1.0,
        _damping_over_mean=None if mean is None else model.damping / mean,
        _is_blind=(model.value == 0) & (search.trial_value == 0) & (slope > model._rounding),
        _gradient_share=model.damping * slope / model._loss_gradient_norm**2,
    )


def _reduction_ratio(model: LocalModel, proposal: Proposal, search: SearchResult) -> Array:
    predicted = model._predicted_decrease(proposal.step, proposal.curvature, search.trial_rate)
    actual = model.value - search.trial_value
    # A step too short to measure says that λ is too large, if anything.
    is_lost = (jnp.abs(predicted) <= model._rounding) & (jnp.abs(actual) <= model._rounding)
    # Half precision rounds short steps away. More damping would shorten them further, for good.
    shortfall = model._rounding_cost(trees.scale(search.trial_rate, proposal.step))
    return jnp.where(is_lost | (actual == 0), 1, (actual + shortfall) / jnp.abs(predicted))


def transfer_ratio(model: LocalModel, proposal: Proposal, last: Memory) -> Array:
    if proposal._memory_curvature is None:
        return jnp.full_like(model.value, jnp.nan)
    # On this batch's model, the last step ran from −rate times itself to zero.
    gain = -model._predicted_decrease(last.memory, proposal._memory_curvature, -last.rate)
    promised = last.rate * last.predicted_decrease
    return gain / jnp.where(promised > 0, promised, jnp.inf)
