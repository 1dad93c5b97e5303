"""`minimize` against SciPy, on a decaying exponential with an offset."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import optimizers
from curvature import Status
from curvature.preconditioners import Kronecker
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")
TIMES = np.linspace(0, 4, 25)
START, TRUTH = np.array([1.0, 0.3, 0.0]), np.array([3.0, 1.2, 0.5])
MAX_STEPS = 400


def curve(params, times, xp=np):
    return params[0] * xp.exp(-params[1] * times) + params[2]


NOISY = curve(TRUTH, TIMES) + 0.05 * normal(0, 25)
SOLUTION = scipy.optimize.least_squares(
    lambda p: curve(p, TIMES) - NOISY, START, jac="cs", xtol=1e-15, ftol=1e-15, gtol=1e-15
).x


def forward_fn(params, batch, context):
    values = curve(params / context["units"], batch["t"], jnp)
    # A `slope` of −1 reverses the derivative and leaves the value, so that every step goes uphill.
    frozen = jax.lax.stop_gradient(values)
    return frozen + context["slope"] * (values - frozen)


def loss_fn(values, batch):
    return jnp.mean((values - batch["y"]) ** 2) / 2


@jax.jit
def compiled_fit(start, y, context, init_damping, rate, rtol):
    optimizer = optax.chain(
        optimizers.hessian_free(forward_fn, loss_fn, init_damping=init_damping, learning_rate=rate)
    )
    batch = {"t": TIMES, "y": y}
    return optimizers.minimize(
        optimizer, start, batch=batch, context=context, max_steps=MAX_STEPS, rtol=rtol
    )


def fit(start=START, y=NOISY, units=(1, 1, 1), slope=1.0, init_damping=None, rate=1.0, rtol=1e-9):
    context = {"units": np.array(units, float), "slope": slope}
    return jax.device_get(compiled_fit(start * units, y, context, init_damping, rate, rtol))


def test_minimize_converges_to_the_fit_of_scipy():
    result = fit()
    assert result.status == Status.CONVERGED and result.steps < 50
    assert_close(result.params, SOLUTION, 1e-7)
    assert result.state[0].count == result.steps


def test_a_fit_without_residual_converges_to_the_truth():
    result = fit(y=curve(TRUTH, TIMES))
    assert result.status == Status.CONVERGED
    assert_close(result.params, TRUTH)


@pytest.mark.parametrize(
    "start",
    [TRUTH, SOLUTION],
    ids=["zero_gradient", "rounding_gradient"],
)
def test_a_start_at_the_minimum_has_converged(start):
    result = fit(start, y=curve(TRUTH, TIMES) if start is TRUTH else NOISY)
    assert result.status == Status.CONVERGED and result.steps < 50
    assert_close(result.params, start, 1e-7)


@pytest.mark.parametrize("first_unit", [1e-8, 1e-3, 1, 1e6])
def test_badly_scaled_parameters_are_each_fitted(first_unit):
    for others in itertools.product([1e-9, 1e-6, 1, 1e4, 1e9], repeat=2):
        units = first_unit, *others
        result = fit(units=units)
        assert result.status == Status.CONVERGED, units
        np.testing.assert_allclose(result.params / units, SOLUTION, rtol=1e-6, err_msg=str(units))


def test_a_loose_tolerance_stops_sooner():
    loose = fit(rtol=1e-2)
    assert loose.status == Status.CONVERGED and loose.steps < fit().steps
    assert_close(loose.params, SOLUTION, 1e-2)


@pytest.mark.parametrize("init_damping", [1e12, 1e30])
def test_steps_that_a_huge_damping_holds_back_are_not_convergence(init_damping):
    result = fit(init_damping=init_damping)
    assert result.status == Status.CONVERGED
    assert_close(result.params, SOLUTION, 1e-7)


@pytest.mark.parametrize("init_damping", [1e5, pytest.param(1e12, marks=pytest.mark.slow)])
def test_without_a_damping_rule_the_damping_stays(init_damping):
    optimizer = optimizers.hessian_free(
        lambda x: x, lambda x: (x - 2) ** 2, init_damping=init_damping, damping_rule=None
    )
    result = optimizers.minimize(optimizer, 1.0, rtol=1e-3)
    assert (result.status, result.state.damping) == (Status.MAX_ITERATIONS, init_damping)


def test_refused_steps_are_not_convergence():
    result = fit(slope=-1.0)
    assert result.status != Status.CONVERGED
    assert_close(result.params, START, 1e-9)


@pytest.mark.parametrize("rate", [0.0, 1e-12])
def test_steps_that_the_learning_rate_holds_back_are_not_convergence(rate):
    result = fit(rate=rate)
    assert (result.status, result.steps) == (Status.MAX_ITERATIONS, MAX_STEPS)


def test_nan_in_the_data_is_reported_without_spending_the_budget():
    result = fit(y=np.append(np.nan, NOISY[1:]))
    assert result.status == Status.NON_FINITE and result.steps < 10
    np.testing.assert_array_equal(result.params, START)


def test_without_jit_or_a_batch_minimize_solves_the_problem_of_rosenbrock():
    def residuals(p):
        return 10 * (p["y"] - p["x"] ** 2), 1 - p["x"]

    optimizer = optimizers.hessian_free(residuals, lambda r: r[0] ** 2 + r[1] ** 2)
    result = optimizers.minimize(optimizer, {"x": -1.2, "y": 1.0})
    assert result.status == Status.CONVERGED
    assert_close(result.params, [1, 1], 1e-7)


@functools.partial(jax.jit, static_argnames="iterations")
def compiled_kronecker_fit(params, x, y, iterations):
    optimizer = optimizers.hessian_free(
        lambda params, batch: batch["x"] @ params,
        loss_fn,
        preconditioner=Kronecker(iterations=iterations),
    )
    return optimizers.minimize(optimizer, params, batch={"x": x, "y": y})


def kronecker_fit(condition, noise, iterations, calls=1):
    """Return the status of a linear fit in float32, and its loss over NumPy's, minus one."""
    left, right = np.linalg.qr(normal(1, 60, 12))[0], np.linalg.qr(normal(2, 12, 12))[0]
    x = 8 * left * np.geomspace(1, 1 / condition, 12) @ right
    y = x @ normal(3, 12) + noise * normal(4, 60)
    params = jnp.zeros(12, np.float32)
    for _ in range(calls):
        result = compiled_kronecker_fit(params, np.float32(x), np.float32(y), iterations)
        params = result.params
    loss = np.sum((x @ np.asarray(result.params) - y) ** 2)
    return result.status, loss / np.linalg.lstsq(x, y)[1][0] - 1


@pytest.mark.parametrize("iterations", [1, pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("noise", [1, 0.01])
@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.rotating("iterations")
def test_a_crawl_of_short_solves_is_not_convergence(calls, noise, iterations):
    status, excess = kronecker_fit(1e4, noise, iterations, calls)
    assert status == Status.MAX_ITERATIONS or excess < 1e-3


@pytest.mark.parametrize("noise", [1, 0.01, 0.001])
def test_a_well_conditioned_fit_converges_at_one_iteration_a_step(noise):
    status, excess = kronecker_fit(3, noise, 1)
    assert status == Status.CONVERGED and excess < 1e-4


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (6, {}),
        pytest.param(60, {}, marks=pytest.mark.slow),
        (6, {"learning_rate": 0.5}),
        pytest.param(40, {"preconditioner": None, "step_rule": None}, marks=pytest.mark.slow),
    ],
)
def test_a_linear_fit_within_bounds_is_scipys_and_never_leaves_them(size, options):
    seen = []

    def forward_fn(params, batch):
        jax.debug.callback(lambda x: seen.append((x.min(), x.max())), params)
        return batch["x"] @ params

    @jax.jit
    def bounded_fit(batch):
        optimizer = optimizers.hessian_free(forward_fn, loss_fn, **options)
        return optimizers.minimize(optimizer, np.zeros(size), batch=batch, bounds=(0, 0.3))

    for seed in range(5):
        # The columns are alike, so that clipping the free solution would be far off.
        x = normal(seed, 2 * size, size) + 2 * normal(seed + 10, 2 * size, 1)
        y = x @ (0.15 + 0.3 * normal(seed + 20, size))
        result = bounded_fit({"x": x, "y": y})
        expected = scipy.optimize.lsq_linear(x, y, (0, 0.3), method="bvls", tol=1e-14)
        assert result.status == Status.CONVERGED
        # Relative to the box, since a solution may be all zeros.
        np.testing.assert_allclose(result.params, expected.x, rtol=0, atol=3e-7)
        np.testing.assert_array_equal(np.isin(result.params, [0, 0.3]), expected.active_mask != 0)
    jax.effects_barrier()
    assert np.min(seen) >= 0 and np.max(seen) <= 0.3


@pytest.mark.parametrize("given", ["value_fn", pytest.param("grads", marks=pytest.mark.slow)])
def test_a_wrapper_may_read_the_state_and_bring_its_own_objective(given):
    scales, target = np.array([1e3, 1e-3]), np.array([2e-3, 5e3])
    misfit = lambda params: scales * (params - target)  # noqa: E731
    inner = optimizers.hessian_free(misfit, lambda r: r @ r / 2, line_search=None)
    objective = lambda params: jnp.sum((misfit(params) - 1) ** 2) / 2  # noqa: E731

    def update(grads, state, params, **keywords):
        assert state.count.shape == state.damping.shape == state.info.loss.shape == ()
        if given == "grads":
            return inner.update(jax.grad(objective)(params), state, params, value_fn=objective)
        return inner.update(None, state, params, value_fn=objective)

    found = optimizers.minimize(optax.GradientTransformationExtraArgs(inner.init, update), target)
    np.testing.assert_allclose(found.params, target + 1 / scales, rtol=1e-7)
