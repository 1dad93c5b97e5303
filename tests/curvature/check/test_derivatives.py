import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import curvature
from curvature._check import _program
from tests.checked import (
    BATCH,
    PARAMS,
    assert_healthy,
    bent,
    check,
    kinds,
    mean_error,
    network,
    normal,
    only_finding,
    with_jvp,
    with_vjp,
)

slow = pytest.mark.slow


def wave(x):
    return jnp.sin(x)


def square(x):
    return x**2


def leaky_convolutions(activation=jax.nn.leaky_relu):
    def forward(params, batch):
        hidden = batch["x"].astype(jnp.float32)
        for kernel in params[:-1]:
            hidden = activation(lax.conv(hidden, kernel.astype(jnp.float32), (1, 1), "SAME"))
        return jnp.tanh(hidden).mean(axis=(2, 3)) @ params[-1]

    params = [normal(4, 1, 3, 3) / 3, normal(2, 4, 3, 3) / 6, normal(2, 2)]
    return forward, mean_error, params, {"x": normal(6, 1, 12, 12), "y": BATCH["y"]}


@pytest.mark.slow
def test_rounding_and_kinks_that_spoil_float32_differences_are_no_finding():
    forward, loss_fn, params, batch = leaky_convolutions()

    @jax.jit
    def relative_error(kernel, direction):
        gradient = jax.grad(lambda k: loss_fn(forward([k, *params[1:]], batch), batch))
        change = (gradient(kernel + 1e-4 * direction) - gradient(kernel - 1e-4 * direction)) / 2e-4
        _, exact = jax.jvp(gradient, (kernel,), (direction,))
        return jnp.linalg.norm(change - exact) / jnp.linalg.norm(exact)

    # Only some directions cross a kink within the step.
    assert max(relative_error(params[0], v) for v in normal(8, *params[0].shape)) > 0.01
    assert_healthy(check(forward, loss_fn, params, batch))


@slow
def test_a_slope_that_is_slightly_off_on_one_side_of_a_kink_is_found():
    faulty = with_jvp(lambda x: jax.nn.leaky_relu(x), lambda x: jnp.where(x > 0, 1.02, 0.01))
    finding = only_finding(check(*leaky_convolutions(faulty)), "wrong_derivative")
    assert finding.paths == ("params[0]", "params[1]")


@pytest.mark.parametrize(
    "activation",
    [
        pytest.param(with_jvp(wave, lambda x: 1.1 * jnp.cos(x)), marks=slow),
        with_vjp(wave, lambda x, cotangent: 0.9 * jnp.cos(x) * cotangent),
    ],
    ids=["custom_jvp", "custom_vjp"],
)
def test_a_rule_that_is_off_by_a_tenth_is_named_with_its_leaves_and_its_size(activation):
    finding = only_finding(check(network(activation)), "wrong_derivative")
    assert finding.paths == ("params['hidden']",)
    for words in ("first derivative of the model", "off by 10%", f"wave at {__file__}"):
        assert words in finding.message


@slow
def test_a_stop_gradient_inside_a_rule_spoils_the_second_derivative_alone():
    activation = with_jvp(wave, lambda x: lax.stop_gradient(jnp.cos(x)))
    finding = only_finding(check(network(activation)), "wrong_derivative")
    assert "second derivative of the model" in finding.message


@pytest.mark.parametrize(
    ("order", "derivative"),
    [
        pytest.param("first", lambda x: 1.02 * jnp.cos(x), marks=slow),
        ("second", bent(jnp.cos, 0.02)),
    ],
)
def test_two_percent_in_one_faint_scalar_is_found(order, derivative):
    def forward(params, batch):
        return network(jax.nn.relu)(params, batch) + 1e-3 * with_jvp(wave, derivative)(params["a"])

    report = check(forward, params={**PARAMS, "a": 0.3})
    finding = only_finding(report, "wrong_derivative")
    assert finding.paths == ("params['a']",)
    assert f"{order} derivative" in finding.message and "off by 2%" in finding.message


@pytest.mark.parametrize(
    ("order", "derivative"),
    [("first", lambda x: 2.04 * x), ("second", bent(lambda x: 2 * x, 0.02))],
)
def test_two_percent_in_the_loss_is_blamed_on_the_loss(order, derivative):
    faulty = with_vjp(square, lambda x, cotangent: derivative(x) * cotangent)
    report = check(loss_fn=lambda outputs, batch: faulty(outputs - batch["y"]).mean())
    message = only_finding(report, "wrong_derivative").message
    assert f"{order} derivative of the loss" in message and "off by 2%" in message
    assert kinds(report.undecided) == ["nonconvex_loss"]


def test_a_wrong_second_derivative_is_found_in_a_leaf_that_is_nearly_zero():
    def forward(params, batch):
        return network()(params, batch) + with_jvp(jnp.exp, bent(jnp.exp, 1.0))(params["a"])

    finding = only_finding(check(forward, params={**PARAMS, "a": 1e-5}), "wrong_derivative")
    assert finding.paths == ("params['a']",)


def test_a_fault_is_found_in_a_scan_that_names_bfloat16():
    faulty = with_jvp(wave, lambda x: 1.03 * jnp.cos(x))

    def forward(params, batch):
        drive = (batch["x"] @ params["hidden"]).astype(jnp.bfloat16)
        start = jnp.zeros(drive.shape, jnp.bfloat16)
        hidden, _ = lax.scan(lambda h, _: (faulty(h / 2 + drive), None), start, length=2)
        return hidden.astype(jnp.float32) @ params["head"]

    assert only_finding(check(forward), "wrong_derivative").paths == ("params['hidden']",)


def test_a_backward_rule_that_clips_is_found():
    clipping = with_vjp(lambda x: x, lambda _, cotangent: jnp.clip(cotangent, -0.1, 0.1))
    assert "not linear" in only_finding(check(network(clipping)), "wrong_derivative").message


def test_an_error_that_float32_would_hide_is_found_under_pmap():
    faulty = jax.pmap(with_jvp(wave, lambda x: 1.001 * jnp.cos(x)), in_axes=1, out_axes=1)
    assert "off by 0.1%" in only_finding(check(network(faulty)), "wrong_derivative").message


def test_a_model_that_cannot_run_in_float64_is_undecided(monkeypatch):
    def refuse(*args):
        raise NotImplementedError("no float64 here")

    monkeypatch.setattr(_program, "_replay", refuse)
    report = check()
    assert not report.findings and "wrong_derivative" not in report.verified
    assert "no float64 here" in report.undecided[0].message


def test_the_square_of_a_complex_abs_is_found_at_zero_and_the_remedy_mends_it():
    def forward(a):
        return 1j * a

    def mended(z):
        return (z - 1j).real ** 2 + (z - 1j).imag ** 2

    report = curvature.check(forward, lambda z: jnp.abs(z - 1j) ** 2, 1.0)
    # Its second derivative is 0 in earlier versions of JAX, and NaN in later ones.
    [finding] = report.findings
    assert finding.kind in ("wrong_derivative", "non_finite")
    assert "z.real**2 + z.imag**2" in finding.message
    assert jax.jit(lambda: curvature.gvp(forward, mended, 1.0, 1.0))() == 2


@pytest.mark.parametrize(
    ("order", "extra"),
    [
        ("first", lambda b: jax.nn.relu(b) - jax.nn.relu(-b)),
        pytest.param("second", lambda b: jnp.where(b == 0, 1, jnp.cos(b)), marks=slow),
    ],
)
def test_a_derivative_that_is_wrong_only_at_a_bias_of_zero_is_found(order, extra):
    def forward(params, batch):
        return network()(params, batch) + extra(params["bias"])

    report = check(forward, params={**PARAMS, "bias": np.zeros(2)})
    assert f"{order} derivative of the model" in only_finding(report, "wrong_derivative").message


def test_a_fault_is_found_in_a_model_that_has_forward_mode_alone():
    faulty = with_jvp(wave, lambda x: 1.03 * jnp.cos(x))

    def loop(x):
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, faulty(c[1])), (0, x))[1]

    assert "off by 3%" in only_finding(check(network(loop)), "wrong_derivative").message


def on_host(fn):
    return lambda x: jax.pure_callback(fn, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def host_wave(factor):
    return with_vjp(on_host(np.sin), lambda x, u: factor * on_host(np.cos)(x) * u)


def test_a_wrong_rule_around_a_callback_is_found_in_float32():
    assert only_finding(check(network(host_wave(1.03))), "wrong_derivative").paths == (
        "params['hidden']",
    )


def test_a_second_derivative_that_jax_cannot_take_is_undecided():
    report = check(network(host_wave(1.0)))
    assert not report.findings
    [question] = report.undecided
    assert question.kind == "wrong_derivative" and "twice" in question.message
    assert "wrong_derivative" not in report.verified
    assert "Not decided: wrong_derivative" in str(report)


def test_a_rule_that_noise_hides_is_undecided():
    def noisy(x):
        return np.sin(x) + 0.1 * np.sin(1e7 * x)

    report = check(network(with_jvp(on_host(noisy), jnp.cos)))
    assert not report.findings
    assert [question.paths for question in report.undecided] == [("params['hidden']",)]


def test_kinks_at_the_very_parameters_given_are_healthy():
    report = check(kinks_at_zero, params={**PARAMS, "bias": np.zeros(4)})
    assert "wrong_derivative" in report.verified


def test_a_saturated_softmax_with_masked_logits_is_healthy():
    labels = np.arange(6) % 2

    def forward(params, batch):
        logits = network()(params, batch) + 45 * jax.nn.one_hot(batch["labels"], 2)
        return jnp.pad(logits, ((0, 0), (0, 1)), constant_values=-np.inf)

    def loss_fn(logits, batch):
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    assert not check(forward, loss_fn, batch={"x": BATCH["x"], "labels": labels}).findings


def factorizations(params, batch):
    matrices = jnp.eye(2) + (batch["x"] @ params["hidden"]).reshape(-1, 2, 2)
    factors, _, _ = lax.linalg.lu(matrices)
    return factors[:, 0] + jnp.linalg.slogdet(matrices)[1][:, None] * params["head"][0]


def selections(params, batch):
    hidden = batch["x"] @ params["hidden"]
    values, indices = lax.top_k(jnp.cumsum(hidden, axis=-1), 2)
    return jnp.sum(values[..., None] * params["head"][indices], axis=1)


def kinks_at_zero(params, batch):
    hidden = 0 * batch["x"] @ params["hidden"] + params["bias"]
    return (jax.nn.relu(hidden) + jax.nn.softplus(hidden) + jnp.abs(hidden)) @ params["head"]


@slow
@pytest.mark.parametrize("seed", range(3))
def test_lu_slogdet_top_k_cumsum_gathers_and_kinks_at_zero_are_healthy(seed):
    params = {"hidden": normal(3, 4, seed=seed), "head": normal(4, 2, seed=seed)}
    params["bias"] = np.zeros(4)

    def forward(params, batch):
        return [model(params, batch) for model in (factorizations, selections, kinks_at_zero)]

    def loss_fn(outputs, batch):
        return sum(mean_error(leaf, batch) for leaf in outputs)

    assert_healthy(check(forward, loss_fn, params, {**BATCH, "x": normal(6, 3, seed=seed)}))


@slow
def test_a_rule_that_holds_for_symmetric_outputs_only_is_not_wrong():
    def forward(params, batch):
        root = (batch["x"] @ params["hidden"]).reshape(-1, 2, 2)
        return root @ root.mT + jnp.eye(2)

    def loss_fn(matrices, batch):
        return jnp.mean(jax.scipy.linalg.cholesky(matrices, lower=True) ** 3)

    assert "wrong_derivative" in check(forward, loss_fn).verified


@slow
def test_an_iterative_solver_is_allowed_its_tolerance():
    def forward(params, batch):
        matrix = params["hidden"].T @ params["hidden"] + jnp.eye(4)
        solve = jax.vmap(lambda b: jax.scipy.sparse.linalg.cg(matrix, b)[0])
        return solve(batch["x"] @ params["hidden"]) @ params["head"]

    assert_healthy(check(forward))
