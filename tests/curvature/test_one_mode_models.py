"""Models with one mode of differentiation, or without a vmap rule, against plain twins."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from jax.experimental import pallas, sparse
from jax.experimental.ode import odeint
from jax.experimental.sparse.linalg import spsolve
from jax.sharding import PartitionSpec

import curvature
import optimizers
from curvature._core import linearize
from curvature.preconditioners import Diagonal, Kronecker, Nystrom, OutputSpace, ParameterSpace
from tests import oracles
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

START, TRUTH, V = np.array([1.0, 0.5]), np.array([2.0, 1.3]), np.array([0.3, -0.7])
TIMES = np.linspace(0.1, 2, 10)
MATRIX = 3 * np.eye(10) - np.eye(10, k=1) - 0.5 * np.eye(10, k=-1)
CSR = scipy.sparse.csr_matrix(MATRIX)


class Twins(NamedTuple):
    awkward: Callable
    plain: Callable
    tolerance: float = 1e-9


def decay(params, times=TIMES):
    return params[0] * jnp.exp(-params[1] * times)


def solved_by_diffrax(**options):
    def forward_fn(params):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, rate: -rate * y),
            diffrax.Tsit5(),
            t0=0,
            t1=2,
            dt0=0.1,
            y0=params[0],
            args=params[1],
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
            **options,
        ).ys

    return Twins(forward_fn, decay, 1e-7)


def looped_root(x):
    """Heron's method, until the error is below rounding."""
    start = lax.while_loop(
        lambda y: jnp.abs(y * y / x - 1).max() > 1e-9, lambda y: (y + x / y) / 2, x + 1
    )
    return (start + x / start) / 2


def on_host(matrix, x):
    result = jax.ShapeDtypeStruct(matrix.shape[:1], x.dtype)
    return jax.pure_callback(lambda x: matrix @ np.asarray(x), result, x)


def host_product(matrix):
    @jax.custom_vjp
    def blur(x):
        return on_host(matrix, x)

    blur.defvjp(lambda x: (blur(x), None), lambda _, u: (on_host(matrix.T, u),))
    return blur


def kernel(body, *arrays):
    def write(*refs):
        refs[-1][...] = body(*(ref[...] for ref in refs[:-1]))

    result = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
    return pallas.pallas_call(write, out_shape=result, interpret=True)(*arrays)


def attention(x):
    return jax.nn.softmax(x[:, None] * x[None, :]) @ x


@jax.custom_vjp
def fused_attention(x):
    return kernel(attention, x)


fused_attention.defvjp(
    lambda x: (fused_attention(x), x),
    lambda x, u: (kernel(lambda x, u: jax.vjp(attention, x)[1](u)[0], x, u),),
)


@jax.custom_vjp
def looped_sine(x):
    return jnp.sin(x)


def pull_in_a_loop(x, u):
    def step(carry):
        return carry[0] + 1, carry[1] * jnp.cos(x)

    # The loop runs once, but reverse mode cannot know that.
    return (lax.while_loop(lambda carry: carry[0] < 1, step, (0, u))[1],)


looped_sine.defvjp(lambda x: (jnp.sin(x), x), pull_in_a_loop)


def after_decay(awkward, plain):
    return Twins(lambda params: awkward(decay(params)), lambda params: plain(decay(params)))


def csr_product(x):
    matrix = sparse.CSR(
        jax.tree.map(jnp.asarray, (CSR.data, CSR.indices, CSR.indptr)), shape=CSR.shape
    )
    return sparse.csr_matvec(matrix, x)


MODELS = {
    "diffrax": solved_by_diffrax(),
    "diffrax_forward": solved_by_diffrax(adjoint=diffrax.ForwardMode()),
    "diffrax_backsolve": solved_by_diffrax(adjoint=diffrax.BacksolveAdjoint()),
    # Its adjoint has a tolerance of 1.4e-8 for each step, and is itself differentiated.
    "odeint": Twins(
        lambda p: odeint(lambda y, t, k: -k * y, p[0], np.r_[0, TIMES], p[1])[1:], decay, 1e-5
    ),
    "while_loop": after_decay(looped_root, jnp.sqrt),
    "traced_fori_loop": after_decay(
        lambda x: lax.fori_loop(0, 2 + jnp.isnan(x).sum(), lambda _, y: jnp.sin(y), x),
        lambda x: jnp.sin(jnp.sin(x)),
    ),
    "spsolve": Twins(
        lambda p: spsolve(p[0] * CSR.data, CSR.indices, CSR.indptr, decay([1.0, p[1]])),
        lambda p: np.linalg.inv(MATRIX) @ decay([1 / p[0], p[1]]),
    ),
    "csr": after_decay(csr_product, lambda x: MATRIX @ x),
    "callback": after_decay(host_product(MATRIX[:7]), lambda x: MATRIX[:7] @ x),
    "fused_attention": after_decay(fused_attention, attention),
    "bare_kernel": after_decay(functools.partial(kernel, jnp.sin), jnp.sin),
}


def cosh_loss(outputs, batch=None):
    return jnp.cosh(outputs).sum()


def dense(plain, params=START):
    def forward_fn(params, batch):
        return plain(params)

    return jax.jit(lambda p: oracles.dense_gauss_newton(forward_fn, cosh_loss, p, None))(params)


# Compiling diffrax takes as long as all of these together.
QUICK = ["while_loop", "spsolve", "csr", "callback", "fused_attention"]


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in MODELS])
def test_a_product_and_the_dense_matrix_equal_those_of_the_plain_twin(name):
    awkward, plain, tolerance = MODELS[name]

    @jax.jit
    def compute(params):
        product = curvature.gvp(awkward, cosh_loss, params, V)
        return product, curvature.gauss_newton(awkward, cosh_loss, params).to_dense()

    expected = dense(plain)
    assert_close(compute(START), (expected @ V, expected), tolerance)


@pytest.mark.parametrize(
    "name",
    [
        "callback",
        *map(slow, ["diffrax", "diffrax_forward", "while_loop", "spsolve", "csr"]),
        slow("fused_attention"),
    ],
)
def test_a_fit_recovers_the_parameters_behind_the_data(name):
    awkward, plain, tolerance = MODELS[name]
    data = plain(TRUTH)
    optimizer = optimizers.hessian_free(awkward, lambda outputs: jnp.sum((outputs - data) ** 2))
    fit = optimizers.minimize(optimizer, START)
    assert fit.status == curvature.Status.CONVERGED
    assert_close(fit.params, TRUTH, tolerance)


@pytest.mark.slow
def test_a_fit_backs_away_from_a_trial_point_at_which_the_solver_gives_up():
    def forward_fn(rate):
        # y′ = rate·y² from y = 1 is 1 / (1 − rate·t), which blows up before t = 1 if rate > 1.
        term = diffrax.ODETerm(lambda t, y, _: rate * y**2)
        controller = diffrax.PIDController(rtol=1e-9, atol=1e-9)
        options = dict(stepsize_controller=controller, max_steps=128, throw=False)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, **options).ys

    # The first step is Newton's, to a rate of 4.
    optimizer = optimizers.hessian_free(forward_fn, lambda y: (y[0] - 5) ** 2, init_damping=1e-6)
    fit = optimizers.minimize(optimizer, np.array(0.0))
    assert fit.status == curvature.Status.CONVERGED
    assert_close(fit.params, 0.8, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["while_loop", "spsolve", "callback"])
def test_spectral_tools_solvers_and_sampled_preconditioners_need_no_missing_rule(name):
    awkward, plain, _ = MODELS[name]
    key = jax.random.key(0)

    def results(forward_fn, params):
        G = curvature.gauss_newton(forward_fn, cosh_loss, params, damping=0.1)
        kinds = Nystrom(rank=2), Kronecker(), Diagonal()
        return (
            curvature.eigenpairs(G, 1, key=key).values,
            curvature.trace(G, key=key, num_samples=4),
            curvature.log_determinant(G, key=key, num_samples=4),
            curvature.inverse(G, rtol=1e-12).to_dense(),
            curvature.jacobian(forward_fn, params).T.to_dense(),
            [kind.inverse(kind.update(kind.init(params), G, key), G)(V) for kind in kinds],
        )

    found, expected = (jax.jit(functools.partial(results, fn))(START) for fn in (awkward, plain))
    assert_close(found, expected, 1e-8)


@pytest.mark.parametrize("name", ["while_loop", "callback"])
def test_a_jacobian_past_the_budget_is_streamed_to_the_same_product(name, monkeypatch):
    monkeypatch.setattr(linearize, "MAX_HELD_BYTES", 100)
    awkward, plain, _ = MODELS[name]
    found = jax.jit(lambda p: curvature.gvp(awkward, cosh_loss, p, V))(START)
    assert_close(found, dense(plain) @ V)


def test_a_streamed_product_holds_a_fraction_of_the_jacobian():
    # J takes 1,000 × 200,000 × 8 bytes, or 1.5 GiB.
    def forward_fn(params):
        return looped_root(jnp.tile(params, 200))

    product = jax.jit(lambda p: curvature.gvp(forward_fn, cosh_loss, p, p))
    assert product.lower(np.ones(1000)).compile().memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.parametrize("layer", ["callback", slow("csr"), slow("while_loop")])
def test_exact_preconditioners_of_many_parameters_equal_the_dense_inverse(layer):
    awkward, plain = {
        "callback": (host_product(MATRIX), lambda x: MATRIX @ x),
        "csr": (csr_product, lambda x: MATRIX @ x),
        "while_loop": (looped_root, jnp.sqrt),
    }[layer]
    params, v = normal(0, 10, 4), normal(1, 40)

    def hidden(params):
        return jax.nn.sigmoid(params).mean(1)

    @jax.jit
    def solve(params):
        G = curvature.gauss_newton(lambda p: awkward(hidden(p)), cosh_loss, params, damping=0.01)
        return [kind().inverse(None, G)(v) for kind in (ParameterSpace, OutputSpace)]

    expected = np.linalg.solve(dense(lambda p: plain(hidden(p)), params) + 0.01 * np.eye(40), v)
    assert_close(solve(params), [expected] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["rows", "columns"])
def test_rows_and_columns_work_across_devices_and_micro_batches(mode):
    awkward, plain = {"rows": (looped_sine, jnp.sin), "columns": (looped_root, jnp.sqrt)}[mode]

    def product(params, times):
        options = dict(batch=times, reduction="sum", microbatch_size=2, axis_name="i")
        return curvature.gvp(lambda p, t: awkward(decay(p, t)), cosh_loss, params, V, **options)

    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    whole, cut = PartitionSpec(), PartitionSpec("i")
    found = jax.jit(jax.shard_map(product, mesh=mesh, in_specs=(whole, cut), out_specs=whole))
    assert_close(found(START, TIMES), dense(lambda p: plain(decay(p))) @ V)


@pytest.mark.parametrize("layer", ["while_loop", slow("loop_in_the_rule")])
def test_second_derivatives_without_reverse_mode_equal_those_of_the_plain_twin(layer):
    twins = {"while_loop": (looped_root, jnp.sqrt), "loop_in_the_rule": (looped_sine, jnp.sin)}

    def products(layer, params):
        def loss_fn(outputs):
            return cosh_loss(layer(outputs))

        return (
            curvature.hvp(lambda p: loss_fn(decay(p)), params, V),
            curvature.gvp(decay, loss_fn, params, V),
        )

    def expected(layer, params):
        problem = lambda p, _: decay(p), lambda y, _: cosh_loss(layer(y)), params, None
        return oracles.dense_hessian(*problem) @ V, oracles.dense_gauss_newton(*problem) @ V

    awkward, plain = twins[layer]
    found = jax.jit(products, static_argnums=0)(awkward, START)
    assert_close(found, jax.jit(expected, static_argnums=0)(plain, START))


def test_a_product_of_too_many_passes_is_refused_with_the_layer_and_the_remedy():
    def product(x):
        return curvature.gvp(fused_attention, cosh_loss, x, x)

    with pytest.raises(ValueError, match=r'8,192 passes.*fused_attention.*implementation="xla"'):
        jax.eval_shape(product, np.ones(8192))


@pytest.mark.parametrize(
    ("forward_fn", "name"),
    [
        (lambda x: looped_root(looped_sine(x)), "looped_sine, while"),
        (functools.partial(on_host, MATRIX), "pure_callback"),
    ],
)
def test_a_model_with_neither_mode_is_refused_by_name(forward_fn, name):
    with pytest.raises(ValueError, match=f"Neither forward nor reverse.*{name}.*No finite diff"):
        jax.eval_shape(lambda x: curvature.gvp(forward_fn, cosh_loss, x, x), TIMES)


def test_a_hessian_that_no_route_gives_is_refused_by_name():
    def loss(x):
        return cosh_loss(host_product(MATRIX)(x))

    with pytest.raises(ValueError, match=r"no exact second derivative.*Gauss-Newton.*callback"):
        jax.eval_shape(lambda x: curvature.hvp(loss, x, x), TIMES)


def test_a_mistake_in_the_model_is_raised_as_itself():
    with pytest.raises(KeyError, match="typo") as caught:
        curvature.gvp(lambda params: params["typo"], cosh_loss, {"w": 1.0}, {"w": 1.0})
    assert caught.value.__context__ is None


def test_a_usual_model_is_traced_once_and_takes_no_loop():
    calls = []

    def forward_fn(params):
        calls.append(params)
        return decay(params)

    program = jax.jit(lambda p: curvature.gvp(forward_fn, cosh_loss, p, p)).lower(START).as_text()
    assert len(calls) == 1 and "while" not in program and "dot_general" not in program


@pytest.mark.slow
def test_check_judges_a_model_with_a_while_loop():
    def faulty(params):
        return looped_root(decay(params)) * lax.stop_gradient(params[0])

    assert not curvature.check(MODELS["while_loop"].awkward, cosh_loss, START).findings
    assert curvature.check(faulty, cosh_loss, START).findings
