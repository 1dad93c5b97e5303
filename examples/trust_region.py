"""Natural-gradient steps of a Gaussian policy inside a KL trust region (Schulman et al., 2015).

The policy sees a target in the plane and moves once; its reward is minus the squared distance that
is left. A step solves Fx = g, scales x so that ½xᵀFx is the KL limit, and shortens it until the
true KL is within the limit and the surrogate reward has improved.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.stats import norm

import curvature

Params = dict[str, Array]

MAX_KL = 0.02


class Report(NamedTuple):
    reward: Array
    kl: Array
    fraction: Array
    cg_iterations: Array


def policy(params: Params, states: Array) -> tuple[Array, Array]:
    """Return (mean, log_std). All states share one log_std."""
    return jnp.tanh(states @ params["hidden"]) @ params["mean"], params["log_std"]


def mean_kl(old: tuple[Array, Array], new: tuple[Array, Array]) -> Array:
    (old_mean, old_log_std), (mean, log_std) = old, new
    spread = (jnp.exp(2 * old_log_std) + (old_mean - mean) ** 2) / (2 * jnp.exp(2 * log_std))
    return jnp.sum(log_std - old_log_std + spread - 1 / 2, axis=1).mean()


@functools.partial(jax.jit, static_argnames="episodes")
def improve(params: Params, key: Array, episodes: int) -> tuple[Params, Report]:
    states, noise = jax.random.normal(key, (2, episodes, 2))
    old = policy(params, states)
    actions = old[0] + jnp.exp(old[1]) * noise
    rewards = -jnp.sum((actions - states) ** 2, axis=1)

    def log_probability(mean: Array, log_std: Array) -> Array:
        return norm.logpdf(actions, mean, jnp.exp(log_std)).sum(axis=1)

    def surrogate(params: Params) -> Array:
        ratios = jnp.exp(log_probability(*policy(params, states)) - log_probability(*old))
        return jnp.mean(ratios * (rewards - rewards.mean()))

    likelihood = curvature.likelihoods.DiagonalGaussian()
    F = curvature.fisher(policy, likelihood, params, batch=states)
    solve = curvature.conjugate_gradient(
        F.damped(0.01), jax.grad(surrogate)(params), max_iterations=20, rtol=1e-2
    )
    length = jnp.sqrt(2 * MAX_KL / F.gram([solve.solution])[0, 0])

    def moved(fraction: Array) -> Params:
        return optax.tree.add_scale(params, fraction * length, solve.solution)

    def is_safe(fraction: Array) -> Array:
        candidate = moved(fraction)
        return (mean_kl(old, policy(candidate, states)) <= MAX_KL) & (surrogate(candidate) > 0)

    fractions = 0.9 ** jnp.arange(20)
    fraction = jnp.max(jnp.where(jax.vmap(is_safe)(fractions), fractions, 0))
    new_params = moved(fraction)
    kl = mean_kl(old, policy(new_params, states))
    return new_params, Report(rewards.mean(), kl, fraction, solve.iterations)


def main(steps: int = 40, episodes: int = 4000, width: int = 16) -> list[Report]:
    """Train, print a table, and return each step's report."""
    hidden = jnp.asarray(np.random.default_rng(0).normal(size=(2, width)) / 2)
    params = {"hidden": hidden, "mean": jnp.zeros((width, 2)), "log_std": jnp.zeros(2)}
    print(f"step   reward   KL (limit {MAX_KL})   fraction taken   CG iterations")
    reports = []
    for step in range(steps):
        params, report = improve(params, jax.random.key(step), episodes)
        reports.append(report)
        if step % 4 == 0 or step == steps - 1:
            print("{:4d} {:8.3f} {:17.4f} {:16.2f} {:15d}".format(step, *report))
    return reports


if __name__ == "__main__":
    main()
