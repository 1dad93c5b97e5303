"""A release of JAX that changes `jax.extend`."""

import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import curvature

ROOT = Path(__file__).parents[1]
STEP_WITHOUT_EXTEND = """
import sys
import jax, optax
sys.modules["jax.extend"] = sys.modules["jax.extend.core"] = None
vars(jax).pop("extend", None)
import curvature, optimizers
optimizer = optimizers.hessian_free(lambda x: x, lambda x: (x - 2) ** 2, init_damping=2.0)
print(jax.jit(lambda x: optimizer.update(None, optimizer.init(x), x)[0])(0.0))
"""


def test_importing_and_a_default_step_need_no_jax_extend():
    command = [sys.executable, "-c", STEP_WITHOUT_EXTEND]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # −g / (G + λ) = 4 / (2 + 2)
    assert float(result.stdout) == pytest.approx(1.0, rel=1e-5)


@pytest.mark.parametrize("names", [{}, {"Jaxpr": "no longer a class"}])
def test_a_product_survives_changed_names_in_jax_extend(names, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.extend.core", types.SimpleNamespace(**names))
    with pytest.warns(UserWarning, match="Convolutions may run slowly"):
        assert jax.jit(lambda x: curvature.gvp(jnp.square, jnp.square, x, x))(1.0) == 8


def test_only_compat_imports_jax_extend():
    paths = [path for name in ("curvature", "optimizers") for path in (ROOT / name).rglob("*.py")]
    uses = re.compile(r"jax\.extend|from jax import .*\bextend")
    assert [p.name for p in paths if uses.search(p.read_text(encoding="utf-8"))] == ["_compat.py"]
