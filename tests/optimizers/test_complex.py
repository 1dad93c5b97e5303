"""A complex parameter is a pair of real ones. The reference model holds the two parts apart."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvature
import optimizers
from tests.training import dense_model, dense_step, each_preconditioner, tight_optimizer, trainer

pytestmark = pytest.mark.usefixtures("float64")


def draw(seed):
    rng = np.random.default_rng(seed)
    return {
        "gain": 1 + 0.2 * rng.normal(size=2),
        "hidden": (rng.normal(size=(3, 4)) + 1j * rng.normal(size=(3, 4))) / 4,
        "head": (rng.normal(size=(4, 2)) + 1j * rng.normal(size=(4, 2))) / 4,
    }


PARAMS, VECTOR = draw(0), draw(1)
rng = np.random.default_rng(2)
BATCH = {name: rng.normal(size=(4, size, 2)) @ [1, 1j] for name, size in [("x", 3), ("y", 2)]}


def forward_fn(params, batch):
    hidden = batch["x"] @ params["hidden"]
    # Not holomorphic, so that mistaking a transpose for an adjoint cannot cancel out.
    hidden = (hidden + jnp.conj(hidden) ** 2 / 4) / jnp.sqrt(1 + jnp.abs(hidden) ** 2)
    return params["gain"] * (hidden @ params["head"])


def loss_fn(outputs, batch):
    error = outputs - batch["y"]
    return jnp.mean(error.real**2 + 3 * error.imag**2 + error.real * error.imag)


def loss(params, batch):
    return loss_fn(forward_fn(params, batch), batch)


def split(tree):
    """Return one real vector: the gains, all real parts, then all imaginary parts."""
    tree = jax.device_get(tree)
    numbers = np.concatenate([tree["hidden"].ravel(), tree["head"].ravel()])
    return np.concatenate([tree["gain"], numbers.real, numbers.imag])


def join(vector):
    numbers = vector[2:22] + 1j * vector[22:]
    hidden, head = numbers[:12].reshape(3, 4), numbers[12:].reshape(4, 2)
    return {"gain": vector[:2], "hidden": hidden, "head": head}


@functools.cache
def dense():
    def real_outputs(vector):
        outputs = forward_fn(join(vector), BATCH)
        return jnp.stack([outputs.real, outputs.imag])

    return dense_model(real_outputs, lambda y: loss_fn(y[0] + 1j * y[1], BATCH), split(PARAMS))


def test_products_equal_those_of_the_split_model():
    @jax.jit
    def products(params, vector):
        return (
            curvature.gvp(forward_fn, loss_fn, params, vector, batch=BATCH),
            curvature.hvp(loss, params, vector, batch=BATCH),
        )

    gauss_newton, hessian = products(PARAMS, VECTOR)
    dense_hessian = jax.jit(jax.hessian(lambda vector: loss(join(vector), BATCH)))(split(PARAMS))
    np.testing.assert_allclose(split(gauss_newton), dense()[1] @ split(VECTOR), atol=1e-11)
    np.testing.assert_allclose(
        split(hessian), np.asarray(dense_hessian) @ split(VECTOR), atol=1e-11
    )


@each_preconditioner(fast=["kronecker"])
def test_a_step_on_the_conjugated_gradient_equals_that_of_the_split_model(preconditioner):
    optimizer = tight_optimizer(forward_fn, loss_fn, preconditioner=preconditioner)

    @jax.jit
    def step(params):
        grads = jax.tree.map(jnp.conj, jax.grad(loss)(params, BATCH))
        return optimizer.update(grads, optimizer.init(params), params, batch=BATCH)[0]

    np.testing.assert_allclose(split(step(PARAMS)), dense_step(*dense()), rtol=0, atol=1e-9)


@each_preconditioner(fast=[])
def test_a_complex64_fit_converges_on_the_optimizers_own_gradient(preconditioner):
    def narrow(leaf):
        return leaf.astype(np.complex64 if np.iscomplexobj(leaf) else np.float32)

    params, batch = jax.tree.map(narrow, (PARAMS, BATCH))
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, preconditioner=preconditioner)
    infos = trainer(optimizer, lambda step: batch, steps=100)(params)
    np.testing.assert_allclose(infos.gradient_norm[0], np.linalg.norm(dense()[0]), rtol=1e-5)
    assert infos.loss[-1] < 1e-6 * infos.loss[0]
