"""Kronecker descent as a plain optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from curvature.extend import PyTree, trees, validation
from optimizers import _hyperparameters as hyperparameters
from optimizers._descent import step as descent


class KroneckerDescentState(NamedTuple):
    """The state of `kronecker_descent`.

    Attributes:
        count: The number of updates, refused ones included; a schedule is read at this count.
        descent: Opaque. Save it with the rest; its fields are not public.
    """

    count: Array  # type: ignore[assignment]  # optax's name for it hides tuple.count
    descent: PyTree


def kronecker_descent(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Return an optimizer for mini-batches that goes wherever `optax.adam` goes.

    Each matrix is cut into tiles of up to 64 × 64. If a tile's gradients have the covariance A ⊗ B
    and the running mean M, its step is −η·σ·A^(−½) M B^(−½), where σ is the spread of the matrix's
    initial entries. So `init` needs the real parameters, and the scale of the loss does not matter.
    A step makes no pass through the model. The state is 3 times the parameters, once they are
    padded to whole tiles. A gradient with NaN or ∞ gives a zero update, and changes nothing but
    `count`. For complex parameters, pass the conjugate of what `jax.grad` returns.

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

    def init(params: PyTree) -> KroneckerDescentState:
        count = jnp.zeros((), jnp.int32)
        if not trees.size(params):
            # optax.masked may leave nothing, and optax.tree_map_params passes an empty tree.
            return KroneckerDescentState(count, jnp.zeros(()))
        return KroneckerDescentState(count, descent.init(validation.checked_params(params)))

    def update(
        grads: PyTree, state: KroneckerDescentState, params: PyTree = None, **unused: Any
    ) -> tuple[PyTree, KroneckerDescentState]:
        # A state restored from a checkpoint holds NumPy arrays.
        state = jax.tree.map(jnp.asarray, state)
        count = optax.safe_increment(state.count)
        if not isinstance(state.descent, descent.DescentState):
            if trees.size(grads):
                raise ValueError(
                    "state is not that of kronecker_descent for these parameters. Call "
                    "init(params), and restore a checkpoint into its result."
                )
            return grads, state._replace(count=count)
        if not jax.tree.leaves(grads):
            raise ValueError("kronecker_descent needs grads. Only hessian_free takes None.")
        if params is not None:
            # An Equinox model holds more than is trained, and its gradient has None there.
            params = jax.tree.map(_if_trained, grads, params, is_leaf=lambda grad: grad is None)
        like = validation.checked_params(grads if params is None else params)
        step, is_finite, learned = descent.descend(
            validation.checked_like("grads", grads, like), state.descent
        )
        if hyperparameters.decays(weight_decay):
            if params is None:
                raise ValueError("weight_decay needs params. Call update(grads, state, params).")
            decay = hyperparameters.decay_per_leaf(weight_decay, weight_decay_mask, like)
            step = trees.subtract(step, jax.tree.map(trees.scale, decay, trees.widen(like)))
        rate = jnp.where(is_finite, hyperparameters.rate_at(learning_rate, state.count), 0)
        return trees.cast_like(trees.scale(rate, step), like), KroneckerDescentState(count, learned)

    return optax.GradientTransformationExtraArgs(init, update)


def _if_trained(grad: Any, param: Any) -> Any:
    return None if grad is None else param
