"""The Jacobian that is found in a plain function, against the dense one of forward mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from curvature.extend import sparse

pytestmark = pytest.mark.usefixtures("float64")

N, D = 20, 3
RNG = np.random.default_rng(0)
POINT = RNG.uniform(0.5, 1.5, N * D)
FIRST, SECOND = RNG.integers(N, size=(2, 25))
TIMES, WEIGHTS = np.linspace(0, 1, 4), RNG.normal(size=(D, D))


def found(fn, *indices, is_traced=False):
    """Return the Jacobian from its blocks, and the most slots that a block has."""
    structure = sparse.find_structure(fn, POINT, *indices)
    if structure is None or (is_traced and structure.may_collide()):
        return None, None
    patterns = structure.patterns([indices[i - 1] for i in structure.sources()])
    if not patterns:
        return None, None
    patterns = None if is_traced else patterns

    @jax.jit
    def as_matrices(point, *indices):
        jacobian = structure.at(patterns, point, *indices)
        pushed = jax.vmap(jacobian.push, out_axes=1)(jnp.eye(point.size))
        pulled = jax.vmap(jacobian.pull)(jnp.eye(len(pushed)))
        return pushed, pulled, jacobian.column_norms(), [g.columns for g in jacobian.groups]

    pushed, pulled, norms, columns = jax.device_get(as_matrices(POINT, *indices))
    np.testing.assert_allclose(pulled, pushed, atol=1e-12)
    np.testing.assert_allclose(norms, np.linalg.norm(pushed, axis=0), rtol=1e-10, atol=1e-12)
    return pushed, max(table.shape[1] for table in columns)


def flattened(fn):
    return lambda x, *rest: jnp.concatenate(jax.tree.leaves(fn(x.reshape(N, D), *rest)), axis=None)


@jax.custom_vjp
def reverse_only(x):
    return jnp.sin(x)


reverse_only.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


def euler(row):
    return lax.scan(lambda y, t: (y + t * jnp.sin(row[1:] * y[::-1]),) * 2, row[:2], TIMES)[1]


def halved(row):
    return lax.while_loop(lambda y: y.sum() > 0.1, lambda y: y * row.mean() / 3, row)


def solved(row):
    return jnp.linalg.solve(jnp.outer(row, row) + 2 * jnp.eye(D), jnp.cumsum(row))


def branched(row):
    return lax.cond(row[0] > 1, lambda: row[1:] ** 2, lambda: row[:2] * row[2])


def anchored(p):
    poses = jnp.concatenate([jnp.ones((1, D)), p])
    return jnp.cross(poses[FIRST], poses[SECOND])


# Each program, and the most parameters that a block of it may be said to read.
PROGRAMS = {
    "fixed first pose": (anchored, 6),
    "several groups": (lambda p: (p[0] - 1, jnp.ones(2), jnp.exp(p)[FIRST] @ WEIGHTS, p[3:]), 3),
    "differences": (lambda p: jnp.diff(p[:, 0] * p[:, 1], 2), 9),
    "shared floor": (lambda p: p[1:, :1] * jnp.exp(-p[1:, 1:2] * TIMES) + p[0, 0], 4),
    "scan": (jax.vmap(euler), 3),
    "curves last": (lambda p: jnp.sin(TIMES[:, None] * p[:, 0]) * p[:, 1], 3),
    "outer product": (lambda p: p[:, 0, None] * p[None, :, 1], 6),
    "shared matrix": (lambda p: p[D:] @ p[:D], 12),
    "while": (jax.vmap(halved), 3),
    "map of cond": (lambda p: lax.map(branched, p), 3),
    "linear solve": (jax.vmap(solved), 3),
    "custom_vjp": (lambda p: reverse_only(p[FIRST]) * p[SECOND], 6),
    "complex": (lambda p: abs(jnp.fft.fft(p * 1j + p**2))[FIRST], 3),
    "set rows": (lambda p: jnp.ones((2 * N, D)).at[2 * np.arange(N)].set(p)[FIRST] ** 2, 3),
    "checkpoint": (jax.checkpoint(lambda p: jnp.roll(p, 1, axis=0) * p), 3),
    "pairs of indices": (lambda p: jnp.prod(p[np.stack([FIRST, SECOND], 1)], axis=1), 6),
    "along an axis": (lambda p: jnp.take_along_axis(p, FIRST[:N, None] % D, axis=1), 3),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 4)) for i, n in enumerate(PROGRAMS)]
)
def test_the_blocks_are_narrow_and_give_the_dense_jacobian(name):
    program, most = PROGRAMS[name]
    fn = flattened(program)
    matrix, slots = found(fn)
    dense = jax.jacrev if name == "custom_vjp" else jax.jacfwd
    np.testing.assert_allclose(matrix, jax.jit(dense(fn))(POINT), atol=1e-12)
    assert slots <= most


def random_program(seed):
    """Return a chain of operations on matrices, and the indices that it reads."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(-N - 4, N + 4, size=(3, N))
    operations = [
        lambda a, b, i: a[i] * b,
        lambda a, b, i: jnp.take(a, i, axis=0, mode="fill", fill_value=0.5) + b[i[::-1]],
        lambda a, b, i: jnp.take(a, i, axis=0, mode="wrap") * jnp.take(b, i, axis=0, mode="clip"),
        lambda a, b, i: a[i, i % D][:, None] * b,
        lambda a, b, i: a[:, i[:D]] - b,
        lambda a, b, i: jnp.concatenate([a[3:], b[:3]]),
        lambda a, b, i: jnp.pad(a[1:] - a[:-1], [(1, 0), (0, 0)]) * b[::-1],
        lambda a, b, i: jnp.stack([a[:, 2], b[:, 0] * a[:, 1], b[:, 1]], axis=1),
        lambda a, b, i: jnp.tanh(a @ WEIGHTS) * b[i[0]],
        lambda a, b, i: a * b.sum(axis=1, keepdims=True),
        lambda a, b, i: a.T.reshape(N, D) + jnp.tile(b[: N // 2], (2, 1)),
        lambda a, b, i: jnp.where(i[:, None] > 0, a, b[5, 1]),
        lambda a, b, i: a.at[4:8].set(b[::5]),
        lambda a, b, i: lax.dynamic_update_slice(a, lax.dynamic_slice(b, i[:2], (18, 2)), i[2:4]),
        lambda a, b, i: a.at[jnp.argsort(i)].add(b),
        # These couple the rows.
        lambda a, b, i: a.at[i].add(b),
        lambda a, b, i: a.at[i].set(b),
        lambda a, b, i: a - b.mean(axis=0),
        lambda a, b, i: jnp.cumsum(a, axis=0) * b,
        lambda a, b, i: lax.scan(lambda last, row: (last / 2 + row,) * 2, b[0], a)[1],
    ]
    steps = [(rng.integers(len(operations)), *rng.integers(k + 1, size=2)) for k in range(3)]

    def program(p, indices):
        values = [p]
        for (choice, left, right), own in zip(steps, indices, strict=True):
            other = values[left] + values[right] if left != right else values[left]
            values.append(jnp.sin(operations[choice](values[-1], other, own)))
        return values[-1], values[1][2:5]

    return flattened(program), indices, all(choice < 14 for choice, _, _ in steps)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 3)) for seed in range(96)]
)
def test_a_random_program_has_the_dense_jacobian_or_no_structure(seed):
    fn, indices, must_be_found = random_program(seed)
    matrix, _ = found(fn, indices, is_traced=seed % 3 == 0)
    if must_be_found or matrix is not None:
        np.testing.assert_allclose(matrix, jax.jit(jax.jacfwd(fn))(POINT, indices), atol=1e-11)


def test_sums_into_one_entry_are_no_structure():
    assert found(lambda x, i: jax.ops.segment_sum(x[:25], i, N), FIRST) == (None, None)


def test_blocks_that_disagree_with_jvp_are_nan():
    def fn(x, indices):
        return jnp.sin(x[indices])

    wrong = FIRST.copy()
    wrong[7] += 1
    structure = sparse.find_structure(fn, POINT, FIRST)
    for indices in FIRST, wrong:
        at = jax.jit(lambda x, i=indices: structure.at(structure.patterns([i]), x, FIRST).groups[0])
        assert np.isnan(at(POINT).values).all() == (indices is wrong)
