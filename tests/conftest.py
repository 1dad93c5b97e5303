"""Settings for all tests. They must be in place before JAX starts its backend."""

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
        # Later versions abort on this flag.
        "--xla_cpu_use_fusion_emitters=false"
        * importlib.metadata.version("jaxlib").startswith("0.10."),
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


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--slow-share",
        type=int,
        metavar="TURN",
        help=f"also run one of the {SLOW_SHARES} shares of the slow tests; any integer picks one",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark a share of the slow tests, which the default selection then lets through."""
    turn = config.getoption("--slow-share")
    if turn is not None:
        slow = [item for item in items if item.get_closest_marker("slow")]
        for item in slow[turn % SLOW_SHARES :: SLOW_SHARES]:
            item.add_marker("in_turn")
