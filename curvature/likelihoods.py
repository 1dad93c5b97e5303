"""Distributions whose parameters a model outputs, for Fisher matrices.

A likelihood's parameters are broadcast together first. The Fisher matrix is then the mean over the
leading axis and the sum over the others. Every output counts as a parameter, so `forward_fn` must
return nothing else, such as running statistics.

Each likelihood takes `weights=`, a function of the batch, to mask padding. Its result has the
leading axes of the outputs, such as (examples,) or (examples, positions). In the mean an example
counts with its largest weight, so masking gives what removing the padding would.
"""

import abc
import dataclasses
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from curvature._core.trees import PyTree

__all__ = ["Bernoulli", "Categorical", "DiagonalGaussian", "FromKL", "Gaussian", "Likelihood"]

_Draw = Callable[[Callable[[Array, Array], Array], Array], Array]
"""(fn, rows) ↦ fn(key, row) for each row, with a key that belongs to the row's example."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Likelihood(abc.ABC):
    """The base of all likelihoods. For a family that is not here, use `FromKL`."""

    weights: Callable[[PyTree], ArrayLike] | None = None

    def __post_init__(self) -> None:
        if not (self.weights is None or callable(self.weights)):
            raise TypeError(
                "weights must be a function of the batch, so that it is split with it. Put the "
                'mask in the batch, and pass weights=lambda batch: batch["mask"].'
            )

    @abc.abstractmethod
    def _divergence(self, anchor: PyTree, outputs: PyTree) -> PyTree:
        """Return KL(anchor ‖ outputs) for each variable, up to terms linear in the outputs."""

    def _check_output(self, shape: tuple[int, ...]) -> None:  # noqa: B027
        """Catch mistakes, given the shape of an output that has a row for each example."""

    def _sample_scores(self, draw: _Draw, outputs: PyTree) -> PyTree:
        """Return ∂ log p(y | outputs) / ∂ outputs for a drawn y, broadcast to all variables."""
        raise TypeError(
            f"{type(self).__name__} cannot draw targets. Use the exact fisher, which needs none."
        )


@dataclasses.dataclass(frozen=True)
class Categorical(Likelihood):
    """Logits on the last axis: F = diag(p) − ppᵀ. A logit of −∞ masks its class."""

    def _check_output(self, shape: tuple[int, ...]) -> None:
        if shape[1:] == (1,) or (len(shape) == 1 and shape[0] > 1):
            warnings.warn(
                f"Categorical takes the last axis of logits of shape {shape} for the classes, but "
                "there seems to be one logit for each example. For two classes, use Bernoulli.",
                stacklevel=2,
            )

    def _divergence(self, anchor: PyTree, outputs: PyTree) -> PyTree:
        # In natural parameters the Fisher matrix is the Hessian of the log-partition function.
        return jax.tree.map(lambda new: jax.nn.logsumexp(_with_a_class(new), axis=-1), outputs)

    def _sample_scores(self, draw: _Draw, outputs: PyTree) -> PyTree:
        def score(key: Array, logits: Array) -> Array:
            target = jax.random.categorical(key, _with_a_class(logits))
            one_hot = jax.nn.one_hot(target, logits.shape[-1], dtype=logits.dtype)
            return one_hot - jax.nn.softmax(_with_a_class(logits))

        return jax.tree.map(lambda logits: draw(score, jnp.atleast_2d(logits)), outputs)


@dataclasses.dataclass(frozen=True)
class Bernoulli(Likelihood):
    """One logit for each binary variable: F = p(1 − p)."""

    def _divergence(self, anchor: PyTree, outputs: PyTree) -> PyTree:
        return jax.tree.map(jax.nn.softplus, outputs)

    def _sample_scores(self, draw: _Draw, outputs: PyTree) -> PyTree:
        def score(key: Array, logits: Array) -> Array:
            probabilities = jax.nn.sigmoid(logits)
            return jax.random.bernoulli(key, probabilities).astype(logits.dtype) - probabilities

        return jax.tree.map(lambda logits: draw(score, jnp.atleast_1d(logits)), outputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gaussian(Likelihood):
    """Means of normal variables with a fixed `variance`: F = 1 / variance."""

    variance: ArrayLike = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        is_known = not isinstance(self.variance, jax.core.Tracer)
        if is_known and not np.all(np.asarray(self.variance) > 0):
            raise ValueError(f"variance is {self.variance!r}. Pass a positive number.")

    def _check_output(self, shape: tuple[int, ...]) -> None:
        own = jnp.shape(self.variance)
        if len(own) == len(shape) and own[0] not in (1, shape[0]):
            raise ValueError(
                f"variance has shape {own}, but outputs of shape {shape} were given to it. It is "
                "not split with the batch. Put each example's standard deviation in the batch, and "
                "divide the outputs by it in forward_fn."
            )

    def _divergence(self, anchor: PyTree, outputs: PyTree) -> PyTree:
        def divergence(old: Array, new: Array) -> Array:
            return jnp.real((new - old) * jnp.conj(new - old)) / (2 * self._variance_of(new))

        return jax.tree.map(divergence, anchor, outputs)

    def _sample_scores(self, draw: _Draw, outputs: PyTree) -> PyTree:
        def score(mean: Array) -> Array:
            mean, variance = jnp.broadcast_arrays(jnp.atleast_1d(mean), self._variance_of(mean))
            # A complex normal number shares its unit variance between its two parts.
            parts = 2 if jnp.iscomplexobj(mean) else 1
            return draw(_standard_normal, mean) * jnp.sqrt(parts / variance)

        return jax.tree.map(score, outputs)

    def _variance_of(self, mean: Array) -> ArrayLike:
        own, shape = jnp.shape(self.variance), jnp.shape(mean)
        spread = jnp.broadcast_shapes(shape, own)
        is_crossed = math.prod(spread) > max(math.prod(shape), math.prod(own))
        if is_crossed or (len(own) < len(shape) and spread != shape):
            warnings.warn(
                f"A variance of shape {own} spreads outputs of shape {shape} over {spread}, so "
                "each counts several times. If it has an entry for each example, give it as many "
                "axes as the outputs.",
                stacklevel=2,
            )
        return self.variance


@dataclasses.dataclass(frozen=True)
class DiagonalGaussian(Likelihood):
    """The pair (mean, log_std): F is 1 / std² for a mean and 2 for a log_std."""

    def _divergence(self, anchor: PyTree, outputs: PyTree) -> PyTree:
        old_mean, old_log_std = self._broadcast(anchor)
        mean, log_std = self._broadcast(outputs)
        standardized = (mean - old_mean) * jnp.exp(-old_log_std)
        return standardized**2 / 2 + (log_std - old_log_std) ** 2

    def _sample_scores(self, draw: _Draw, outputs: PyTree) -> PyTree:
        mean, log_std = self._broadcast(outputs)
        noise = draw(_standard_normal, mean)
        return noise * jnp.exp(-log_std), noise**2 - 1

    def _broadcast(self, outputs: PyTree) -> list[Array]:
        if not isinstance(outputs, tuple | list) or len(outputs) != 2:
            raise TypeError("DiagonalGaussian needs forward_fn to return the pair (mean, log_std).")
        return jnp.broadcast_arrays(jnp.atleast_1d(outputs[0]), outputs[1])


@dataclasses.dataclass(frozen=True)
class FromKL(Likelihood):
    """Any family, from its divergence: F is the Hessian of `kl_fn(p, q)` in q, at q = p.

    Both arguments are pytrees like the outputs. `kl_fn` returns KL(p ‖ q) for each example, along
    the leading axis; any further axes are summed.
    """

    kl_fn: Callable[[PyTree, PyTree], ArrayLike]

    def _divergence(self, anchor: PyTree, outputs: PyTree) -> PyTree:
        return self.kl_fn(anchor, outputs)


def _with_a_class(logits: Array) -> Array:
    """Replace padding whose classes are all masked, which has no distribution, by a constant."""
    is_padding = jnp.all(jnp.isneginf(logits), axis=-1, keepdims=True)
    first_class = jnp.where(jnp.arange(logits.shape[-1]) == 0, 0, -jnp.inf).astype(logits.dtype)
    return jnp.where(is_padding, jnp.broadcast_to(first_class, logits.shape), logits)


def _standard_normal(key: Array, like: Array) -> Array:
    return jax.random.normal(key, like.shape, like.dtype)
