"""Time the tracing and compiling of four programs, against another checkout of this library."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

import optimizers
from benchmarks.report import RESULTS, markdown_table
from benchmarks.tasks import autoencoder, hard_pdes
from benchmarks.tasks.layers import init_mlp


def seconds() -> dict[str, float]:
    def timed(fn, *args):
        jax.clear_caches()
        began = time.perf_counter()
        jax.jit(fn).lower(*args).compile()
        return time.perf_counter() - began

    def of_step(params, batch, *functions, **options):
        optimizer = optimizers.hessian_free(*functions, **options)
        state = jax.eval_shape(optimizer.init, params)
        return timed(lambda s, p, b: optimizer.update(None, s, p, batch=b), state, params, batch)

    def network(params, batch):
        x = batch["x"]
        for layer in params:
            x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
        return x

    def decay(p, y):
        return p[0] * jnp.exp(-p[1] * np.linspace(0, 4, 40)) + p[2] - y

    def fitted(p, y):
        fit = optimizers.least_squares(decay, p, batch=y)
        return fit.params, fit.standard_errors, fit.status

    def minimized(p, y):
        fit = optimizers.minimize(optimizers.hessian_free(decay, lambda r, _: r @ r), p, batch=y)
        return fit.params, fit.status

    layers, batch = init_mlp((784, 256, 64, 256, 784), 0), {"x": jnp.zeros((128, 784))}
    found = {"A mini-batch step": of_step(layers, batch, network, autoencoder.loss_fn)}
    task = hard_pdes.build(hard_pdes.EQUATIONS["burgers"], [12] * 3, 1000, is_plain=True)
    functions, balance = (task.forward_fn, task.loss_fn), optimizers.BalanceTerms()
    found["A PINN's step"] = of_step(task.init(0), task.data, *functions, balance=balance)
    found["`least_squares`, with errors"] = timed(fitted, np.ones(3), np.ones(40))
    return found | {"`minimize`": timed(minimized, np.ones(3), np.ones(40))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout, as from git worktree")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.against is None:
        return print(json.dumps(seconds()))

    def in_checkout(root: Path) -> dict[str, float]:
        environment = os.environ | {"PYTHONPATH": str(root.resolve())}
        command = [sys.executable, "-P", __file__]
        return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])

    roots = Path(__file__).parents[1], args.against
    rounds = [list(map(in_checkout, roots)) for _ in range(args.rounds)]
    rows = []
    for name in rounds[0][0]:
        times = np.array([[each[name] for each in pair] for pair in rounds])
        ratio = median(times[:, 0] / times[:, 1])
        rows.append([name, *(f"{x:.1f}" for x in np.median(times, axis=0)), f"{ratio:.2f}"])
    table = markdown_table(["Program", "Seconds", "In the other checkout", "Ratio"], rows)
    print(page := f"# Compilation\n\nMedians of {args.rounds} interleaved rounds.\n\n{table}\n")
    (RESULTS / "compilation.md").write_text(page)


if __name__ == "__main__":
    main()
