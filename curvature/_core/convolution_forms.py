"""Equal ways to compute one convolution, and the choice of the fastest on XLA's CPU backend."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

# XLA unfolds images of few channels a few numbers at a time, which takes longer than the product
# that follows. These limits are where slices stop winning, with jaxlib 0.10 and 0.12.
_MAX_CHANNELS = 4
_MAX_FEATURES = 16  # Above this XLA has a better kernel.
_MAX_SLICES = 16  # Each adds compile time.
_MAX_PATCH_SIZE = 2**22  # Larger patches fall out of the cache.
_MAX_PATCHES_PER_RESULT = 5  # This bounds the memory under a vmap too, which no shape shows.


class Convolution(NamedTuple):
    """The arguments of `lax.conv_general_dilated` that follow the two arrays."""

    window_strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    lhs_dilation: Sequence[int]
    rhs_dilation: Sequence[int]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: Any
    preferred_element_type: Any


Shape = Sequence[int]
Form = Callable[[Array, Array, Convolution], Array]
"""Convolves images in the layout NHWC with a kernel in the layout HWIO."""


def faster_form(images: Shape, kernel: Shape, result: Shape, given: Convolution) -> Form | None:
    """Choose a form for `convolve` from the shapes, or None if XLA does best as it is."""
    layout = given.dimension_numbers
    _, _, *sides = (images[axis] for axis in layout.lhs_spec)
    features, channels, *taps = (kernel[axis] for axis in layout.rhs_spec)
    is_grouped = given.feature_group_count > 1 or given.batch_group_count > 1
    if not is_grouped and 0 not in (*images, *kernel, *result):
        # On dilated volumes the kernel for the fast layout loses to XLA's plain loops.
        is_dilated_volume = len(taps) > 2 and max(*given.lhs_dilation, *given.rhs_dilation) > 1
        if math.prod(taps) > math.prod(sides) and not is_dilated_volume:
            return _with_roles_swapped
        patches_per_result = math.prod(taps) * channels / features
        if (
            channels <= _MAX_CHANNELS
            and features <= _MAX_FEATURES
            and len(taps) < sum(taps) <= _MAX_SLICES
            and patches_per_result <= _MAX_PATCHES_PER_RESULT
            and patches_per_result * math.prod(result) <= _MAX_PATCH_SIZE
            and max(given.lhs_dilation) == 1
        ):
            return _from_patches
    return None if layout == _fast_layout(len(images)) else _directly


def convolve(images: Array, kernel: Array, given: Convolution, form: Form) -> Array:
    """Return `lax.conv_general_dilated(images, kernel, *given)`, computed in the fast layout."""
    layout, fast = given.dimension_numbers, _fast_layout(images.ndim)
    result = form(
        _moved(images, layout.lhs_spec, fast.lhs_spec),
        _moved(kernel, layout.rhs_spec, fast.rhs_spec),
        given._replace(dimension_numbers=fast),
    )
    return _moved(result, fast.out_spec, layout.out_spec)


def _directly(images: Array, kernel: Array, given: Convolution) -> Array:
    return lax.conv_general_dilated(images, kernel, *given)


def _with_roles_swapped(images: Array, kernel: Array, given: Convolution) -> Array:
    """Slide the images over the kernel, which meets the same overlaps in the opposite order.

    Second derivatives have kernels that are larger than their images. XLA swaps most of those
    itself, but into a layout that it has no fast kernel for.
    """
    image_spans = (np.array(images.shape[1:-1]) - 1) * given.lhs_dilation
    kernel_spans = (np.array(kernel.shape[:-2]) - 1) * given.rhs_dilation
    low, high = np.transpose(given.padding)
    excess = image_spans - kernel_spans
    # The strides may stop short of the end, which is now the start.
    unreached = (low + excess + high) % given.window_strides
    padding = np.transpose([excess + high - unreached, excess + low]).tolist()
    swapped = given._replace(
        padding=padding, lhs_dilation=given.rhs_dilation, rhs_dilation=given.lhs_dilation
    )
    spatial, last = range(1, images.ndim - 1), images.ndim - 1
    as_images, as_kernel = kernel.transpose(last, *range(last)), images.transpose(*spatial, last, 0)
    result = _directly(as_images, as_kernel, swapped)
    return lax.rev(result, spatial).swapaxes(0, last)


def _from_patches(images: Array, kernel: Array, given: Convolution) -> Array:
    """Put the pixels under each window side by side, and multiply by the kernel as a matrix."""
    last = images.ndim - 1
    padding = [(low, high, 0) for low, high in ((0, 0), *given.padding, (0, 0))]
    patches = lax.pad(images, np.zeros((), images.dtype), padding)
    # One axis at a time takes fewer slices than one tap at a time, and copies longer runs.
    for axis in reversed(range(last - 1)):
        stride, dilation = given.window_strides[axis], given.rhs_dilation[axis]
        starts = range(0, kernel.shape[axis] * dilation, dilation)
        length = patches.shape[axis + 1] - starts[-1]
        slices = [lax.slice_in_dim(patches, at, at + length, stride, axis + 1) for at in starts]
        patches = lax.concatenate(slices, last)
    return lax.dot_general(
        patches,
        kernel.reshape(-1, kernel.shape[-1]),
        (((last,), (0,)), ((), ())),
        precision=given.precision,
        preferred_element_type=given.preferred_element_type,
    )


def _moved(array: Array, source: Sequence[int], target: Sequence[int]) -> Array:
    return lax.transpose(array, [source[index] for index in np.argsort(target)])


def _fast_layout(rank: int) -> lax.ConvDimensionNumbers:
    images = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(images, (rank - 1, rank - 2, *range(rank - 2)), images)
