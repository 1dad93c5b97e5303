"""Optimizer steps do not depend on how the batch is split."""

import functools
import os
import pathlib
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import optimizers
from curvature import RelativeProgress, Residual, preconditioners
from tests import parallel
from tests.parallel import NAN_STEP, assert_close, forward, summed_loss

pytestmark = pytest.mark.usefixtures("float64")

MODES = parallel.modes(devices=4)
PARAMS, BATCHES = parallel.make_params(), parallel.training_batches()
# With their own budgets these stop CG long before it converges, but after it has lost
# orthogonality. One unit of rounding then moves a step by far more than 1e-6, split or not.
LONG_SOLVES = {
    "long_diagonal": dict(preconditioner=preconditioners.Diagonal()),
    "long_martens": dict(make_optimizer=optimizers.martens_hessian_free),
}
OPTIMIZERS = {
    "default": {},  # With 80 outputs and 88 parameters, this is OutputSpace.
    "kronecker": dict(preconditioner=preconditioners.Kronecker(), weight_decay=1e-3),
    "diagonal": dict(LONG_SOLVES["long_diagonal"], stopping_rule=Residual(max_iterations=6)),
    "nystrom": dict(preconditioner=preconditioners.Nystrom(rank=16)),
    "sketch": dict(preconditioner=preconditioners.Sketch(rows=24)),
    "parameter_space": dict(preconditioner=preconditioners.ParameterSpace()),
    "plain": dict(preconditioner=None),
    # Backtracking has iterates 5, 7 and 8 to choose from.
    "martens": dict(LONG_SOLVES["long_martens"], stopping_rule=RelativeProgress(max_iterations=8)),
}
# (mode, optimizer, with micro-batches)
QUICK = {
    ("one_device", "default", True),
    ("pmap", "kronecker", True),
    ("explicit_batch", "default", False),
}
WITH_MICROBATCHES = "one_device", "shard_map", "auto_batch", "explicit_params", "mixed_params"
SLOW = {(mode, name, mode in WITH_MICROBATCHES) for mode in MODES for name in OPTIMIZERS} | {
    ("explicit_params", "kronecker", False),
    ("shard_map", "kronecker", False),
}


def step_cases():
    for case in sorted(QUICK | SLOW):
        yield pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow])


@functools.cache
def unsplit_run(name):
    return MODES["one_device"].run(
        functools.partial(parallel.train, **OPTIMIZERS[name]), PARAMS, BATCHES
    )


@pytest.mark.parametrize(("mode", "name", "microbatches"), list(step_cases()))
@pytest.mark.rotating
def test_identical_replicas_take_the_unsplit_steps_and_all_refuse_nan(mode, name, microbatches):
    axis_name = MODES[mode].axis_name
    # Either size leaves a short last micro-batch.
    size = (8 if axis_name is None else 2) if microbatches else None
    train = functools.partial(
        parallel.train, **OPTIMIZERS[name], axis_name=axis_name, microbatch_size=size
    )
    updates, infos, state = MODES[mode].run(train, PARAMS, BATCHES)
    expected_updates, expected_infos, expected_state = unsplit_run(name)

    is_finite = np.arange(5) != NAN_STEP
    np.testing.assert_array_equal(infos.accepted, is_finite)
    assert not any(leaf[NAN_STEP].any() for leaf in jax.tree.leaves(updates))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert_close(updates, expected_updates, 1e-6)
    assert_close(
        (infos.loss[is_finite], state.damping),
        (expected_infos.loss[is_finite], expected_state.damping),
        1e-6,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG_SOLVES)
def test_a_split_moves_a_long_solve_no_more_than_the_last_bit_of_the_parameters_does(name):
    train = functools.partial(parallel.train, **LONG_SOLVES[name])
    unsplit = jax.jit(train)

    def steps(run):
        return np.concatenate([np.reshape(leaf, (5, -1)) for leaf in run[0].values()], axis=1)

    expected = steps(unsplit(PARAMS, BATCHES))

    def distances(run):
        return np.abs(steps(run) - expected).max(axis=1) / np.abs(expected).max()

    rng = np.random.default_rng(0)

    def nudge(leaf):
        return np.nextafter(leaf, rng.choice([-np.inf, np.inf], leaf.shape))

    nudged = [distances(unsplit(jax.tree.map(nudge, PARAMS), BATCHES)) for _ in range(16)]
    from_rounding = np.max(nudged, axis=0)
    split = functools.partial(train, axis_name="data", microbatch_size=2)
    from_split = distances(MODES["pmap"].run(split, PARAMS, BATCHES))
    # If this fails, the case needs no short budget in OPTIMIZERS any more.
    assert from_rounding.max() > 1e-6
    np.testing.assert_array_less(from_split, np.maximum(10 * from_rounding, 1e-6))


def test_a_summed_loss_a_given_gradient_and_a_curvature_batch_are_split_together():
    batch = parallel.make_batch(20)
    small = parallel.make_batch(12, seed=1)
    grads = jax.jit(jax.grad(lambda params: summed_loss(forward(params, batch), batch)))(PARAMS)

    def step(params, batches, **options):
        optimizer = optimizers.hessian_free(
            forward, summed_loss, reduction="sum", preconditioner=None, **options
        )
        updates, state = optimizer.update(
            grads, optimizer.init(params), params, batch=batches[0], curvature_batch=batches[1]
        )
        return updates, state.info.loss, state.info.reduction_ratio

    mode = MODES["shard_map"]
    split = functools.partial(step, axis_name=mode.axis_name, microbatch_size=3)
    found = mode.run(split, PARAMS, (batch, small))
    assert_close(found, jax.jit(step)(PARAMS, (batch, small)), 1e-6)


@pytest.mark.slow
def test_two_processes_agree_to_the_bit_and_take_the_unsplit_steps(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = dict(os.environ, JAX_NUM_CPU_DEVICES="1", JAX_ENABLE_X64="1", JAX_PLATFORMS="cpu")
    paths = [tmp_path / f"{rank}.npz" for rank in range(2)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.devices.worker", address, str(rank), path],
            cwd=pathlib.Path(__file__).parents[2],
            env=environment,
        )
        for rank, path in enumerate(paths)
    ]
    try:
        assert [worker.wait(timeout=280) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    first, second = (list(np.load(path).values()) for path in paths)
    assert [leaf.tobytes() for leaf in first] == [leaf.tobytes() for leaf in second]
    expected = unsplit_run("kronecker")
    updates, infos, _ = jax.tree.structure(expected).unflatten(first)
    np.testing.assert_array_equal(infos.accepted, np.arange(5) != NAN_STEP)
    assert_close(updates, expected[0], 1e-6)
