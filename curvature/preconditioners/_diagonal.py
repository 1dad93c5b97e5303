"""Diagonal preconditioners."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import trees
from curvature._core.trees import PyTree
from curvature._core.validation import check_fraction, checked_count
from curvature._operators.operator import Operator
from curvature.preconditioners._protocol import Inverse, on_vectors_of


def running_mean(mean: PyTree, value: PyTree, count: Array, decay: float) -> PyTree:
    """Average all values equally at first, which needs no bias correction, then exponentially."""
    weight = jnp.maximum(1 - decay, 1 / (count.astype(trees.scalar_dtype(mean)) + 1))
    return trees.add_scaled(mean, weight, trees.subtract(value, mean))


def divide(vector: Array, diagonal: Array) -> Array:
    """Divide by a diagonal. Without damping, an entry that has no curvature is left alone."""
    return vector / jnp.where(diagonal == 0, 1, diagonal)


class DiagonalState(NamedTuple):
    samples: Array
    diagonal: PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Diagonal:
    """M = diag(G) + λ, with diag(G) a running mean of the squares of `operator.sample`.

    An update costs one cotangent pass, and the state is one copy of the parameters. `decay` is the
    weight of the past in that mean. Coupling between parameters is ignored.
    """

    decay: float = 0.95

    def __post_init__(self) -> None:
        check_fraction("decay", self.decay)

    def init(self, params: PyTree) -> DiagonalState:
        return DiagonalState(jnp.zeros((), jnp.int32), trees.zeros_like(trees.to_real(params)))

    def update(self, state: DiagonalState, operator: Operator, key: Array) -> DiagonalState:
        squares = jax.tree.map(jnp.square, trees.to_real(operator.sample(key)))
        diagonal = running_mean(state.diagonal, squares, state.samples, self.decay)
        return DiagonalState(state.samples + 1, diagonal)

    def inverse(self, state: DiagonalState, operator: Operator) -> Inverse:
        return _diagonal_inverse(trees.add(state.diagonal, operator._working_shift()), operator)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SquaredGradients:
    """M = (mean squared per-example gradient + λ)^exponent, as in Martens (2010).

    The mean is estimated without bias from `num_samples` cotangent passes, each of which gives
    every example a random sign. That needs no per-example gradients, so it suits any model.
    """

    exponent: float = 0.75
    num_samples: int = 16

    def __post_init__(self) -> None:
        check_fraction("exponent", self.exponent)
        checked_count("num_samples", self.num_samples)

    def init(self, params: PyTree) -> PyTree:
        return trees.zeros_like(trees.to_real(params))

    def update(self, state: PyTree, operator: Operator, key: Array) -> PyTree:
        expansion = operator._expansion()

        def accumulate(mean: PyTree, sample_key: Array) -> tuple[PyTree, None]:
            squares = jax.tree.map(jnp.square, expansion.gradient_sample(sample_key))
            return trees.add_scaled(mean, 1 / self.num_samples, squares), None

        keys = jax.random.split(key, self.num_samples)
        return jax.lax.scan(accumulate, trees.zeros_like(state), keys)[0]

    def inverse(self, state: PyTree, operator: Operator) -> Inverse:
        shifted = trees.add(state, operator._working_shift())
        return _diagonal_inverse(jax.tree.map(lambda d: d**self.exponent, shifted), operator)


def _diagonal_inverse(diagonal: PyTree, operator: Operator) -> Inverse:
    return Inverse(on_vectors_of(operator, lambda vector: jax.tree.map(divide, vector, diagonal)))
