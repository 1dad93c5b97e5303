"""Kronecker descent as a plain optax transformation."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from curvature.extend import PyTree, trees, validation
from optimizers import _hyperparameters as hyperparameters
from optimizers._descent import format_2
from optimizers._descent import state as descent
from optimizers._descent.step import DescentState
from optimizers._descent.update import descend

# Adam's rates end about here, and a run that is fine-tuned gently has ten times more.
_ADAMS_RATES = 0.01
# Dynamic loss scaling skips up to about 30 steps in a row, and a reused batch about 10.
_MAX_REFUSALS = 50


class KroneckerDescentState(NamedTuple):
    """The state of `kronecker_descent`.

    Attributes:
        count: The number of updates, refused ones included; a schedule is read at this count.
        descent: Opaque. Save it with the rest; its fields are not public.
        refusals: How many of the last gradients in a row had NaN or ∞.
    """

    count: Array  # type: ignore[assignment]  # optax's name for it hides tuple.count
    descent: PyTree
    refusals: Array | int = 0


def kronecker_descent(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Return an optimizer for mini-batches that goes wherever `optax.adam` goes.

    If a matrix's momentum M has the covariance A ⊗ B, its step is −η·σ·A^(−½) M B^(−½), with A and
    B in blocks of up to 128. σ starts as the spread of its entries, and follows the way that they
    travel. Vectors and large embedding tables are scaled entry by entry. The scale of the loss does
    not matter, and a step makes no pass through the model. The state is 2 to 4 times the parameters
    of a large model, and shards as Adam's does. For complex parameters, pass the conjugate of what
    `jax.grad` returns.

    A gradient with NaN or ∞ gives a zero update, and changes only `count` and `refusals`. After 50
    of them in a row the updates are NaN, so that a run which has stopped does not pass for sound.

    >>> import jax, jax.numpy as jnp, optax
    >>> import optimizers
    >>> optimizer = optimizers.kronecker_descent(optax.linear_schedule(1.0, 0.0, 200))
    >>> params = jnp.zeros((2, 2))
    >>> state, update = optimizer.init(params), jax.jit(optimizer.update)
    >>> for _ in range(200):
    ...     updates, state = update(params - jnp.eye(2), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> print(f"{params[0, 0]:.2f}")
    1.00

    Args:
        learning_rate: A number or a schedule. 1, or a schedule that falls from 1, needs no tuning
            as a rule. A recurrent network with a long memory wants less.
        weight_decay: Decoupled, as AdamW's: a step subtracts learning_rate·weight_decay·θ. With a
            rate of 1, it stands for AdamW's rate times its decay, such as 1e-4.
        weight_decay_mask: A boolean for each leaf that decays, or a function that returns them.
    """
    hyperparameters.check(learning_rate, weight_decay, weight_decay_mask)
    if isinstance(learning_rate, float | np.floating) and 0 < learning_rate <= _ADAMS_RATES:
        warnings.warn(
            f"learning_rate={learning_rate:g} looks like a rate for Adam, and will hardly train. "
            "kronecker_descent sets the length of its steps itself, and the rate multiplies that: "
            "leave it at 1. If you do mean it, pass optax.constant_schedule(rate).",
            stacklevel=2,
        )

    def init(params: PyTree) -> KroneckerDescentState:
        learned = descent.init(jax.tree.map(_as_array, params))
        return KroneckerDescentState(jnp.zeros((), jnp.int32), learned, 0 * learned.steps)

    def update(
        grads: PyTree, state: KroneckerDescentState, params: PyTree = None, **unused: Any
    ) -> tuple[PyTree, KroneckerDescentState]:
        # A state restored from a checkpoint holds NumPy arrays.
        count, learned, refusals = jax.tree.map(jnp.asarray, state)
        if grads is None and jax.tree.leaves(params):
            raise ValueError("kronecker_descent needs grads. Only hessian_free takes None.")
        grads = jax.tree.map(_as_array, grads)
        if not trees.size(grads):
            return grads, state._replace(count=optax.safe_increment(count))
        if params is not None:
            # An Equinox model holds more than is trained, and its gradient has None there.
            params = jax.tree.map(_if_trained, grads, params, is_leaf=lambda grad: grad is None)
        like = grads if params is None else params
        if isinstance(learned, DescentState):
            learned = format_2.migrated(
                learned, descent.init(trees.zeros_like(like) if params is None else like)
            )
        if not isinstance(learned, descent.Learned) or _shapes(learned.momentum) != _shapes(like):
            raise ValueError(
                "state is not that of kronecker_descent for these parameters. Call "
                "init(params), and restore a checkpoint into its result."
            )
        grads = validation.checked_like("grads", grads, like)
        step, is_finite, learned = descend(grads, learned, params)
        if hyperparameters.decays(weight_decay):
            if params is None:
                raise ValueError("weight_decay needs params. Call update(grads, state, params).")
            decay = hyperparameters.decay_per_leaf(weight_decay, weight_decay_mask, like)
            step = trees.subtract(step, jax.tree.map(trees.scale, decay, trees.widen(like)))
        refusals = jnp.where(is_finite, 0, optax.safe_increment(refusals))
        rate = jnp.where(is_finite, hyperparameters.rate_at(learning_rate, count), 0)
        rate = jnp.where(refusals > _MAX_REFUSALS, jnp.nan, rate)
        state = KroneckerDescentState(optax.safe_increment(count), learned, refusals)
        return trees.cast_like(trees.scale(rate, step), like), state

    return optax.GradientTransformationExtraArgs(init, update)


def _as_array(leaf: Any) -> Array:
    """Take a mere shape, or the gradient of an integer, for zeros."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    is_empty = getattr(leaf, "dtype", None) == jax.dtypes.float0
    return jnp.zeros(leaf.shape, jnp.float32) if is_empty else jnp.asarray(leaf)


def _if_trained(grad: Any, param: Any) -> Any:
    return None if grad is None else jax.tree.map(_as_array, param)


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]
