"""The centred covariance of the examples' gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.expansion import ExpandedPart
from curvature._core.split import AxisName, example_counts
from curvature._core.trees import PyTree
from curvature._core.validation import check_nonnegative, is_inexact
from curvature._operators.dataset import Dataset
from curvature._operators.matrices import gauss_newton
from curvature._operators.operator import Operator, over_batches


def score_covariance(
    log_fn: Callable[..., Array],
    params: PyTree,
    *,
    batch: PyTree,
    weights: ArrayLike | Callable[[PyTree], ArrayLike] | None = None,
    damping: ArrayLike = 0.0,
    context: Any = None,
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Operator:
    """Return S + damping·I, where S = ⟨OᴴO⟩ − ⟨O⟩ᴴ⟨O⟩ and O = ∇log_fn of one example.

    It is the matrix of stochastic reconfiguration, or the quantum geometric tensor. For real
    parameters it is the real part of that. Complex ones count as pairs of real ones, so `log_fn`
    need not be holomorphic; if it is, `S @ v` is the product with the Hermitian matrix.

    The mean is that of the whole batch, however it is split, and takes a cotangent pass for each
    of its real and imaginary parts. A product costs what `gauss_newton`'s does, and the options
    are the same. `inverse(S)` factors the smaller side where that pays, which is minSR.

    Args:
        log_fn: `(params, batch) -> log ψ` or `log p`: one real or complex number for each example.
        params: Any pytree of real or complex floating-point arrays.
        batch: The samples, along the leading axis, or a `Dataset` of such batches.
        weights: Of the examples in the means, such as |ψ|² in an exact sum. They need not add up
            to one. An array, or a function of the batch, which a `Dataset` needs.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> x = jnp.array([1.0, 5.0])  # also the gradients of the two examples
        >>> print(curvature.score_covariance(jnp.multiply, 0.0, batch=x).to_dense())
        [[4.]]
    """
    if not isinstance(batch, Dataset) and not example_counts(batch):
        raise ValueError("batch holds no examples. Pass the samples along a leading axis.")
    is_packed = not (weights is None or callable(weights))
    if is_packed:
        batch = batch, _checked_weights(weights, batch)

    def logs(params: PyTree, batch: PyTree, **keywords: Any) -> Array:
        samples = batch[0] if is_packed else batch
        return _checked_logs(log_fn(params, samples, **keywords), samples)

    def spread(values: Array, batch: PyTree) -> tuple[Array, Array]:
        given = weights(batch) if callable(weights) else batch[1] if is_packed else 1
        each = jnp.broadcast_to(jnp.asarray(given, values.real.dtype), values.shape)
        # A traced weight cannot be refused.
        each = jnp.where(each < 0, jnp.nan, each)
        return jnp.sum(each * jnp.real(values * values.conj())) / 2, each.sum()

    options: dict[str, Any] = {"microbatch_size": microbatch_size, "axis_name": axis_name}
    options.update(batch=batch, context=context)
    uncentred = gauss_newton(logs, spread, params, **options)
    zero = trees.zeros_like(trees.to_real(uncentred.like))
    means = over_batches(uncentred, _mean_gradients, (zero, zero))

    def centred(params: PyTree, batch: PyTree, **keywords: Any) -> Array:
        # Each example loses the same linear function, so the model still keeps them apart.
        values = trees.widen(logs(params, batch, **keywords))
        real, imaginary = (trees.dot(mean, trees.to_real(params)) for mean in means)
        offset = lax.complex(real, imaginary) if trees.is_complex(values) else real
        return values - offset.astype(values.dtype)

    return gauss_newton(centred, spread, params, damping=damping, **options)


def _mean_gradients(term: Operator, *_: object) -> tuple[PyTree, PyTree]:
    """Return those of the real and of the imaginary part. The loss's Hessian holds the weights."""
    expansion = term._expansion()

    def of_part(piece: ExpandedPart) -> tuple[PyTree, PyTree]:
        (weights,) = piece.loss_hessian([jnp.ones_like(piece.outputs[0])])
        if weights.ndim == 1:
            real = piece.pull([weights])
            return real, trees.zeros_like(real)
        real, imaginary = (weights * unit for unit in jnp.eye(2, dtype=weights.dtype)[:, None])
        return piece.pull([real]), piece.pull([imaginary])

    return expansion.mean(of_part)


def _checked_logs(values: Any, samples: PyTree) -> Array:
    if not is_inexact(values) or jnp.shape(values) not in _one_for_each(samples):
        raise ValueError(
            f"log_fn returned the shape {jax.tree.map(jnp.shape, values)} for a batch of the shape "
            f"{jax.tree.map(jnp.shape, samples)}. Return one floating-point number for each "
            "example along the leading axis. Merge any axis of chains into that, and use jax.vmap "
            "for a function of one example."
        )
    return values


def _checked_weights(weights: Any, batch: PyTree) -> Array:
    if isinstance(batch, Dataset):
        raise TypeError("Over a Dataset, weights must be a function of the batch.")
    weights = jnp.asarray(weights)
    if weights.shape not in _one_for_each(batch) or trees.is_complex(weights):
        raise ValueError(
            f"weights is {weights.dtype} of shape {weights.shape}. Pass one real number for each "
            "example."
        )
    if not isinstance(least := weights.min(), jax.core.Tracer):
        check_nonnegative("An entry of weights", least)
    return weights


def _one_for_each(batch: PyTree) -> set[tuple[int]]:
    return {(count,) for count in example_counts(batch).values()}
