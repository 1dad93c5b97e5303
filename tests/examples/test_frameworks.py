import importlib

import pytest

from tests.training import slow_except


@pytest.mark.parametrize(
    "framework", slow_except(["linen", "nnx", "equinox", "haiku"], fast=["nnx"])
)
def test_the_example_learns_the_digits(framework):
    example = importlib.import_module(f"examples.with_{framework}")
    # Held-out images are normalized by the running statistics, so those must have moved too.
    assert example.main(steps=40, width=16, batch_size=256) > 0.8
