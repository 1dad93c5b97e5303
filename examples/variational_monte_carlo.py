"""The ground state of a transverse-field Ising ring, by stochastic reconfiguration.

The wave function is a restricted Boltzmann machine with complex weights (Carleo and Troyer, 2017).
Metropolis chains sample |ψ|², and each step solves (S + shift)·δ = ∇energy on those samples.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import curvature

Params = dict[str, Array]

FIELD, RATE, SHIFT = 1.0, 0.02, 1e-3


def init(key: Array, spins: int, density: int) -> Params:
    shapes = {"w": (spins, density * spins), "b": (density * spins,), "a": (spins,)}
    keys = jax.random.split(key, len(shapes))
    pairs = zip(keys, shapes.items(), strict=True)
    return {name: 0.01 * jax.random.normal(k, shape, complex) for k, (name, shape) in pairs}


def log_psi(params: Params, spins: Array) -> Array:
    angles = spins @ params["w"] + params["b"]
    angles = jnp.where(angles.real < 0, -angles, angles)
    log_cosh = angles + jnp.log1p(jnp.exp(-2 * angles)) - np.log(2)
    return log_cosh.sum(axis=-1) + spins @ params["a"]


def local_energies(params: Params, spins: Array) -> Array:
    """Return (Hψ)(s) / ψ(s) for H = −Σ ZᵢZᵢ₊₁ − FIELD·Σ Xᵢ."""
    flipped = spins[:, None] * (1 - 2 * jnp.eye(spins.shape[1]))
    ratios = jnp.exp(log_psi(params, flipped) - log_psi(params, spins)[:, None])
    return -jnp.sum(spins * jnp.roll(spins, 1, axis=1), axis=1) - FIELD * ratios.sum(axis=1)


def sweep(params: Params, spins: Array, key: Array) -> Array:
    """Offer each chain as many flips as it has spins."""

    def offer(carry: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        spins, logs = carry
        site, chance = jax.random.uniform(key, (2, len(spins)))
        flipped = spins * (
            1 - 2 * jax.nn.one_hot((site * spins.shape[1]).astype(int), spins.shape[1])
        )
        new = log_psi(params, flipped).real
        moves = jnp.log(chance) < 2 * (new - logs)
        return (jnp.where(moves[:, None], flipped, spins), jnp.where(moves, new, logs)), None

    start = spins, log_psi(params, spins).real
    return jax.lax.scan(offer, start, jax.random.split(key, spins.shape[1]))[0][0]


def energy_and_force(params: Params, spins: Array) -> tuple[Array, Params]:
    """The force ⟨O*(E − ⟨E⟩)⟩ is half of the energy's gradient."""
    energies = local_energies(params, spins)
    deviations = (energies - energies.mean()).conj()
    gradient = jax.grad(lambda p: jnp.mean(deviations * log_psi(p, spins)).real)(params)
    return energies.mean().real, jax.tree.map(jnp.conj, gradient)


def reconfigure(params: Params, spins: Array, shift: float = SHIFT) -> tuple[Array, Params]:
    """Return the energy, and the direction in which the parameters go down."""
    energy, force = energy_and_force(params, spins)
    S = curvature.score_covariance(log_psi, params, batch=spins, damping=shift)
    return energy, curvature.inverse(S) @ force


@jax.jit
def step(params: Params, spins: Array, key: Array) -> tuple[Params, Array, Array]:
    spins = sweep(params, spins, key)
    energy, direction = reconfigure(params, spins)
    return jax.tree.map(lambda x, d: x - RATE * d, params, direction), spins, energy


def exact_energy(spins: int) -> float:
    """By the Jordan-Wigner transformation, for an even number of spins."""
    momenta = np.pi * (2 * np.arange(spins) + 1) / spins
    return -np.sqrt(1 + FIELD**2 - 2 * FIELD * np.cos(momenta)).sum()


def main(size: int = 16, samples: int = 1024, steps: int = 200) -> float:
    """Return the relative error of the mean energy of the last steps."""
    start, chains, *keys = jax.random.split(jax.random.key(0), steps + 2)
    params = init(start, size, density=1)
    spins = jax.random.rademacher(chains, (samples, size), float)
    energies = []
    for index, key in enumerate(keys):
        params, spins, energy = step(params, spins, key)
        energies.append(float(energy))
        if index % 20 == 0:
            print(f"step {index:3}  energy {energy:.4f}")
    found, exact = np.mean(energies[-20:]), exact_energy(size)
    print(f"energy {found:.4f}, exact {exact:.4f}")
    return abs(found / exact - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spins", type=int, default=16)
    jax.config.update("jax_enable_x64", True)
    main(parser.parse_args().spins)
