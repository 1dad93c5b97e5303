import matplotlib.image
import pytest

from examples import autoencoder


@pytest.mark.slow
def test_the_demo_trains_with_both_optimizers_and_draws_the_picture(tmp_path, capsys):
    picture = tmp_path / "autoencoder.png"
    runs = autoencoder.main(seconds=0.5, picture=picture, widths=(4,), stride=100)
    printed = capsys.readouterr().out
    assert [run.name for run in runs] == ["Hessian-free", "Tuned Adam"]
    assert runs[0].errors[0] == runs[1].errors[0]
    for run in runs:
        assert run.errors[-1] < run.errors[0]
        assert f"error {run.errors[-1]:.2f} after" in printed
    assert matplotlib.image.imread(picture).std() > 0.1
