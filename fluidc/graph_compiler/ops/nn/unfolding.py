"""Between an image and its patches: as a sequence, and as a convolution run backwards."""

import math
from collections.abc import Sequence

import numpy as np

from fluidc.graph_compiler.ops.axis_rules import row_by_row
from fluidc.graph_compiler.ops.nn.sliding import (
    Slide,
    Slides,
    as_nhwc,
    channels_first,
    from_nhwc,
    result_spec,
    slides_over,
)
from fluidc.graph_compiler.ops.registry import Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, offsets_of
from fluidc.runtime import arrays, convolutions


def patch_rows(image: Array, slides: Slides) -> Array:
    """`[N, H, W, C]` as a row for each position, ordered by channel, then down, then across."""
    wide = arrays.converted(image, np.promote_types(image.dtype, np.float32))
    patches = arrays.converted(convolutions.patches(wide, *slides), image.dtype)
    rows, taps = math.prod(patches.shape[:3]), slides[0].window * slides[1].window
    by_channel = patches.reshape((rows, taps, image.shape[3])).swapaxes(1, 2)
    return arrays.reshaped(by_channel, (rows, patches.shape[3]))


def summed_patches(rows: Array, batch: int, slides: Slides) -> Array:
    """The transpose of `patch_rows`: each row is added to the image where its window lies."""
    down, across = slides
    wide, taps = (
        arrays.converted(rows, np.promote_types(rows.dtype, np.float32)),
        down.window * across.window,
    )
    by_tap = wide.reshape((rows.shape[0], rows.shape[1] // taps, taps)).swapaxes(1, 2)
    patches = arrays.reshaped(by_tap, (batch, down.positions, across.positions, rows.shape[1]))
    return arrays.converted(convolutions.image_gradient(patches, None, *slides), rows.dtype)


def _sequence_slides(
    image: Shape, kernels: Sequence[int], strides: Sequence[int], paddings: Sequence[int]
) -> Slides:
    check_shape("the input", image, (-1,) * 4)
    if len(paddings) != 4:
        raise ValueError(f"the padding must be [top, left, bottom, right], but is {list(paddings)}")
    top, left, bottom, right = paddings
    return slides_over(image, kernels, strides, (1, 1), (top, bottom, left, right), "EXPLICIT")


def _im2sequence_spec(
    x: Spec, *, kernels: Sequence[int], strides: Sequence[int], paddings: Sequence[int]
) -> Spec:
    _sequence_slides(x.shape, kernels, strides, paddings)
    return Spec((-1, max(x.shape[1] * math.prod(kernels), -1)), lod_level=1)


@operator("im2sequence", "X Y?", "Out Out.lod saved", infer=_im2sequence_spec, native=True)
def im2sequence(
    x: Array,
    y: Array | None,
    *,
    kernels: Sequence[int],
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0, 0, 0),
    out_stride: Sequence[int] = (1, 1),
) -> tuple[Array, Lod, tuple[Slides, Array | None]]:
    """Y has each image's true size. Saves which positions lie within it."""
    check_floats(x)
    down, across = slides = _sequence_slides(x.shape, kernels, strides, paddings)
    rows = patch_rows(as_nhwc(x, "NCHW"), slides)
    if y is None or x.shape[0] == 1:
        offsets = arrays.positions(x.shape[0] + 1) * (down.positions * across.positions)
        return rows, (offsets,), (slides, None)
    check_shape("input_image_size", y.shape, (len(x), 2))
    if len(out_stride) != 2 or min(out_stride) < 1:
        raise ValueError(f"out_stride must be 2 positive sizes, but is {list(out_stride)}")
    is_kept = np.zeros((len(x), down.positions, across.positions), bool)
    for kept, size in zip(is_kept, -(-y.astype(np.int64) // out_stride), strict=True):
        if not (0 < size[0] <= down.size and 0 < size[1] <= across.size):
            raise ValueError(f"an image of {size.tolist()} does not fit in {list(x.shape[2:])}")
        own = _sequence_slides((1, 1, *size.tolist()), kernels, strides, paddings)
        kept[: own[0].positions, : own[1].positions] = True
    return rows[is_kept.ravel()], (offsets_of(is_kept.sum((1, 2))),), (slides, is_kept.ravel())


@im2sequence.gradient("X")
def im2sequence_grad(x_shape: Shape, saved: tuple[Slides, Array | None], d_out: Array) -> Array:
    (slides, is_kept), d_rows = saved, d_out
    if is_kept is not None:
        d_rows = np.zeros((len(is_kept), d_out.shape[1]), d_out.dtype)
        d_rows[is_kept] = d_out
    return from_nhwc(summed_patches(d_rows, x_shape[0], slides), "NCHW")


def _slide_back(
    positions: int, window: int, stride: int, dilation: int, margins: Sequence[int], size: int
) -> Slide:
    """The window that has `positions` in the result. A `size` of -1 is the least that does."""
    if positions < 0:
        return Slide(size, window, stride, dilation, margins[0], -1)
    least = (positions - 1) * stride + (window - 1) * dilation + 1 - sum(margins)
    if least < 1:
        raise ValueError(f"a padding of {list(margins)} leaves nothing of the result")
    if size != -1 and not least <= size < least + stride:
        raise ValueError(f"output_size must be from {least} to {least + stride - 1}, but is {size}")
    return Slide(least if size == -1 else size, window, stride, dilation, margins[0], positions)


def _transposed_slides(
    image: Shape,
    filters: Shape,
    output_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    rule: str,
) -> Slides:
    check_shape("the filter", filters, (image[1], -1, -1, -1))
    if groups < 1 or filters[0] % groups:
        raise ValueError(f"cannot split {filters[0]} channels into {groups} equal groups")
    if len(output_size) not in (0, 2):
        raise ValueError(f"output_size needs 2 sizes, but is {list(output_size)}")
    # With unknown sizes, this checks the arguments alone.
    slides_over((-1,) * 4, filters[2:], strides, dilations, paddings, rule)
    slides = []
    for axis, (length, window, stride) in enumerate(
        zip(image[2:], filters[2:], strides, strict=True)
    ):
        margins = paddings[2 * axis : 2 * axis + 2] if len(paddings) == 4 else [paddings[axis]] * 2
        if rule != "EXPLICIT":
            missing = max(window - 1 - (length - 1) % stride, 0) if rule == "SAME" else 0
            margins = [missing // 2, missing - missing // 2]
        size = output_size[axis] if output_size else -1
        slides.append(_slide_back(length, window, stride, dilations[axis], margins, size))
    return slides[0], slides[1]


def _transposed_spec(
    input: Spec,
    filter: Spec,
    *,
    output_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str,
    data_format: str,
) -> Spec:
    image = channels_first(input.shape, data_format)
    down, across = _transposed_slides(
        image, filter.shape, output_size, strides, paddings, dilations, groups, padding_algorithm
    )
    sizes = down._replace(positions=down.size), across._replace(positions=across.size)
    return result_spec(image[0], filter.shape[1] * groups, sizes, data_format)


@operator(
    "conv2d_transpose",
    "Input Filter",
    "Output saved",
    infer=_transposed_spec,
    axes=row_by_row("Input"),
    native=True,
)
def conv2d_transpose(
    input: Array,
    filter: Array,
    *,
    output_size: Sequence[int] = (),
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> tuple[Array, Slides]:
    check_floats(input, filter)
    image = channels_first(input.shape, data_format)
    slides = _transposed_slides(
        image, filter.shape, output_size, strides, paddings, dilations, groups, padding_algorithm
    )
    out = convolutions.image_gradient(as_nhwc(input, data_format), filter, *slides, groups)
    return from_nhwc(out, data_format), slides


@conv2d_transpose.gradient("Input Filter")
def conv2d_transpose_grad(
    input: Array,
    filter: Array,
    saved: Slides,
    d_output: Array,
    wanted: Wanted,
    *,
    groups: int,
    data_format: str,
) -> tuple[Array | None, Array | None]:
    d_out, d_input, d_filter = as_nhwc(d_output, data_format), None, None
    if wanted[0]:
        d_input = from_nhwc(convolutions.convolve(d_out, filter, *saved, groups), data_format)
    if wanted[1]:
        d_filter = convolutions.filter_gradient(d_out, as_nhwc(input, data_format), *saved, groups)
    return d_input, d_filter


conv2d_transpose.also_named("depthwise_conv2d_transpose")
