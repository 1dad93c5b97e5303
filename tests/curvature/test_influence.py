"""Influence, against a dense solve and against retraining."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import curvature
from curvature._solvers import recycling
from tests import oracles, parallel
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

KEY = jax.random.key(0)
PARAMS = parallel.make_params()
TRAIN = parallel.make_batch(20)
QUERIES = {**parallel.make_batch(4, seed=1), "mask": np.array([1, 2, 0.5, 1])}
# The default residual of 1e-6, times what the condition number makes of it.
TOLERANCE = 1e-5


def rows(batch, start, end):
    return jax.tree.map(lambda leaf: leaf[start:end], batch)


def scores(params=PARAMS, batch=TRAIN, *, loss_fn=parallel.mean_loss, queries=QUERIES, **options):
    problem = parallel.forward, loss_fn, params
    return curvature.influence(*problem, batch=batch, queries=queries, key=KEY, **options)


@functools.cache
def exact(masked=False):
    def loss(logits, batch):
        masked_mean = jnp.divide(*parallel.masked_loss(logits, batch))
        return masked_mean if masked else parallel.mean_loss(logits, batch)

    def losses(params, batch):
        return optax.softmax_cross_entropy(parallel.forward(params, batch), batch["y"])

    @jax.jit
    def matrices():
        G = oracles.dense_gauss_newton(parallel.forward, loss, PARAMS, TRAIN)
        return G, *(oracles.dense_jacobian(losses, PARAMS, batch) for batch in (QUERIES, TRAIN))

    G, queries, examples = map(np.asarray, matrices())
    values = queries @ np.linalg.solve(G + 1e-3 * np.eye(len(G)), examples.T)
    return values * (TRAIN["mask"] > 0) if masked else values


def test_influence_matches_a_dense_solve():
    found = jax.jit(scores)()
    assert_close(found.values, exact(), TOLERANCE)
    assert found.converged.all() and (found.residual_norms < 1e-6).all()
    # G has the rank 20 × 3, and each query adds one direction outside of its range.
    assert found.iterations.sum() <= 60 + 4


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 5, 40])
def test_solves_go_on_when_the_room_for_directions_is_used_up(room, monkeypatch):
    monkeypatch.setattr(recycling, "_MAX_BYTES", 2 * room * oracles.flat(PARAMS).nbytes)
    found, plain = scores(), scores(form=None)
    assert_close(found.values, exact(), TOLERANCE)
    assert found.converged.all() and found.iterations[0] <= plain.iterations[0]


@pytest.mark.slow
def test_complex_parameters_have_the_influence_of_their_real_pairs():
    def values(forward_fn, params):
        options = dict(batch=TRAIN, queries=QUERIES, key=KEY)
        return curvature.influence(forward_fn, parallel.mean_loss, params, **options).values

    def forward_fn(weights, batch):
        return jnp.real(jnp.sin(batch["x"] @ weights))

    pair = normal(0, 2, 6, 4) / 4
    expected = values(lambda pair, batch: forward_fn(pair[0] + 1j * pair[1], batch), pair)
    assert_close(values(forward_fn, pair[0] + 1j * pair[1]), expected, TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"loss_fn": parallel.summed_loss, "microbatch_size": 3},
        {"loss_fn": lambda *args: (parallel.mean_loss(*args), None), "has_aux": True},
        {"form": curvature.dense_form},
        {"form": curvature.low_rank},
        {"form": curvature.kronecker},
        {"form": None},
    ],
    ids=["sum_in_micro_batches", "aux", "dense", "low_rank", "kronecker", "plain"],
)
def test_the_values_do_not_depend_on_how_they_are_computed(options):
    assert_close(scores(**options).values, exact(), TOLERANCE)


@pytest.mark.slow
def test_examples_and_queries_may_be_datasets():
    train = curvature.Dataset([rows(TRAIN, i, i + 8) for i in (0, 8, 16)])
    queries = curvature.Dataset([rows(QUERIES, i, i + 1) for i in (0, 1)])
    assert_close(scores(batch=train, queries=queries).values, exact()[:2], TOLERANCE)


@pytest.mark.slow
def test_a_weighted_loss_weights_the_matrix_and_padding_has_no_influence():
    assert_close(scores(loss_fn=parallel.masked_loss).values, exact(masked=True), TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shard_map", "auto_batch", "explicit_params"])
def test_devices_give_the_same_values(mode):
    mode = parallel.modes(4)[mode]
    found = mode.run(lambda *args: scores(*args, axis_name=mode.axis_name).values, PARAMS, TRAIN)
    assert_close(found, exact(), TOLERANCE)


@pytest.mark.slow
def test_influence_predicts_leave_one_out_retraining_of_a_logistic_regression():
    count, decay = 200, 0.01
    x = normal(0, count + 3, 5)
    y = (x @ normal(1, 5) + normal(2, count + 3) > 0).astype(float)

    def query_losses_and_weights(kept):
        weights = np.zeros(5)
        for _ in range(12):
            p = scipy.special.expit(x[kept] @ weights)
            hessian = x[kept].T * (p * (1 - p)) @ x[kept] / count + decay * np.eye(5)
            weights -= np.linalg.solve(hessian, (p - y[kept]) @ x[kept] / count + decay * weights)
        logits = x[count:] @ weights
        return np.logaddexp(0, logits) - y[count:] * logits, weights

    everyone = np.arange(count)
    before, weights = query_losses_and_weights(everyone)
    changes = [query_losses_and_weights(np.delete(everyone, i))[0] - before for i in everyone]
    found = curvature.influence(
        lambda weights, batch: batch[0] @ weights,
        lambda logits, batch: optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean(),
        weights,
        batch=(x[:count], y[:count]),
        queries=(x[count:], y[count:]),
        damping=decay,
        key=KEY,
    )
    for predicted, actual in zip(found.values / count, np.transpose(changes), strict=True):
        assert np.corrcoef(predicted, actual)[0, 1] > 0.99
        assert 0.85 < np.polyfit(actual, predicted, 1)[0] < 1.15


@pytest.mark.slow
def test_a_solve_that_runs_out_says_so_and_the_bar_names_the_query(capsys):
    with pytest.warns(UserWarning, match="4 queries did not converge"):
        found = scores(max_iterations=2, progress=True)
    assert not found.converged.any() and (found.residual_norms > 0.01).all()
    assert "influence" in capsys.readouterr().err


@pytest.mark.slow
def test_nan_in_the_data_gives_nan():
    x = TRAIN["x"].copy()
    x[3, 0] = np.nan
    with pytest.warns(UserWarning, match="did not converge"):
        assert np.isnan(scores(batch={**TRAIN, "x": x}).values).all()


@pytest.mark.slow
def test_memory_does_not_grow_with_examples_times_parameters():
    def temporaries(examples):
        inputs = params, parallel.make_batch(examples)
        program = jax.jit(functools.partial(scores, microbatch_size=100)).lower(*inputs).compile()
        return program.memory_analysis().temp_size_in_bytes

    params = parallel.make_params(hidden=200)
    added_gradients = 20_000 * oracles.flat(params).nbytes
    assert temporaries(21_000) - temporaries(1000) < added_gradients / 100


def test_a_shuffled_dataset_and_a_query_without_its_axis_are_refused():
    class Shuffled:
        starts = itertools.count()

        def __iter__(self):
            yield rows(TRAIN, next(self.starts), None)

    with pytest.raises(ValueError, match="shuffling"):
        scores(batch=curvature.Dataset(Shuffled()))
    with pytest.raises(ValueError, match="a row of the values"):
        scores(queries=curvature.Dataset(Shuffled()))
    with pytest.raises(ValueError, match="queries needs"):
        scores(queries=jax.tree.map(lambda leaf: leaf[0], QUERIES))
