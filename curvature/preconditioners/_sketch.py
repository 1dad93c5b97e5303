"""An inverse from sums of J's rows, for residuals whose Jacobian is too large to hold."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
import numpy as np
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.expansion import ExpandedPart, Expansion, OfPart
from curvature._core.linearize import LinearMap
from curvature._core.probes import random_signs
from curvature._core.problem import Outputs
from curvature._core.trees import PyTree
from curvature._core.validation import checked_count
from curvature._linear.budget import memory_budget
from curvature._operators.operator import Operator
from curvature._operators.output_space import OutputVectors
from curvature.preconditioners import _jacobian as jacobians
from curvature.preconditioners._exact import BENDING_VECTORS, above_rounding, uniform_shift
from curvature.preconditioners._factoring import (
    cholesky_with_least_jitter,
    signs,
    symmetric_product,
    with_unit_diagonal,
)
from curvature.preconditioners._from_outputs import SketchedInverse
from curvature.preconditioners._protocol import Inverse, Stateless, on_vectors_of

# The rows limit the accuracy, so more parameters must not leave fewer than this.
USUAL_ROWS = 1024
# The kernel's entries are long sums, whose rounding a smaller jitter would not cover.
_JITTER_UNITS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sketch(Stateless):
    """M = BᵀB + λ, where each of the k rows of B sums a random bucket of the rows of H^½J.

    Within its bucket a row is weighted by its residual, so the gradient lies in the span of B, and
    the first CG iterate is the Gauss-Newton step for the k norms of the buckets' residuals. Leaves
    of the outputs get buckets of their own, in proportion to the root of their size. H is replaced
    by its diagonal. With a row for each output, and a loss that treats each alone, M is exact.

    For p parameters it takes a gradient's arithmetic and about k²p operations, however large the
    batch is. If the examples do not pass through the model independently, it takes k gradients. Of
    a sum of operators, the first term with a model is sketched.

    Attributes:
        rows: About k. None takes as many as fit the budget, up to 2p, and at least 1,024 unless
            their k × k matrices would fill half of it.
        memory_budget: Bytes for B and those matrices, by default as in `Automatic`. A larger B is
            never held: its blocks are formed several times, and each use of the inverse costs a
            product.
    """

    rows: int | None = None
    memory_budget: int | None = None

    def __post_init__(self) -> None:
        if self.rows is not None:
            checked_count("rows", self.rows)
        if self.memory_budget is not None:
            checked_count("memory_budget", self.memory_budget)

    def inverse(self, state: None, operator: Operator) -> Inverse:
        expansion = operator._expansion()
        params = expansion.problem.params
        factor = jnp.abs(next(factor for factor, term in operator._summands() if term._has_model))
        shift, scales = uniform_shift(operator)
        sketch = _Sketched(
            expansion,
            trees.scale(factor**0.5, scales),
            *rows_and_blocks(self, len(scales), scales.dtype.itemsize),
        )
        raised = above_rounding(shift, sketch.kernel, params)
        # A solve from the outputs subtracts nothing, so its λ may be far smaller.
        from_outputs, pivots = sketch.solver(shift)

        def woodbury(shift: Array) -> LinearMap:
            from_rows, _ = sketch.solver(shift)

            def solve(residual: PyTree) -> PyTree:
                scaled = scales * trees.flatten(residual) / shift
                inside = sketch.pull(from_rows(sketch.push(scaled)))
                return trees.unflatten(scales * (scaled - inside), residual)

            return solve

        solve = woodbury(raised)

        def solve_sketched(sums: Array) -> tuple[PyTree, Array]:
            """The solution is unsound, and zeroed, if residuals that no step can fit drown it."""
            weights = from_outputs(sums)
            solution = sketch.pull(weights)
            terms = jnp.sqrt(jnp.trace(sketch.kernel)) * trees.norm(weights)
            is_sound = trees.norm(solution) > trees.epsilon(params) ** 0.75 * terms
            solution = trees.scale(factor**-0.5, scales * jnp.where(is_sound, solution, 0))
            return trees.unflatten(solution, params), is_sound

        def solve_gradient(gradient: PyTree) -> PyTree:
            direct, is_sound = solve_sketched(sketch.stand_in(lambda piece: piece.loss_gradient))
            rest = trees.subtract(gradient, expansion.value_and_gradient()[1])
            return trees.add(direct, solve(trees.select(is_sound, rest, gradient)))

        return SketchedInverse(
            on_vectors_of(operator, solve),
            # Outside the sketch M⁻¹ is 1 / λ, so further iterations would gain little.
            iterations=1,
            solve_gradient=solve_gradient,
            # A pivot is the curvature of a row that the rows before it miss. So above the middle
            # one, the sketch misses little.
            solve_cautiously=woodbury(jnp.maximum(raised, jnp.median(pivots))),
            solve_miss=lambda change, step: solve_sketched(sketch.miss(change, step))[0],
        )


def rows_and_blocks(sketch: Sketch, size: int, itemsize: int) -> tuple[int, int]:
    room = memory_budget(sketch.memory_budget) // itemsize
    # The largest k with 2k² + 2kp numbers in the room that the line search leaves.
    spare = max(room - BENDING_VECTORS * size, 0)
    fitting = (math.isqrt(size**2 + 2 * spare) - size) // 2
    rows = sketch.rows or max(min(fitting, 2 * size), min(USUAL_ROWS, math.isqrt(room // 4)), 1)
    if rows <= fitting:
        return rows, 1
    # Two blocks are multiplied, and forming one copies it.
    block_rows = max((spare - 2 * rows**2) // (3 * size), 1)
    return rows, -(-rows // block_rows)


class _Sketched:
    """B = SH^½J with its columns scaled, and the kernel BBᵀ. Its vectors are flat."""

    def __init__(self, expansion: Expansion, scales: Array, rows: int, blocks: int) -> None:
        self._expansion, self._scales = expansion, scales
        self._space = OutputVectors(expansion)
        self._outputs = jax.tree.leaves(trees.to_real(self._space.like))
        self._members = _deal(self._outputs, rows, blocks)
        self._buckets, self._shape = _number(self._outputs, self._members)
        self._weights, self._dual_weights = self._weigh()
        self._matrix: Array | None = None
        self._probe = signs(len(scales)).astype(trees.scalar_dtype(expansion.problem.params))
        self._probed = self.push(self._probe).reshape(self._shape)
        if blocks == 1:
            self._matrix = self._block(0)
            self.kernel = symmetric_product(self._matrix, self._matrix)
        else:
            self.kernel = self._kernel_by_blocks()

    def push(self, vector: Array) -> Array:
        if self._matrix is not None:
            return trees.contract(self._matrix, vector)
        problem = self._expansion.problem
        tangent = problem.split.varying(trees.unflatten(self._scales * vector, problem.params))
        return self._sum(self._weights * self._join(lambda piece: piece.push(tangent)))

    def pull(self, vector: Array) -> Array:
        if self._matrix is not None:
            return trees.contract(vector, self._matrix)
        spread = trees.unflatten(self._weights * vector[self._buckets], self._outputs)
        total = self._expansion.sum(lambda piece: piece.pull(self._space.rows(spread, piece)))
        return self._scales * trees.flatten(total)

    def solver(self, shift: Array) -> tuple[LinearMap, Array]:
        """Return y ↦ (BBᵀ + shift)⁻¹y, and the pivots of that matrix."""
        scales, matrix = with_unit_diagonal(
            self.kernel + jnp.diag(jnp.full_like(self.kernel[0], shift))
        )
        epsilon = trees.epsilon(self._expansion.problem.params)
        factor, _ = cholesky_with_least_jitter(matrix, _JITTER_UNITS * epsilon)
        pivots = (jnp.diag(factor) / scales) ** 2
        return lambda y: scales * linalg.cho_solve((factor, True), scales * y), pivots

    def stand_in(self, cotangents: OfPart) -> Array:
        """Return SH^-½u, whose `pull` stands for the mean of Jᵀu."""
        return self._sum(self._dual_weights * self._join(cotangents))

    def miss(self, change: OfPart, step: PyTree) -> Array:
        """Return SH^½(change − J·step). Reading B is faster than a tangent pass."""
        linear = self.push(trees.flatten(step) / self._scales)
        return self._sum(self._weights * self._join(change)) - linear

    def _weigh(self) -> tuple[Array, Array]:
        """Return each output's entry of SH^½ and of SH^-½, where the rows of S have unit length."""
        expansion = self._expansion

        def signs_of(piece: ExpandedPart) -> Outputs:
            key = jax.random.key(0, impl="threefry2x32")
            return random_signs(key, piece.outputs, piece.part, axes=expansion.example_axes)

        def of_bucket(entries: Array) -> Array:
            return self._sum(entries**2)[self._buckets]

        def diagonal(piece: ExpandedPart) -> Outputs:
            # A softmax gives equal signs a response of mere rounding, so their sizes differ too.
            probe = [x * _ramp(x) for x in signs_of(piece)]
            return list(map(jnp.divide, piece.loss_hessian(probe), probe))

        roots = jnp.sqrt(jnp.abs(self._join(diagonal)))
        reciprocals = jnp.where(roots == 0, 0, 1 / roots)
        residuals = reciprocals * self._join(lambda piece: piece.loss_gradient)
        residuals /= trees.magnitude(residuals)
        # A Fisher matrix has no residuals.
        entries = jnp.where(of_bucket(residuals) == 0, self._join(signs_of), residuals)
        entries *= lax.rsqrt(of_bucket(entries)) * lax.rsqrt(expansion.weight).astype(roots.dtype)
        return entries * roots, entries * reciprocals

    def _kernel_by_blocks(self) -> Array:
        blocks, rows = self._shape

        # Each row of blocks starts on the diagonal, so that the model is compiled only once.
        def visit(carry: tuple[Array, Array], pair: Array) -> tuple[tuple[Array, Array], None]:
            (kernel, left), (i, j) = carry, pair
            right = self._block(j)
            left = jnp.where(i == j, right, left)
            product = trees.contract(left, right, (1, 1))
            return (kernel.at[i, :, j].set(product).at[j, :, i].set(product.T), left), None

        pairs = jnp.array([(i, j) for i in range(blocks) for j in range(i, -1, -1)], jnp.int32)
        dtype = self._scales.dtype
        start = jnp.zeros(2 * self._shape, dtype), jnp.zeros((rows, len(self._scales)), dtype)
        return lax.scan(visit, start, pairs)[0][0].reshape(blocks * rows, -1)

    def _block(self, index: Array | int) -> Array:
        split, params = self._expansion.split, self._expansion.problem.params

        def by_linearization() -> Array:
            units = jnp.eye(math.prod(self._shape), dtype=self._scales.dtype)
            return lax.map(self.pull, units.reshape(*self._shape, -1)[index])

        if not jacobians.has_rows_by_example(self._expansion):
            return by_linearization()
        try:
            rows = [self._rows_by_bucket(leaf, index) for leaf in range(len(self._outputs))]
            block = split.sum_over_devices(jnp.concatenate(rows)) * self._scales[None, :]
        except Exception:
            # The model is the user's, and may refuse a batch of one in any way.
            return by_linearization()
        # Batch norm and dropout give one example other derivatives alone than in its batch.
        expected = self._probed[index]
        tolerance = trees.epsilon(params) ** 0.5 * trees.norm(expected)
        is_wrong = ~(trees.norm(trees.contract(block, self._probe) - expected) <= tolerance)
        # A flat array has one layout, so the slow branch cannot make the usual one transpose.
        flat = lax.cond(is_wrong, lambda: by_linearization().ravel(), block.ravel)
        return flat.reshape(block.shape)

    def _rows_by_bucket(self, leaf: int, block: Array | int) -> Array:
        """Return this device's share of one output's rows, from the examples of each bucket."""
        problem, output = self._expansion.problem, self._outputs[leaf]
        split, whole = problem.split, problem.split.whole()
        length, width = len(output) // split.devices, math.prod(output.shape[1:])
        group, pull_on = jacobians.model_on_examples(problem, split.batch, leaf, length)
        group = sharding.replicated(group)
        weights = trees.unflatten(self._weights, self._outputs)[leaf].ravel()

        def row(entries: Array) -> Array:
            examples = entries // width - whole.start // whole.size * length
            is_here = (examples >= 0) & (examples < length)
            examples = jnp.where(is_here, examples, 0)
            columns = jax.nn.one_hot(entries % width, width, dtype=weights.dtype)
            cotangent = jnp.where(is_here, weights[entries], 0)[:, None] * columns
            return pull_on({i: x[examples] for i, x in group.items()})(cotangent)

        members = jnp.asarray(self._members[leaf])[block]
        most = (split.microbatch_size or members.size) // members.shape[1]
        return jacobians.in_rounds(row, members, trees.size(problem.params), most)

    def _join(self, fn: OfPart) -> Array:
        return trees.flatten(trees.to_real(self._space.join(fn))).astype(self._scales.dtype)

    def _sum(self, entries: Array) -> Array:
        return jax.ops.segment_sum(entries, self._buckets, math.prod(self._shape))


def _ramp(output: Array) -> Array:
    """Return numbers from 1 to 2 that differ within an example."""
    shape = (1, *output.shape[1:])[: output.ndim]
    return jnp.linspace(1, 2, math.prod(shape), dtype=output.dtype).reshape(shape)


def _deal(outputs: Outputs, rows: int, blocks: int) -> list[np.ndarray]:
    """Return each output's buckets as indices of its entries, shaped [block, bucket, member].

    Indices past its last entry are padding.
    """
    rng, members = np.random.default_rng(0), {}
    waiting = sorted(range(len(outputs)), key=lambda index: outputs[index].size)
    while waiting:
        # In proportion to its size, a boundary would get too few rows beside a large interior.
        roots = [math.sqrt(outputs[index].size) for index in waiting]
        output = outputs[index := waiting.pop(0)]
        share = min(output.size, round(rows * roots[0] / max(sum(roots), 1)))
        count = blocks * max(-(-share // blocks), 1)
        rows -= share
        # A bucket keeps to one of an example's outputs, or the largest would hide the others.
        column = np.arange(output.size) % math.prod(output.shape[1:])
        order = np.argsort(column + rng.random(output.size))
        table = np.empty((count, max(-(-output.size // count), 1)), np.int32)
        is_entry = output.size > np.arange(table.size).reshape(-1, count).T
        table[is_entry], table[~is_entry] = order, np.arange(output.size, table.size)
        members[index] = table.reshape(blocks, count // blocks, -1)
    return [members[index] for index in range(len(outputs))]


def _number(outputs: Outputs, members: list[np.ndarray]) -> tuple[Array, tuple[int, int]]:
    """Return the row of B to which each entry goes, and the numbers of blocks and of their rows."""
    counts = [table.shape[1] for table in members]
    shape = len(members[0]), sum(counts)
    numbers = np.split(np.arange(math.prod(shape)).reshape(shape), np.cumsum(counts)[:-1], axis=1)
    buckets = []
    for output, table, number in zip(outputs, members, numbers, strict=True):
        bucket = np.empty(table.size, np.int32)
        bucket[table] = number[:, :, None]
        buckets.append(bucket[: output.size])
    return jnp.asarray(np.concatenate(buckets)), shape
