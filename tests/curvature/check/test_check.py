import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
from tests.checked import (
    BATCH,
    PARAMS,
    assert_healthy,
    check,
    kinds,
    mean_error,
    network,
    normal,
    only_finding,
)
from tests.families import FAMILIES

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=() if (name, seed) == ("classifier", 0) else slow)
        for name in FAMILIES
        for seed in range(3)
    ],
)
def test_the_model_families_are_healthy_in_float32(name, seed):
    report = check(*FAMILIES[name](seed, "float32"))
    if name == "wide_resnet":
        only_finding(report, "coupled_examples")
        assert not report.undecided, report
    else:
        assert_healthy(report)


def test_check_compiles_four_programs_and_leaves_the_configuration_alone(caplog):
    with jax.debug_nans(True), jax.log_compiles(True), caplog.at_level(logging.WARNING):
        before = dict(jax.config.values)
        assert_healthy(check())
        assert jax.config.values == before
    assert (
        sum(record.getMessage().startswith("Compiling jit(run)") for record in caplog.records) == 4
    )
    assert jnp.zeros(1).dtype == jnp.float32


def test_only_a_layer_that_is_never_called_is_unused():
    # A layer of zeros hides the one before it, and dead units hide their own, but only for now.
    params = {**PARAMS, "head": np.zeros((4, 2)), "dead": np.full(4, -50.0)}
    params["spare"] = {"kernel": normal(2, 2), "empty": np.zeros(0)}

    def forward(params, batch):
        return network(lambda x: jnp.tanh(x) + jax.nn.relu(params["dead"]))(params, batch)

    finding = only_finding(check(forward, params=params), "unused_parameters")
    assert finding.paths == ("params['spare']['kernel']",)
    assert finding.paths[0] in finding.message


def test_a_sigmoid_inside_the_loss_is_not_convex():
    def forward(params, batch):
        return {"plain": network()(params, batch), "logits": network(jnp.sin)(params, batch)}

    def loss_fn(outputs, batch):
        squashed = jax.nn.sigmoid(outputs["logits"])
        return 100 * mean_error(outputs["plain"], batch) + mean_error(squashed, batch)

    assert only_finding(check(forward, loss_fn), "nonconvex_loss").paths == ("outputs['logits']",)


@slow
def test_a_loss_that_is_convex_only_near_its_minimum_is_found_at_that_minimum():
    fitted = {**BATCH, "y": np.tanh(BATCH["x"] @ PARAMS["hidden"]) @ PARAMS["head"]}
    report = check(loss_fn=lambda y, batch: jnp.log1p((y - batch["y"]) ** 2).mean(), batch=fitted)
    assert "nearby parameters" in only_finding(report, "nonconvex_loss").message


def test_nan_in_the_batch_is_named_and_nothing_is_verified():
    inputs = BATCH["x"].copy()
    inputs[4, 1] = np.nan
    report = check(batch={**BATCH, "x": inputs})
    finding = only_finding(report, "non_finite")
    assert (finding.paths, finding.examples) == (("batch['x']",), (4,))
    assert not report.verified and len(report.undecided) == 6


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (lambda bias: jnp.log1p(jnp.exp(bias + 100)), "The loss is inf"),
        (jnp.linalg.norm, "derivative of the model with respect to params['bias']"),
        pytest.param(lambda bias: jnp.abs(bias) ** 1.5, "curvature products", marks=slow),
    ],
    ids=["overflow", "gradient", "curvature"],
)
def test_a_singularity_is_found_in_the_precision_and_at_the_point_given(extra, words):
    def forward(params, batch):
        return network()(params, batch) + extra(params["bias"])

    report = check(forward, params={**PARAMS, "bias": np.zeros(2)})
    assert words in only_finding(report, "non_finite").message


def test_without_a_batch_the_examples_are_undecided(float64):
    # The scales are those of a rational fit, and one parameter is complex.
    params = {"fit": np.array([2e3, 3e-8]), "phase": 0.5 + 1j}

    def forward(params):
        curve = params["fit"][0] / (1 + params["fit"][1] * np.arange(1.0, 5.0) * 1e7)
        return curve * jnp.exp(params["phase"]), {
            "steps": 3,
            "metric": jax.lax.stop_gradient(curve),
        }

    report = curvature.check(forward, lambda y: jnp.sum(jnp.real(y[0] * y[0].conj())), params)
    assert not report.findings
    assert kinds(report.undecided) == ["ignored_examples", "coupled_examples", "wrong_reduction"]


def test_a_callers_mistake_raises_with_its_remedy():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda params: check(params=params))(PARAMS)
    with pytest.raises(ValueError, match="not a scalar"):
        check(loss_fn=lambda outputs, batch: outputs)
    with pytest.raises(ValueError, match="reduction"):
        check(reduction="none")
