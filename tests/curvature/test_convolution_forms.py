"""Every form of a convolution gives what `lax.conv_general_dilated` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from curvature._core import convolution_forms as forms
from curvature._core.convolutions import with_fast_convolutions
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")


def draw(seed, *, groups=1, max_lhs_dilation=3):
    """Return images, a kernel, and a convolution of them in any layout and with any window."""
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    while True:
        sides, taps = rng.integers(1, 6, (2, rank))
        strides, rhs_dilation = rng.integers(1, 4, (2, rank))
        lhs_dilation = rng.integers(1, max_lhs_dilation + 1, rank)
        padding = rng.integers(-2, 6, (rank, 2))
        if np.all((sides - 1) * lhs_dilation + padding.sum(1) >= (taps - 1) * rhs_dilation):
            break
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    batch, channels, features = rng.integers(1, 4, 3)
    images = normal(seed, batch, channels * groups, *sides).transpose(np.argsort(specs[0]))
    kernel = normal(seed + 1, features * groups, channels, *taps).transpose(np.argsort(specs[1]))
    window = (each.tolist() for each in (strides, padding, lhs_dilation, rhs_dilation))
    layout = lax.ConvDimensionNumbers(*specs)
    return images, kernel, forms.Convolution(*window, layout, groups, 1, "highest", None)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize(
    ("form", "max_lhs_dilation"), [(forms._with_roles_swapped, 3), (forms._from_patches, 1)]
)
def test_a_form_equals_the_convolution(form, max_lhs_dilation, seed):
    images, kernel, given = draw(seed, max_lhs_dilation=max_lhs_dilation)
    result = jax.jit(lambda *both: forms.convolve(*both, given, form))(images, kernel)
    assert_close(result, lax.conv_general_dilated(images, kernel, *given), 1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_rewriting_keeps_first_and_second_derivatives(seed):
    *both, given = draw(seed, groups=1 + (seed == 4), max_lhs_dilation=1 + seed % 2)

    def derivatives(*both):
        loss = jax.grad(lambda *x: jnp.sin(lax.conv_general_dilated(*x, *given)).sum(), (0, 1))
        first, pull = jax.vjp(loss, *both)
        return first, pull(both)

    def rewritten(*both):
        return with_fast_convolutions(lambda: derivatives(*both))

    assert_close(jax.jit(rewritten)(*both), jax.jit(derivatives)(*both), 1e-11)


@pytest.mark.parametrize("form", [forms._with_roles_swapped, forms._from_patches])
@pytest.mark.parametrize(
    ("dtype", "result_dtype"), [("bfloat16", "float32"), ("int8", "int32"), ("complex64", None)]
)
def test_a_form_keeps_the_type_of_the_result(form, dtype, result_dtype):
    *both, given = draw(1, max_lhs_dilation=1)
    both = [np.round(9 * np.asarray(array)).astype(jnp.dtype(dtype)) for array in both]
    given = given._replace(preferred_element_type=result_dtype)
    result = jax.jit(lambda *both: forms.convolve(*both, given, form))(*both)
    np.testing.assert_array_equal(result, lax.conv_general_dilated(*both, *given), strict=True)


@pytest.mark.parametrize(
    ("images", "kernel", "form"),
    [
        ((64, 28, 28, 1), (5, 5, 1, 8), forms._from_patches),
        ((64, 512, 512, 1), (5, 5, 1, 8), None),
        ((1, 28, 28, 3), (7, 7, 3, 2), None),
        ((1, 1000, 1), (63, 1, 16), None),
        ((64, 28, 28, 32), (3, 3, 32, 64), None),
        ((0, 28, 28, 1), (5, 5, 1, 8), None),
        ((32, 1, 1, 64), (28, 28, 64, 8), forms._with_roles_swapped),
    ],
)
def test_patches_are_only_made_when_few_and_small(images, kernel, form):
    ones, layout = (1,) * (len(images) - 2), forms._fast_layout(len(images))
    padding = [(taps // 2, (taps - 1) // 2) for taps in kernel[:-2]]
    given = forms.Convolution(ones, padding, ones, ones, layout, 1, 1, None, None)
    assert forms.faster_form(images, kernel, (*images[:-1], kernel[-1]), given) is form
