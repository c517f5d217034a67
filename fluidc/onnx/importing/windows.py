"""Convolutions and pools over one or two axes. The engine computes them with channels last."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fluidc.onnx.importing import views
from fluidc.onnx.importing.arithmetic import Flag
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.layers import Layer, affine, finished
from fluidc.onnx.importing.model import Node
from fluidc.onnx.importing.reductions import average, extreme
from fluidc.onnx.importing.shapes import Integers, framed
from fluidc.onnx.importing.sizes import Count, cast, most, quotient, settled, size, sizes, static
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import moved_axis, reshaped, transposed

AutoPad = Literal["NOTSET", "", "SAME_UPPER", "SAME_LOWER", "VALID"]
Margins = list[tuple[Count, Count]]


class Window(NamedTuple):
    """Each field has an entry for both axes of an image. A sequence is an image of one line."""

    taps: list[int]
    strides: list[int]
    dilations: list[int]
    margins: Margins

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * apart + 1 for n, apart in zip(self.taps, self.dilations, strict=True)]


def has_three_axes(node: Node, opset: int) -> str:
    counts = [len(node.attrs.get(name, ())) for name in ("kernel_shape", "strides", "dilations")]
    return "over more than two axes" if max(counts) > 2 else ""


def _as_image(x: Tensor) -> Tensor:
    """`[batch, height, width, channels]`, in a dtype that the kernels take."""
    if rank(x) not in (3, 4):
        raise ValueError("only windows over one or two axes are supported")
    x = moved_axis(x if dtype_of(x) == np.float64 else cast(x, np.float32), 1, -1)
    return views.unsqueezed(x, [1]) if rank(x) == 3 else x


def _like_input(image: Tensor, x: Tensor) -> Tensor:
    y = moved_axis(views.squeezed(image, [1]) if rank(x) == 3 else image, -1, 1)
    return cast(y, dtype_of(x))


def _window(taps: Integers, strides: Integers, dilations: Integers, pads: Integers) -> Window:
    count, added = len(taps), 2 - len(taps)
    strides, dilations, pads = (
        strides or [1] * count,
        dilations or [1] * count,
        pads or [0] * 2 * count,
    )
    if not len(strides) == len(dilations) == count == len(pads) / 2:
        raise ValueError(f"its strides, dilations or pads are not for {count} axes")
    if min(*taps, *strides, *dilations) < 1:
        raise ValueError("windows, strides and dilations must be positive")
    margins = [(0, 0)] * added + list(zip(pads[:count], pads[count:], strict=True))
    ones = [1] * added
    return Window([*ones, *taps], [*ones, *strides], [*ones, *dilations], margins)


def _halves(count: Count, auto_pad: str) -> tuple[Count, Count]:
    half = quotient(count, 2)
    rest = settled(count - half)
    return (half, rest) if auto_pad == "SAME_UPPER" else (rest, half)


def _with_auto_pad(window: Window, image: Tensor, auto_pad: str) -> Window:
    if auto_pad == "VALID":
        return window._replace(margins=[(0, 0)] * 2)
    if not auto_pad.startswith("SAME"):
        return window
    margins = []
    for length, span, stride in zip(sizes(image)[1:3], window.spans, window.strides, strict=True):
        reach = (quotient(length + stride - 1, stride) - 1) * stride + span
        margins.append(_halves(most(settled(reach - length), 0), auto_pad))
    return window._replace(margins=margins)


def _is_plain(margins: Margins) -> bool:
    """Whether the engine's operators take them as an attribute."""
    return all(isinstance(count, int) and count >= 0 for pair in margins for count in pair)


def _padded(image: Tensor, margins: Margins, value: float = 0.0) -> Tensor:
    return framed(image, [(0, 0), *margins, (0, 0)], value)


def _attributes(window: Window) -> dict[str, Any]:
    paddings = [count for pair in window.margins for count in pair]
    return {"strides": window.strides, "paddings": paddings, "data_format": "NHWC"}


def _convolution(x: Tensor, weight: Tensor, bias: Tensor, window: Window, groups: int) -> Tensor:
    """The weight is `[filters, channels of a group, height, width]`."""
    build, image = x.builder, _as_image(x)
    if not _is_plain(window.margins):
        image, window = _padded(image, window.margins), window._replace(margins=[(0, 0)] * 2)
    is_product = window == Window([1, 1], [1, 1], window.dilations, [(0, 0)] * 2) and groups == 1

    def apply(weight: Tensor, bias: Tensor, activation: str) -> Tensor:
        weight, bias = (v if v is None else cast(v, dtype_of(image)) for v in (weight, bias))
        if is_product:
            matrix = transposed(reshaped(weight, sizes(weight)[:2]), [1, 0])
            return _like_input(affine(image, matrix, bias, activation), x)
        attrs = _attributes(window)
        y = build("conv2d", image, weight, dilations=window.dilations, groups=groups, **attrs)
        return _like_input(finished(y, bias, activation), x)

    return Layer(apply, weight, bias, 1, 0).result()


def _filters(x: Tensor, weight: Tensor, kernel_shape: Integers) -> tuple[Tensor, list[int]]:
    """The weight with four axes, and the sizes of its window."""
    taps = [static(count) for count in sizes(weight)[2:]]
    if rank(x) not in (3, 4):
        raise ValueError("only windows over one or two axes are supported")
    if rank(weight) != rank(x) or weight.dtype != x.dtype or list(kernel_shape or taps) != taps:
        raise ValueError("the weight does not suit the input and kernel_shape")
    return views.unsqueezed(weight, [2]) if rank(x) == 3 else weight, taps


@converter("Conv", has_three_axes)
def conv(
    build: Build,
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tensor:
    weight, taps = _filters(x, weight, kernel_shape)
    window = _with_auto_pad(_window(taps, strides, dilations, pads), _as_image(x), auto_pad)
    return _convolution(x, weight, bias, window, group)


def _regrouped(weight: Tensor, groups: int) -> Tensor:
    """With inputs and outputs exchanged, within each group."""
    first, second, *taps = sizes(weight)
    each = quotient(first, groups)
    exchanged = transposed(reshaped(weight, [groups, each, second, *taps]), [0, 2, 1, 3, 4])
    return reshaped(exchanged, [groups * second, each, *taps])


@converter("ConvTranspose", has_three_axes)
def conv_transpose(
    build: Build,
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    output_padding: Integers = (),
    output_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tensor:
    (weight, taps), image = _filters(x, weight, kernel_shape), _as_image(x)
    window = _window(taps, strides, dilations, () if auto_pad == "VALID" else pads)
    extras = [0, 0, *output_padding][-2:]
    # What is cut from the result in which all windows lie whole. Below 0, zeros are added.
    cuts = []
    for axis, (before, after) in enumerate(window.margins):
        span, stride = window.spans[axis], window.strides[axis]
        if output_shape:
            wanted = [1, *output_shape[-len(taps) :]][-2:][axis]
            excess = (size(image, 1 + axis) - 1) * stride + span + extras[axis] - wanted
            before, after = _halves(most(settled(excess), 0), auto_pad)
            after = settled(excess - before)
        elif auto_pad.startswith("SAME"):
            before, after = _halves(max(span + extras[axis] - stride, 0), auto_pad)
        cuts.append((before, settled(after - extras[axis])))
    if window.strides == [1, 1]:
        margins = [(n - 1 - a, n - 1 - b) for n, (a, b) in zip(window.spans, cuts, strict=True)]
        mirrored = build("flip", _regrouped(weight, group), dims=[2, 3])
        return _convolution(x, mirrored, bias, window._replace(margins=margins), group)

    def apply(filters: Tensor, bias: Tensor, activation: str) -> Tensor:
        filters, bias = (v if v is None else cast(v, dtype_of(image)) for v in (filters, bias))
        attrs = _attributes(window._replace(margins=cuts if _is_plain(cuts) else [(0, 0)] * 2))
        attrs |= {"dilations": window.dilations, "groups": group}
        y = build("conv2d_transpose", image, _regrouped(filters, group), **attrs)
        y = y if _is_plain(cuts) else _padded(y, [(-before, -after) for before, after in cuts])
        return _like_input(finished(y, bias, activation), x)

    return Layer(apply, _regrouped(weight, group), bias, 1, 0).result()


def _overhangs(image: Tensor, window: Window) -> list[Count]:
    """How far past the margin the last window reaches, when their number is rounded up.

    A window that would start in the margin is left out.
    """
    found = []
    for axis, (before, after) in enumerate(window.margins):
        length, span, stride = size(image, 1 + axis), window.spans[axis], window.strides[axis]
        room = settled(length + before + after - span)
        last = quotient(room + stride - 1, stride)
        last = -most(-last, -quotient(length + before - 1, stride))
        found.append(most(settled(last * stride - room), 0))
    return found


def _pooled(image: Tensor, window: Window, kind: str, exclusive: bool = False) -> Tensor:
    """Without `exclusive`, padding counts towards an average as zeros."""
    build = image.builder
    if window.dilations == [1, 1] and _is_plain(window.margins):
        attrs = _attributes(window)
        return build(
            "pool2d", image, pooling_type=kind, ksize=window.taps, exclusive=exclusive, **attrs
        )
    if exclusive:
        return _pooled(image, window, kind) / _pooled(_ones_over(image), window, kind)
    image = _padded(image, window.margins, -np.inf if kind == "max" else 0.0)
    if window.dilations == [1, 1]:
        return _pooled(image, window._replace(margins=[(0, 0)] * 2), kind)
    for axis, (taps, stride, apart) in enumerate(zip(*window[:3], strict=True), 1):
        if taps > 1024:
            raise ValueError("a window with dilations may have up to 1024 taps along an axis")
        ends = [(tap + 1 - taps) * apart or views.END for tap in range(taps)]
        parts = [views.sliced(image, axis, tap * apart, ends[tap], stride) for tap in range(taps)]
        lined_up = views.stacked(parts, 0)
        image = views.squeezed((extreme if kind == "max" else average)(lined_up, [0]), [0])
    return image


def _ones_over(image: Tensor) -> Tensor:
    return views.filled(image.builder, [1, *sizes(image)[1:3], 1], 1, dtype_of(image))


def _extended(margins: Margins, overhangs: Sequence[Count]) -> Margins:
    return [(a, settled(b + more)) for (a, b), more in zip(margins, overhangs, strict=True)]


def _gives_indices(node: Node, opset: int) -> str:
    return "with indices" if len(node.outputs) > 1 else has_three_axes(node, opset)


@converter("MaxPool", _gives_indices)
def max_pool(
    build: Build,
    x: Tensor,
    *,
    kernel_shape: Integers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Integers = (),
    pads: Integers = (),
    storage_order: Flag = 0,
    strides: Integers = (),
) -> Tensor:
    image = _as_image(x)
    window = _with_auto_pad(_window(kernel_shape, strides, dilations, pads), image, auto_pad)
    if ceil_mode:
        window = window._replace(margins=_extended(window.margins, _overhangs(image, window)))
    return _like_input(_pooled(image, window, "max"), x)


@converter("AveragePool", has_three_axes)
def average_pool(
    build: Build,
    x: Tensor,
    *,
    kernel_shape: Integers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tensor:
    image = _as_image(x)
    window = _with_auto_pad(_window(kernel_shape, strides, dilations, pads), image, auto_pad)
    overhangs = _overhangs(image, window) if ceil_mode else [0, 0]
    exclusive = not count_include_pad
    if count_include_pad and overhangs != [0, 0]:
        # The margins count, but what lies beyond them does not.
        image, exclusive = _padded(image, window.margins), True
        window = window._replace(margins=[(0, 0)] * 2)
    window = window._replace(margins=_extended(window.margins, overhangs))
    return _like_input(_pooled(image, window, "avg", exclusive), x)


converter("GlobalAveragePool")(lambda build, x: average(x, range(2, rank(x))))
converter("GlobalMaxPool")(lambda build, x: extreme(x, range(2, rank(x))))
