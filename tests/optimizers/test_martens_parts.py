"""Damping, line search and backtracking against the same steps worked out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg

import curvature
import optimizers
from curvature import preconditioners
from tests import oracles, tiny_models
from tests.oracles import assert_close, flat

pytestmark = pytest.mark.usefixtures("float64")
DAMPING = 0.01


@jax.jit
def fit_logarithm(target, gradient, rate):
    """Take one step on ½(log θ − target)² from θ = 1, where G = 1 and g = −target."""
    optimizer = optimizers.martens_hessian_free(
        jnp.log,
        lambda output: (output - target) ** 2 / 2,
        learning_rate=rate,
        init_damping=DAMPING,
        preconditioner=None,
    )
    return optimizer.update(gradient, optimizer.init(1.0), 1.0)


def decrease(target, step):
    with np.errstate(invalid="ignore"):
        return target**2 / 2 - (np.log(1 + step) - target) ** 2 / 2


def reduction_ratio(target):
    step = target / (1 + DAMPING)
    return decrease(target, step) / (target * step - step**2 / 2)


@pytest.mark.parametrize(
    ("target", "ratio", "factor"),
    [(2.0, 0.79, 2 / 3), (3.0, 0.71, 1), (22.0, 0.26, 1), (26.0, 0.24, 1.5), (-0.95, -2.9, 1.5)],
)
def test_the_damping_follows_the_reduction_ratio(target, ratio, factor):
    assert reduction_ratio(target) == pytest.approx(ratio, rel=0.03)
    _, state = fit_logarithm(target, -target, 1.0)
    assert_close(state.info.reduction_ratio, reduction_ratio(target))
    assert_close(state.damping, factor * DAMPING)


def test_a_step_that_leads_to_nan_raises_the_damping():
    assert np.isnan(reduction_ratio(-3.0))
    assert_close(fit_logarithm(-3.0, 3.0, 1.0)[1].damping, 1.5 * DAMPING)


@pytest.mark.parametrize(
    ("target", "rate", "shrinks"),
    [
        (2.0, 1.0, 0),
        (2.0, 0.3, 0),
        (-0.95, 1.0, 1),
        (-3.0, 1.0, 5),
        (1000.0, 1.0, 2),
        (-3.0, 0.5, 2),
    ],
    ids=["whole", "scaled", "uphill", "nan", "too_little_decrease", "scaled_nan"],
)
def test_the_line_search_takes_the_first_length_that_meets_the_armijo_condition(
    target, rate, shrinks
):
    steps = rate * 0.8 ** np.arange(60) * target / (1 + DAMPING)
    assert np.argmax(decrease(target, steps) >= 0.01 * target * steps) == shrinks
    update, state = fit_logarithm(target, -target, rate)
    assert state.info.accepted
    assert_close(update, steps[shrinks])


def test_a_line_search_that_finds_no_decrease_gives_a_zero_step_and_more_damping():
    update, state = fit_logarithm(-0.5, -0.5, 1.0)
    assert float(update) == 0 and not state.info.accepted
    assert_close(state.damping, 1.5 * DAMPING)


@jax.jit
def walk_back(values):
    """Backtrack over iterates 0, 1, 2, ..., whose objectives are `values`."""
    iterates = np.arange(len(values), dtype=float)
    return optimizers.cg_backtracking(iterates, lambda x: values[x.astype(int)], 0.0)


@pytest.mark.parametrize(
    ("values", "chosen"),
    [
        ([4, 3, 2, 1], 3),
        ([1, 2, 3, 4], 0),
        ([0, 5, 2, 3], 2),
        ([3, 1, 2, 2], 3),
        ([3, 2, np.inf, np.nan], 1),
        ([0, np.nan, 2, 3], 2),
    ],
)
def test_backtracking_stops_at_the_first_local_minimum_from_the_end(values, chosen):
    assert tuple(map(float, walk_back(np.array(values, float)))) == (chosen, values[chosen])


def test_backtracking_takes_the_iterates_of_a_solve_that_stopped_early():
    values, b = jnp.arange(1.0, 7.0), jnp.ones(6)
    solve = curvature.conjugate_gradient(lambda v: values * v, b, keep_iterates=True)
    assert len(np.unique(solve.iterates, axis=0)) == 2 < len(solve.iterates)
    for target in (solve.iterates[0], b / values):
        step, _ = optimizers.cg_backtracking(
            solve.iterates, lambda x, target=target: jnp.sum((x - target) ** 2), jnp.zeros(6)
        )
        assert_close(step, target, 1e-4)


def test_martens_backtracks_and_then_starts_from_the_last_iterate_instead():
    # The last output is a penalty on long steps, which the model at zero does not see.
    scales, target, gain = np.sqrt(np.linspace(0.01, 1, 60)), np.ones(60), 0.0074

    def residuals(x, xp=np):
        return xp.append(scales * x - target, gain * x @ x)

    def expected_step(x, start):
        jacobian = np.vstack([np.diag(scales), 2 * gain * x])
        matrix, iterates = jacobian.T @ jacobian + DAMPING * np.eye(60), []
        scipy.sparse.linalg.cg(
            matrix, -jacobian.T @ residuals(x), x0=start, rtol=0, maxiter=12,
            callback=lambda iterate: iterates.append(iterate.copy()),
        )  # fmt: skip
        kept = [iterates[i - 1] for i in (5, 7, 9, 11, 12)]
        values = [np.sum(residuals(x + iterate) ** 2) for iterate in kept]
        while len(values) > 1 and values[-2] < values[-1]:
            values.pop()
        return kept[len(values) - 1], len(values), kept[-1]

    optimizer = optimizers.martens_hessian_free(
        lambda x: residuals(x, jnp),
        lambda r: r @ r / 2,
        init_damping=DAMPING,
        preconditioner=None,
        stopping_rule=curvature.Residual(rtol=0.0, max_iterations=12),
        line_search=None,
        damping_rule=None,
    )
    update, origin = jax.jit(optimizer.update), np.zeros(60)
    first, place, last_iterate = expected_step(origin, origin)
    assert 1 < place < 5
    found, state = update(None, jax.jit(optimizer.init)(origin), origin)
    assert_close(found, first)
    assert_close(update(None, state, first)[0], expected_step(first, 0.95 * last_iterate)[0])


@pytest.mark.parametrize(
    ("named_optimizer", "options"),
    [
        (optimizers.martens_hessian_free, dict(step_rule=None)),
        (optimizers.hessian_free, dict()),
        pytest.param(
            optimizers.hessian_free,
            dict(preconditioner=preconditioners.Kronecker()),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["martens", "defaults", "kronecker"],
)
@pytest.mark.rotating
def test_a_tightly_solved_step_is_the_damped_gauss_newton_step(named_optimizer, options):
    forward_fn, loss_fn, params, batch, _ = tiny_models.mlp()
    tight = curvature.Residual(rtol=1e-13, max_iterations=200)
    optimizer = named_optimizer(
        forward_fn, loss_fn, init_damping=0.1, stopping_rule=tight, line_search=None, **options
    )

    @jax.jit
    def step(params):
        problem = forward_fn, loss_fn, params, batch
        updates, state = optimizer.update(None, optimizer.init(params), params, batch=batch)
        return (
            updates,
            state,
            oracles.dense_gauss_newton(*problem),
            oracles.dense_gradient(*problem),
        )

    updates, state, matrix, gradient = jax.device_get(step(params))
    assert state.info.cg_status == curvature.Status.CONVERGED
    assert_close(flat(updates), -np.linalg.solve(matrix + 0.1 * np.eye(len(matrix)), gradient))


def test_a_first_step_that_leaves_its_model_is_refused_for_a_higher_damping():
    # At 1.2 the slope of arctan is 1 / 2.44, and a nearly undamped step lands near −0.9.
    optimizer = optimizers.martens_hessian_free(jnp.arctan, lambda z: z**2 / 2)
    start, update = jnp.array(1.2), jax.jit(optimizer.update)
    first, state = update(None, optimizer.init(start), start)
    assert first == 0 and not state.info.accepted
    np.testing.assert_allclose(state.damping, 2.44**-2, rtol=1e-5)
    second, _ = update(None, state, start)
    np.testing.assert_allclose(second, -np.arctan(1.2) * 2.44 / 2, rtol=1e-5)
