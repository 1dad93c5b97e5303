"""Products against dense matrices on five architectures, and the identities that they obey."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import curvature
from curvature._core.linearize import linearize
from tests import oracles, tiny_models
from tests.oracles import assert_close, flat, normal, shaped_as

pytestmark = pytest.mark.usefixtures("float64")
on_each_architecture = pytest.mark.parametrize("build", tiny_models.ARCHITECTURES)
MATRICES = "hessian", "gauss_newton", "fisher"
ENTRIES = st.integers(-200, 200).map(lambda hundredths: hundredths / 100)


@functools.cache
def compiled_products(build):
    model = build()

    @jax.jit
    def products(params, v, batch, damping):
        options = dict(batch=batch, damping=damping)
        return {
            "hessian": curvature.hvp(model.loss, params, v, **options),
            "gauss_newton": curvature.gvp(model.forward_fn, model.loss_fn, params, v, **options),
            "fisher": curvature.fvp(model.forward_fn, model.likelihood, params, v, **options),
        }

    def on_flat_vectors(point, v, damping=0.0):
        params, v = shaped_as(model.params, point), shaped_as(model.params, v)
        results = products(params, v, model.batch, damping)
        assert all(jax.tree.structure(x) == jax.tree.structure(v) for x in results.values())
        return {name: flat(result) for name, result in results.items()}

    return on_flat_vectors


@functools.cache
def compiled_jacobian_maps(build):
    model = build()

    @jax.jit
    def maps(params, v, u):
        linear = linearize(lambda p: (model.forward_fn(p, model.batch), None), params)
        return linear.push(v), linear.pull(u)

    return maps, jax.eval_shape(model.forward_fn, model.params, model.batch)


def draw_vectors(data, like, count):
    size = sum(leaf.size for leaf in jax.tree.leaves(like))
    return data.draw(arrays(float, (count, size), elements=ENTRIES, fill=st.nothing()))


@on_each_architecture
def test_every_product_equals_the_dense_matrix(build):
    model = build()

    @jax.jit
    def dense(params, batch):
        problem = model.forward_fn, model.loss_fn, params, batch
        return oracles.dense_hessian(*problem), oracles.dense_gauss_newton(*problem)

    hessian, gauss_newton = map(np.asarray, dense(model.params, model.batch))
    assert np.abs(hessian - gauss_newton).max() > 1e-2
    identity = np.eye(len(hessian))
    columns = [compiled_products(build)(flat(model.params), unit, 0.25) for unit in identity]
    for name, matrix in zip(MATRICES, (hessian, gauss_newton, gauss_newton), strict=True):
        assert_close([column[name] for column in columns], (matrix + 0.25 * identity).T)


@on_each_architecture
@given(data=st.data(), a=ENTRIES, b=ENTRIES)
def test_products_are_linear(build, data, a, b):
    point, u, v = draw_vectors(data, build().params, 3)
    of_u, of_v, of_both = (compiled_products(build)(point, x) for x in (u, v, a * u + b * v))
    for name in MATRICES:
        assert of_both[name] == pytest.approx(a * of_u[name] + b * of_v[name], rel=1e-9, abs=1e-9)


@on_each_architecture
@given(data=st.data())
def test_products_are_symmetric(build, data):
    point, u, v = draw_vectors(data, build().params, 3)
    of_u, of_v = (compiled_products(build)(point, x) for x in (u, v))
    for name in MATRICES:
        assert u @ of_v[name] == pytest.approx(v @ of_u[name], rel=1e-9, abs=1e-9)


@on_each_architecture
@given(data=st.data())
def test_gauss_newton_and_fisher_are_positive_semidefinite(build, data):
    (point,) = draw_vectors(data, build().params, 1)
    columns = [compiled_products(build)(point, unit) for unit in np.eye(len(point))]
    for name in "gauss_newton", "fisher":
        values = np.linalg.eigvalsh([column[name] for column in columns])
        assert values[0] >= -1e-12 * max(1, values[-1])


@on_each_architecture
@given(data=st.data())
def test_fisher_equals_gauss_newton_for_canonical_links(build, data):
    products = compiled_products(build)(*draw_vectors(data, build().params, 2))
    assert products["fisher"] == pytest.approx(products["gauss_newton"], rel=1e-9, abs=1e-9)


@on_each_architecture
@given(data=st.data())
def test_the_tangent_and_cotangent_passes_are_adjoint(build, data):
    params = build().params
    maps, outputs = compiled_jacobian_maps(build)
    (point, v), (u,) = draw_vectors(data, params, 2), draw_vectors(data, outputs, 1)
    pushed, pulled = maps(shaped_as(params, point), shaped_as(params, v), shaped_as(outputs, u))
    assert u @ flat(pushed) == pytest.approx(flat(pulled) @ v, rel=1e-9, abs=1e-9)


def test_flat_vectors_under_vmap_give_the_dense_matrix_as_to_dense_does():
    forward_fn, loss_fn, params, batch, _ = tiny_models.mlp()

    @jax.jit
    def matrices(params):
        operator = curvature.gauss_newton(forward_fn, loss_fn, params, batch=batch)
        columns = jax.vmap(lambda v: operator @ v)(jnp.eye(operator.shape[0]))
        expected = oracles.dense_gauss_newton(forward_fn, loss_fn, params, batch)
        return columns, operator.to_dense(), expected

    columns, dense, expected = matrices(params)
    assert_close(columns, expected)
    assert_close(dense, expected)


def test_an_outer_gradient_sees_the_parameters_the_vector_and_the_context():
    forward_fn, loss_fn, params, batch, _ = tiny_models.mlp()
    u, v = normal(1, 2, flat(params).size)

    def scaled(params, batch, context):
        return context * forward_fn(params, batch)

    def by_product(params, v, gain):
        return u @ curvature.gvp(scaled, loss_fn, params, v, batch=batch, context=gain)

    def by_matrix(params, v, gain):
        model = functools.partial(scaled, context=gain)
        return u @ oracles.dense_gauss_newton(model, loss_fn, params, batch) @ v

    found, expected = (
        jax.jit(jax.grad(fn, (0, 1, 2)))(params, v, 1.5) for fn in (by_product, by_matrix)
    )
    assert_close(found, expected)


def test_without_a_batch_the_functions_take_one_argument():
    point, v = normal(0, 2, 3)

    @jax.jit
    def products(point, v):
        return (
            curvature.hvp(lambda x: jnp.sum(x**4), point, v),
            curvature.gvp(jnp.square, lambda y: jnp.sum(y**2), point, v),
        )

    assert_close(products(point, v), (12 * point**2 * v, 8 * point**2 * v))


def test_an_operator_runs_the_model_once_for_all_its_products():
    forward_fn, loss_fn, params, batch, _ = tiny_models.mlp()

    def three_products(params):
        operator = curvature.gauss_newton(forward_fn, loss_fn, params, batch=batch)
        return operator @ (operator @ (operator @ params))

    assert str(jax.make_jaxpr(three_products)(params)).count(" tanh ") == 1
