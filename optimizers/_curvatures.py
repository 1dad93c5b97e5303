"""The matrices that can serve as the optimizer's curvature."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

import curvature
from curvature.extend import (
    GaussNewtonOperator,
    HessianOperator,
    Problem,
    PyTree,
    anchored,
    expansion_of,
)
from curvature.likelihoods import DiagonalGaussian, Likelihood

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

    `curvature.fisher` has its formula and cost. Here it is multiplied by the size of the loss's
    Hessian in the outputs over that of the likelihood's, so the steps are the same whether the loss
    is summed or averaged, over examples or positions. A loss with no curvature leaves it as it is.
    """

    likelihood: Likelihood

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        exact = curvature.fisher(forward_fn, self.likelihood, params, **options)
        return _scaled(exact, exact, self.likelihood, forward_fn, loss_fn, key, options)


@dataclasses.dataclass(frozen=True)
class SampledFisher:
    """The Fisher matrix of `num_samples` targets for each example, drawn anew at each step.

    `curvature.sampled_fisher` has its formula, cost and limits. It is scaled as `Fisher` is.
    """

    likelihood: Likelihood
    _: dataclasses.KW_ONLY
    num_samples: int = 1

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        sampled = curvature.sampled_fisher(
            forward_fn, self.likelihood, params, key=key, num_samples=self.num_samples, **options
        )
        exact = curvature.fisher(forward_fn, self.likelihood, params, **options)
        return _scaled(sampled, exact, self.likelihood, forward_fn, loss_fn, key, options)


@dataclasses.dataclass(frozen=True)
class EmpiricalFisher:
    """The mean outer product of per-example gradients, which vanishes as the fit becomes exact.

    `curvature.empirical_fisher` has its formula, cost and limits.
    """

    def operator(
        self, forward_fn: Function, loss_fn: Function, params: PyTree, key: Array, **options: Any
    ) -> curvature.Operator:
        return curvature.empirical_fisher(forward_fn, loss_fn, params, **options)


def _scaled(
    operator: curvature.Operator,
    fisher: curvature.Operator,
    likelihood: Likelihood,
    forward_fn: Function,
    loss_fn: Function,
    key: Array,
    options: dict[str, Any],
) -> curvature.Operator:
    """Multiply by c, if the loss is about c times the mean negative log-likelihood."""
    # The curvature in a log_std depends on the targets, and that in a mean does not.
    outputs = slice(1 if isinstance(likelihood, DiagonalGaussian) else None)
    try:
        loss = expansion_of(curvature.gauss_newton(forward_fn, loss_fn, fisher.like, **options))
    except Exception:
        # A Fisher matrix needs no targets, so a curvature_batch may lack what the loss reads.
        return operator
    ratio = loss.size_of_hessian(key, outputs) / expansion_of(fisher).size_of_hessian(key, outputs)
    # `ratio * operator` would be a sum of one term, for which fewer solvers are chosen.
    assert isinstance(operator, GaussNewtonOperator)
    return operator._scaled(jnp.where(jnp.isfinite(ratio) & (ratio > 0), ratio, 1))
