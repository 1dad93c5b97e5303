import pytest

from examples import variational_monte_carlo


@pytest.mark.usefixtures("float64")
def test_the_energy_of_six_spins_is_that_of_the_closed_form():
    assert variational_monte_carlo.main(size=6, samples=128, steps=120) < 2e-3
