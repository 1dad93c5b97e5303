import pickle
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optimizers
from optimizers._state import LastStep, Pace
from tests import saved_state
from tests.saved_state import IN_FIXTURE, LAST_STEP, SAVED_AT, advance, batch_at, start
from tests.training import PRECONDITIONERS, slow_except


def layout(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)


def in_fixture(name):
    return serialization.msgpack_restore(saved_state.FIXTURE.read_bytes())[name]


def from_fixture(name):
    return optimizers.migrate_state(in_fixture(name), start(name))


def by_path(saved):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(saved)}


@pytest.mark.parametrize("name", slow_except(PRECONDITIONERS, fast=[]))
def test_a_run_restored_in_a_new_process_ends_on_the_same_bits(name, tmp_path, pytestconfig):
    run = advance(name, start(name), SAVED_AT)
    (tmp_path / "flax").write_bytes(serialization.to_bytes(run))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", run)
    unbroken = serialization.to_bytes(advance(name, run, LAST_STEP))

    command = [sys.executable, "-m", "tests.saved_state", name, tmp_path]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    assert (tmp_path / "end_from_flax").read_bytes() == unbroken
    assert (tmp_path / "end_from_orbax").read_bytes() == unbroken


@pytest.mark.parametrize("name", IN_FIXTURE)
def test_the_migration_gives_the_layout_of_a_new_state_and_every_value_that_is_still_used(name):
    migrated = from_fixture(name)
    assert layout(migrated) == layout(start(name))
    old, new = by_path(in_fixture(name)), by_path(serialization.to_state_dict(migrated))
    moved = {
        "['objective']": "['regime']['objective']",
        "['changed_batches']": "['regime']['changes']",
    }
    of_averaging = [path for path in old if "noisy_steps" in path or "pace" in path]
    assert len(of_averaging) == 3
    # The default takes descent where it took Kronecker, and no longer keeps that one's state.
    unused = [path for path in old if name == "default" and "preconditioner_state" in path]
    for path in old.keys() - of_averaging - set(unused):
        ending = path[path.rindex("[") :]
        np.testing.assert_array_equal(
            new[path.replace(ending, moved.get(ending, ending))], old[path]
        )


@pytest.mark.slow
def test_the_migration_leaves_a_state_of_today_as_it_is(tmp_path):
    run = advance("kronecker", start("kronecker"), SAVED_AT)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", run)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "orbax")
    for saved in from_orbax, serialization.msgpack_restore(serialization.to_bytes(run)):
        migrated = optimizers.migrate_state(saved, start("kronecker"))
        assert serialization.to_bytes(migrated) == serialization.to_bytes(run)


def test_a_pickle_of_the_first_format_needs_no_call_of_the_migration():
    template = start("default")
    last = LastStep(template["state"].last_step.memory, *[0] * 6, Pace(0, 0))
    template["state"] = template["state"]._replace(last_step=last)
    old = pickle.loads(pickle.dumps(serialization.from_state_dict(template, in_fixture("default"))))
    found, expected = (
        advance("default", run, SAVED_AT + 1) for run in (old, from_fixture("default"))
    )
    np.testing.assert_allclose(found["params"]["kernel"], expected["params"]["kernel"], rtol=1e-5)


def test_a_pickle_of_the_first_format_finds_the_result_of_minimize():
    assert pickle.loads(b"coptimizers._minimize\nFitResult\n.") is optimizers.FitResult


def test_the_migration_names_what_another_preconditioner_did_not_save():
    with pytest.raises(ValueError, match=r"saved\['state'\]\.preconditioner_state.* is missing"):
        optimizers.migrate_state(in_fixture("diagonal"), start("kronecker"))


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
@pytest.mark.rotating
def test_a_step_writes_into_the_donated_parameters_and_state(name):
    run, step = start(name), saved_state.compiled(name)[1]
    large = [leaf for leaf in jax.tree.leaves(run) if leaf.ndim]
    memory = step.lower(run, batch_at(0)).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= sum(leaf.nbytes for leaf in large)
    # Two fields that shared a buffer would raise here.
    end = advance(name, run, 2)
    assert all(leaf.is_deleted() for leaf in large)
    assert np.isfinite(end["state"].info.loss)
