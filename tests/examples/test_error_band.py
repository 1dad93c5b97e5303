import matplotlib.image
import pytest

from examples import error_band


@pytest.mark.slow
def test_the_truth_is_within_the_error_bars_and_the_picture_is_drawn(tmp_path, capsys):
    fit = error_band.main(tmp_path / "band.png")
    assert "CONVERGED" in capsys.readouterr().out
    for name, truth in error_band.TRUTH.items():
        assert abs(fit.params[name] - truth) < 3 * fit.standard_errors[name] < 0.5
    assert matplotlib.image.imread(tmp_path / "band.png").std() > 0.05
