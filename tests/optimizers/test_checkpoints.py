import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from tests import saved_state
from tests.saved_state import IN_FIXTURE, LAST_STEP, SAVED_AT, advance, batch_at, start
from tests.training import PRECONDITIONERS, slow_except


def layout(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)


def from_fixture(name):
    saved = serialization.msgpack_restore(saved_state.FIXTURE.read_bytes())
    return serialization.from_state_dict(start(name), saved[name])


@pytest.mark.parametrize("name", slow_except(PRECONDITIONERS, fast=["kronecker"]))
def test_a_run_restored_in_a_new_process_ends_on_the_same_bits(name, tmp_path, pytestconfig):
    run = advance(name, start(name), SAVED_AT)
    (tmp_path / "flax").write_bytes(serialization.to_bytes(run))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", run)
    unbroken = serialization.to_bytes(advance(name, run, LAST_STEP))

    command = [sys.executable, "-m", "tests.saved_state", "resume", name, tmp_path]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    assert (tmp_path / "end_from_flax").read_bytes() == unbroken
    assert (tmp_path / "end_from_orbax").read_bytes() == unbroken


@pytest.mark.parametrize("name", IN_FIXTURE)
def test_the_fixture_has_the_layout_of_a_new_state(name):
    # Flax compares the names alone.
    assert layout(from_fixture(name)) == layout(start(name))


@pytest.mark.parametrize("name", slow_except(IN_FIXTURE, fast=["default", "kronecker"]))
def test_training_goes_on_from_the_fixture(name):
    run = from_fixture(name)
    assert run["state"].count == SAVED_AT
    saved_loss = run["state"].info.loss
    run = advance(name, run, SAVED_AT + 1)
    assert run["state"].info.accepted
    assert advance(name, run, LAST_STEP)["state"].info.loss < saved_loss / 2


@pytest.mark.filterwarnings("error:Some donated buffers were not usable")
@pytest.mark.parametrize("name", slow_except(PRECONDITIONERS, fast=["default", "kronecker"]))
def test_a_step_writes_into_the_donated_parameters_and_state(name):
    run, step = start(name), saved_state.compiled(name)[1]
    large = [leaf for leaf in jax.tree.leaves(run) if leaf.ndim]
    memory = step.lower(run, batch_at(0)).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= sum(leaf.nbytes for leaf in large)
    # Two fields that shared a buffer would raise here.
    end = advance(name, run, 2)
    assert all(leaf.is_deleted() for leaf in large)
    assert np.isfinite(end["state"].info.loss)
