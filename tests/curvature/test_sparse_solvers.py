"""Each way of solving with a sparse Jacobian, against a dense solve, and the choice among them."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from curvature._linear.sparse import direct
from curvature._linear.sparse.blocks import BlockJacobian, Blocks, Layout
from curvature.extend import sparse

RNG = np.random.default_rng(0)
ROWS = 2


def slots(nodes, width, start=0):
    return start + width * np.asarray(nodes)[:, None] + np.arange(width)


def bundle(cameras, points):
    """Cameras of two parameters, points of three, a lens that all share, and two priors."""
    seen, size = np.repeat(np.arange(points), 3), 2 * cameras + 3 * points + 1
    viewer = slots((seen + RNG.integers(4, size=len(seen))) % cameras, 2)
    observations = np.hstack([viewer, slots(seen, 3, 2 * cameras), 0 * viewer[:, :1] + size - 1])
    observations[0, :2] = observations[1, 2:5] = size
    return [observations, slots([0, 1], 2), slots([4, 5], 3, 2 * cameras)[:, 1:]], size


def graph(first, second):
    return [np.hstack([slots(first, 2), slots(second, 2)])], 2 * max(*first, *second) + 2


def tree(nodes):
    return graph(np.arange(1, nodes), RNG.integers(np.arange(1, nodes)))


def band(nodes, width):
    return graph(*np.nonzero(np.triu(np.tri(nodes, k=width), 1)))


def plan_of(tables, size, budget=2**30):
    return sparse.plan_for(tables, [ROWS] * len(tables), np.arange(size) // 2, budget)


CASES = {
    "Schur, then dense Cholesky": (bundle(4, 60), 2**30),
    "Schur, then block CG": (bundle(4, 60), 0),
    "sparse Cholesky": (tree(500), 2**30),
    "banded Cholesky": (band(300, 8), 2**30),
    "block CG": (tree(40), 0),
    "dense Cholesky": (band(12, 3), 2**30),
    "Schur, then sparse Cholesky": (bundle(300, 600), 2**30),
    "independent blocks": (([slots(np.arange(30) // 2, 3)], 45), 2**30),
}


def solutions(name, dtype, scales=(1.0,)):
    """Return the solver's and NumPy's, with a held parameter, for J times each scale."""
    (tables, size), budget = CASES[name]
    rng, plan = np.random.default_rng(1), plan_of(tables, size, budget)
    assert plan.name == name
    values = [rng.normal(size=(len(t), ROWS, t.shape[1])) * (t < size)[:, None] for t in tables]
    roots, b = rng.uniform(0.1, 1, size), rng.normal(size=size)
    roots[[1, size - 2]] = np.inf
    layouts = [Layout((len(table), ROWS), (0,)) for table in tables]

    def solve(scale):
        groups = [Blocks(scale * v.astype(dtype), t) for v, t in zip(values, tables, strict=True)]
        system = sparse.Sparse(BlockJacobian(groups, layouts, size), plan, is_strict=True)
        return system.factor(jnp.asarray(roots, dtype))(jnp.asarray(b, dtype))

    gram, free = np.zeros((size + 1, size + 1)), np.flatnonzero(roots < np.inf)
    for blocks, table in zip(values, tables, strict=True):
        np.add.at(gram, (table[:, :, None], table[:, None]), blocks.mT @ blocks)
    expected = np.zeros((len(scales), size))
    for row, scale in zip(expected, scales, strict=True):
        row[free] = np.linalg.solve(
            scale**2 * gram[free][:, free] + np.diag(roots[free] ** 2), b[free]
        )
    return np.asarray(jax.jit(jax.vmap(solve))(np.array(scales, dtype))), expected


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 3)) for i, n in enumerate(CASES)]
)
def test_a_solver_agrees_with_a_dense_solve_under_vmap(name, float64):
    np.testing.assert_allclose(*solutions(name, np.float64, (1.0, 2.0)), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_solver_works_in_float32(name):
    found, expected = solutions(name, np.float32)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.slow
def test_the_host_keeps_float64_that_only_a_context_enables():
    with jax.enable_x64(True):
        np.testing.assert_allclose(*solutions("sparse Cholesky", np.float64), atol=1e-10)


@pytest.mark.parametrize("name", ["sparse Cholesky", "banded Cholesky"])
def test_an_indefinite_matrix_gives_nan_and_the_next_is_solved(name):
    ((table,), size), _ = CASES[name]
    rows, columns = (x.ravel() for x in np.broadcast_arrays(table[:, :, None], table[:, None]))
    solver = direct.cheapest(rows, columns, size, np.inf, 2**30)
    assert solver.name == name
    identity = np.zeros(solver.length, np.float32)
    identity[solver.places[-size:]] = 1
    solve = jax.jit(lambda entries: solver.factor(entries)(jnp.ones(size)))
    assert np.isnan(solve(0 * identity)).all() and np.isnan(solve(-identity)).all()
    np.testing.assert_allclose(solve(4 * identity), 0.25)


def test_a_factor_that_would_not_fit_is_never_allocated(monkeypatch):
    # A random graph fills in: its factor would take about 100 MB, and its matrix takes 1.
    first = np.repeat(np.arange(4000), 3)
    tables, size = graph(first, (first + RNG.integers(1, 4000, size=len(first))) % 4000)
    monkeypatch.setattr(direct, "qdldl", None)
    monkeypatch.setattr(direct, "INDEXED", 1e-9)
    rows, columns = (
        x.ravel() for x in np.broadcast_arrays(tables[0][..., None], tables[0][:, None])
    )
    tracemalloc.start()
    assert direct.cheapest(rows, columns, size, 1e30, 2**24) is None
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25
    monkeypatch.undo()
    assert plan_of(tables, size, 2**24).name == "block CG"
