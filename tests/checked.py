"""A tiny regression in NumPy arrays, and rules with known faults, for the tests of `check`."""

import jax
import jax.numpy as jnp
import numpy as np

import curvature


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


PARAMS = {"hidden": normal(3, 4), "head": normal(4, 2)}
BATCH = {"x": normal(6, 3), "y": normal(6, 2)}


def network(activation=jnp.tanh):
    return lambda params, batch: activation(batch["x"] @ params["hidden"]) @ params["head"]


def errors(outputs, batch):
    return jnp.sum((outputs - batch["y"]) ** 2, axis=-1)


def mean_error(outputs, batch):
    return errors(outputs, batch).mean()


def check(forward_fn=network(), loss_fn=mean_error, params=PARAMS, batch=BATCH, **options):
    return curvature.check(forward_fn, loss_fn, params, batch=batch, **options)


def kinds(notes):
    return [note.kind for note in notes]


def only_finding(report, kind):
    assert kinds(report.findings) == [kind], report
    assert kind not in report.verified
    return report.findings[0]


def assert_healthy(report):
    assert not report.findings and not report.undecided, report
    assert len(report.verified) == 7


def with_jvp(fn, derivative):
    ruled = jax.custom_jvp(fn)
    ruled.defjvps(lambda tangent, _, x: derivative(x) * tangent)
    return ruled


def with_vjp(fn, backward):
    ruled = jax.custom_vjp(fn)
    ruled.defvjp(lambda x: (ruled(x), x), lambda x, cotangent: (backward(x, cotangent),))
    return ruled


def bent(derivative, share):
    """Return a derivative with the right value, whose own derivative lacks a share."""
    return lambda x: (1 - share) * derivative(x) + share * jax.lax.stop_gradient(derivative(x))
