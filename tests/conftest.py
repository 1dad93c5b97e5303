"""Settings for all tests. They must be in place before JAX starts its backend."""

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

hypothesis.settings.register_profile(
    "quick", max_examples=15, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
