"""The evidence on whether the batch is fixed, or one of a stream."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optimizers._model import LocalModel

# A batch counts as fixed after this many repeats. Loops such as PPO's reuse one for up to ten
# steps, and fitting each of those batches exactly undoes what the others taught.
_PATIENCE = 32
# A change is remembered for up to log₂ of this many steps, since two batches may agree by chance.
_MAX_CHANGES = 16


class Regime(NamedTuple):
    """The evidence so far.

    Attributes:
        objective: The objective on the last batch, after its step.
        checksum: Of the last batch.
        has_last: Whether there has been a step.
        is_stream: Whether the batch has changed before it had settled, and not settled since.
        changes: About how many steps in a row have had a new batch.
        repeats: How many steps in a row have had the last one, up to `_PATIENCE`.
    """

    objective: Array
    checksum: Array
    has_last: Array
    is_stream: Array
    changes: Array
    repeats: Array

    @property
    def batch_changes(self) -> Array:
        return self.changes > 0

    @property
    def is_fixed(self) -> Array:
        """Outside a stream, one repeat is evidence enough. The first step counts as one too."""
        return ~self.is_stream & (self.repeats > 1)


def no_evidence(dtype: jnp.dtype) -> Regime:
    dtypes = dtype, jnp.int32, bool, bool, jnp.int32, jnp.int32
    return Regime(*(jnp.zeros((), each) for each in dtypes))


def observe(
    last: Regime, model: LocalModel, last_decrease: Array, same_batch: ArrayLike | None
) -> Regime:
    """Add what this step shows: the caller's word, or where its objective starts."""
    checksum = model._checksum()
    if same_batch is None:
        # Where steps gain no more than rounding, as at a loss of zero or beside a large constant,
        # all batches have the same objective, and only their contents tell them apart.
        is_blind = jnp.abs(last_decrease) <= 100 * model._rounding
        tolerance = model._rounding + jnp.abs(last_decrease) / 100
        has_jumped = jnp.abs(model.value - last.objective) > tolerance
        is_new = last.has_last & (has_jumped | (is_blind & (checksum != last.checksum)))
    elif jnp.ndim(same_batch) or not jnp.issubdtype(jnp.result_type(same_batch), jnp.bool_):
        raise TypeError(f"same_batch is {same_batch!r}. Pass True, False or None.")
    else:
        is_new = ~jnp.asarray(same_batch)
    repeats = jnp.where(is_new, 0, jnp.minimum(last.repeats + 1, _PATIENCE))
    return Regime(
        objective=model.value,
        checksum=checksum,
        has_last=jnp.array(True),
        is_stream=(last.is_stream | (is_new & (last.repeats < _PATIENCE))) & (repeats < _PATIENCE),
        changes=jnp.where(is_new, jnp.minimum(last.changes + 1, _MAX_CHANGES), last.changes // 2),
        repeats=repeats,
    )


def is_reused(regime: Regime, model: LocalModel) -> Array:
    """Whether a stream of data repeats its batch, so that the step's gain says nothing of noise."""
    return regime.is_stream & (regime.repeats > 0) & (not model._has_residuals)
