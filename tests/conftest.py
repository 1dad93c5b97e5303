"""Settings for all tests. They must be in place before JAX starts its backend."""

import os

# The tests' time goes to compiling tiny programs, so LLVM's optimizer is switched off.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "")
    + " --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile(
    "quick", max_examples=15, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
