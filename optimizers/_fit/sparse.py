"""The Jacobian of a fit whose function indexes or slices its parameters."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature.extend import memory_budget, sparse, trees
from optimizers._fit.columns import columns_of
from optimizers._fit.gauss_newton import Linear
from optimizers._fit.inputs import Layout
from optimizers._fit.local import Local
from optimizers._fit.residuals import Residuals
from optimizers._problems.bounds import confined
from optimizers._problems.losses import Weighing

# In operations of a large matrix product: one residual's part of a tangent pass, and the least that
# finding and compiling a structure costs, spread over the steps of a few fits.
_PASS, _SEARCH = 400, 5e7
# Steps are costly here. Its square is the default tolerance of SciPy.
SPARSE_RTOL = 1e-4


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class InBlocks:
    """Hold only the entries of J that can differ from zero."""

    structure: sparse.Structure
    patterns: list | None
    plan: sparse.Plan

    @property
    def first_damping(self) -> float | None:
        """A graph bends as a whole, at so little cost that the usual damping would forbid it."""
        return 1e-13 if self.plan.is_direct and not self.plan.elimination else None

    def adapted(self, local: Local, rtol: Array) -> Local:
        # Among thousands of blocks some only creep, as a far point does towards infinity.
        local = local._replace(noise=local.noise + 100 * rtol**2 * local.cost)
        if self.first_damping and isinstance(local.system, sparse.Sparse):
            # Or the steps would run along the length of a quaternion, whose column can vanish.
            return local._replace(
                scales=jnp.fmax(local.scales, local.system.jacobian.usual_norms())
            )
        return local

    def linearized(
        self, residuals: Residuals, point: Array, weighing: Weighing, unit: Array
    ) -> Linear:
        inside, arrays = confined(jnp.asarray, residuals.box)(point), residuals.within(None)
        jacobian = self.structure.at(self.patterns, inside, *jax.tree.leaves(arrays))
        jacobian = jacobian.map(lambda values: values / unit)
        sizes, slopes, weights = jacobian.map(abs), weighing.gradient, weighing.weights
        return Linear(
            system=sparse.Sparse(jacobian.with_rows_scaled(jnp.sqrt(weights)), self.plan),
            gradient=jacobian.pull(slopes),
            pulls=sizes.pull(abs(slopes)),
            bends=self._bends(residuals, point, jacobian, slopes / unit),
            missed=lambda change, step: jacobian.pull(weights * (change - jacobian.push(step))),
            rows=jnp.sum((sizes.push(jnp.ones_like(point)) != 0) | (slopes != 0), dtype=jnp.int32),
        )

    def _bends(self, residuals: Residuals, point: Array, jacobian: Any, slopes: Array) -> Array:
        """Without these, the gains of most eliminated blocks would hide that a few run off."""
        if not (elimination := self.plan.elimination):
            return jnp.zeros_like(point)

        members, is_moved = elimination.members, ~np.isin(np.arange(len(point)), elimination.rest)

        def moved(shifts: Array) -> Array:
            shifted = point + elimination.spread(jnp.broadcast_to(shifts[None], members.shape))
            return sparse.with_leaves_fixed(residuals.values, shifted, is_moved)

        # No row reads two eliminated blocks, so they can all be moved at once.
        _, second = columns_of(moved, jnp.zeros(members.shape[1], point.dtype))
        sums = jax.vmap(lambda row: elimination.sums(jacobian.cut(abs(row * slopes))))(second)
        return elimination.spread(sums.T)


def sparse_jacobian(
    residuals: Residuals, start: Array, rows: int, layout: Layout
) -> InBlocks | None:
    """Return one if its blocks cost less than all of J, or than a step by products alone."""
    size = len(start)
    # QR keeps more digits than the normal equations, so a small saving is not worth having.
    dense = (rows * size * (2 * size + _PASS) + 3 * size**3) / 4
    if (rival := min(dense, 1000 * _PASS * (rows + size))) <= _SEARCH:
        return None
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes or mesh.explicit_axes:
        return None
    leaves, tree = jax.tree.flatten((start, residuals))
    types = tuple(jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves)
    if not (structure := _structure(tree, types, rival)):
        return None
    indices = [leaves[i] for i in structure.sources()]
    if 0 in structure.sources() or any(isinstance(x, jax.core.Tracer) for x in indices):
        return None if structure.may_collide() else _planned(structure, layout, None)
    arrays = (np.asarray(x, jnp.result_type(x)) for x in indices)
    return _planned(structure, layout, tuple((x.tobytes(), x.dtype, x.shape) for x in arrays))


@functools.lru_cache(maxsize=32)
def _structure(tree: Any, types: tuple[Any, ...], rival: float) -> sparse.Structure | None:
    def values(*leaves: Array) -> Array:
        point, residuals = jax.tree.unflatten(tree, leaves)
        return residuals.values(point)

    try:
        structure = sparse.find_structure(values, *types)
    except Exception:
        # The function is the user's, and may refuse a mode in any way.
        return None
    groups, size = structure.groups if structure else [], types[0].size
    shapes = [(math.prod(own.shape), sum(term.width for term in terms)) for own, terms in groups]
    # Even one row that reads every parameter takes a pass over the whole function for each.
    work = sum(slots * (4 * rows * slots + _PASS * max(rows, size)) for rows, slots in shapes)
    held = types[0].dtype.itemsize * sum(map(math.prod, shapes))
    return structure if work < rival and held <= 4 * memory_budget() else None


@functools.lru_cache(maxsize=8)
def _planned(structure: sparse.Structure, layout: Layout, indices: tuple | None) -> InBlocks | None:
    arrays = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in indices or ()]
    patterns = None if indices is None else structure.patterns(arrays)
    if indices is not None and not patterns:
        return None
    # CG's preconditioner takes each short row of a leaf for a block.
    starts = []
    for leaf in jax.eval_shape(trees.to_real, layout.leaves):
        width = math.prod(leaf.shape[leaf.size > sparse.SHORT :])
        starts.append(np.arange(leaf.size) % (width if 0 < width <= sparse.SHORT else 1) == 0)
    rows = [int(np.delete(own.shape, list(own.axes)).prod()) for own, _ in structure.groups]
    tables = [columns for columns, _ in patterns] if patterns else None
    labels, budget = np.cumsum(np.concatenate(starts)), 4 * memory_budget()
    return InBlocks(structure, patterns, sparse.plan_for(tables, rows, labels, budget))
