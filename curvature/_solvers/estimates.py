"""Trace, diagonal, log-determinant and spectral density, from random probes and matfree."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from matfree import decomp, stochtrace

from curvature._core import trees
from curvature._core.linearize import LinearMap
from curvature._core.trees import PyTree
from curvature._core.validation import checked_count
from curvature._operators.linear_operator import from_flat_real
from curvature._operators.operator import Operator, as_symmetric
from curvature._solvers import units
from curvature._solvers.derivatives import differentiable_log_determinant
from curvature._solvers.flat import FlatProduct, run_flat

# Up to this many entries, keeping the Lanczos basis orthogonal costs little time or memory.
# Beyond, quadrature does without: it then converges later, to the same value.
_MAX_ORTHOGONAL_ENTRIES = 2**22
# A derivative's solves need several times the steps of the quadrature, and end when they converge.
_ITERATIONS_PER_STEP = 16


class Estimate(NamedTuple):
    """A mean over random probes.

    Attributes:
        value: The mean.
        standard_error: Its standard deviation. Two times in three, the truth is this close.
    """

    value: PyTree
    standard_error: PyTree


class SpectralDensity(NamedTuple):
    """The distribution of the eigenvalues, as point masses with one row for each probe.

    The mean of f(λ) over the eigenvalues is about `(weights * f(nodes)).sum()`.

    Attributes:
        nodes: Where the masses lie.
        weights: The masses, which add up to one.
    """

    nodes: Array
    weights: Array

    def smoothed(self, points: ArrayLike, *, width: float | None = None) -> Array:
        """Return the density at `points`, with each mass blurred into a normal distribution.

        `width` is its standard deviation, by default 1% of the range of the nodes.
        """
        blur = self._width(width)
        distances = jnp.asarray(points, self.nodes.dtype)[..., None, None] - self.nodes
        return jnp.sum(self.weights * jax.scipy.stats.norm.pdf(distances, 0, blur), axis=(-2, -1))

    def plot(self, ax: Any = None, *, width: float | None = None, label: str | None = None) -> Any:
        """Draw `smoothed` on a logarithmic scale, and return the axes. It needs matplotlib."""
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError("plot needs matplotlib. Run: pip install matplotlib") from error
            ax = pyplot.subplots()[1]
        blur = self._width(width)
        low, high = self.nodes.min() - 4 * blur, self.nodes.max() + 4 * blur
        points = jnp.linspace(low, high, min(max(int(8 * (high - low) / blur), 200), 10_000))
        density = self.smoothed(points, width=width)
        # Between outliers the blur's tails would stretch the axis over hundreds of decades.
        ends = jnp.array([self.nodes.min(), self.nodes.max()])
        floor = self.smoothed(ends, width=width).min() / 1000
        ax.semilogy(points, jnp.where(density > floor, density, jnp.nan), label=label)
        ax.set(xlabel="eigenvalue", ylabel="density")
        return ax

    def _width(self, width: float | None) -> ArrayLike:
        if width is not None:
            if not width > 0:
                raise ValueError(f"width is {width!r}. Pass a positive number.")
            return width
        # The floor serves a multiple of the identity.
        spread = jnp.maximum(jnp.ptp(self.nodes), jnp.abs(self.nodes).max() / 1000)
        return jnp.where(spread == 0, 1, spread) / 100


def trace(
    operator: Operator | LinearMap, *, key: Array, num_samples: int = 64, like: PyTree = None
) -> Estimate:
    """Estimate the trace as the mean of zᵀAz over random signs z (Hutchinson, 1989).

    Each sample costs one product, and has the variance 2·Σ Aᵢⱼ² over the entries off the diagonal.
    A plain function v ↦ Av needs `like`, a pytree shaped as its vectors.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> A = jnp.eye(100) + 0.01  # its trace is 101
        >>> estimate = curvature.trace(lambda v: A @ v, key=jax.random.key(0), like=A[0])
        >>> print(round(float(estimate.value)), estimate.standard_error < 0.3)
        101 True
    """
    matrix = as_symmetric(operator, like)
    # Unlike matfree's inner product, a sum stays accurate over millions of float32 terms.
    terms = stochtrace.monte_carlo_diagonal()
    return _average(lambda product, z: terms(product, z).sum(), matrix, key, num_samples)


def diagonal(
    operator: Operator | LinearMap, *, key: Array, num_samples: int = 64, like: PyTree = None
) -> Estimate:
    """Estimate the diagonal as the mean of z ⊙ Az over random signs z, as a pytree.

    Each sample costs one product. Entry i has the variance Σ Aᵢⱼ² over the rest of its row, which
    in a network often exceeds Aᵢᵢ² many times. A complex leaf holds the entries of its real and
    imaginary parts as its own. A plain function v ↦ Av needs `like`.
    """
    matrix = as_symmetric(operator, like)
    flat = _average(stochtrace.monte_carlo_diagonal(), matrix, key, num_samples)
    return Estimate(*(from_flat_real(field, matrix.like) for field in flat))


def log_determinant(
    operator: Operator | LinearMap,
    *,
    key: Array,
    num_samples: int = 16,
    num_steps: int = 64,
    like: PyTree = None,
) -> Estimate:
    """Estimate log det A by stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).

    It costs `num_samples` × `num_steps` products. A matrix with no more rows than that, and at most
    2,048, is formed and factored instead, which is exact. Too few steps, fewer than about the root
    of the condition number, make the value too large. The standard error therefore includes an
    estimate of that bias, from how the last steps moved the value. If the diagonal is very uneven,
    A is also tried in units that even it out. A matrix that is not found to be positive definite,
    beyond rounding, gives NaN: add damping. A plain function v ↦ Av needs `like`.

    The value has derivatives of any order, in both modes. The first is an unbiased estimate of
    trace(A⁻¹·dA), at one solve by `inverse` for each sample; it is NaN if one of those fails.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> d = jnp.exp(jnp.array([1.0, 2.0, 3.0]))
        >>> estimate = curvature.log_determinant(lambda v: d * v, key=jax.random.key(0), like=d)
        >>> print(f"{estimate.value:.3f}")
        6.000
    """
    matrix = as_symmetric(operator, like)
    size, epsilon = matrix.shape[0], trees.epsilon(matrix.like)
    num_samples = checked_count("num_samples", num_samples, minimum=2)
    tridiagonalize = _tridiagonalizer(matrix, num_samples, num_steps)
    if size <= num_samples * num_steps and size**2 <= _MAX_ORTHOGONAL_ENTRIES:
        return run_flat(lambda product, _: _factored_log_determinant(product, matrix), matrix, key)

    def algorithm(product: FlatProduct, key: Array) -> Estimate:
        constant, ones = lax.stop_gradient(product), jnp.ones(size, trees.scalar_dtype(matrix.like))
        even, is_empty = units.estimated_scales(constant, ones)

        def keep_better(attempt: Array, best: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
            scales = jnp.where(attempt == 0, ones, even)
            value, error = _quadrature(
                tridiagonalize(units.rescaled(constant, scales), key), matrix
            )
            found = Estimate(value - 2 * jnp.log(scales).sum(), error)
            # Quadrature errs upwards, so the lower of the two upper bounds is the better.
            is_better = jnp.isnan(best[0].value) | (sum(found) < sum(best[0]))
            return trees.select(is_better, (found, scales), best)

        # New units scatter the cluster of eigenvalues that damping makes, so they seldom help
        # unless the diagonal spans half of the digits.
        is_uneven = even.min() < epsilon**0.25 * even.max()
        nothing = Estimate(jnp.nan * ones[0], jnp.nan * ones[0]), ones
        attempts = jnp.where(is_empty.any(), 0, jnp.where(is_uneven, 2, 1))
        (value, error), scales = lax.fori_loop(0, attempts, keep_better, nothing)
        probes = lax.map(lambda each: _signs(matrix, each), jax.random.split(key, num_samples))
        budget = _ITERATIONS_PER_STEP * num_steps
        value = differentiable_log_determinant(budget, product, value, probes, scales)
        return Estimate(value, error)

    return run_flat(algorithm, matrix, key)


def spectral_density(
    operator: Operator | LinearMap,
    *,
    key: Array,
    num_samples: int = 4,
    num_steps: int = 64,
    like: PyTree = None,
) -> SpectralDensity:
    """Estimate the distribution of the eigenvalues by stochastic Lanczos quadrature.

    It costs `num_samples` × `num_steps` products, and a few vectors of memory. More steps resolve
    finer detail; more samples make the masses less noisy. A node is not a converged eigenvalue:
    for those, use `eigenpairs`. A plain function v ↦ Av needs `like`. Differentiating it raises.
    """
    matrix = as_symmetric(operator, like)
    num_samples = checked_count("num_samples", num_samples)
    tridiagonalize = _tridiagonalizer(matrix, num_samples, num_steps)

    def algorithm(product: FlatProduct, key: Array) -> SpectralDensity:
        nodes, weights = jax.vmap(_gauss_rule)(_no_derivative(tridiagonalize(product, key)))
        return SpectralDensity(nodes, weights / num_samples)

    return run_flat(algorithm, matrix, key)


@jax.custom_jvp
def _no_derivative(runs: PyTree) -> PyTree:
    return runs


@_no_derivative.defjvp
def _refuse_derivative(primals: PyTree, tangents: PyTree) -> PyTree:
    raise TypeError(
        "spectral_density has no derivative, as its nodes merge and split. Differentiate trace, "
        "log_determinant or eigenpairs, or build the operator from jax.lax.stop_gradient(params)."
    )


def _signs(matrix: Operator, key: Array) -> Array:
    example = matrix._flat_example()
    return stochtrace.sampler_signs(jnp.zeros(example.shape, example.dtype), num=1)(key)[0]


def _average(
    integrand: Callable[[FlatProduct, Array], Array], matrix: Operator, key: Array, count: int
) -> Estimate:
    """Average one probe at a time, where matfree's estimators would hold all of them at once."""
    count = checked_count("num_samples", count, minimum=2)

    def algorithm(product: FlatProduct, key: Array) -> Estimate:
        # Welford's update, on the root of the sum of squares, which cannot leave float32's range.
        def add(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
            mean, spread = carry
            change = integrand(product, _signs(matrix, jax.random.fold_in(key, index))) - mean
            seen = (index + 1).astype(mean.dtype)
            return (mean + change / seen, _hypot(spread, change * jnp.sqrt(1 - 1 / seen))), None

        sample = jax.eval_shape(lambda z: integrand(lambda v: v, z), matrix._flat_example())
        zero = jnp.zeros(sample.shape, sample.dtype)
        (mean, spread), _ = lax.scan(add, (zero, zero), jnp.arange(count, dtype=jnp.int32))
        return Estimate(mean, spread / math.sqrt(count * (count - 1)))

    return run_flat(algorithm, matrix, key)


def _hypot(x: Array, y: Array) -> Array:
    """The derivative of `jnp.hypot` can leave float32's range, and can be NaN at zero."""
    length = lax.stop_gradient(jnp.hypot(x, y))
    unit = jnp.where(length == 0, 1, length)
    return length * jnp.sqrt(jnp.where(length == 0, 1, (x / unit) ** 2 + (y / unit) ** 2))


class _Tridiagonal(NamedTuple):
    diagonal: Array
    beside: Array


def _tridiagonalizer(
    matrix: Operator, num_samples: int, num_steps: int
) -> Callable[[FlatProduct, Array], _Tridiagonal]:
    """Return a function that runs Lanczos from each probe, and stacks the results."""
    steps = min(checked_count("num_steps", num_steps, minimum=2), matrix.shape[0])

    def lanczos(product: FlatProduct, start: Array) -> _Tridiagonal:
        # matfree traces the product to reorthogonalize, which a Dataset does not allow.
        if matrix._is_streamed or steps * matrix.shape[0] > _MAX_ORTHOGONAL_ENTRIES:
            short = decomp.tridiag_sym(steps, materialize=False, reortho="none", custom_vjp=False)
            return _Tridiagonal(*short(product, start).J_small)
        # tridiag_sym would average this with its transpose, and make a breakdown read as NaN.
        small = decomp.hessenberg(steps, reortho="full", custom_vjp=False)(product, start).J_small
        return _Tridiagonal(jnp.diag(small), jnp.diag(small, -1))

    def tridiagonalize(product: FlatProduct, key: Array) -> _Tridiagonal:
        # matfree squares the entries of a product, which could leave the range of float32.
        unit = trees.magnitude(product(_signs(matrix, key)))

        # matfree takes no precision but from the context, which must not reach the model.
        @jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"])
        def multiply(vector: Array) -> Array:
            return product(vector) / unit

        def from_probe(key: Array) -> _Tridiagonal:
            with jax.default_matmul_precision("highest"):
                result = lanczos(multiply, _signs(matrix, key))
            return trees.scale(unit, _up_to_breakdown(result, trees.epsilon(matrix.like)))

        return lax.map(from_probe, jax.random.split(key, num_samples))

    return tridiagonalize


def _positive(values: Array, matrix: Operator) -> Array:
    """Put NaN for the eigenvalues that are not positive beyond rounding."""
    return jnp.where(values > 4 * trees.epsilon(matrix.like) * values.max(), values, jnp.nan)


def _factored_log_determinant(product: FlatProduct, matrix: Operator) -> Estimate:
    """Return the exact value, whose only error is rounding."""
    dense = lax.map(product, jnp.eye(matrix.shape[0], dtype=trees.scalar_dtype(matrix.like)))
    scales = lax.rsqrt(lax.stop_gradient(jnp.diag(dense)))
    dense = scales[:, None] * dense * scales[None, :]
    logs = 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(dense)) / scales)
    values = _positive(jnp.linalg.eigvalsh(lax.stop_gradient(dense)), matrix)
    sizes = jnp.abs(lax.stop_gradient(logs)).sum() + jnp.linalg.norm(values.max() / values)
    # A factor, unlike a choice, passes NaN on to the derivative.
    value = logs.sum() * jnp.where(jnp.isnan(sizes), sizes, 1)
    return Estimate(value, trees.own_epsilon(matrix.like) * sizes)


def _quadrature(runs: _Tridiagonal, matrix: Operator) -> Estimate:
    """Return the log-determinant from Lanczos runs, with its noise and its bias as one error."""

    def after(steps: int) -> Array:
        first = _Tridiagonal(runs.diagonal[:, :steps], runs.beside[:, : steps - 1])
        nodes, weights = jax.vmap(_gauss_rule)(first)
        logs = jnp.log(jax.vmap(lambda row: _positive(row, matrix))(nodes))
        return matrix.shape[0] * jnp.sum(weights * logs, axis=1)

    count, steps = runs.diagonal.shape
    early, late, samples = (after(max(int(steps * 0.75**power), 1)) for power in (2, 1, 0))
    before, change = jnp.mean(early - late), jnp.mean(late - samples)
    # The changes to come are summed as a geometric series. That is taken to fall no faster than
    # 1 / steps, and to end within the range of eigenvalues that rounding can tell apart.
    most = -math.log(trees.epsilon(matrix.like))
    to_come = jnp.clip(jnp.where(before > change, change / (before - change), most), 3, most)
    noise = jnp.std(samples, ddof=1) / math.sqrt(count)
    return Estimate(samples.mean(), jnp.hypot(noise, change * to_come))


def _up_to_breakdown(matrix: _Tridiagonal, epsilon: float) -> _Tridiagonal:
    """Cut off the steps after a probe has run out of distinct eigenvalues, which divide by zero."""
    diagonal, beside = matrix
    entries = jnp.abs(diagonal[:-1]) + jnp.abs(jnp.pad(beside, (1, 0))[:-1])
    is_cut = jnp.cumsum(beside <= 16 * epsilon * lax.cummax(entries)) > 0
    # What is cut off gets no weight, at a node that lies within the spectrum.
    rest = jnp.where(is_cut, diagonal[0], diagonal[1:])
    return _Tridiagonal(jnp.concatenate([diagonal[:1], rest]), jnp.where(is_cut, 0, beside))


def _gauss_rule(matrix: _Tridiagonal) -> tuple[Array, Array]:
    """Return the nodes and weights of Gauss quadrature (Golub and Welsch, 1969)."""
    dense = jnp.diag(matrix.diagonal) + jnp.diag(matrix.beside, 1) + jnp.diag(matrix.beside, -1)
    nodes, vectors = jnp.linalg.eigh(dense)
    return nodes, vectors[0] ** 2
