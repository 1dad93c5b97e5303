import matplotlib.image
import numpy as np
import pytest

from examples import error_band

pytestmark = pytest.mark.slow


def test_the_error_band_holds_the_truth_and_widens_away_from_the_data(tmp_path, float64):
    x, mean, deviation = error_band.main(picture=tmp_path / "band.png")
    has_data = (np.abs(x) > 1.2) & (np.abs(x) < 2.8)
    assert (np.abs(mean - error_band.truth(x)) < 3 * deviation)[np.abs(x) < 3].all()
    assert deviation[has_data].max() < error_band.NOISE
    assert deviation[np.abs(x).argmin()] > 2 * deviation[has_data].max()
    assert matplotlib.image.imread(tmp_path / "band.png").std() > 0.1
