"""Losses whose Gauss-Newton matrices are the sampled and the empirical Fisher matrix.

Both matrices are sums of Jᵀs·sᵀJ, with one vector s in output space for each example. That is the
Gauss-Newton matrix of sᵀf + ½(sᵀ(f − anchor))², so they split and precondition as any other does.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvature import _sharding as sharding
from curvature._probes import row_keys
from curvature._problem import AnchoredLoss, Reduction, _checked_scalar
from curvature._split import Part, example_counts, has_examples
from curvature._trees import PyTree
from curvature._validation import checked_count, is_inexact
from curvature.likelihoods import Likelihood, _aligned, _check_likelihood, _reduce, _weights_of


def sampled_fisher_loss(
    likelihood: Likelihood, key: Array, num_samples: int, reduction: Reduction
) -> AnchoredLoss:
    """Take for s the score of a target that is drawn from the model."""
    _check_likelihood(likelihood)
    num_samples = checked_count("num_samples", num_samples)

    def loss(outputs: PyTree, anchor: PyTree, part: Part) -> Any:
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
        def total_and_weight(point: PyTree) -> tuple[Array, Any]:
            result = loss(point, anchor, part)
            is_pair = isinstance(result, tuple | list) and len(result) == 2
            total, weight = result if is_pair else (result, None)
            return _checked_scalar(total, "a total of " if is_pair else ""), weight

        def floats(tree: PyTree) -> list[Array]:
            pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(anchor), strict=True)
            return [leaf for leaf, model in pairs if is_inexact(model)]

        _check_examples_lead(floats(anchor), part.batch)
        gradient, weight = jax.grad(total_and_weight, has_aux=True, allow_int=True)(anchor)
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


def _check_examples_lead(outputs: list[Array], batch: PyTree) -> None:
    lengths = set(example_counts(batch).values())
    for output in outputs:
        if output.ndim == 0 or (lengths and len(output) not in lengths):
            raise ValueError(
                "empirical_fisher needs the examples on the leading axis of every output, but "
                f"forward_fn returned shape {output.shape}. Reshape it, or broadcast it to them."
            )


def _weights_by_example(loss: AnchoredLoss, anchor: PyTree, part: Part) -> Array:
    leaves, structure = jax.tree.flatten((anchor, part.batch))
    split = {index: leaf for index, leaf in enumerate(leaves) if has_examples(leaf)}
    if part.batch is None or len(set(map(len, split.values()))) > 1:
        raise ValueError(
            "empirical_fisher finds the weight of each example by calling loss_fn on it alone, "
            "which needs batch= with one common length. Pass that, or return a scalar loss."
        )

    def weight_of(example: dict[int, Array]) -> Array:
        outputs, batch = jax.tree.unflatten(
            structure, [example[i][None] if i in example else leaf for i, leaf in enumerate(leaves)]
        )
        return jnp.asarray(loss(outputs, outputs, part._replace(batch=batch))[1])

    return jax.vmap(weight_of)(split)
