import matplotlib.image
import pytest

from examples import fit_with_errors


@pytest.mark.slow
def test_the_truth_is_within_the_error_bars_and_the_picture_is_drawn(tmp_path, capsys):
    fit = fit_with_errors.main(tmp_path / "band.png")
    assert "CONVERGED" in capsys.readouterr().out
    for name, truth in fit_with_errors.TRUTH.items():
        assert abs(fit.params[name] - truth) < 3 * fit.standard_errors[name] < 0.5
    assert matplotlib.image.imread(tmp_path / "band.png").std() > 0.05
