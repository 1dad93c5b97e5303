"""Structural damping adds λ(I + μS), where S is the Gauss-Newton matrix of the hidden states."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import optimizers
from curvature.preconditioners import Inverse, ParameterSpace
from tests import oracles
from tests.oracles import assert_close, flat, normal

pytestmark = pytest.mark.usefixtures("float64")

DAMPING, STRENGTH, DECAY, EXAMPLES = 0.7, 0.3, 0.2, 6
PARAMS = {"input": normal(0, 2), "output": normal(1, 2), "recurrent": normal(2, 2, 2)}
BATCH = {"x": normal(3, EXAMPLES, 3), "y": normal(4, EXAMPLES), "weight": np.arange(6.0)}
VECTOR = oracles.shaped_as(PARAMS, normal(5, 8))
IDENTITY = np.eye(8)
KEY = jax.random.key(0)


def forward(params, batch):
    def advance(state, x):
        state = jnp.tanh(x[:, None] * params["input"][None] + state @ params["recurrent"])
        return state, state

    last, states = jax.lax.scan(advance, 0 * batch["x"][:, :2], batch["x"].T)
    return {"prediction": last @ params["output"], "states": states, "kept": batch["x"].T > -1}


def hidden(outputs):
    """Time-major, not linear, and masked by an output that has no derivative."""
    return jnp.sin(outputs["states"]) * outputs["kept"][:, :, None]


def errors(outputs, batch):
    return (outputs["prediction"] - batch["y"]) ** 2 / 2


def mean_loss(outputs, batch):
    return errors(outputs, batch).mean()


def weighted_loss(outputs, batch):
    return errors(outputs, batch) @ batch["weight"], batch["weight"].sum()


def operator(batch=BATCH, loss_fn=mean_loss, hidden_fn=hidden, **options):
    part = optimizers.StructuralDamping(hidden_fn, strength=STRENGTH)
    return part.operator(forward, loss_fn, PARAMS, KEY, batch=batch, **options)


@functools.cache
def dense_parts():
    """Return the residuals, their Jacobian, and that of the hidden states."""

    def residuals(params, batch):
        return forward(params, batch)["prediction"] - batch["y"]

    def parts():
        of_states = oracles.dense_jacobian(lambda p, b: hidden(forward(p, b)), PARAMS, BATCH)
        return residuals(PARAMS, BATCH), oracles.dense_jacobian(residuals, PARAMS, BATCH), of_states

    return jax.device_get(jax.jit(parts)())


def dense(weights=1.0, total=EXAMPLES):
    """Return the damped matrix."""
    _, j, k = dense_parts()
    return ((weights * j.T) @ j + DAMPING * STRENGTH * k.T @ k) / total + DAMPING * IDENTITY


def test_damping_adds_the_hidden_matrix_and_a_shift_does_not():
    def products():
        undamped = operator()
        damped = undamped.damped(0.3).shifted(DECAY).damped(DAMPING - 0.3)
        return undamped @ VECTOR, damped.to_dense(), damped.gram([VECTOR, PARAMS])

    product, matrix, gram = jax.jit(products)()
    _, j, _ = dense_parts()
    expected, vectors = dense() + DECAY * IDENTITY, np.stack([flat(VECTOR), flat(PARAMS)])
    assert_close(product, j.T @ j @ flat(VECTOR) / EXAMPLES)
    assert_close(matrix, expected)
    assert_close(gram, vectors @ expected @ vectors.T)


def test_a_summed_loss_sums_the_hidden_matrix():
    def product():
        summed = operator(loss_fn=lambda *args: errors(*args).sum(), reduction="sum")
        return summed.damped(DAMPING) @ VECTOR

    assert_close(jax.jit(product)(), dense(total=1) @ flat(VECTOR))


def test_samples_have_the_covariance_of_the_matrix_without_its_shift():
    def samples():
        damped = operator().damped(DAMPING)
        return jax.vmap(damped.sample)(jax.random.split(KEY, 20_000))

    rows = np.concatenate([x.reshape(len(x), -1) for x in jax.jit(samples)().values()], axis=1)
    assert_close(rows.T @ rows / len(rows), dense() - DAMPING * IDENTITY, 0.03)


def test_micro_batches_on_devices_give_the_whole_batch_s_matrix_and_sample():
    def results(batch, **options):
        damped = operator(batch, weighted_loss, **options).damped(DAMPING)
        return damped @ VECTOR, damped.sample(KEY)

    split = jax.shard_map(
        functools.partial(results, microbatch_size=1, axis_name="data"),
        mesh=Mesh(jax.devices()[:2], ("data",)),
        in_specs=P("data"),
        out_specs=P(),
    )
    product, sample = jax.jit(split)(BATCH)
    assert_close(product, dense(BATCH["weight"], BATCH["weight"].sum()) @ flat(VECTOR))
    assert_close(sample, jax.jit(lambda: results(BATCH)[1])())


def test_a_product_is_two_passes_along_the_sequence():
    def count_passes():
        traced = jax.make_jaxpr(operator().damped(DAMPING))(VECTOR)
        passes.append(str(traced).count("scan["))

    passes = []
    jax.eval_shape(count_passes)
    assert passes == [2]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (optimizers.hessian_free, {}),
        # Backtracking may prefer an earlier iterate, so the first must already be the solution.
        (optimizers.martens_hessian_free, dict(preconditioner=ParameterSpace())),
    ],
    ids=["hessian_free", "martens"],
)
@pytest.mark.rotating
def test_the_first_step_solves_the_structurally_damped_system(make, options):
    optimizer = make(
        forward,
        mean_loss,
        curvature=optimizers.StructuralDamping(hidden, strength=STRENGTH),
        init_damping=DAMPING,
        weight_decay=DECAY,
        line_search=optimizers.Armijo(corrections=0),
        **options,
    )
    step = jax.jit(lambda: optimizer.update(None, optimizer.init(PARAMS), PARAMS, batch=BATCH))
    residuals, j, _ = dense_parts()
    gradient = j.T @ residuals / EXAMPLES + DECAY * flat(PARAMS)
    assert_close(step()[0], -np.linalg.solve(dense() + DECAY * IDENTITY, gradient))


def test_an_exact_preconditioner_inverts_the_hidden_matrix_too():
    solve = jax.jit(lambda: ParameterSpace().inverse(None, operator().damped(DAMPING))(VECTOR))
    assert_close(solve(), np.linalg.solve(dense(), flat(VECTOR)))


def test_a_sampling_preconditioner_learns_from_the_structurally_damped_matrix():
    class KeepsAProduct:
        def init(self, params):
            return params

        def update(self, state, operator, key):
            return operator @ VECTOR

        def inverse(self, state, operator):
            return Inverse(lambda residual: residual)

    optimizer = optimizers.hessian_free(
        forward,
        mean_loss,
        curvature=optimizers.StructuralDamping(hidden, strength=STRENGTH),
        preconditioner=KeepsAProduct(),
        init_damping=DAMPING,
    )
    step = jax.jit(lambda: optimizer.update(None, optimizer.init(PARAMS), PARAMS, batch=BATCH))
    assert_close(step()[1].preconditioner_state, dense() @ flat(VECTOR))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="hidden_fn is 'states'"):
        optimizers.StructuralDamping("states")
    with pytest.raises(ValueError, match="strength is -1"):
        optimizers.StructuralDamping(hidden, strength=-1)
    with pytest.raises(TypeError, match="hidden_fn must return floating-point"):
        jax.eval_shape(lambda: operator(hidden_fn=lambda o: o["kept"]).damped(1.0) @ VECTOR)


def test_states_that_the_loss_ignores_are_not_taken_for_residuals():
    part = optimizers.StructuralDamping(hidden)
    optimizer = optimizers.hessian_free(forward, mean_loss, curvature=part)
    assert "compares with data" in optimizers.explain(optimizer, PARAMS, batch=BATCH)
