"""A problem expanded about its parameters: the model to first order, the loss to second."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import joining, trees
from curvature._core.linearize import LinearMap, linearize, linearize_gradient, pullback, times
from curvature._core.probes import ExampleAxes, example_axes, random_signs
from curvature._core.problem import Outputs, Problem, Rebuild
from curvature._core.split import Part
from curvature._core.trees import PyTree


class ExpandedPart(NamedTuple):
    """One part's derivatives. Those of the loss are of its total, with respect to the outputs."""

    part: Part
    outputs: Outputs
    push: LinearMap
    pull: LinearMap
    total: Array
    weight: Array
    loss_gradient: Outputs
    loss_hessian: LinearMap
    rebuild: Rebuild
    pull_alone: LinearMap
    jacobian: Array | None


def gradient_of_total(
    fn: Callable[[PyTree], tuple[Array, Array]], point: PyTree
) -> tuple[PyTree, tuple[Array, Array]]:
    """Return the gradient of a part's total, with (total, weight) as aux."""
    with contextlib.suppress(Exception):
        total, pull, weight = pullback(fn, point)
        return pull(jnp.ones_like(total)), (total, weight)
    # Without reverse mode this finds another route, or raises the error that explains why not.
    linear = linearize(fn, point)
    return linear.pull_alone(jnp.ones_like(linear.value)), (linear.value, linear.aux)


OfPart = Callable[[ExpandedPart], Outputs]
"""A vector like the outputs, given part by part. Like a part's loss, it is not yet averaged."""


class _Loss(NamedTuple):
    """The derivatives of a total with respect to some outputs."""

    outputs: Outputs
    gradient: Outputs
    hessian: LinearMap
    total: Array
    weight: Array


def _expanded_loss(problem: Problem, outputs: Outputs, rebuild: Rebuild, part: Part) -> _Loss:
    def loss(point: Outputs) -> tuple[Array, Array]:
        return problem.loss(rebuild(point), rebuild(outputs), part)

    gradient, hessian, sums = linearize_gradient(lambda x: gradient_of_total(loss, x), outputs)
    return _Loss(outputs, gradient, hessian, *sums)


class Expansion:
    """Everything that follows from J, the model's Jacobian, and H, the loss's Hessian.

    Without micro-batches the model runs once, here. With them every method runs it again, so that
    only one part's activations are ever held.

    If the parts' losses do not add up, the loss is expanded once, about all outputs. A part's
    `loss_hessian` is then its diagonal block of H, and only `weighed` has the other blocks.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.split = problem.split
        self._run_model()
        if self._whole is not None:
            total, self.weight = problem.of_first_device((self._whole.total, self._whole.weight))
        elif self._held is None:
            total, self.weight = problem.total_and_weight(problem.params)
        else:
            total, self.weight = self.sum(lambda piece: (piece.total, piece.weight))
        self.value = total / self.weight

    @functools.cached_property
    def example_axes(self) -> ExampleAxes:
        return example_axes(self.problem, None if self._held is None else self._held.outputs)

    @functools.cached_property
    def output_shapes(self) -> Outputs:
        """The shapes of this device's outputs."""
        if self._held is not None:
            return jax.eval_shape(lambda outputs: outputs, self._held.outputs)
        return self.problem.output_shapes()

    def reading(self, jacobian: Array) -> Self:
        """Return an expansion whose passes multiply by this J of the whole, unsplit batch."""
        assert self._held is not None
        dense = copy.copy(self)
        pull = times(jacobian, self.split.varying(self.problem.params), axis=0)
        dense._held = self._held._replace(
            push=times(jacobian, self._held.outputs, axis=1),
            pull=pull,
            pull_alone=pull,
            jacobian=jacobian,
        )
        return dense

    def anew(self) -> Self:
        """Return the same expansion, traced again under the settings that JAX has now."""
        again = copy.copy(self)
        again._run_model()
        return again

    def scaled(self, factor: Array) -> Self:
        """Return the expansion of a positive multiple of the loss."""
        scaled = copy.copy(self)
        scaled.weight, scaled.value = self.weight / factor, self.value * factor
        return scaled

    def size_of_hessian(self, key: Array, outputs: slice) -> Array:
        """Return Σ|Hε| over some of the outputs, for random signs ε on those."""
        axes = self.example_axes

        def probe(piece: ExpandedPart) -> Outputs:
            signs = trees.zeros_like(piece.outputs)
            signs[outputs] = random_signs(key, piece.outputs, piece.part, axes=axes)[outputs]
            return signs

        response = self.weighed(probe)
        dtype = self.weight.dtype
        return self.mean(
            lambda piece: sum(abs(x).sum(dtype=dtype) for x in response(piece)[outputs])
        )

    def expand(self, part: Part) -> ExpandedPart:
        return self._linearize(part) if self._held is None else self._held

    def sum(self, fn: Callable[[ExpandedPart], PyTree]) -> PyTree:
        return self.split.sum(lambda part: fn(self.expand(part)))

    def mean(self, fn: Callable[[ExpandedPart], PyTree]) -> PyTree:
        return trees.scale(1 / self.weight, self.sum(fn))

    def value_and_gradient(self) -> tuple[Array, PyTree]:
        return self.mean(lambda piece: (piece.total, piece.pull_alone(piece.loss_gradient)))

    def weighed(self, tangent: OfPart) -> OfPart:
        """Return the parts of Ht, given those of t."""
        axes = self.problem.joined_axes
        if self._whole is None or axes is None:
            return lambda piece: piece.loss_hessian(tangent(piece))
        whole = joining.joined(self.split, axes, lambda part: tangent(self.expand(part)))
        response = self._whole.hessian(whole)
        return lambda piece: joining.rows_of(response, axes, piece.part, piece.outputs)

    def product(self, vector: PyTree) -> PyTree:
        """Return JᵀHJv."""
        vector = self.split.varying(vector)
        response = self.weighed(lambda piece: piece.push(vector))
        return self.mean(lambda piece: piece.pull(response(piece)))

    def gram(self, vectors: Sequence[PyTree]) -> Array:
        """Return VᵀJᵀHJV, from tangent passes alone."""
        if self._whole is not None:
            return trees.inner_products(vectors, [self.product(vector) for vector in vectors])
        vectors = self.split.varying(list(vectors))

        def gram_of_part(piece: ExpandedPart) -> Array:
            tangents = [piece.push(vector) for vector in vectors]
            return trees.inner_products(tangents, [piece.loss_hessian(t) for t in tangents])

        return self.mean(gram_of_part)

    def sample(self, key: Array) -> PyTree:
        """Return JᵀD^½ε for random signs ε, where D estimates the diagonal of H.

        The covariance is JᵀHJ for a loss that treats each output alone. For a softmax, D is
        diag(H) on average, and H ⪯ 2 diag(H), which is close enough to precondition with.
        """
        probe_key, sign_key = jax.random.split(key)
        axes = self.example_axes

        def respond(piece: ExpandedPart) -> Outputs:
            return piece.loss_hessian(random_signs(probe_key, piece.outputs, piece.part, axes=axes))

        def respond_on_shared(piece: ExpandedPart) -> dict[int, Array]:
            return {i: response for i, response in enumerate(respond(piece)) if axes[i] is None}

        # An output that all examples share has one entry of D, to which every part contributes.
        shared = self.sum(respond_on_shared) if self.split.is_divided and None in axes else {}

        def sample_of_part(piece: ExpandedPart) -> PyTree:
            responses = respond(piece)
            for index, response in shared.items():
                responses[index] = jnp.where(piece.part.is_first, response, 0)
            signs = random_signs(sign_key, piece.outputs, piece.part, axes=axes)
            return piece.pull(jax.tree.map(lambda d, s: jnp.sqrt(jnp.abs(d)) * s, responses, signs))

        return trees.scale(jax.lax.rsqrt(self.weight), self.sum(sample_of_part))

    def gradient_sample(self, key: Array) -> PyTree:
        """Return a vector whose covariance is the mean outer product of per-example gradients."""
        axes = self.example_axes

        def sample_of_part(piece: ExpandedPart) -> PyTree:
            signs = random_signs(key, piece.outputs, piece.part, axes=axes, per_example=True)
            return piece.pull(jax.tree.map(jnp.multiply, signs, piece.loss_gradient))

        return trees.scale(jax.lax.rsqrt(self.weight), self.sum(sample_of_part))

    def _run_model(self) -> None:
        problem, split = self.problem, self.split
        self._whole: _Loss | None = None
        if problem.joined_axes is not None:
            outputs = problem.joined_outputs(problem.params)
            self._whole = _expanded_loss(problem, *outputs, joining.whole_batch(split))
        self._held = self._linearize(split.whole()) if split.microbatch_size is None else None

    def _linearize(self, part: Part) -> ExpandedPart:
        problem = self.problem
        model = linearize(
            lambda params: problem.forward(params, part.batch), self.split.varying(problem.params)
        )
        if self._whole is None:
            loss = _expanded_loss(problem, model.value, model.aux, part)
        else:
            loss = self._block_of(self._whole, model.value, part)
        return ExpandedPart(
            part=part,
            outputs=model.value,
            push=model.push,
            pull=model.pull,
            total=loss.total,
            weight=loss.weight,
            loss_gradient=loss.gradient,
            loss_hessian=loss.hessian,
            rebuild=model.aux,
            pull_alone=model.pull_alone,
            jacobian=model.matrix,
        )

    def _block_of(self, whole: _Loss, outputs: Outputs, part: Part) -> _Loss:
        axes = self.problem.joined_axes or []

        def hessian(tangent: Outputs) -> Outputs:
            response = whole.hessian(joining.padded(tangent, axes, part, whole.outputs))
            return joining.rows_of(response, axes, part, outputs)

        total, weight = (jnp.where(part.is_first, x, 0) for x in (whole.total, whole.weight))
        gradient = joining.rows_of(whole.gradient, axes, part, outputs)
        return _Loss(outputs, gradient, hessian, total, weight)
