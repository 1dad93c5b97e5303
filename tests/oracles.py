"""Dense answers from `jax.jacfwd` and `jax.hessian`, which share no code with the library."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def flat(tree):
    """Flatten in `ravel_pytree` order, with NumPy, which compiles nothing."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def shaped_as(like, vector):
    leaves, structure = jax.tree.flatten(like)
    pieces = np.split(vector, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    return structure.unflatten(p.reshape(np.shape(x)) for p, x in zip(pieces, leaves, strict=True))


def dense_gradient(forward_fn, loss_fn, params, batch):
    return ravel_pytree(jax.grad(lambda p: loss_fn(forward_fn(p, batch), batch))(params))[0]


def dense_hessian(forward_fn, loss_fn, params, batch):
    point, unravel = ravel_pytree(params)
    return jax.hessian(lambda x: loss_fn(forward_fn(unravel(x), batch), batch))(point)


def dense_jacobian(forward_fn, params, batch):
    point, unravel = ravel_pytree(params)
    return jax.jacfwd(lambda x: ravel_pytree(forward_fn(unravel(x), batch))[0])(point)


def dense_gauss_newton(forward_fn, loss_fn, params, batch):
    jacobian = dense_jacobian(forward_fn, params, batch)
    hessian = dense_hessian(lambda outputs, _: outputs, loss_fn, forward_fn(params, batch), batch)
    return jacobian.T @ hessian @ jacobian


def assert_close(found, expected, tolerance=1e-9):
    """Compare relative to the largest expected entry. NaN never passes."""
    found, expected = flat(found), flat(expected)
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max(), (found, expected)
