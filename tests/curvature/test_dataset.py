"""An operator over batches of unequal size equals the one on all the examples together."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from curvature import Dataset, likelihoods
from tests import oracles, parallel
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")

PARAMS = {"w": normal(0, 6, 4) / 2}
WHOLE = parallel.make_batch(12)
# The first batch is all padding under the mask.
BATCHES = [{name: x[a:b] for name, x in WHOLE.items()} for a, b in [(0, 2), (2, 7), (7, 12)]]
KEY = jax.random.key(0)


def forward(params, batch):
    return jnp.sin(batch["x"] @ params["w"])


def gauss_newton(batches, forward_fn=forward, **options):
    dataset = batches if isinstance(batches, Dataset) else Dataset(batches)
    return curvature.gauss_newton(forward_fn, parallel.mean_loss, PARAMS, batch=dataset, **options)


@functools.cache
def dense_gauss_newton():
    build = jax.jit(lambda: oracles.dense_gauss_newton(forward, parallel.mean_loss, PARAMS, WHOLE))
    return np.asarray(build())


@pytest.mark.parametrize(
    ("matrix_fn", "functions", "options"),
    [
        (curvature.gauss_newton, (forward, parallel.summed_loss), {"reduction": "sum"}),
        (curvature.gauss_newton, (forward, parallel.masked_loss), {"reduction": "sum"}),
        (curvature.hessian, (lambda p, b: parallel.masked_loss(forward(p, b), b),), {}),
        (curvature.empirical_fisher, (forward, parallel.mean_loss), {"damping": 0.5}),
        (
            curvature.sampled_fisher,
            (forward, likelihoods.Gaussian()),
            {"key": KEY, "microbatch_size": 3},
        ),
    ],
    ids=["sum", "masked", "hessian", "empirical", "sampled"],
)
@pytest.mark.rotating
def test_the_product_is_that_of_all_examples_together(matrix_fn, functions, options):
    def product(batch):
        return matrix_fn(*functions, PARAMS, batch=batch, **options) @ PARAMS

    assert_close(product(Dataset(BATCHES)), jax.jit(product)(WHOLE))


def test_groups_of_examples_are_accepted_only_in_constant_proportions():
    inside, edge = normal(0, 6), normal(1, 3)

    def product(inside_cut, edge_cut):
        batches = zip(np.split(inside, [inside_cut]), np.split(edge, [edge_cut]), strict=True)
        return curvature.hvp(
            lambda w, batch: sum(jnp.mean((w * x) ** 2) for x in batch) / 2,
            1.0,
            1.0,
            batch=Dataset(list(batches)),
        )

    assert_close(product(2, 1), np.mean(inside**2) + np.mean(edge**2))
    with pytest.raises(ValueError, match="what their means should be weighted by"):
        product(5, 1)


def test_the_model_is_traced_only_for_a_new_shape_of_batch():
    shapes = []

    def recording_forward(params, batch):
        shapes.append(len(batch["x"]))
        return forward(params, batch)

    G = gauss_newton(BATCHES, recording_forward)
    assert_close(G @ PARAMS, dense_gauss_newton() @ flat(PARAMS))
    G.damped(1.0) @ PARAMS
    # Two traces of each three tell whether the batches add up.
    assert shapes == [2, 4, 2, 5, 10, 5]


@pytest.mark.slow
def test_the_dense_matrix_is_that_of_all_examples_together():
    assert_close(gauss_newton(BATCHES).to_dense(), dense_gauss_newton())


@pytest.mark.slow
def test_solvers_run_over_a_dataset():
    G, b = gauss_newton(BATCHES).damped(0.1), normal(1, 24)
    expected = dense_gauss_newton() + 0.1 * np.eye(24)
    solve = curvature.conjugate_gradient(2 * G, b, rtol=1e-12)
    assert solve.status == curvature.Status.CONVERGED
    assert_close(solve.solution, np.linalg.solve(2 * expected, b))
    assert_close(curvature.inverse(G, rtol=1e-12) @ b, np.linalg.solve(expected, b))
    assert_close(G.as_scipy() @ b, expected @ b)


@pytest.mark.slow
def test_spectral_tools_run_over_a_dataset():
    G, b = gauss_newton(BATCHES).damped(0.1), normal(1, 24)
    expected = dense_gauss_newton() + 0.1 * np.eye(24)
    pairs = curvature.eigenpairs(G, 2, key=KEY)
    assert pairs.converged.all()
    assert_close(pairs.values, np.linalg.eigvalsh(expected)[:-3:-1])
    for tool in (curvature.trace, curvature.log_determinant):
        options = dict(key=KEY, num_samples=2)
        assert_close(tool(G, **options), tool(lambda v: expected @ v, like=b, **options), 1e-4)


class Passes:
    """A loader whose n-th pass is `make_pass(n)`."""

    def __init__(self, make_pass):
        self.make_pass, self.count = make_pass, 0

    def __iter__(self):
        self.count += 1
        return iter(self.make_pass(self.count))


@pytest.mark.slow
def test_a_lanczos_step_reads_the_data_once():
    loader = Passes(lambda _: BATCHES[1:])
    curvature.spectral_density(gauss_newton(loader), key=KEY, num_samples=1, num_steps=24)
    assert loader.count == 1 + 24


def test_shuffling_is_accepted_and_changing_data_is_refused():
    passes = {1: BATCHES[1:], 2: BATCHES[:0:-1], 3: BATCHES[1:2] * 2, 4: []}
    G = gauss_newton(Passes(passes.get))
    assert_close(G @ PARAMS, G @ PARAMS, 1e-14)
    with pytest.raises(ValueError, match="Two passes over the Dataset gave different matrices"):
        G @ PARAMS
    with pytest.raises(ValueError, match="gave no batches"):
        G @ PARAMS


def test_shuffling_is_refused_where_it_would_change_the_drawn_targets():
    dataset = Dataset(Passes({1: BATCHES[1:], 2: BATCHES[:0:-1]}.get))
    F = curvature.sampled_fisher(forward, likelihoods.Gaussian(), PARAMS, batch=dataset, key=KEY)
    F @ PARAMS
    with pytest.raises(ValueError, match="Switch off augmentation and shuffling"):
        F @ PARAMS


def test_progress_shows_the_batches_and_names_a_missing_tqdm(capsys, monkeypatch):
    gauss_newton(Dataset(BATCHES[1:], progress=True)) @ PARAMS
    assert "0/2" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        Dataset(BATCHES, progress=True)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Dataset(batch for batch in BATCHES), "one-shot iterator"),
        (lambda: Dataset(WHOLE), "single batch"),
        (lambda: Dataset((WHOLE["x"], WHOLE["y"])), "single batch"),
        (lambda: curvature.check(forward, jnp.sum, PARAMS, batch=Dataset(BATCHES)), "one of its"),
        (lambda: jax.jit(lambda: gauss_newton(BATCHES) @ PARAMS)(), "cannot be traced"),
        (lambda: jax.grad(lambda v: (gauss_newton(BATCHES) @ v)[0])(flat(PARAMS)), "be traced"),
        (lambda: curvature.jacobian(forward, PARAMS, batch=Dataset(BATCHES)), "cannot be a"),
        (lambda: gauss_newton(BATCHES, axis_name="data"), "takes no axis_name"),
    ],
)
def test_what_a_dataset_cannot_do_is_refused(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()


def test_a_leaf_of_text_is_named():
    with pytest.raises(TypeError, match=r"batch\['file'\] holds no numbers"):
        gauss_newton([{**WHOLE, "file": "a.png"}])(PARAMS)
