import jax
import matplotlib.image
import numpy as np
import optax
import pytest

from examples import distilgpt2, spectrum, trust_region
from tests import oracles


@pytest.mark.slow
def test_the_sharpness_grows_and_the_picture_is_drawn(tmp_path):
    history = spectrum.main(steps=200, width=8, images=50, picture=tmp_path / "spectrum.png")
    assert np.isfinite(history).all()
    assert history[-1] > 2 * history[0]
    assert matplotlib.image.imread(tmp_path / "spectrum.png").std() > 0.1


def test_the_policy_improves_in_steps_that_fill_the_trust_region():
    reports = trust_region.main(steps=15, episodes=1000, width=4)
    used = np.array([report.kl for report in reports]) / trust_region.MAX_KL
    # The Fisher matrix gives the KL to second order only, and a step may also be shortened.
    assert used.min() > 0.6 and np.median(used) > 0.8 and used.max() <= 1
    assert reports[-1].reward > reports[0].reward / 3


@pytest.mark.slow
def test_a_tiny_gpt2_has_the_eigenvalues_of_its_dense_matrices(capsys):
    config = {"n_layer": 1, "n_head": 2, "n_positions": 5, "layer_norm_epsilon": 1e-5}
    shapes = {"wte.weight": (7, 4), "wpe.weight": (5, 4)}
    layers = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_fc": (4, 6)}
    layers |= {"mlp.c_proj": (6, 4), "ln_1": (4,), "ln_2": (4,)}
    for name, shape in [*((f"h.0.{n}", s) for n, s in layers.items()), ("ln_f", (4,))]:
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    params = {name: oracles.normal(i, *shape) / 2 for i, (name, shape) in enumerate(shapes.items())}
    text = np.array([[1, 4, 2, 6, 0, 3]])

    found = distilgpt2.main(lambda: distilgpt2.Checkpoint(params, config, lambda _: [*text[0]]), 2)

    def forward_fn(params, _):
        return distilgpt2.gpt2(params, text[:, :-1], config)

    def loss_fn(logits, _):
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    pairs = ("Gauss-Newton", oracles.dense_gauss_newton), ("Hessian", oracles.dense_hessian)
    for name, oracle in pairs:
        matrix = jax.jit(oracle, static_argnums=(0, 1))(forward_fn, loss_fn, params, None)
        np.testing.assert_allclose(found[name], np.linalg.eigvalsh(matrix)[:-3:-1], rtol=1e-3)
    assert capsys.readouterr().out.count("True") == 4
