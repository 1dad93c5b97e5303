"""Losses whose Gauss-Newton matrices are the three Fisher matrices.

They therefore split and precondition as any other loss does. For the exact matrix the loss is the
divergence from the anchor. The sampled and the empirical matrix are sums of Jᵀs·sᵀJ, with one
vector s in output space for each example, and their loss is sᵀf + ½(sᵀ(f − anchor))².
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import sharding
from curvature._core.probes import row_keys
from curvature._core.problem import AnchoredLoss, Reduction, checked_loss
from curvature._core.split import Part, example_counts, map_examples
from curvature._core.trees import PyTree
from curvature._core.validation import checked_count, is_array, is_inexact
from curvature.likelihoods import FromKL, Likelihood


def exact_fisher_loss(likelihood: Likelihood, reduction: Reduction) -> AnchoredLoss:
    """Take the likelihood's divergence."""
    _check_likelihood(likelihood)

    def loss(outputs: PyTree, anchor: PyTree, part: Part) -> Any:
        _check_outputs(likelihood, outputs, part)
        terms = jax.tree.leaves(likelihood._divergence(anchor, outputs))
        if isinstance(likelihood, FromKL):
            _check_not_reduced(terms, outputs, part)
        terms = list(map(jnp.atleast_1d, terms))
        weights = _weights_of(likelihood, part, terms[0])
        if weights is not None:
            terms = [_aligned(weights, term) * term for term in terms]
        return _reduce(terms, weights, reduction)

    return loss


def sampled_fisher_loss(
    likelihood: Likelihood, key: Array, num_samples: int, reduction: Reduction
) -> AnchoredLoss:
    """Take for s the score of a target that is drawn from the model."""
    _check_likelihood(likelihood)
    num_samples = checked_count("num_samples", num_samples)

    def loss(outputs: PyTree, anchor: PyTree, part: Part) -> Any:
        _check_outputs(likelihood, outputs, part)

        def draw_scores(sample: Array) -> list[Array]:
            draws = itertools.count()

            def draw(fn: Callable[[Array, Array], Array], rows: Array) -> Array:
                draw_key = jax.random.fold_in(jax.random.fold_in(key, sample), next(draws))
                keys = row_keys(draw_key, part, len(rows))
                return sharding.automatic(jax.vmap(fn), keys, rows, like=rows)

            return jax.tree.leaves(likelihood._sample_scores(draw, anchor))

        samples = jax.vmap(draw_scores)(jnp.arange(num_samples, dtype=jnp.int32))
        weights = _weights_of(likelihood, part, samples[0])

        def terms_of(scores: list[Array]) -> list[Array]:
            if weights is not None:
                scores = [jnp.sqrt(_aligned(weights, score)) * score for score in scores]
            return _terms(scores, jax.tree.leaves(outputs), jax.tree.leaves(anchor))

        return _reduce([terms.mean(0) for terms in jax.vmap(terms_of)(samples)], weights, reduction)

    return loss


def empirical_fisher_loss(loss: AnchoredLoss, reduction: Reduction) -> AnchoredLoss:
    """Take for s the gradient of the example's own loss."""

    def surrogate(outputs: PyTree, anchor: PyTree, part: Part) -> Any:
        def floats(tree: PyTree) -> list[Array]:
            pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(anchor), strict=True)
            return [leaf for leaf, model in pairs if is_inexact(model)]

        _check_examples_lead(floats(anchor), part.batch)
        gradient, weight = jax.grad(
            lambda point: checked_loss(loss(point, anchor, part)), has_aux=True, allow_int=True
        )(anchor)
        scores = floats(gradient)
        if weight is not None:
            # An example of weight w has the gradient w·g, and adds w·ggᵀ.
            weights = _weights_by_example(loss, anchor, part).astype(scores[0].real.dtype)
            roots = jax.lax.rsqrt(jnp.where(weights == 0, 1, weights))
            scores = [_aligned(roots, score) * score for score in scores]
        elif reduction == "mean":
            scores = [len(score) * score for score in scores]
        terms = _terms(scores, floats(outputs), floats(anchor))
        return _reduce(terms, None, reduction) if weight is None else (terms[0].sum(), weight)

    return surrogate


def _terms(scores: list[Array], outputs: list[Array], anchors: list[Array]) -> list[Array]:
    """Return sᵀf + ½(sᵀ(f − anchor))² for each example, in one array for each group of them."""

    def project(points: list[Array]) -> list[Array]:
        groups: dict[int, Any] = {}
        for score, point, anchor in zip(scores, points, anchors, strict=True):
            # A masked logit has a score of zero, and must not give 0·∞.
            finite = jnp.broadcast_to(jnp.where(jnp.isinf(anchor), 0, point), score.shape)
            sums = jnp.real(score * finite).sum(axis=tuple(range(1, score.ndim)))
            groups[len(score)] = groups.get(len(score), 0) + sums
        return list(groups.values())

    pairs = zip(project(outputs), project(anchors), strict=True)
    return [new + (new - old) ** 2 / 2 for new, old in pairs]


def _weights_by_example(loss: AnchoredLoss, anchor: PyTree, part: Part) -> Array:
    if part.batch is None or len(set(example_counts((anchor, part.batch)).values())) > 1:
        raise ValueError(
            "empirical_fisher finds the weight of each example by calling loss_fn on it alone, "
            "which needs batch= with one common length. Pass that, or return a scalar loss."
        )

    def weight_of(example: tuple[PyTree, PyTree]) -> Array:
        outputs, batch = example
        return jnp.asarray(loss(outputs, outputs, part._replace(batch=batch))[1])

    return map_examples(weight_of, (anchor, part.batch))


def _weights_of(likelihood: Likelihood, part: Part, term: Array) -> Array | None:
    if likelihood.weights is None:
        return None
    if part.batch is None:
        raise ValueError("The likelihood's weights are a function of the batch. Pass batch=.")
    return jnp.atleast_1d(jnp.asarray(likelihood.weights(part.batch), term.real.dtype))


def _aligned(weights: Array, term: Array) -> Array:
    aligned = jnp.expand_dims(weights, range(weights.ndim, term.ndim))
    if aligned.ndim > term.ndim or any(
        size not in (1, full) for size, full in zip(aligned.shape, term.shape, strict=True)
    ):
        raise ValueError(
            f"weights returned shape {weights.shape}, but the likelihood's variables have "
            f"shape {term.shape}. Return weights with their leading axes."
        )
    return aligned


def _reduce(terms: list[Array], weights: Array | None, reduction: Reduction) -> Any:
    """Reduce terms, which already include their weights, as a loss would."""
    if weights is None and reduction == "mean":
        return sum(term.sum() / len(term) for term in terms)
    total = sum(term.sum() for term in terms)
    if weights is None or reduction == "sum":
        return total
    per_example = weights.max(axis=tuple(range(1, weights.ndim)))
    return total, jnp.broadcast_to(per_example, terms[0].shape[:1]).sum()


def _check_likelihood(likelihood: Likelihood) -> None:
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood is {likelihood!r}. Pass an instance from curvature.likelihoods, such as "
            "Categorical(); for a loss function, use gauss_newton."
        )


def _check_outputs(likelihood: Likelihood, outputs: PyTree, part: Part) -> None:
    lengths = set(example_counts(part.batch).values())
    for shape in map(jnp.shape, jax.tree.leaves(outputs)):
        if shape and shape[0] in lengths:
            likelihood._check_output(shape)


def _check_examples_lead(outputs: list[Array], batch: PyTree) -> None:
    lengths = set(example_counts(batch).values())
    for output in outputs:
        if output.ndim == 0 or (lengths and len(output) not in lengths):
            raise ValueError(
                "empirical_fisher needs the examples on the leading axis of every output, but "
                f"forward_fn returned shape {output.shape}. Reshape it, or broadcast it to them."
            )


def _check_not_reduced(divergences: list[Array], outputs: PyTree, part: Part) -> None:
    # Without a batch, a vector can be the parameters of a single distribution.
    least_rank = 2 if part.batch is None else 1
    has_rows = any(is_array(leaf) and leaf.ndim >= least_rank for leaf in jax.tree.leaves(outputs))
    if has_rows and any(jnp.ndim(divergence) == 0 for divergence in divergences):
        raise ValueError(
            "kl_fn returned a scalar, which could be a sum or a mean. Return one divergence for "
            "each example, along the leading axis."
        )
