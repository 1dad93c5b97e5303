import numpy as np
import pytest

from examples import lotka_volterra


@pytest.mark.slow
@pytest.mark.parametrize("forward", [False, True], ids=["rows", "columns"])
def test_the_fitted_rates_are_scipys(forward, capsys):
    rates = lotka_volterra.main(forward, repeats=1)
    assert "CONVERGED" in capsys.readouterr().out
    # Two solvers with a tolerance of 1e-8 for each of a hundred steps.
    np.testing.assert_allclose(rates["hessian_free"], rates["least_squares, RK45"], rtol=1e-5)
