"""What `hessian_free` chooses for a problem, and how its steps then do."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimizers
from benchmarks.population import steps as population
from curvature import Status
from tests.oracles import normal

EQUATION, SAMPLES = population.FUNCTIONS["equation"], population.FUNCTIONS["samples"]


def explained(functions, width, outputs, points, dtype="float32", wrap=lambda x: x, **options):
    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    params = [shaped(width), shaped(1, width), shaped(width, width), shaped(width, outputs, 1)]
    batch = shaped(points), shaped(1) if functions is EQUATION else shaped(points, outputs)
    with jax.enable_x64(dtype == "float64"):
        optimizer = wrap(optimizers.hessian_free(*functions, **options))
        text = optimizers.explain(optimizer, params, batch=batch, context=shaped(outputs))
    return dict((part.strip() for part in line.split(":", 1)) for line in text.splitlines())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_equation_is_solved_whatever_its_residuals_its_points_and_its_precision(dtype):
    for width, outputs, points in itertools.product([24, 110], [1, 5, 20], [100, 4000]):
        plan = explained(EQUATION, width, outputs, points, dtype)
        assert "descent" not in plan["Method"], plan


def test_mini_batches_of_a_large_model_descend_and_hold_no_other_state(caplog):
    with jax.log_compiles():
        plan = explained(SAMPLES, 2000, 10, 128, wrap=optax.chain)
    assert "Compiling" not in caplog.text
    assert plan["Method"].startswith("Kronecker descent") and plan["Solver"] == "none"
    # The last step, and descent's momentum, travel and factors.
    assert float(plan["State"].split("or ")[1].split()[0]) < 3.5


@pytest.mark.parametrize("shape", [(EQUATION, 12, 1, 400, "float64"), (SAMPLES, 500, 10, 128)])
def test_naming_a_damping_rule_changes_no_other_choice(shape):
    assert explained(*shape, damping_rule=optimizers.LevenbergMarquardt()) == explained(*shape)


def test_the_budget_follows_the_memory_of_the_device(monkeypatch):
    assert explained(EQUATION, 100, 1, 4000)["Solver"].startswith("Sketch")
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**36})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert explained(EQUATION, 100, 1, 4000)["Solver"].startswith("OutputSpace")


def train(optimizer, params, batches):
    def step(carry, batch):
        updates, state = optimizer.update(None, carry[1], carry[0], batch=batch)
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]


def test_a_coefficient_in_any_unit_is_found_in_a_plain_loop(float64):
    @jax.jit
    def fit(unit):
        def residuals(p, x):
            return jnp.stack([p["modulus"] / unit * p["slope"] * x - 6 * x, p["slope"] - 3 + 0 * x])

        optimizer = optimizers.hessian_free(residuals, lambda r, _: jnp.mean(r**2))
        return train(optimizer, {"modulus": unit, "slope": 1.0}, normal(0, 40, 8))["modulus"] / unit

    np.testing.assert_allclose([fit(unit) for unit in (1e-11, 1.0, 1e11)], 2, rtol=1e-6)


def test_reusing_each_noisy_batch_costs_little_more_than_its_fewer_examples():
    x, truth = np.float32(normal(0, 400, 40, 30)), normal(1, 30)
    y = np.float32(x @ truth + normal(2, 400, 40))
    optimizer = optimizers.hessian_free(
        lambda w, b: b[0] @ w, lambda z, b: jnp.mean((z - b[1]) ** 2)
    )
    rows = np.arange(400) // 4
    found = train(optimizer, jnp.zeros(30), (x[rows], y[rows]))
    # The exact fit to one batch errs by 30 / (40 − 30 − 1).
    assert np.sum((found - truth) ** 2) < 0.3


@pytest.mark.slow
def test_minimize_in_float32_finds_the_flat_directions_of_a_model_with_many_outputs():
    left, right = (np.linalg.qr(normal(n, n, 30))[0] for n in (60, 30))
    design, truth = (
        np.float32(left * np.where(np.arange(30) < 27, 1, 1e-4) @ right),
        normal(0, 30, 8),
    )
    y = np.float32(design @ truth)
    optimizer = optimizers.hessian_free(lambda w: design @ w, lambda z: jnp.mean((z - y) ** 2))
    found = optimizers.minimize(optimizer, jnp.zeros((30, 8)))
    assert found.status == Status.CONVERGED
    np.testing.assert_allclose(found.params, truth, atol=0.03)


def size_of(program):
    """Count the equations of a jaxpr, with those inside its loops and branches."""
    return sum(
        1 + sum(map(size_of, jax.tree.leaves(e.params))) for e in getattr(program, "eqns", ())
    )


@pytest.mark.parametrize(
    ("name", "cap"),
    [("equation", 3000), ("samples", 2700), ("least_squares", 1700), ("minimize", 760)],
)
def test_each_program_stays_small(name, cap):
    if name in population.FUNCTIONS:
        outputs = 1 if name == "equation" else 10
        params, rates = population.problem(
            population.Draw(0, 18, outputs, 0, name, "float32", True, 0)
        )
        batch = np.zeros(500), np.zeros(1 if name == "equation" else (500, outputs))
        optimizer = optimizers.hessian_free(*population.FUNCTIONS[name])
        state = jax.eval_shape(optimizer.init, params)
        traced = jax.make_jaxpr(
            lambda *args: optimizer.update(None, *args, batch=batch, context=rates)
        )(state, params)
    else:
        fn = jnp.sin if name == "least_squares" else lambda x: jnp.sin(x).sum()
        traced = jax.make_jaxpr(lambda x: getattr(optimizers, name)(fn, x))(np.ones(3))
    assert size_of(traced) < cap


def test_explaining_a_jitted_optimizer_leaves_its_steps_as_they_are():
    inner = optimizers.hessian_free(lambda w, x: w * x - 1, lambda r, _: r @ r, init_damping=0.0)
    jitted = optax.GradientTransformationExtraArgs(inner.init, jax.jit(inner.update))
    start, keywords = jnp.zeros(()), {"batch": jnp.full(2, 4.0), "context": None}
    optimizers.explain(jitted, start, **keywords)
    assert jitted.update(None, inner.init(start), start, **keywords)[0] == pytest.approx(0.25)
