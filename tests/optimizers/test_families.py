import numpy as np
import pytest

import optimizers
from curvature.preconditioners import Kronecker
from tests.families import FAMILIES
from tests.training import slow_except, trainer


def assert_trains(name, **options):
    """The loss never rises beyond rounding, and falls a hundredfold."""
    forward_fn, loss_fn, params, batch = FAMILIES[name]()
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, **options)
    infos = trainer(optimizer, lambda step: batch, steps=60)(params)
    assert np.all(infos.loss[1:] <= infos.loss[:-1] * (1 + 1e-5) + 1e-7)
    assert infos.loss[-1] < infos.loss[0] / 100


@pytest.mark.parametrize("name", slow_except(FAMILIES, fast=["rnn"]))
def test_the_family_trains_with_the_defaults(name):
    assert_trains(name)


# Models this small take the exact path by default; at their real size they take this one.
@pytest.mark.parametrize("name", slow_except(FAMILIES, fast=[]))
def test_the_family_trains_with_the_kronecker_preconditioner(name):
    assert_trains(name, preconditioner=Kronecker())
