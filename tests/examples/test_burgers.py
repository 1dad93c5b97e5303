import matplotlib.image
import pytest

from examples import burgers


@pytest.mark.slow
def test_a_viscous_flow_is_solved_as_cole_and_hopf_solve_it(float64, tmp_path):
    picture = tmp_path / "burgers.png"
    assert burgers.main(picture, steps=100, viscosity=0.3, width=6, points=150) < 3e-3
    assert matplotlib.image.imread(picture).std() > 0.1
