"""Convolution over `[batch, height, width, channels]`, and its two gradients.

Filters are `[count, channels of a group, height, width]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import fluidc._kernels.channel_windows
import fluidc._kernels.convolutions  # noqa: F401  # They register the kernels.
from fluidc._kernels import formats
from fluidc._kernels.dispatch import ROW_KERNELS
from fluidc.runtime import arrays, lines, products
from fluidc.runtime.derived import derived, is_frozen
from fluidc.runtime.dimensions import Shape, is_static, larger, smaller
from fluidc.runtime.tracing import by_threads, launch

_LARGEST = 2**31 - 1
# With more terms than these, a float32 sum would lose the small ones.
_MOST_OVERLAPS, _MOST_POSITIONS = 256, 1 << 13


class Slide(NamedTuple):
    """How a window moves along one axis. `positions` is -1 if `size` is."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    positions: int


def check_slides(down: Slide, across: Slide) -> None:
    """The kernels clip pixels to the image, so all sizes are safe that cannot overflow."""
    for slide in (down, across):
        if not all(0 <= size <= _LARGEST for size in slide):
            raise ValueError(f"a window's sizes must be in [0, {_LARGEST}], but are {list(slide)}")
        if any(size < 1 for size in slide[1:4]):
            raise ValueError("windows, strides and dilations must be positive")
    if (taps := down[1] * across[1]) > _LARGEST:
        raise ValueError(f"a window may have up to {_LARGEST} elements, but has {taps}")


def _result_shape(image: Any, down: Slide, across: Slide, channels: int) -> Shape:
    return image.shape[0], down.positions, across.positions, channels


def _as_rows(x: Any) -> Any:
    return arrays.with_dense_lines(arrays.reshaped(x, (math.prod(x.shape[:3]), x.shape[3])))


def _checked_image(x: Any, down: Slide, across: Slide) -> Any:
    arrays.check_reals(x, rank=4)
    check_slides(down, across)
    arrays.check_shaped(x, (x.shape[0], down.size, across.size, x.shape[3]))
    return arrays.with_dense_lines(x)


def _checked_rows(d_out: Any, down: Slide, across: Slide) -> Any:
    arrays.check_reals(d_out, rank=4)
    check_slides(down, across)
    arrays.check_shaped(d_out, _result_shape(d_out, down, across, d_out.shape[3]))
    return _as_rows(arrays.contiguous(d_out))


def _groups(x: Any, axis: int, groups: int) -> Iterator[Any]:
    size = x.shape[axis] // groups
    return (arrays.narrowed(x, axis, group * size, size) for group in range(groups))


def _filter_rows(filters: Any) -> Any:
    """A row for each filter, in the order of a patch."""

    def reordered(filters: Any) -> Any:
        rows = arrays.contiguous(filters.transpose(0, 2, 3, 1))
        return rows.reshape((filters.shape[0], math.prod(filters.shape[1:])))

    if not is_frozen(filters):
        return reordered(filters)
    result = (filters.shape[0], math.prod(filters.shape[1:])), filters.dtype
    return derived("filter rows", reordered, [filters], result)


def _without_unused_taps(filters: Any, axis: int, slide: Slide) -> tuple[Any, Slide]:
    """On a short frame, the taps at either end may never meet anything but padding."""
    if not is_static(*slide):
        return filters, slide
    last_start = (slide.positions - 1) * slide.stride - slide.before
    first = max(-(last_start // slide.dilation), 0)
    stop = min((slide.size - 1 + slide.before) // slide.dilation + 1, slide.window)
    before = slide.before - first * slide.dilation
    if first >= stop or before < 0:
        return filters, slide
    kept = arrays.narrowed(filters, axis, first, stop - first)
    return kept, slide._replace(window=stop - first, before=before)


def _is_depthwise(filters: Shape, groups: int) -> bool:
    return groups > 1 and filters[:2] == (groups, 1)


def _taps_first(filters: Any) -> Any:
    """Depthwise filters as `[height, width, channels]`."""

    def reordered(filters: Any) -> Any:
        return arrays.contiguous(filters[:, 0].transpose(1, 2, 0))

    if not is_frozen(filters):
        return reordered(filters)
    result = (*filters.shape[2:], filters.shape[0]), filters.dtype
    return derived("taps first", reordered, [filters], result)


def by_channel(out: Any, image: Any, start: Any, weights: Any, down: Slide, across: Slide) -> None:
    """`start` plus each window's weighted sum; or without weights, the maximum of them all."""
    image, channels = _checked_image(image, down, across), image.shape[3]
    arrays.check_shaped(out, _result_shape(image, down, across, channels))
    arrays.check_shaped(start, (channels,))
    if weights is not None:
        arrays.check_shaped(weights, (down.window, across.window, channels))
    if any(x is not None and x.dtype != image.dtype for x in (out, start, weights)):
        raise ValueError(f"the filters and the bias must be {image.dtype}, as the input is")
    if is_static(across.positions) and across.positions == 1:
        # The kernel is quickest across.
        out, image, down, across = out.swapaxes(1, 2), image.swapaxes(1, 2), across, down
        weights = None if weights is None else weights.swapaxes(0, 1)
    launch("channel_windows", [out], [image, arrays.contiguous(start), weights], (*down, *across))


def convolve(
    image: Any,
    filters: Any,
    down: Slide,
    across: Slide,
    groups: int = 1,
    bias: Any = None,
    activation: str = "",
) -> Any:
    image = _checked_image(image, down, across)
    out = arrays.empty(_result_shape(image, down, across, filters.shape[0]), image.dtype)
    if not out.size:
        return out
    if not filters.size or _is_depthwise(filters.shape, groups):
        if filters.size:
            products.note(formats.FULL, image.dtype, down.window * across.window, 1)
            start = arrays.zeros(filters.shape[:1], image.dtype) if bias is None else bias
            by_channel(out, image, start, _taps_first(filters), down, across)
        else:
            arrays.copy_into(out, 0 if bias is None else bias)
        return arrays.elementwise(activation, [out], out=out) if activation else out
    filters, down = _without_unused_taps(filters, 2, down)
    filters, across = _without_unused_taps(filters, 3, across)
    biases = [None] * groups if bias is None else _groups(arrays.contiguous(bias), 0, groups)
    parts = (
        _groups(_as_rows(out), 1, groups),
        _groups(image, 3, groups),
        _groups(_filter_rows(filters), 0, groups),
    )
    for results, pixels, weights, own_bias in zip(*parts, biases, strict=True):
        factor = products.factor_of(weights.T, is_reused=True, rows=results.shape[0])
        integers = *down, *across, factor.precision, ROW_KERNELS[activation] if activation else -1
        launch("convolve", [results], [pixels, factor.data, own_bias], integers, fills_gaps=True)
    return out


def patches(image: Any, down: Slide, across: Slide) -> Any:
    """`[batch, rows, columns, window's height * window's width * channels]`."""
    image = _checked_image(image, down, across)
    width = down.window * across.window * image.shape[3]
    out = arrays.empty(_result_shape(image, down, across, width), image.dtype)
    if out.size:
        launch("convolve", [_as_rows(out)], [image, None, None], (*down, *across, formats.FULL, -1))
    return out


def image_gradient(d_out: Any, filters: Any, down: Slide, across: Slide, groups: int = 1) -> Any:
    """That of `convolve`; or with None for the filters, that of `patches`."""
    d_rows, dtype = _checked_rows(d_out, down, across), d_out.dtype
    overlaps = math.prod(smaller(s.positions, -(-s.window // s.stride)) for s in (down, across))
    if dtype == np.float32 and overlaps > _MOST_OVERLAPS:
        wide = [None if x is None else arrays.converted(x, np.float64) for x in (d_out, filters)]
        return arrays.converted(image_gradient(wide[0], wide[1], down, across, groups), dtype)
    taps = down.window * across.window
    channels = d_out.shape[3] // taps if filters is None else filters.shape[1] * groups
    shape = d_out.shape[0], down.size, across.size, channels
    if not d_out.size or not math.prod(shape):
        return arrays.zeros(shape, dtype)
    if filters is not None and _is_depthwise(filters.shape, groups):
        d_image = arrays.zeros(shape, dtype)
        for tap, pixels, d_results in _taps(d_image, d_rows.reshape(d_out.shape), down, across):
            arrays.elementwise("mul_add", (d_results, filters[:, 0, *tap], pixels), out=pixels)
        return d_image
    d_image = arrays.empty(shape, dtype)
    is_one_line = is_static(*down) and (down.size, down.window, down.positions, down.before) == (
        1,
        1,
        1,
        0,
    )
    # Threads share out the lines of an image, so a single one is turned into a column.
    target, slides = (
        (d_image.swapaxes(1, 2), (*across, *down)) if is_one_line else (d_image, (*down, *across))
    )
    if filters is None:
        arrays.check_shaped(d_rows, (d_rows.shape[0], taps * channels))
        launch("convolve_back", [target], [d_rows, None, None, None], (*slides, formats.FULL, -1))
        return d_image
    parts = (
        _groups(target, 3, groups),
        _groups(d_rows, 1, groups),
        _groups(_filter_rows(filters), 0, groups),
    )
    for pixels, d_results, weights in zip(*parts, strict=True):
        factor = products.factor_of(weights, is_reused=True, rows=d_results.shape[0])
        inputs = d_results, factor.data, weights, lines.sum_of_squares(weights)
        launch("convolve_back", [pixels], inputs, (*slides, factor.precision, -1), fills_gaps=True)
    return d_image


def filter_gradient(image: Any, d_out: Any, down: Slide, across: Slide, groups: int = 1) -> Any:
    image, d_rows = _checked_image(image, down, across), _checked_rows(d_out, down, across)
    arrays.check_shaped(d_out, _result_shape(image, down, across, d_out.shape[3]))
    (positions, count), channels = d_rows.shape, image.shape[3] // groups
    shape = count, channels, down.window, across.window
    d_filters = arrays.zeros(shape, image.dtype)
    if not d_rows.size or not image.size:
        return d_filters
    if _is_depthwise(shape, groups):
        for tap, pixels, d_results in _taps(image, d_rows.reshape(d_out.shape), down, across):
            terms = _as_rows(arrays.elementwise("mul", (pixels, d_results)))
            arrays.copy_into(d_filters[:, 0, *tap], lines.sum_middle(terms[None])[0])
        return d_filters
    width, squares = math.prod(shape[1:]), lines.sum_of_squares(image)
    threads = by_threads("parts", positions // 256, 5000 * width * count // groups)
    sums = larger(threads // (width // 256 + 1), positions // _MOST_POSITIONS + 1)
    precision = products.precision_for(image.dtype, count // groups, positions, width, False)
    products.note(precision, image.dtype, positions, width)
    parts = _groups(d_filters, 0, groups), _groups(image, 3, groups), _groups(d_rows, 1, groups)
    for own, pixels, d_results in zip(*parts, strict=True):
        partial = arrays.empty((sums, own.shape[0], width), image.dtype)
        launch(
            "sum_patches",
            [partial],
            [pixels, d_results, squares],
            (*down, *across, precision, -1),
        )
        total = lines.sum_middle(partial.reshape((1, sums, own.size)))
        arrays.copy_into(
            own.transpose(0, 2, 3, 1), total.reshape((own.shape[0], *shape[2:], channels))
        )
    return d_filters


def _taps(image: Any, out: Any, down: Slide, across: Slide) -> Iterator[tuple[Shape, Any, Any]]:
    """Each tap of the window, the pixels that it meets, and the results that those belong to."""
    for tap_down, lines_met, rows in _taps_along(image, out, 1, down):
        for tap_across, pixels, results in _taps_along(lines_met, rows, 2, across):
            yield (tap_down, tap_across), pixels, results


def _taps_along(image: Any, out: Any, axis: int, slide: Slide) -> Iterator[tuple[int, Any, Any]]:
    for tap in range(slide.window):
        offset = tap * slide.dilation - slide.before
        first = smaller(larger(-(offset // slide.stride), 0), slide.positions)
        stop = smaller((slide.size - offset + slide.stride - 1) // slide.stride, slide.positions)
        count = larger(stop - first, 0)
        if not is_static(count) or count:
            pixels = arrays.narrowed(
                image, axis, first * slide.stride + offset, count, slide.stride
            )
            yield tap, pixels, arrays.narrowed(out, axis, first, count)
