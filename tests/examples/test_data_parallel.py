import numpy as np
import pytest

from examples import data_parallel


@pytest.mark.slow
def test_pmap_and_jit_give_the_same_falling_losses():
    with_pmap, with_jit = data_parallel.main(steps=4, per_device=128, width=32)
    np.testing.assert_allclose(with_pmap, with_jit, rtol=1e-2)
    assert with_jit[-1] < with_jit[0] / 2
