"""The matrices that can serve as the optimizer's curvature."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from jax import Array

import curvature
from curvature.extend import HessianOperator, Problem, PyTree, anchored
from curvature.likelihoods import Likelihood

Function = Callable[..., Any]


class Curvature(Protocol):
    """Builds each step's undamped operator."""

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        """Return the operator. `options` are those of `curvature.gauss_newton` but `damping`."""


@dataclasses.dataclass(frozen=True)
class GaussNewton:
    """JᵀHJ, which shares its forward pass with the gradient.

    A product costs a tangent and a cotangent pass. The matrix is positive semidefinite if the loss
    is convex in the outputs.
    """

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        return curvature.gauss_newton(forward_fn, loss_fn, params, **options)


@dataclasses.dataclass(frozen=True)
class Hessian:
    """The full Hessian, which gives Newton-CG. Preconditioners use its Gauss-Newton part.

    A product costs about two gradients. The matrix may be indefinite, and CG then stops early.
    """

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        loss = anchored(loss_fn, options.get("context"))
        return HessianOperator(Problem(forward_fn, loss, params, **options))


@dataclasses.dataclass(frozen=True)
class Fisher:
    """The exact Fisher matrix of a likelihood, which gives natural gradient.

    `curvature.fisher` has its formula, scaling and cost. It must be scaled as the loss is.
    """

    likelihood: Likelihood

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        return curvature.fisher(forward_fn, self.likelihood, params, **options)


@dataclasses.dataclass(frozen=True)
class SampledFisher:
    """The Fisher matrix of `num_samples` targets for each example, drawn anew at each step.

    `curvature.sampled_fisher` has its formula, cost and limits.
    """

    likelihood: Likelihood
    _: dataclasses.KW_ONLY
    num_samples: int = 1

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        return curvature.sampled_fisher(
            forward_fn, self.likelihood, params, key=key, num_samples=self.num_samples, **options
        )


@dataclasses.dataclass(frozen=True)
class EmpiricalFisher:
    """The mean outer product of per-example gradients, which vanishes as the fit becomes exact.

    `curvature.empirical_fisher` has its formula, cost and limits.
    """

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        return curvature.empirical_fisher(forward_fn, loss_fn, params, **options)
