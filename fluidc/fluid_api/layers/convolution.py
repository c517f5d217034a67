"""Convolution along time, and convolution and pooling over two axes."""

import math
from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable
from fluidc.fluid_api.layers.integers import integer, integer_list
from fluidc.fluid_api.params.initializer import NormalInitializer
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.nn.sliding import channels_first

__all__ = ["adaptive_pool2d", "conv1d", "conv2d", "conv2d_transpose", "im2sequence", "pool2d"]

Pair = int | Sequence[int]


def _pair(layer: Layer, argument: str, value: Pair) -> list[int]:
    sizes = integer_list(value, argument, layer.kind)
    return sizes if isinstance(value, list | tuple) else sizes * 2


def _padding_attrs(layer: Layer, padding: Any, data_format: str) -> dict[str, Any]:
    rule = "EXPLICIT"
    if isinstance(padding, str):
        rule, padding = padding.upper(), 0
    elif isinstance(padding, list | tuple) and any(isinstance(p, list | tuple) for p in padding):
        by_axis = dict(zip(data_format, padding, strict=False))
        if len(padding) != 4 or any([*by_axis["N"], *by_axis["C"]]):
            raise ValueError(f"{layer.kind}: only H and W can be padded, but got {padding}")
        padding = [*by_axis["H"], *by_axis["W"]]
    paddings = _pair(layer, "padding", padding)
    return {"paddings": paddings, "padding_algorithm": rule, "data_format": data_format}


def _filters(layer: Layer, attr: Any, shape: list[int], channels: int, input: Variable) -> Variable:
    initializer = NormalInitializer(0.0, math.sqrt(2 / (channels * math.prod(shape[2:]))))
    return layer.parameter(attr, shape, input.dtype, default_initializer=initializer)


def _convolved(
    layer: Layer, image: Variable, filters: Variable, attrs: dict[str, Any], bias_attr: Any
) -> Variable:
    out = layer.op("conv2d", {"Input": image, "Filter": filters}, attrs)
    return _with_bias(layer, out, filters.shape[0], attrs["data_format"], bias_attr)


def _with_bias(layer: Layer, out: Variable, channels: int, data_format: str, attr: Any) -> Variable:
    if attr is False:
        return out
    bias = layer.parameter(attr, [channels], out.dtype, is_bias=True)
    axis = 3 if data_format == "NHWC" else 1
    return layer.op("elementwise_add", {"X": out, "Y": bias}, {"axis": axis})


def _positive(value: Any, argument: str) -> int:
    if (size := integer(value, argument, "conv1d")) < 1:
        raise ValueError(f"conv1d: {argument} must be positive, but is {size}")
    return size


def _margins(padding: Any, length: int, span: int, stride: int) -> list[int] | None:
    """The zeros before and after the input. None if only a run can tell."""
    if not isinstance(padding, str):
        sizes = integer_list(padding, "padding", "conv1d")
        if len(sizes) in (1, 2) and min(sizes) >= 0:
            return [sizes[0], sizes[-1]]
    elif padding.lower() == "valid":
        return [0, 0]
    elif padding.lower() == "causal":
        return [span - 1, 0]
    elif padding.lower() == "same":
        if length < 0 and stride > 1:
            return None
        missing = max(span - 1 - (length - 1) % stride, 0)
        return [missing // 2, missing - missing // 2]
    raise ValueError(
        "conv1d: padding must be one or two sizes of at least 0, 'same', 'valid' or 'causal', "
        f"but is {padding!r}"
    )


def conv1d(
    input: Variable,
    num_filters: int,
    filter_size: int,
    stride: int = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int = 1,
    groups: int | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCL",
) -> Variable:
    """Convolution along one axis, as PyTorch's `nn.Conv1d`, and then `act`.

    With `span = dilation * (filter_size - 1) + 1`, the result's length is
    `M = (L + before + after - span) // stride + 1`.

    Args:
        input: `[N, C, L]` floats, with a known C.
        num_filters: The number of output channels.
        filter_size: The number of taps.
        stride: The distance between windows.
        padding: The zeros `before` and `after`: one size, a pair, `"valid"` for none, `"same"` or
            `"causal"`. The last two give `ceil(L / stride)` outputs, and with `"causal"` output t
            reads nothing after input `t * stride`. `"same"` with both a stride and a dilation needs
            a known L.
        dilation: The distance between taps.
        groups: The number of separate groups of channels, which divides C and `num_filters`.
        param_attr: For the filter, `[num_filters, C / groups, filter_size]`. By default it is
            normal, with variance `2 / (C * filter_size)`.
        bias_attr: For the bias, `[num_filters]`. False leaves it out.
        act: The name of an activation to apply last, such as `"relu"`.
        data_format: `"NCL"`, or `"NLC"` for channels last in the input and the result.

    Returns:
        `[N, num_filters, M]`.

    Example:
        >>> x = fluid.data("x", [-1, 20, 8])
        >>> layers.conv1d(x, 16, 3, padding="causal", data_format="NLC").shape
        (-1, 20, 16)
    """
    layer = Layer("conv1d", name)
    if data_format not in ("NCL", "NLC"):
        raise ValueError(f"conv1d: data_format must be NCL or NLC, but is {data_format!r}")
    shape = check_variable(input, "input", "conv1d").shape
    time_axis = data_format.index("L")
    if len(shape) != 3 or (channels := shape[data_format.index("C")]) < 1:
        raise ValueError(f"conv1d: input must be {data_format} with a known C, but is {input}")
    count, window = _positive(num_filters, "num_filters"), _positive(filter_size, "filter_size")
    stride, dilation = _positive(stride, "stride"), _positive(dilation, "dilation")
    groups = 1 if groups is None else _positive(groups, "groups")
    if channels % groups or count % groups:
        raise ValueError(
            f"conv1d: groups must divide the {channels} channels of '{input.name}' and the "
            f"{count} filters, but is {groups}"
        )
    # A program may feed another length than it declared, so "same" relies on that only if it must.
    length = shape[time_axis] if dilation > 1 else -1
    margins = _margins(padding, length, (window - 1) * dilation + 1, stride)
    if margins is None and dilation > 1:
        raise ValueError(
            f"conv1d: 'same' with both a stride and a dilation needs a known length, unlike {input}"
        )
    attrs = {
        "strides": [1, stride],
        "dilations": [1, dilation],
        "groups": groups,
        "paddings": [0, 0, *(margins or (0, 0))],
        "padding_algorithm": "SAME" if margins is None else "EXPLICIT",
        "data_format": "NCHW" if data_format == "NCL" else "NHWC",
    }
    filters = _filters(layer, param_attr, [count, channels // groups, window], channels, input)
    # An image of one row. The bias and the activation come before the squeeze, so that they fuse.
    image = layer.op("unsqueeze2", {"X": input}, {"axes": [time_axis]})
    filters = layer.op("unsqueeze2", {"X": filters}, {"axes": [2]})
    out = layer.activation(_convolved(layer, image, filters, attrs, bias_attr), act)
    return layer.op("squeeze2", {"X": out}, {"axes": [time_axis]})


def conv2d(
    input: Variable,
    num_filters: int,
    filter_size: Pair,
    stride: Pair = 1,
    padding: Any = 0,
    dilation: Pair = 1,
    groups: int | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """Convolution over two axes, as PyTorch's `nn.Conv2d`, and then `act`.

    With `span = dilation * (filter_size - 1) + 1`, H becomes
    `(H + top + bottom - span) // stride + 1`, and W likewise.

    Args:
        input: `[N, C, H, W]` floats, with a known C.
        num_filters: The number of output channels.
        filter_size: `(h, w)`, or one size for both.
        stride, dilation: The distances between windows and between taps, each one size or a pair.
        padding: Zeros, as one size, one for each axis, `[top, bottom, left, right]`, a pair for
            each of the four axes, `"VALID"` for none, or `"SAME"` for `ceil(H / stride)` rows.
            `"SAME"` with a dilation is refused.
        groups: The number of separate groups of channels, which divides C and `num_filters`.
        param_attr: For the filter, `[num_filters, C / groups, h, w]`. By default it is normal, with
            variance `2 / (C * h * w)`.
        bias_attr: For the bias, `[num_filters]`. False leaves it out.
        use_cudnn: A hint without effect.
        act: The name of an activation to apply last, such as `"relu"`.
        data_format: `"NCHW"`, or `"NHWC"` for channels last in the input and the result.

    Returns:
        `[N, num_filters, H', W']`.
    """
    layer = Layer("conv2d", name)
    channels = channels_first(check_variable(input, "input", "conv2d").shape, data_format)[1]
    groups = 1 if groups is None else integer(groups, "groups", "conv2d")
    window = _pair(layer, "filter_size", filter_size)
    if min(channels, groups, integer(num_filters, "num_filters", "conv2d"), *window) < 1:
        raise ValueError(
            f"conv2d: the channels of {input}, groups, num_filters and filter_size must be "
            f"positive, but are {channels}, {groups}, {num_filters} and {window}"
        )
    shape = [num_filters, channels // groups, *window]
    filters = _filters(layer, param_attr, shape, channels, input)
    attrs = {
        "strides": _pair(layer, "stride", stride),
        "dilations": _pair(layer, "dilation", dilation),
        "groups": groups,
        **_padding_attrs(layer, padding, data_format),
    }
    return layer.activation(_convolved(layer, input, filters, attrs, bias_attr), act)


def pool2d(
    input: Variable,
    pool_size: Pair = -1,
    pool_type: str = "max",
    pool_stride: Pair = 1,
    pool_padding: Any = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    """The maximum or the average of each window of each channel.

    H becomes `(H + top + bottom - pool_size) // pool_stride + 1`, and W likewise.

    Args:
        input: `[N, C, H, W]` floats.
        pool_size: The window, one size or a pair. It is needed unless `global_pooling`.
        pool_type: `"max"` or `"avg"`.
        pool_stride: One size or a pair. The default is 1, where PyTorch's is the window.
        pool_padding: As the `padding` of `conv2d`.
        global_pooling: Pool the whole image to `[N, C, 1, 1]`, whatever the window, stride and
            padding.
        use_cudnn: A hint without effect.
        ceil_mode: Round the division up, which keeps a last window that overhangs.
        exclusive: Leave padding out of an average's count.
        data_format: `"NCHW"`, or `"NHWC"` for channels last in the input and the result.

    Returns:
        `[N, C, H', W']`.
    """
    layer = Layer("pool2d", name)
    if pool_type not in ("max", "avg"):
        raise ValueError(f"pool2d: pool_type must be max or avg, but is {pool_type!r}")
    attrs = {
        "pooling_type": pool_type,
        "ksize": _pair(layer, "pool_size", pool_size),
        "global_pooling": bool(global_pooling),
        "strides": _pair(layer, "pool_stride", pool_stride),
        "ceil_mode": bool(ceil_mode),
        "exclusive": bool(exclusive),
        **_padding_attrs(layer, pool_padding, data_format),
    }
    return layer.op("pool2d", {"X": input}, attrs)


def adaptive_pool2d(
    input: Variable,
    pool_size: Pair,
    pool_type: str = "max",
    require_index: bool = False,
    name: str | None = None,
) -> Variable | tuple[Variable, Variable]:
    """The maximum or the average of each channel in a given number of bins.

    Bin i of n spans `floor(i * H / n)` to `ceil((i + 1) * H / n)`.

    Args:
        input: `[N, C, H, W]` floats.
        pool_size: The result's `(h, w)`, or one size for both.
        pool_type: `"max"` or `"avg"`.
        require_index: Also return where each maximum was. It is refused with `"avg"`.

    Returns:
        `[N, C, h, w]`. `require_index` adds int32 of that shape, holding `row * W + column`.
    """
    if pool_type not in ("max", "avg") or (require_index and pool_type == "avg"):
        raise ValueError(
            "adaptive_pool2d: pool_type must be max, or avg without require_index, "
            f"but is {pool_type!r}"
        )
    layer = Layer("pool2d" if pool_type == "avg" else "max_pool2d_with_index", name)
    sizes = _pair(layer, "pool_size", pool_size)
    attrs = {"pooling_type": pool_type, "ksize": sizes, "adaptive": True}
    results = layer.op(layer.kind, {"X": input}, attrs)
    return results if pool_type == "avg" or require_index else results[0]


def _filling_window(image: Sequence[int], attrs: dict[str, Any]) -> list[int]:
    """The filter size with which `conv2d_transpose` gives its `output_size`."""
    if len(attrs["output_size"]) != 2 or -1 in image or min(attrs["dilations"]) < 1:
        raise ValueError("conv2d_transpose: give filter_size, or output_size and a known H and W")
    paddings = attrs["paddings"]
    margins = (
        [sum(paddings[:2]), sum(paddings[2:])] if len(paddings) > 2 else [2 * p for p in paddings]
    )
    return [
        (size - (length - 1) * stride + margin - 1) // dilation + 1
        for size, length, stride, margin, dilation in zip(
            attrs["output_size"], image, attrs["strides"], margins, attrs["dilations"], strict=True
        )
    ]


def conv2d_transpose(
    input: Variable,
    num_filters: int,
    output_size: Pair | None = None,
    filter_size: Pair | None = None,
    padding: Any = 0,
    stride: Pair = 1,
    dilation: Pair = 1,
    groups: int | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """The transpose of `conv2d`, as PyTorch's `nn.ConvTranspose2d`, and then `act`.

    H becomes `(H - 1) * stride - top - bottom + dilation * (filter_size - 1) + 1`, and W likewise.

    Args:
        input: `[N, C, H, W]` floats, with a known C.
        num_filters: The number of output channels.
        output_size: The result's `(H', W')` or one size for both, up to `stride - 1` larger than
            the formula gives.
        filter_size: `(h, w)`, or one size for both. Without it, it follows from `output_size`, for
            which H and W must be known.
        padding: What is cut off the result, in the forms that `conv2d` takes.
        stride, dilation: Those of the convolution, each one size or a pair.
        groups: The number of separate groups of channels, which divides C and `num_filters`.
        param_attr: For the filter, `[C, num_filters / groups, h, w]`.
        bias_attr: For the bias, `[num_filters]`. False leaves it out.
        use_cudnn: A hint that changes no result. As in Fluid, False gives unnamed parameters other
            names if `C == groups == num_filters`.
        act: The name of an activation to apply last, such as `"relu"`.
        data_format: `"NCHW"`, or `"NHWC"` for channels last in the input and the result.

    Returns:
        `[N, num_filters, H', W']`.
    """
    kind = "conv2d_transpose"
    _, channels, *image = channels_first(check_variable(input, "input", kind).shape, data_format)
    count = integer(num_filters, "num_filters", kind)
    groups = 1 if groups is None else integer(groups, "groups", kind)
    # Fluid names the parameters of this case differently.
    is_depthwise = channels == groups == count and not use_cudnn
    layer = Layer(f"depthwise_{kind}" if is_depthwise else kind, name)
    attrs = {
        "output_size": [] if output_size is None else _pair(layer, "output_size", output_size),
        "strides": _pair(layer, "stride", stride),
        "dilations": _pair(layer, "dilation", dilation),
        "groups": groups,
        **_padding_attrs(layer, padding, data_format),
    }
    if filter_size is None:
        filter_size = _filling_window(image, attrs)
    window = _pair(layer, "filter_size", filter_size)
    if min(channels, groups, count, *window) < 1 or count % groups:
        raise ValueError(
            f"{kind}: the channels of {input} and filter_size must be positive and num_filters a "
            f"multiple of groups, but they are {channels}, {window}, {count} and {groups}"
        )
    filters = layer.parameter(param_attr, [channels, count // groups, *window], input.dtype)
    out = layer.op(kind, {"Input": input, "Filter": filters}, attrs)
    return layer.activation(_with_bias(layer, out, count, data_format, bias_attr), act)


def im2sequence(
    input: Variable,
    filter_size: Pair = 1,
    stride: Pair = 1,
    padding: Pair = 0,
    input_image_size: Variable | None = None,
    out_stride: Pair = 1,
    name: str | None = None,
) -> Variable:
    """Each image as a sequence of its flattened windows, row by row.

    Args:
        input: `[N, C, H, W]` floats.
        filter_size: The window's `(h, w)`, or one size for both.
        stride: The distance between windows, one size or a pair.
        padding: Zeros, as one size, one for each axis, or `[top, left, bottom, right]`.
        input_image_size: `[N, 2]`. Only `ceil(input_image_size / out_stride)` rows and columns of
            each image count. It has no effect on a batch of one.
        out_stride: One size or a pair, used only with `input_image_size`.

    Returns:
        `[windows, C * h * w]`, with a LoD of one sequence for each image.
    """
    layer = Layer("im2sequence", name)
    margins = _pair(layer, "padding", padding)
    attrs = {
        "kernels": _pair(layer, "filter_size", filter_size),
        "strides": _pair(layer, "stride", stride),
        "paddings": margins * 2 if len(margins) == 2 else margins,
        "out_stride": _pair(layer, "out_stride", out_stride),
    }
    return layer.op("im2sequence", {"X": input, "Y": input_image_size}, attrs)
