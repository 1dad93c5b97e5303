"""A Kronecker-factored preconditioner that needs nothing but the shapes of the parameters."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.trees import PyTree
from curvature._core.validation import MEMORY_BUDGET, check_fraction, check_memory, checked_count
from curvature._operators.operator import Operator
from curvature._structured.kronecker import PerAxis, axis_covariance, other_axes, rotate
from curvature.preconditioners._diagonal import divide, running_mean
from curvature.preconditioners._protocol import Inverse, on_vectors_of

# The curvature changes fastest at the start, so each of the first steps takes a sample.
_EAGER_SAMPLES = 32
# A basis of up to this size turns after every few samples. An eigendecomposition costs the cube of
# the size, so a larger basis turns less often.
_SMALL_BASIS = 256
_SAMPLES_PER_TURN = 3
# Whitening stops at this fraction of the mean variance, below which it would amplify noise.
_WHITENING_FLOOR = 0.01
# The first turns are large, and would smear the old variances over all directions. They take the
# factor's eigenvalues instead, with a little of the old variances where those are still zero.
_FIRST_SAMPLES = 16
_FIRST_CARRIED = 0.01


class LeafState(NamedTuple):
    """Running means for one leaf. Factors and variances are expressed in the bases."""

    bases: PerAxis
    factors: PerAxis
    variances: tuple[Array, ...]
    mean_variance: Array


class KroneckerState(NamedTuple):
    samples: Array
    leaves: list[LeafState]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kronecker:
    """For each leaf, M = Q(D + λ)Qᵀ, where Q and D are Kronecker products over the leaf's axes.

    It learns from `operator.sample`, whose covariance approximates the curvature, so it works for
    any model and loss. Each axis keeps the covariance of the samples along it, whose eigenvectors
    are its part of Q, and the variances in that basis, which are its part of D.

    A sample costs a cotangent pass. Applying M⁻¹ to an a × b matrix costs 2ab(a + b) multiply-adds,
    and its state is 2(a² + b²) numbers. Coupling between leaves is ignored.

    Attributes:
        max_factor_size: Longer axes, like vectors, are only scaled and never rotated.
        sample_every: The optimizer's steps for each sample, after the first 32.
        decay: The weight of the past in the variances, at each sample. Factors follow it too.
        iterations: The CG budget. On mini-batches more than one has not paid for its cost.
        memory_budget: A leaf whose factors and bases need more bytes than this is refused.
    """

    max_factor_size: int = 1024
    sample_every: int = 8
    decay: float = 0.8
    iterations: int = 1
    memory_budget: int = MEMORY_BUDGET

    def __post_init__(self) -> None:
        for name in ("max_factor_size", "sample_every", "iterations"):
            checked_count(name, getattr(self, name))
        check_fraction("decay", self.decay)

    def init(self, params: PyTree) -> KroneckerState:
        leaves = jax.tree.leaves(trees.to_real(params))
        return KroneckerState(jnp.zeros((), jnp.int32), [self._init_leaf(x) for x in leaves])

    def is_due(self, state: KroneckerState, count: Array) -> Array:
        """Return whether the optimizer's step number `count` takes a sample."""
        return (state.samples < _EAGER_SAMPLES) | (count % self.sample_every == 0)

    def update(self, state: KroneckerState, operator: Operator, key: Array) -> KroneckerState:
        samples = jax.tree.leaves(trees.to_real(operator.sample(key)))
        learned = [
            self._learn(leaf, sample, state.samples)
            for leaf, sample in zip(state.leaves, samples, strict=True)
        ]

        def accept() -> KroneckerState:
            leaves = [_turn_bases(leaf, state.samples) for leaf in learned]
            return KroneckerState(state.samples + 1, leaves)

        # NaN or ∞ in a factor would show on its diagonal.
        traces = [(leaf.mean_variance, jax.tree.map(jnp.trace, leaf.factors)) for leaf in learned]
        return lax.cond(jnp.isfinite(trees.flatten(traces).sum()), accept, lambda: state)

    def inverse(self, state: KroneckerState, operator: Operator) -> Inverse:
        shifts = jax.tree.leaves(operator._working_shift())

        def solve(vector: Array, leaf: LeafState, shift: Array) -> Array:
            profiles = [divide(variances, leaf.mean_variance) for variances in leaf.variances]
            outer = sharding.automatic(_outer, profiles, like=vector) if profiles else 1
            diagonal = leaf.mean_variance * outer + shift
            return rotate(divide(rotate(vector, leaf.bases), diagonal), leaf.bases, back=True)

        def apply(residual: PyTree) -> PyTree:
            vectors, structure = jax.tree.flatten(residual)
            return jax.tree.unflatten(structure, map(solve, vectors, state.leaves, shifts))

        return Inverse(on_vectors_of(operator, apply), iterations=self.iterations)

    def mean_curvature(self, state: KroneckerState, operator: Operator) -> Array:
        """Return trace(D) over the number of parameters, from the state alone."""
        sizes = [math.prod(map(len, leaf.variances)) for leaf in state.leaves]
        traces = [size * leaf.mean_variance for size, leaf in zip(sizes, state.leaves, strict=True)]
        return trees.flatten(traces).sum() / float(sum(sizes))

    def _init_leaf(self, leaf: Array) -> LeafState:
        def is_factored(length: int) -> bool:
            return 1 < length <= self.max_factor_size and length < leaf.size

        entries = sum(2 * n**2 for n in leaf.shape if is_factored(n))
        subject = f"Kronecker on a leaf of shape {leaf.shape}"
        check_memory(subject, entries, leaf, self.memory_budget, "Lower max_factor_size")
        bases = tuple(jnp.eye(n, dtype=leaf.dtype) if is_factored(n) else None for n in leaf.shape)
        variances = tuple(_axis_mean(jnp.zeros_like(leaf), axis) for axis in range(leaf.ndim))
        return LeafState(bases, trees.zeros_like(bases), variances, jnp.zeros((), leaf.dtype))

    def _learn(self, leaf: LeafState, sample: Array, count: Array) -> LeafState:
        rotated = rotate(sample, leaf.bases)
        squares = rotated**2
        mean = squares.sum() / max(sample.size, 1)
        variances = [_axis_mean(squares, axis) for axis in range(sample.ndim)]
        if sample.ndim > 1 or sample.size > self.max_factor_size:
            longest = sample.shape.index(max(sample.shape))
            variances[longest] += mean * _allowance_for_sparsity(sample, longest)
        # Unwhitened, a few strong columns would dominate the covariance of the rows. Whitened,
        # every column counts as a sample of its own, as in maximum-likelihood estimation.
        whiteners = list(map(_whitener, leaf.variances))

        def next_factor(axis: int, factor: Array) -> Array:
            others = [None if other == axis else w for other, w in enumerate(whiteners)]
            covariance = axis_covariance(rotated * _outer(others), axis)
            # A factor remembers at least one period, and twice as many columns as it has rows.
            memory = max(_turning_period(len(factor)), 2 * factor.size / sample.size)
            return running_mean(factor, covariance, count, max(1 - 1 / memory, self.decay**2))

        factors = tuple(
            None if factor is None else next_factor(axis, factor)
            for axis, factor in enumerate(leaf.factors)
        )
        means = running_mean(
            (leaf.variances, leaf.mean_variance), (tuple(variances), mean), count, self.decay
        )
        return LeafState(leaf.bases, factors, *means)


def _axis_mean(array: Array, axis: int) -> Array:
    others = other_axes(array, axis)
    mean = array.sum(others) / max(math.prod(array.shape[other] for other in others), 1)
    # The variances of a vector are as large as the vector, and stay sharded as it is.
    return sharding.replicated(mean) if others else mean


def _outer(vectors: list[Array] | list[Array | None]) -> Array | int:
    """Multiply vectors, each along its own axis. None stands for ones."""
    return math.prod(
        jnp.expand_dims(vector, [other for other in range(len(vectors)) if other != axis])
        for axis, vector in enumerate(vectors)
        if vector is not None
    )


def _allowance_for_sparsity(sample: Array, axis: int) -> Array:
    """Return a variance, relative to the mean, that every row gets if a batch touches only some.

    The row of an embedding that the samples missed would otherwise take a step of gradient / λ.
    The allowance nears the variance of a touched row as those become rare, and is negligible where
    most rows are touched.
    """
    touched = jnp.any(sample != 0, other_axes(sample, axis)).sum().astype(sample.dtype)
    fraction = jnp.maximum(touched, 1) / max(sample.shape[axis], 1)
    return (1 - fraction) ** 4 / fraction


def _whitener(variances: Array) -> Array:
    """Return weights that even out the variances and keep their sum."""
    relative = jnp.where(variances.mean() > 0, variances / variances.mean(), 1)
    weights = 1 / (relative + _WHITENING_FLOOR)
    return jnp.sqrt(weights / (weights * relative).mean())


def _turning_period(size: int) -> int:
    return math.ceil(_SAMPLES_PER_TURN * max(1, size / _SMALL_BASIS) ** 2)


def _turn_bases(leaf: LeafState, count: Array) -> LeafState:
    """Turn each basis that is due to its factor's eigenvectors."""
    bases, factors, variances = list(leaf.bases), list(leaf.factors), list(leaf.variances)
    for axis, basis in enumerate(leaf.bases):
        if basis is not None:
            carried = jnp.where(count < _FIRST_SAMPLES, _FIRST_CARRIED, 1).astype(basis.dtype)
            period = _turning_period(len(basis))
            is_due = jnp.where(count < period, count & (count - 1) == 0, count % period == 0)
            bases[axis], factors[axis], variances[axis] = lax.cond(
                is_due,
                _turn,
                lambda *same: same[:3],
                basis,
                factors[axis],
                variances[axis],
                carried,
            )
    return LeafState(tuple(bases), tuple(factors), tuple(variances), leaf.mean_variance)


@jax.jit
def _turn(
    basis: Array, factor: Array, variances: Array, carried: Array
) -> tuple[Array, Array, Array]:
    # Within a repeated eigenvalue, such as the zeros of the first steps, rounding would choose the
    # basis, and the step would depend on how the batch was split. A faint ramp chooses instead.
    ramp = 1e-4 * jnp.linspace(1, 2, len(factor), dtype=factor.dtype)
    unit = jnp.trace(factor) / len(factor)
    values, turn = jnp.linalg.eigh(divide(factor, unit) + jnp.diag(ramp))
    values = unit * jnp.maximum(values - trees.contract(ramp, turn**2), 0)
    turned, old = trees.contract(basis, turn), trees.contract(variances, turn**2)
    fitted = divide(values, values.sum()) * variances.sum()
    return turned, jnp.diag(values), fitted + carried * (old - fitted)
