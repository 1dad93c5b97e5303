"""Settings for all tests. They must be in place before JAX starts its backend."""

import collections
import gc
import importlib.metadata
import os

# The tests' time goes to compiling tiny programs, so the compiler does as little as it can.
os.environ["XLA_FLAGS"] = " ".join(
    [
        os.environ.get("XLA_FLAGS", ""),
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
        # Later versions abort on this flag. Their FAST_COMPILE preset gave wrong numbers in 0.12.1.
        "--xla_cpu_use_fusion_emitters=false"
        if importlib.metadata.version("jaxlib").startswith("0.10.")
        else "",
    ]
)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

# Tracing makes many objects and few cycles, and under pytest each equation's traceback is long.
gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

hypothesis.settings.register_profile(
    "quick", max_examples=15, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

# Sized so that a share adds about a minute on 2 cores.
SLOW_SHARES = 32
ROTATING_SHARES = 3


@pytest.fixture
def float64():
    # `jax.enable_x64` would not reach the threads on which callbacks run.
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def pytest_addoption(parser):
    parser.addoption(
        "--slow-share",
        type=int,
        metavar="TURN",
        help=f"also run one of the {SLOW_SHARES} shares of the slow tests; any integer picks one",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Let the default selection take this turn's share of the slow and of the rotating tests."""
    turn = config.getoption("--slow-share")
    if turn is not None:
        slow = [item for item in items if item.get_closest_marker("slow")]
        for item in slow[turn % SLOW_SHARES :: SLOW_SHARES]:
            item.add_marker("in_turn")
    rotating = collections.defaultdict(dict)
    for item in items:
        if (marker := item.get_closest_marker("rotating")) and not item.get_closest_marker("slow"):
            case = id(item.callspec.params[marker.args[0]]) if marker.args else item.name
            rotating[item.function].setdefault(case, []).append(item)
    for cases in rotating.values():
        for index, tests in enumerate(cases.values()):
            if (index - (turn or 0)) % min(len(cases), ROTATING_SHARES):
                for item in tests:
                    item.add_marker("slow")
