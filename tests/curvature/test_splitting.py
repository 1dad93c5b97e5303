"""However the batch is split, a product is that of the whole batch, or is refused."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies
from jax import lax
from jax.experimental.ode import odeint

import curvature
import optimizers
from curvature.extend import Problem, anchored
from tests import oracles, parallel
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

N = 12
WEIGHTS, VECTOR = normal(0, 3, 2) / 2, normal(1, 3, 2)
RNG = np.random.default_rng(0)
BATCH = {
    "x": normal(2, N, 5, 3),
    "y": RNG.integers(2, size=(N, 5)),
    # The first parts are all padding.
    "mask": np.arange(5) < np.arange(N)[:, None] - 3,
    "weight": RNG.uniform(0.1, 3, N),
    "neighbour": RNG.permutation(N),
}
MODES = parallel.modes(devices=2)


def forward(weights, batch):
    return jnp.sin(batch["x"] @ weights)


def entropies(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])


def of_entropies(reduce):
    return lambda logits, batch: reduce(entropies(logits, batch), batch)


LOSSES = {
    "sum": of_entropies(lambda each, b: each.sum()),
    "mean": of_entropies(lambda each, b: each.sum(1).mean()),
    "over_positions": of_entropies(lambda each, b: each.mean()),
    "masked": of_entropies(lambda each, b: jnp.sum(b["mask"] * each) / b["mask"].sum()),
    "pair": of_entropies(lambda each, b: (jnp.sum(b["mask"] * each), b["mask"].sum())),
    "weighted": of_entropies(
        lambda each, b: jnp.sum(each.T * b["weight"][None] / b["weight"].sum())
    ),
    "root": of_entropies(lambda each, b: jnp.sqrt(each.mean())),
    "sum_and_mean": of_entropies(lambda each, b: each[:, 0].sum() + each[:, 1].mean()),
    "norm": lambda z, b: jnp.linalg.norm(z) ** 2 / len(z),
    "first_rows": of_entropies(lambda each, b: each[:5].mean()),
    "contrastive": lambda z, b: jax.nn.logsumexp(z[:, 0] @ z[:, 1].T, axis=1).mean(),
}
ADDITIVE = {"sum": "sum", "mean": "mean", "over_positions": "mean", "pair": None, "norm": "mean"}


def scalar(loss_fn):
    def loss(*args):
        value = loss_fn(*args)
        return value[0] / value[1] if isinstance(value, tuple) else value

    return loss


@functools.cache
def dense(loss, oracle=oracles.dense_gauss_newton):
    return np.asarray(jax.jit(lambda: oracle(forward, scalar(LOSSES[loss]), WEIGHTS, BATCH))())


def cut(ends):
    pieces = np.split(np.arange(N), sorted(ends))
    return curvature.Dataset([{name: x[rows] for name, x in BATCH.items()} for rows in pieces])


def check_equals_dense_or_is_refused(loss, mode, size, ends, reduction):
    if mode == "explicit_batch" and loss in ("contrastive", "first_rows"):
        # JAX refuses these on Explicit axes, split or not.
        mode = "auto_batch"

    def product(weights, batch, axis_name=None):
        options = dict(microbatch_size=size, axis_name=axis_name, reduction=reduction)
        return curvature.gvp(forward, LOSSES[loss], weights, VECTOR, batch=batch, **options)

    if mode != "dataset":
        split = functools.partial(product, axis_name=MODES[mode].axis_name)
        found = MODES[mode].run(split, WEIGHTS, BATCH)
    elif ADDITIVE.get(loss, "neither") in (reduction, None):
        found = product(WEIGHTS, cut(ends))
    else:
        with pytest.raises(ValueError, match=r"Pass reduction=|no mean or sum"):
            product(WEIGHTS, cut(ends))
        return
    assert_close(found, dense(loss) @ VECTOR.ravel())


def drawn_cases(count):
    def decorate(test):
        given = hypothesis.given(
            loss=strategies.sampled_from(list(LOSSES)),
            mode=strategies.sampled_from(["dataset", *(m for m in MODES if "params" not in m)]),
            size=strategies.sampled_from([5, None, 1, 2, 4]),
            ends=strategies.sets(strategies.integers(1, N - 1), min_size=1, max_size=2),
            reduction=strategies.sampled_from(["mean", "sum"]),
        )
        allowed = [hypothesis.HealthCheck.function_scoped_fixture]
        return hypothesis.settings(max_examples=count, suppress_health_check=allowed)(given(test))

    return decorate


@drawn_cases(5)
def test_any_loss_in_any_split_gives_the_dense_product_or_is_refused(
    loss, mode, size, ends, reduction
):
    check_equals_dense_or_is_refused(loss, mode, size, ends, reduction)


@pytest.mark.slow
@drawn_cases(60)
def test_that_holds_on_many_more_draws(loss, mode, size, ends, reduction):
    check_equals_dense_or_is_refused(loss, mode, size, ends, reduction)


@pytest.mark.parametrize(
    ("loss", "mode"), [("masked", "shard_map"), ("weighted", "explicit_batch"), ("sum", "pmap")]
)
@pytest.mark.rotating
def test_a_loss_that_is_no_plain_mean_is_exact_in_micro_batches_on_devices(loss, mode):
    check_equals_dense_or_is_refused(loss, mode, 4, (), "mean")


@pytest.mark.parametrize("loss", ["masked", "sum"])
def test_a_dataset_refuses_a_loss_whose_batches_do_not_add_up(loss):
    check_equals_dense_or_is_refused(loss, "dataset", None, {5}, "mean")


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["masked", "root"])
def test_newtons_matrix_and_the_output_hessian_are_exact_too(loss):
    @jax.jit
    def products():
        problem, options = (forward, LOSSES[loss], WEIGHTS), dict(batch=BATCH, microbatch_size=5)
        J = curvature.jacobian(forward, WEIGHTS, **options)
        H = curvature.output_hessian(*problem, **options)
        return optimizers.Hessian().operator(
            *problem, None, **options
        ) @ VECTOR, J.T @ H @ J @ VECTOR

    newton, outer = products()
    assert_close(newton, dense(loss, oracles.dense_hessian) @ VECTOR.ravel())
    assert_close(outer, dense(loss) @ VECTOR.ravel())


@pytest.mark.slow
def test_shared_time_major_and_integer_outputs_are_joined():
    def model(weights, batch):
        return forward(weights, batch).swapaxes(0, 1), weights[0], batch["y"], 7

    def loss_fn(outputs, batch):
        logits, shared, labels, _ = outputs
        each = entropies(shared * logits.swapaxes(0, 1), {"y": labels})
        return each.sum() + jnp.sum(shared**4)

    def product(**options):
        return curvature.gvp(model, loss_fn, WEIGHTS, VECTOR, batch=BATCH, **options)

    assert_close(jax.jit(lambda: product(microbatch_size=5))(), jax.jit(product)())


@pytest.mark.slow
@pytest.mark.parametrize("part", [optimizers.GaussNewton(), optimizers.StructuralDamping(jnp.tanh)])
def test_the_optimizer_takes_the_same_step_on_a_masked_mean_in_micro_batches(part):
    def step(**options):
        optimizer = optimizers.hessian_free(forward, LOSSES["masked"], curvature=part, **options)
        updates, state = optimizer.update(None, optimizer.init(WEIGHTS), WEIGHTS, batch=BATCH)
        return updates, state.info.loss

    assert_close(jax.jit(lambda: step(microbatch_size=5))(), jax.jit(step)(), 1e-7)


def test_the_hessian_of_one_function_is_exact_for_a_sum_and_refuses_a_masked_mean():
    def product(loss):
        fn = lambda weights, batch: LOSSES[loss](forward(weights, batch), batch)  # noqa: E731
        return curvature.hvp(fn, WEIGHTS, VECTOR, batch=BATCH, microbatch_size=6)

    expected = dense("sum", oracles.dense_hessian) @ VECTOR.ravel()
    assert_close(jax.jit(lambda: product("sum"))(), expected)
    with pytest.raises(ValueError, match=r"mask's sum.*\(total, weight\)"):
        product("masked")


def problem_of(layer, **options):
    def model(weights, batch):
        return layer(forward(weights, batch), batch)

    loss = anchored(lambda outputs, batch: jnp.mean(outputs**2), None)
    return Problem(model, loss, WEIGHTS, batch=BATCH, microbatch_size=4, **options)


def scan_over_time(z, batch):
    return lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, np.zeros((len(z), 2)), z.swapaxes(0, 1))[1]


COUPLED = {
    "batch_norm": (lambda z, b: z - z.mean(0), "statistic"),
    "largest": (lambda z, b: z / lax.stop_gradient(z.max()), "statistic"),
    "in_a_scan": (lambda z, b: lax.fori_loop(0, 2, lambda _, z: z - z.mean(0), z), "statistic"),
    "gather": (lambda z, b: z[b["neighbour"]], "graph"),
    "scatter": (lambda z, b: jax.ops.segment_sum(z, b["neighbour"], len(z)), "graph"),
    "roll": (lambda z, b: z - jnp.roll(z, 1, 0), "reorders"),
    "reverse": (lambda z, b: z * z[::-1], "reorders"),
    "halves": (lambda z, b: z[: len(z) // 2] - z[len(z) // 2 :], "slices"),
    "previous": (lambda z, b: z[jnp.arange(len(z)) - 1], "place|reorders"),
    "cumulative": (lambda z, b: z.cumsum(0), "reorders"),
    "recurrence": (lambda z, b: lax.scan(lambda h, x: (h + x,) * 2, 0 * z[0], z)[1], "reorders"),
    "smoothing": (lambda z, b: jnp.convolve(z[:, 0, 0], jnp.ones(3), "same"), "reorders"),
    "attention": (lambda z, b: z[:, 0] @ z[:, 1].T @ z[:, 2], "pair"),
    "discount": (lambda z, b: z[:, 0, 0] * 0.9 ** np.arange(len(z)), "place"),
    "time_step": (lambda z, b: jnp.tanh(z / len(z)), "number of examples"),
}
INDEPENDENT = {
    "layer_norm": lambda z, b: jax.nn.standardize(z, axis=(1, 2)),
    "own_label": lambda z, b: z[jnp.arange(len(z)), b["y"][:, 0]],
    "numpy_index": lambda z, b: z[np.arange(len(z))[:, None], np.arange(5), b["y"]],
    "own_update": lambda z, b: z.at[jnp.arange(len(z)), b["y"][:, 0]].set(0),
    "embedding": lambda z, b: z * jnp.asarray(VECTOR)[b["y"]],
    "flat": lambda z, b: z.reshape(-1, 2),
    "siamese": lambda z, b: jnp.subtract(*jnp.split(jnp.tanh(jnp.concatenate([z, 2 * z])), 2)),
    "scaled_residuals": lambda z, b: jnp.concatenate([z, z]) * len(z) / len(z),
    "dropout": lambda z, b: z * jax.random.bernoulli(jax.random.key(0), 0.5, z.shape),
    "attention": lambda z, b: jax.nn.dot_product_attention(*[z[:, :, None]] * 3, is_causal=True),
    "over_time": scan_over_time,
    "mapped": lambda z, b: lax.map(jnp.sort, z),
    "solve": lambda z, b: jnp.linalg.solve(z.mT @ z, z.mT),
    "ode": lambda z, b: odeint(lambda y, t: -(y**3), z, jnp.arange(2.0))[1],
    "ghost": lambda z, b: curvature.ghost_batches(jax.nn.standardize)(z, axis=0),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_model_that_couples_examples_is_refused_with_the_cause(name):
    layer, cause = COUPLED[name]
    with pytest.raises(ValueError, match=f"forward_fn couples.*({cause}).*ghost_batches"):
        problem_of(layer)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", INDEPENDENT)
def test_an_ordinary_model_is_split_without_holding_all_outputs(name):
    assert problem_of(INDEPENDENT[name]).joined_axes is None


def test_a_model_that_takes_one_batch_size_alone_draws_a_warning():
    with pytest.warns(UserWarning, match="not known whether the batch can be split"):
        problem_of(lambda z, b: z.reshape(4, 10))


@pytest.mark.parametrize("name", ["layer_norm", "ghost", "dropout", "over_time"])
def test_only_a_model_whose_rows_stand_alone_is_run_on_single_examples(name):
    assert problem_of(INDEPENDENT[name]).has_own_rows() == (name == "layer_norm")
