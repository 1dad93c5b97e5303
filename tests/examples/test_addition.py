import jax
import numpy as np
import pytest

from examples import addition


def test_a_problem_marks_two_early_numbers_and_asks_for_their_mean():
    draw = jax.jit(lambda: addition.problems(jax.random.key(0), 500, 40))
    sequences, targets = jax.device_get(draw())
    rows, places = np.nonzero(sequences[..., 1])
    first, second = places.reshape(500, 2).T
    assert set(first) == set(range(4)) and set(second) == set(range(4, 20))
    marked = sequences[rows, places, 0].reshape(500, 2)
    np.testing.assert_allclose(targets, marked.mean(axis=1), rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="structural"),
        pytest.param(dict(strength=0.0), id="plain", marks=pytest.mark.slow),
        pytest.param(dict(adam_rate=0.03), id="adam", marks=pytest.mark.slow),
    ],
)
def test_one_round_on_short_sequences_beats_a_constant_answer(options, capsys):
    result = addition.main(seconds=0, length=4, units=6, **options)
    # The best constant has the variance of the mean of two uniform numbers, 1/24.
    assert result.squared_error < 0.1 / 24
    assert f"{result.failures:.2%} wrong" in capsys.readouterr().out
