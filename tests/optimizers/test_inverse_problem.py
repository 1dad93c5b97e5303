"""A coefficient of a PDE, recovered from noisy samples of a solution in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimizers
from tests.oracles import normal

VISCOSITY, NOISE = 0.1, 0.002


def solution(t, x):
    """Cole and Hopf's transform of a decaying cosine solves u_t + u u_x = ν u_xx."""
    decay = np.exp(-VISCOSITY * np.pi**2 * t)
    return 2 * VISCOSITY * np.pi * decay * np.sin(np.pi * x) / (1.5 + decay * np.cos(np.pi * x))


def forward_fn(params, batch):
    def u(point):
        return jnp.tanh((2 * point - 1) @ params["w1"] + params["b1"]) @ params["w2"]

    def burgers(point):
        (u_t, u_x), (_, u_xx) = jax.jvp(jax.grad(u), (point,), (jnp.array([0.0, 1.0]),))
        return u_t + u(point) * u_x - jnp.exp(params["log_viscosity"]) * u_xx

    return jax.vmap(burgers)(batch["points"]), jax.vmap(u)(batch["sensors"]) - batch["readings"]


@pytest.mark.slow
def test_the_viscosity_of_burgers_equation_is_recovered_from_noisy_samples(float64):
    rng = np.random.default_rng(0)
    sensors = rng.uniform(size=(200, 2))
    data = {"sensors": sensors, "readings": solution(*sensors.T) + NOISE * normal(0, 200)}
    optimizer = optimizers.hessian_free(
        forward_fn,
        lambda terms, _: sum(jnp.mean(term**2) for term in terms),
        balance=optimizers.BalanceTerms(),
    )

    def step(carry, points):
        params, state = carry
        updates, state = optimizer.update(None, state, params, batch=data | {"points": points})
        return (optax.apply_updates(params, updates), state), None

    params = {"w1": normal(1, 2, 16), "b1": normal(2, 16), "w2": normal(3, 16) / 4}
    params["log_viscosity"] = np.log(5 * VISCOSITY)
    start = params, optimizer.init(params)
    (params, _), _ = jax.lax.scan(step, start, rng.uniform(size=(150, 300, 2)))
    np.testing.assert_allclose(np.exp(params["log_viscosity"]), VISCOSITY, rtol=0.02)
