"""The maximum or the average of each window over `[batch, height, width, channels]`."""

from __future__ import annotations

from typing import Any

import numpy as np

import fluidc._kernels.pools  # noqa: F401  # It registers the kernels.
from fluidc.runtime import arrays
from fluidc.runtime.convolutions import Slide, by_channel, check_slides
from fluidc.runtime.dimensions import Shape, is_static, smaller
from fluidc.runtime.tracing import launch

# If more windows meet on a pixel, float32 would lose the small terms of its gradient.
_MOST_OVERLAPS = 256


def _shapes(x: Any, down: Slide, across: Slide) -> tuple[Shape, Shape]:
    """Those of the image and of the result, for an `x` that is like either."""
    arrays.check_reals(x, rank=4)
    check_slides(down, across)
    batch, channels = x.shape[0], x.shape[3]
    return (batch, down[0], across[0], channels), (batch, down[5], across[5], channels)


def _launch(
    kernel: str, outputs: list[Any], inputs: list[Any], down: Slide, across: Slide, exclusive: bool
) -> None:
    if is_static(*across) and (across[0], across[1], across[4], across[5]) == (1, 1, 0, 1):
        # The kernels are quickest across, so an image of one column is seen as one line.
        outputs, inputs = (
            [None if x is None else x.swapaxes(1, 2) for x in group] for group in (outputs, inputs)
        )
        down, across = across, down
    launch(kernel, outputs, inputs, (*down, *across, exclusive))


def max_pool(x: Any, down: Slide, across: Slide) -> tuple[Any, Any]:
    """Each window's maximum, and which of its taps that is. Padding is the least finite number."""
    image, result = _shapes(x, down, across)
    arrays.check_shaped(x, image)
    out, winners = arrays.empty(result, x.dtype), arrays.empty(result, np.int32)
    _launch("pool", [out, winners], [x], down, across, False)
    return out, winners


def _stays_inside(slide: Slide) -> bool:
    reach = (slide.positions - 1) * slide.stride + (slide.window - 1) * slide.dilation
    return slide.before == 0 and reach < slide.size


def maxima(x: Any, down: Slide, across: Slide) -> Any:
    """The first result of `max_pool`."""
    _, result = _shapes(x, down, across)
    out = arrays.empty(result, x.dtype)
    is_quick = is_static(x.shape[3]) and x.shape[3] >= 8 and x.strides[3] == x.itemsize
    if not (is_quick and out.size and _stays_inside(down) and _stays_inside(across)):
        return max_pool(x, down, across)[0]
    by_channel(out, x, np.full(x.shape[3], -np.inf, x.dtype), None, down, across)
    return out


def average_pool(x: Any, down: Slide, across: Slide, exclusive: bool) -> Any:
    """Each window's mean, summed in float64. With `exclusive`, padding does not count."""
    image, result = _shapes(x, down, across)
    arrays.check_shaped(x, image)
    out = arrays.empty(result, x.dtype)
    _launch("pool", [out, None], [x], down, across, exclusive)
    return out


def pool_grad(d_out: Any, winners: Any, down: Slide, across: Slide, exclusive: bool = False) -> Any:
    """The gradient of `max_pool`; without its `winners`, that of `average_pool`."""
    image, result = _shapes(d_out, down, across)
    arrays.check_shaped(d_out, result)
    if winners is not None:
        if winners.dtype != np.int32:
            raise ValueError(f"the winners must be int32, but are {winners.dtype}")
        arrays.check_shaped(winners, result)
        winners = arrays.contiguous(winners)
    overlaps = smaller(down[1], down[5]) * smaller(across[1], across[5])
    dtype = d_out.dtype if overlaps <= _MOST_OVERLAPS else arrays.FLOAT64
    d_image, d_dense = arrays.empty(image, dtype), arrays.contiguous(arrays.converted(d_out, dtype))
    _launch("pool_grad", [d_image], [winners, d_dense], down, across, exclusive)
    return arrays.converted(d_image, d_out.dtype)
