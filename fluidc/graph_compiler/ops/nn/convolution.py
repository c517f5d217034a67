"""Convolution over two axes: a product of the filters with the patches under a window."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fluidc._kernels import windows
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.primitives import PRIMITIVES
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.math.products import times_weight
from fluidc.graph_compiler.ops.nn.sliding import (
    Slides,
    as_nhwc,
    channels_first,
    from_nhwc,
    result_spec,
    slides_over,
)
from fluidc.graph_compiler.ops.registry import Reach, Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.tensor.rearranging import padded_along
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, lines, products

Product = Callable[[Array, Array], Array]


class Patches(NamedTuple):
    """A row for each position of the window: `[bands, height, width, channels of a band]`."""

    rows: Array
    bands: int
    slides: Slides
    image: Array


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


def _as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:3]), x.shape[3])


def _patches(image: Array, filter: Array, slides: Slides, groups: int) -> Patches:
    """Channels come last, which makes long runs but needs a reordered copy of the filter.

    With few positions that copy would cost the most. Then each channel is a band, which is the
    filter's own order, and a parameter stays packed from call to call.
    """
    down, across = slides
    positions = len(image) * down.positions * across.positions
    is_few = positions <= len(filter) and down.window * across.window > 1
    bands = max(image.shape[3], groups) if is_few else groups
    return Patches(_as_rows(windows.patches(image, down, across, bands)), bands, slides, image)


def _filter_rows(filter: Array, patches: Patches, groups: int) -> Array:
    """A row for each filter, in the order of a patch."""
    if patches.bands == groups:
        filter = arrays.contiguous(filter.transpose(0, 2, 3, 1))
    return filter.reshape(len(filter), math.prod(filter.shape[1:]))


def _convolve(
    image: Array, filter: Array, bias: Array | None, slides: Slides, groups: int
) -> tuple[Array, Patches]:
    """The image and the result are `[N, H, W, C]`."""
    patches = _patches(image, filter, slides, groups)
    weights = _filter_rows(filter, patches, groups)
    if groups == 1:
        out = products.product(patches.rows, weights.T, bias)
    else:
        biases = [None] * groups if bias is None else np.split(bias, groups)
        factors = np.hsplit(patches.rows, groups), np.hsplit(weights.T, groups)
        out = arrays.concatenate(list(map(products.product, *factors, biases)), 1)
    return out.reshape(len(image), slides[0].positions, slides[1].positions, len(filter)), patches


def _image_grad(
    filter: Array, patches: Patches, d_out: Array, groups: int, product: Product
) -> Array:
    d_rows, weights = _as_rows(d_out), _filter_rows(filter, patches, groups)
    if groups == 1:
        d_patches = product(d_rows, weights)
    else:
        parts = map(products.product, np.hsplit(d_rows, groups), np.split(weights, groups))
        d_patches = arrays.concatenate(list(parts), 1)
    d_patches = d_patches.reshape(*d_out.shape[:3], d_patches.shape[1])
    return windows.patches_grad(d_patches, *patches.slides, patches.bands)


def _filter_grad(
    shape: Shape, patches: Patches, d_out: Array, groups: int, product: Product
) -> Array:
    d_columns = _as_rows(d_out).T
    if groups == 1:
        d_weights = product(d_columns, patches.rows)
    else:
        parts = map(products.product, np.split(d_columns, groups), np.hsplit(patches.rows, groups))
        d_weights = np.concatenate(list(parts))
    if patches.bands != groups:
        return d_weights.reshape(shape)
    count, depth, height, width = shape
    return arrays.contiguous(d_weights.reshape(count, height, width, depth).transpose(0, 3, 1, 2))


def _are_finite(*tensors: Array) -> bool:
    return math.isfinite(lines.norm([tensor.ravel("K") for tensor in tensors]).item())


def _convolve_grad(
    filter: Array, patches: Patches, d_out: Array, wanted: Wanted, groups: int, data_format: str
) -> tuple[Array | None, Array | None]:
    """`d_out` is `[N, H, W, C]`, and contiguous."""
    d_input = d_filter = None
    # Behind a maximum over time, one position of each filter has a gradient.
    is_sparse = products.is_mostly_zeros(_as_rows(d_out)) and _are_finite(patches.image, filter)
    product = products.sparse_product if is_sparse else products.product
    if wanted[0]:
        d_input = from_nhwc(_image_grad(filter, patches, d_out, groups, product), data_format)
    if wanted[1]:
        d_filter = _filter_grad(filter.shape, patches, d_out, groups, product)
    return d_input, d_filter


@operator("conv2d", "Input Filter", "Output saved", infer=_conv2d_spec, lod="Input")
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
) -> tuple[Array, Patches]:
    check_floats(input, filter)
    image = channels_first(input.shape, data_format)
    _check_groups(image, filter.shape, groups)
    slides = slides_over(image, filter.shape[2:], strides, dilations, paddings, padding_algorithm)
    out, patches = _convolve(as_nhwc(input, data_format), filter, None, slides, groups)
    return from_nhwc(out, data_format), patches


@conv2d.gradient("Input Filter")
def conv2d_grad(
    filter: Array, saved: Patches, d_output: Array, wanted: Wanted, *, groups: int, data_format: str
) -> tuple[Array | None, Array | None]:
    d_out = arrays.contiguous(as_nhwc(d_output, data_format))
    return _convolve_grad(filter, saved, d_out, wanted, groups, data_format)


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
    positions, taps = [], [(channels, image[1], 1)]
    for axis, (size, width, stride, dilation, before, count) in zip(axes, slides, strict=True):
        reach = (count - 1) * stride + (width - 1) * dilation + 1
        input = padded_along(input, axis, before, max(reach - before - size, 0), 0.0)
        positions.append((axis, count, stride))
        taps.append((axis, width, dilation))
    weights = filter.reshape((filter.shape[0], math.prod(filter.shape[1:])))
    return times_weight(input.windows(positions + taps), 3, weights, transposed=True)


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
    internal=True,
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
) -> tuple[Array, Patches]:
    """What a pass makes of conv2d, elementwise_add and an activation."""
    check_floats(input, filter, bias)
    image = channels_first(input.shape, data_format)
    _check_groups(image, filter.shape, groups)
    check_shape("the bias", bias.shape, filter.shape[:1])
    slides = slides_over(image, filter.shape[2:], strides, dilations, paddings, padding_algorithm)
    out, patches = _convolve(as_nhwc(input, data_format), filter, bias, slides, groups)
    if activation:
        arrays.elementwise(activation, [out], out=out)
    return from_nhwc(out, data_format), patches


@biased_conv2d.gradient("Input Filter Bias")
def biased_conv2d_grad(
    filter: Array,
    out: Array,
    saved: Patches,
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
    d_bias = lines.sum_middle(_as_rows(d_out)[None])[0] if wanted[2] else None
    return *_convolve_grad(filter, saved, d_out, wanted, groups, data_format), d_bias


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
