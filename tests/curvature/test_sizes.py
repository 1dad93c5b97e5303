"""What cannot fit in memory is refused from shapes alone, so nothing here is allocated."""

import re

import jax
import numpy as np
import pytest

import curvature
from curvature.preconditioners import Kronecker, Nystrom

KEY = jax.random.key(0)


def top_pairs(k):
    return lambda x, **budget: curvature.eigenpairs(lambda v: v, k, key=KEY, like=x, **budget)


def sketch(x, **budget):
    return Nystrom(rank=4096, **budget).inverse(None, curvature.Operator(lambda v: v, like=x))(x)


def factors(x, **budget):
    return Kronecker(max_factor_size=100_000, **budget).init(x)


@pytest.mark.parametrize(
    ("build", "shape", "dtype", "entries", "remedy"),
    [
        (top_pairs(400), (10**6,), "float32", (1218 + 400) * 10**6, "Lower k"),
        (top_pairs(200), (10**6,), "complex64", (618 + 200) * 2 * 10**6, "Lower k"),
        (sketch, (1000, 1000), "float32", 3 * 4096 * 10**6, "Lower the rank"),
        (factors, (100_000, 10), "float32", 2 * (10**10 + 100), "Lower max_factor_size"),
        (factors, (2, 50_000, 1), "bfloat16", 2 * (4 + 25 * 10**8), "Lower max_factor_size"),
    ],
)
def test_a_size_past_the_budget_is_refused_with_the_budget_that_admits_it(
    build, shape, dtype, entries, remedy
):
    like = jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))
    with pytest.raises(ValueError, match=f"memory_budget is 4 GiB. {remedy}") as error:
        jax.eval_shape(build, like)
    needed = int(re.search(r"memory_budget=(\w+)", str(error.value))[1])
    assert needed == entries * np.dtype("float32").itemsize
    jax.eval_shape(lambda x: build(x, memory_budget=needed), like)


@pytest.mark.parametrize(
    ("build", "size"),
    [(top_pairs(3), 10**8), (sketch, 1000), (factors, 100_000)],
    ids=["few_pairs_of_a_large_model", "rank_above_the_size", "vector_has_no_factors"],
)
def test_only_what_would_really_be_held_counts(build, size):
    result = jax.eval_shape(build, jax.ShapeDtypeStruct((size,), np.float32))
    assert max(leaf.size for leaf in jax.tree.leaves(result)) <= 3 * size
