"""Each matrix can be the optimizer's curvature."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvature
import optimizers
from curvature import likelihoods
from curvature.preconditioners import Kronecker
from tests import oracles, tiny_models
from tests.oracles import assert_close, flat

pytestmark = pytest.mark.usefixtures("float64")

MODEL = tiny_models.mlp(hidden=2)
DAMPING = 2.0


@dataclasses.dataclass(frozen=True)
class Mixture:
    """A user's own part: a sum that holds JᵀJ."""

    def operator(self, forward_fn, loss_fn, params, key, *, reduction, **options):
        J = curvature.jacobian(forward_fn, params, **options)
        return curvature.gauss_newton(forward_fn, loss_fn, params, **options) + J.T @ J / 8


def dense_empirical_fisher(forward_fn, loss_fn, params, batch):
    singles = jax.tree.map(lambda leaf: leaf[:, None], batch)
    rows = jax.vmap(lambda one: oracles.dense_gradient(forward_fn, loss_fn, params, one))(singles)
    return rows.T @ rows / len(rows)


def dense_mixture(forward_fn, loss_fn, params, batch):
    j = oracles.dense_jacobian(forward_fn, params, batch)
    return oracles.dense_gauss_newton(forward_fn, loss_fn, params, batch) + j.T @ j / 8


def train(optimizer, params, batch, steps):
    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(None, state, params, batch=batch)
        return (optax.apply_updates(params, updates), state), (updates, state.info)

    run = jax.jit(lambda: jax.lax.scan(step, (params, optimizer.init(params)), length=steps))
    (params, _), (updates, infos) = run()
    return params, updates, infos


@pytest.mark.parametrize(
    ("part", "oracle", "tolerance"),
    [
        (optimizers.Hessian(), oracles.dense_hessian, 1e-9),
        (optimizers.Fisher(likelihoods.Categorical()), oracles.dense_gauss_newton, 1e-9),
        (optimizers.EmpiricalFisher(), dense_empirical_fisher, 1e-9),
        (
            optimizers.SampledFisher(likelihoods.Categorical(), num_samples=5000),
            oracles.dense_gauss_newton,
            0.005,
        ),
        (Mixture(), dense_mixture, 1e-9),
    ],
    ids=["hessian", "fisher", "empirical_fisher", "sampled_fisher", "mixture"],
)
@pytest.mark.rotating
def test_a_tightly_solved_step_is_the_dense_solve_with_that_matrix(part, oracle, tolerance):
    optimizer = optimizers.hessian_free(
        *MODEL[:2],
        curvature=part,
        preconditioner=Kronecker() if isinstance(part, Mixture) else None,
        init_damping=DAMPING,
        stopping_rule=curvature.Residual(rtol=1e-13),
        step_rule=None,
        line_search=None,
    )
    _, updates, _ = train(optimizer, MODEL.params, MODEL.batch, 1)
    matrix, gradient = jax.jit(lambda: (oracle(*MODEL[:4]), oracles.dense_gradient(*MODEL[:4])))()
    expected = -np.linalg.solve(matrix + DAMPING * np.eye(len(matrix)), gradient)
    assert_close(updates, expected, tolerance)


@pytest.mark.parametrize(
    "part",
    [optimizers.EmpiricalFisher(), optimizers.SampledFisher(likelihoods.Categorical())],
    ids=["empirical_fisher", "sampled_fisher"],
)
@pytest.mark.rotating
def test_the_outer_product_matrices_train_with_the_defaults(part):
    model = tiny_models.mlp()
    optimizer = optimizers.hessian_free(*model[:2], curvature=part)
    _, _, infos = train(optimizer, model.params, model.batch, 100)
    assert infos.loss[-1] < infos.loss[0] / 10


@pytest.mark.parametrize(
    "options",
    [{}, {"step_rule": None}, {"step_rule": optimizers.Backtracking()}],
    ids=["subspace", "last_iterate", "backtracking"],
)
@pytest.mark.rotating
def test_newton_cg_leaves_a_saddle_along_negative_curvature(options):
    # (xy − 1)² has a saddle at zero. The gradient at the start is its direction of curvature −2.
    optimizer = optimizers.hessian_free(
        lambda p: p[:1] * p[1:],
        lambda product: jnp.sum((product - 1) ** 2),
        curvature=optimizers.Hessian(),
        init_damping=1e-3,
        **options,
    )
    params, _, infos = train(optimizer, np.array([0.01, 0.01]), None, 40)
    assert infos.cg_status[0] == curvature.Status.NEGATIVE_CURVATURE
    assert infos.loss[2] < infos.loss[0]
    assert np.all(np.diff(infos.loss) <= 1e-15)
    assert_close(np.prod(flat(params)), 1.0, 1e-8)


def normal_loss(outputs, batch):
    mean, log_std = outputs
    return ((mean - batch["x"]) * jnp.exp(-log_std)) ** 2 / 2 + log_std


def entropies(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])


NATURAL = {
    "exact": (optimizers.Fisher(likelihoods.Categorical()), entropies),
    "sampled": (optimizers.SampledFisher(likelihoods.Categorical()), entropies),
    "normal": (optimizers.Fisher(likelihoods.DiagonalGaussian()), normal_loss),
}


@pytest.mark.parametrize("name", NATURAL)
@pytest.mark.rotating
def test_natural_gradient_steps_do_not_depend_on_how_the_loss_is_averaged(name):
    part, terms = NATURAL[name]
    batch = {"x": oracles.normal(0, 4, 50, 3), "y": tiny_models.labels(3, 4, 50)}

    def forward_fn(weights, batch):
        outputs = batch["x"] @ weights
        return (outputs, outputs / 4) if name == "normal" else outputs

    @jax.jit
    def steps(divisor):
        def loss_fn(outputs, batch):
            return terms(outputs, batch).sum() / divisor

        optimizer = optimizers.hessian_free(forward_fn, loss_fn, curvature=part)
        weights = oracles.normal(1, 3, 3) / 4
        matrix = part.operator(forward_fn, loss_fn, weights, jax.random.key(0), batch=batch)
        plain = curvature.fisher(forward_fn, part.likelihood, weights, batch=batch)
        return train(optimizer, weights, batch, 3)[1], matrix @ weights, plain @ weights

    over_positions, matrix, plain = steps(4.0 * 50)
    assert_close(over_positions, steps(1.0)[0], 1e-7)
    if name != "sampled":
        assert_close(matrix, plain / 50)
