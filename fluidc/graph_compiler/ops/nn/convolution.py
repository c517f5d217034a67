"""Convolution over two axes: a product of the filters with the patches under a window."""

import math
from collections.abc import Sequence

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.moves import pad
from fluidc.graph_compiler.ops.algebra.primitives import PRIMITIVES, as_lines
from fluidc.graph_compiler.ops.algebra.products import times_weight
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.nn.sliding import (
    Slides,
    as_nhwc,
    channels_first,
    from_nhwc,
    result_spec,
    slides_over,
    sliding_over,
)
from fluidc.graph_compiler.ops.registry import Reach, Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, convolutions, lines


def _check_groups(image: Shape, filters: Shape, groups: int) -> None:
    if len(filters) != 4:
        check_shape("the filter", filters, (-1,) * 4)
    if groups < 1 or filters[0] % groups or image[1] not in (-1, filters[1] * groups):
        raise ValueError(f"{groups} groups of the filter do not suit {image[1]} channels")


def _conv2d_spec(
    input: Spec,
    filter: Spec,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str,
    data_format: str,
) -> Spec:
    image = channels_first(input.shape, data_format)
    _check_groups(image, filter.shape, groups)
    slides = slides_over(image, filter.shape[2:], strides, dilations, paddings, padding_algorithm)
    return result_spec(image[0], filter.shape[0], slides, data_format)


def _convolve_grad(
    input: Array,
    filter: Array,
    slides: Slides,
    d_out: Array,
    wanted: Wanted,
    groups: int,
    data_format: str,
) -> tuple[Array | None, Array | None]:
    """`d_out` is `[N, H, W, C]`."""
    d_input = d_filter = None
    if wanted[0]:
        d_input = from_nhwc(
            convolutions.image_gradient(d_out, filter, *slides, groups), data_format
        )
    if wanted[1]:
        d_filter = convolutions.filter_gradient(as_nhwc(input, data_format), d_out, *slides, groups)
    return d_input, d_filter


@operator(
    "conv2d",
    "Input Filter",
    "Output saved",
    infer=_conv2d_spec,
    lod="Input",
    axes=sliding_over("Input"),
    native=True,
)
def conv2d(
    input: Array,
    filter: Array,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> tuple[Array, Slides]:
    check_floats(input, filter)
    image = channels_first(input.shape, data_format)
    _check_groups(image, filter.shape, groups)
    slides = slides_over(image, filter.shape[2:], strides, dilations, paddings, padding_algorithm)
    out = convolutions.convolve(as_nhwc(input, data_format), filter, *slides, groups)
    return from_nhwc(out, data_format), slides


@conv2d.gradient("Input Filter")
def conv2d_grad(
    input: Array,
    filter: Array,
    saved: Slides,
    d_output: Array,
    wanted: Wanted,
    *,
    groups: int,
    data_format: str,
) -> tuple[Array | None, Array | None]:
    d_out = arrays.contiguous(as_nhwc(d_output, data_format))
    return _convolve_grad(input, filter, saved, d_out, wanted, groups, data_format)


def _convolved_rows(
    input: Term,
    filter: Term,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str,
    data_format: str,
) -> Term:
    """For a window that moves along one axis. The result is `[N, H, W, C]`."""
    image = channels_first(input.shape, data_format)
    _check_groups(image, filter.shape, groups)
    is_stepping = any(s > 1 and type(n) is not int for s, n in zip(strides, image[2:], strict=True))
    if groups > 1 or is_stepping:
        raise NoCompiledForm("it has groups, or strides along a size that is not declared")
    window = list(map(int, filter.shape[2:]))
    slides = slides_over(image, window, strides, dilations, paddings, padding_algorithm)
    channels, *axes = (3, 1, 2) if data_format == "NHWC" else (1, 2, 3)
    positions, taps, margins = [], [(channels, image[1], 1)], [(0, 0)] * 4
    for axis, (size, width, stride, dilation, before, count) in zip(axes, slides, strict=True):
        reach = (count - 1) * stride + (width - 1) * dilation + 1
        margins[axis] = before, max(reach - before - size, 0)
        positions.append((axis, count, stride))
        taps.append((axis, width, dilation))
    weights = filter.reshape((filter.shape[0], math.prod(filter.shape[1:])))
    return times_weight(
        pad(input, margins, 0.0).windows(positions + taps), 3, weights, transposed=True
    )


@conv2d.row_rule(reach=Reach.CHECKED)
def conv2d_rows(
    input: Term,
    filter: Term,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str,
    data_format: str,
) -> Term:
    out = _convolved_rows(
        input, filter, strides, paddings, dilations, groups, padding_algorithm, data_format
    )
    return from_nhwc(out, data_format)


conv2d.also_named("depthwise_conv2d")


@operator(
    "biased_conv2d",
    "Input Filter Bias",
    "Out saved",
    infer=_conv2d_spec,
    lod="Input",
    axes=sliding_over("Input"),
    internal=True,
    native=True,
)
def biased_conv2d(
    input: Array,
    filter: Array,
    bias: Array,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str,
    data_format: str,
    activation: str = "",
) -> tuple[Array, Slides]:
    """What a pass makes of conv2d, elementwise_add and an activation."""
    check_floats(input, filter, bias)
    image = channels_first(input.shape, data_format)
    _check_groups(image, filter.shape, groups)
    check_shape("the bias", bias.shape, filter.shape[:1])
    slides = slides_over(image, filter.shape[2:], strides, dilations, paddings, padding_algorithm)
    out = convolutions.convolve(
        as_nhwc(input, data_format), filter, *slides, groups, bias, activation
    )
    return from_nhwc(out, data_format), slides


@biased_conv2d.gradient("Input Filter Bias")
def biased_conv2d_grad(
    input: Array,
    filter: Array,
    out: Array,
    saved: Slides,
    d_out: Array,
    wanted: Wanted,
    *,
    groups: int,
    data_format: str,
    activation: str,
) -> tuple[Array | None, ...]:
    d_out = arrays.contiguous(as_nhwc(d_out, data_format))
    if activation:
        d_out = PRIMITIVES[activation].gradient(0, d=d_out, out=as_nhwc(out, data_format))
    d_bias = lines.sum_middle(as_lines(d_out)[None])[0] if wanted[2] else None
    return *_convolve_grad(input, filter, saved, d_out, wanted, groups, data_format), d_bias


@biased_conv2d.row_rule(reach=Reach.CHECKED)
def biased_conv2d_rows(
    input: Term,
    filter: Term,
    bias: Term,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str,
    data_format: str,
    activation: str,
) -> Term:
    check_shape("the bias", bias.shape, filter.shape[:1])
    out = (
        _convolved_rows(
            input, filter, strides, paddings, dilations, groups, padding_algorithm, data_format
        )
        + bias
    )
    return from_nhwc(PRIMITIVES[activation](out) if activation else out, data_format)
