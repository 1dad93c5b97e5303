"""Time a step of stochastic reconfiguration against NetKet, on the same samples and parameters.

A step is the local energies, the force and the solve. The contestants take turns in one process.
It needs NetKet. Set OPENBLAS_NUM_THREADS=1, or LAPACK's threads compete with XLA's.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.race import machine
from examples import variational_monte_carlo as vmc

RESULTS = Path(__file__).with_name("results") / "reconfiguration.md"
SPINS, SAMPLES, TRAINING_STEPS = 16, 1024, 30
# Hidden units for each spin, and the diagonal shift.
PROBLEMS = (1, 1e-2), (1, 1e-4), (4, 1e-2), (4, 1e-4)


def trained(density: int) -> tuple[vmc.Params, jax.Array]:
    start, chains, *keys = jax.random.split(jax.random.key(0), TRAINING_STEPS + 2)
    params = vmc.init(start, SPINS, density)
    spins = jax.random.rademacher(chains, (SAMPLES, SPINS), float)
    for key in keys:
        params, spins, _ = vmc.step(params, spins, key)
    return params, spins


def netket_steps(params: vmc.Params, spins: jax.Array, shift: float) -> dict[str, Callable]:
    import netket as nk

    graph = nk.graph.Chain(SPINS)
    hilbert = nk.hilbert.Spin(1 / 2, SPINS)
    hamiltonian = nk.operator.IsingJax(hilbert, graph, h=vmc.FIELD, J=-1.0)
    model = nk.models.RBM(alpha=len(params["b"]) // SPINS, param_dtype=complex)
    state = nk.vqs.MCState(nk.sampler.MetropolisLocal(hilbert), model, n_samples=SAMPLES, seed=0)
    dense = {"kernel": params["w"], "bias": params["b"]}
    state.parameters = {"Dense": dense, "visible_bias": params["a"]}
    samples = spins.astype(np.int8).reshape(state.sampler.n_chains, -1, SPINS)

    def as_ours(found: dict) -> vmc.Params:
        return {
            "w": found["Dense"]["kernel"],
            "b": found["Dense"]["bias"],
            "a": found["visible_bias"],
        }

    def by(matrix: Callable | None, **options: Callable) -> Callable:
        solve = nk.optimizer.SR(matrix, diag_shift=shift, holomorphic=True, **options)

        def step() -> vmc.Params:
            # NetKet has no public way to hand it samples.
            state._samples = samples
            return as_ours(solve(state, state.expect_and_grad(hamiltonian)[1]))

        return step

    driver = nk.driver.VMC_SR(
        hamiltonian, nk.optimizer.Sgd(vmc.RATE), diag_shift=shift, variational_state=state
    )

    def by_driver() -> vmc.Params:
        state._samples = samples
        return as_ours(driver.compute_loss_and_update()[1])

    qgt = nk.optimizer.qgt
    return {
        "NetKet, `SR` by default": by(None),
        "NetKet, `VMC_SR`": by_driver,
        "NetKet, dense Jacobian and CG": by(qgt.QGTJacobianDense),
        "NetKet, dense Jacobian and Cholesky": by(
            qgt.QGTJacobianDense, solver=nk.optimizer.solver.cholesky
        ),
    }


def residual(params: vmc.Params, spins: jax.Array, shift: float, found: np.ndarray) -> float:
    """Return ‖(S + shift)·δ − force‖ / ‖force‖, from the RBM's own formula for O."""
    spins, slopes = np.asarray(spins), np.tanh(spins @ params["w"] + params["b"])
    rows = np.hstack([spins, slopes, (spins[:, :, None] * slopes[:, None]).reshape(SAMPLES, -1)])
    rows -= rows.mean(axis=0)
    force = rows.conj().T @ np.asarray(vmc.local_energies(params, spins)) / SAMPLES
    missing = rows.conj().T @ (rows @ found) / SAMPLES + shift * found - force
    return np.linalg.norm(missing) / np.linalg.norm(force)


def race(params: vmc.Params, spins: jax.Array, shift: float, rounds: int) -> list[str]:
    ours = jax.jit(vmc.reconfigure)
    steps = {"`inverse(score_covariance(...))`": lambda: ours(params, spins, shift)[1]}
    steps |= netket_steps(params, spins, shift)
    # NetKet solves for the gradient, which is twice the force.
    found = [
        ravel_pytree(step())[0] / (2 if "NetKet" in name else 1) for name, step in steps.items()
    ]
    residuals = [residual(params, spins, shift, np.asarray(each)) for each in found]
    seconds = np.zeros((rounds, len(steps)))
    for each in seconds:
        for index, step in enumerate(steps.values()):
            started = time.perf_counter()
            jax.block_until_ready(step())
            each[index] = time.perf_counter() - started
    ratios = np.median(seconds[:, :1] / seconds, axis=0)
    problem = f"{ravel_pytree(params)[0].size:,} | {shift:g}"
    rows = zip(steps, np.median(seconds, axis=0), ratios, residuals, strict=True)
    return ["| {} | {} | {:.3f} | {:.2f} | {:.0e} |".format(problem, *row) for row in rows]


def main() -> None:
    import netket

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    jax.config.update("jax_enable_x64", True)
    lines = [
        "# A step of stochastic reconfiguration",
        "",
        f"Written by `python -m benchmarks.reconfiguration` on {machine()}, JAX {jax.__version__}, "
        f"NetKet {netket.__version__}, in float64. The model is a complex RBM on a critical Ising "
        f"ring of {SPINS} spins, after {TRAINING_STEPS} steps, with {SAMPLES:,} samples. A step is "
        "the local energies, the force and the solve, without sampling or compilation. Figures "
        f"are medians of {rounds} interleaved rounds.",
        "",
        "| Parameters | Shift | Method | Seconds | Ours over this | Relative residual |",
        "|---|---|---|---|---|---|",
    ]
    states = {density: trained(density) for density in dict(PROBLEMS)}
    for density, shift in PROBLEMS:
        lines += (rows := race(*states[density], shift, rounds))
        print(*rows, sep="\n", flush=True)
    RESULTS.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
