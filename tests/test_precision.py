"""The library's own matrix products ask for full precision, and the model's keep the user's.

Accelerators round the factors of a product to about three digits unless it asks for more. A CPU
never does, so this is read from the traced program, and nothing is compiled.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import Precision

import curvature
import optimizers
from curvature import likelihoods, preconditioners
from optimizers._descent import factors, lengths

KEY = jax.random.key(0)
PARAMS = {"hidden": np.ones((24, 2), np.float32), "head": np.ones((2, 2), np.float32)}
LARGER = {**PARAMS, "head": np.ones((2, 12), np.float32)}
BATCH = np.ones((3, 24), np.float32)
# The library never asks for this, so it marks the model's products, also once differentiated.
USERS = Precision.HIGH


def forward(params, batch):
    multiply = functools.partial(jnp.matmul, precision=USERS)
    return multiply(jnp.tanh(multiply(batch, params["hidden"])), params["head"])


def loss(outputs, batch):
    return jnp.mean(outputs**2)


def matrix(params):
    return curvature.gauss_newton(forward, loss, params, batch=BATCH, damping=0.1)


def spectral(tool, **options):
    return lambda params: tool(matrix(params), key=KEY, **options)


def preconditioned(preconditioner):
    def solve(params):
        G = matrix(params)
        state = preconditioner.update(preconditioner.init(params), G, KEY)
        inverse = preconditioner.inverse(state, G)
        return curvature.conjugate_gradient(G, params, preconditioner=inverse)

    return solve


def differentiated(fn):
    return jax.grad(lambda params: sum(map(jnp.sum, jax.tree.leaves(fn(params)))))


def fishers(params):
    problem, options = (forward, likelihoods.Categorical(), params), dict(batch=BATCH)
    total = curvature.fisher(*problem, **options)
    total += curvature.sampled_fisher(*problem, key=KEY, **options)
    total += curvature.empirical_fisher(forward, loss, params, **options)
    return total.to_dense(), total.gram([params, params])


def stepped(optimizer):
    def step(params):
        grads = jax.grad(lambda params: loss(forward(params, BATCH), BATCH))(params)
        return optimizer.update(grads, optimizer.init(params), params, batch=BATCH)

    return step


# Each is a function of the parameters. A derivative holds the program of its value too.
PROGRAMS = {
    "fishers": fishers,
    "inverse_factored": differentiated(lambda p: curvature.inverse(matrix(p)) @ p),
    "inverse_iterated": lambda _: curvature.inverse(matrix(LARGER)) @ LARGER,
    "eigenpairs": differentiated(lambda p: spectral(curvature.eigenpairs, k=2)(p)[:2]),
    "trace": spectral(curvature.trace),
    "diagonal": spectral(curvature.diagonal),
    "log_determinant_factored": differentiated(spectral(curvature.log_determinant)),
    "log_determinant_estimated": differentiated(spectral(curvature.log_determinant, num_steps=3)),
    "spectral_density": spectral(curvature.spectral_density),
    "Diagonal": preconditioned(preconditioners.Diagonal()),
    "Kronecker": preconditioned(preconditioners.Kronecker()),
    "Nystrom": preconditioned(preconditioners.Nystrom(rank=4)),
    "Sketch": preconditioned(preconditioners.Sketch(rows=4, memory_budget=1000)),
    "SquaredGradients": preconditioned(preconditioners.SquaredGradients()),
    "OutputSpace": preconditioned(preconditioners.OutputSpace()),
    "ParameterSpace": preconditioned(preconditioners.ParameterSpace()),
    "low_rank": lambda p: curvature.low_rank(matrix(p), key=KEY, rank=4).solve(p),
    "dense_form": lambda p: curvature.dense_form(matrix(p)) @ p,
    "laplace": lambda p: curvature.laplace(
        forward, likelihoods.Categorical(), p, batch=BATCH, key=KEY, form=curvature.kronecker
    ).predict(BATCH),
    "kronecker_descent": stepped(optimizers.kronecker_descent()),
    "exact_step": stepped(optimizers.hessian_free(forward, loss)),
    "kronecker_step": stepped(
        optimizers.hessian_free(forward, loss, preconditioner=preconditioners.Kronecker())
    ),
    "martens_step": stepped(optimizers.martens_hessian_free(forward, loss)),
}


def products(jaxpr):
    """Yield the matrix products and convolutions of a program, at any depth."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation
        for value in jax.tree.leaves(list(equation.params.values())):
            # A linear solve keeps its programs in a tuple that is no pytree.
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                    yield from products(inner)


def precisions(fn):
    """Return the products of fn(PARAMS), grouped by the precision that they ask for."""
    groups = {}
    for equation in products(jax.make_jaxpr(fn)(PARAMS).jaxpr):
        for precision in equation.params["precision"] or [None]:
            groups.setdefault(precision, []).append(equation)
    return groups


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_product_is_the_models_or_asks_for_full_precision(name, monkeypatch):
    # Descent alone does with the default, and its own tests check that against rounded operands.
    for module in factors, lengths:
        monkeypatch.setattr(module, "times", functools.partial(jnp.matmul, precision="highest"))
    groups = precisions(PROGRAMS[name])
    assert groups.pop(USERS)
    groups.pop(Precision.HIGHEST, None)
    assert not groups


def test_a_product_is_seen_inside_a_loop_inside_a_linear_solve():
    def solve(params):
        return curvature.inverse(lambda v: params["head"] @ v, like=np.ones(2)) @ np.ones(2)

    # One defines the system, and the others are in the solver's loops.
    assert len(precisions(solve)[None]) > 2


@pytest.mark.parametrize("setting", [None, "tensorfloat32"])
def test_a_model_that_names_no_precision_is_not_given_the_librarys(setting):
    def density(params):
        return curvature.spectral_density(lambda v: v @ params["head"], like=BATCH[:, :2], key=KEY)

    with jax.default_matmul_precision(setting):
        groups = precisions(density)
    assert {each.outvars[0].aval.shape for each in groups[setting and USERS]} == {(3, 2)}
    assert (3, 2) not in {each.outvars[0].aval.shape for each in groups[Precision.HIGHEST]}


def plain(params, batch):
    return jnp.tanh(batch @ params["hidden"]) @ params["head"]


def plain_matrix(params, **options):
    return curvature.gauss_newton(plain, loss, params, batch=BATCH, damping=0.1, **options)


FACTORED = {
    "laplace": lambda p: curvature.laplace(
        plain, likelihoods.Categorical(), p, batch=BATCH, key=KEY
    ).predict(BATCH),
    "influence": lambda p: curvature.influence(plain, loss, p, batch=BATCH, queries=BATCH, key=KEY),
    "dense_form": lambda p: curvature.dense_form(2 * plain_matrix(p)).log_determinant(),
    "inverse": lambda p: curvature.inverse(plain_matrix(p, microbatch_size=2)) @ p,
    "inverse_by_factors": lambda p: curvature.inverse(plain_matrix(p), max_iterations=9) @ p,
    "inverse_of_hessian": lambda p: (
        curvature.inverse(curvature.hessian(lambda p: loss(plain(p, BATCH), None), p)) @ p
    ),
}


@pytest.mark.parametrize("name", FACTORED)
@pytest.mark.rotating
def test_a_model_that_names_no_precision_gets_the_full_one_for_what_is_factored(name):
    # Lowering drops the operator's first linearization, which nothing reads.
    program = jax.jit(FACTORED[name]).lower(PARAMS).as_text()
    found = [line for line in program.splitlines() if "dot_general" in line]
    assert found and all("[HIGHEST, HIGHEST]" in line for line in found)
