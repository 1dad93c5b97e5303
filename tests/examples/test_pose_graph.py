import matplotlib.image
import numpy as np
import pytest

from examples import pose_graph


@pytest.mark.slow
def test_closing_the_loops_removes_the_drift_and_the_picture_is_drawn(tmp_path, capsys, float64):
    fit = pose_graph.main(tmp_path / "graph.png")
    truth, odometry, _ = pose_graph.drive()
    assert "CONVERGED" in capsys.readouterr().out
    assert np.linalg.norm(fit.params - truth) < np.linalg.norm(odometry - truth) / 2
    assert np.all(abs(fit.params - truth) < 4 * fit.standard_errors)
    assert matplotlib.image.imread(tmp_path / "graph.png").std() > 0.05
