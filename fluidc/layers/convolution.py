"""Convolution along time, and convolution and pooling over two axes."""

import math
from collections.abc import Sequence
from typing import Any

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable
from fluidc.layers.integers import integer, integer_list
from fluidc.ops.nn.sliding import channels_first
from fluidc.params.initializer import NormalInitializer

__all__ = ["conv1d", "conv2d", "pool2d"]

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
    if bias_attr is False:
        return out
    bias = layer.parameter(bias_attr, filters.shape[:1], image.dtype, is_bias=True)
    axis = 3 if attrs["data_format"] == "NHWC" else 1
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
    """`act(input * W + b)`: `[N, C, L]` gives `[N, num_filters, L']`. "NLC" has channels last.

    The filter is `[num_filters, C / groups, filter_size]`. `padding` is one size, a pair for
    before and after, "valid" for none, "same" or "causal". The last two give `ceil(L / stride)`
    outputs, and with "causal" output t reads nothing after input `t * stride`.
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
    """`act(input * W + b)`: `[N, C, H, W]` gives `[N, num_filters, H', W']`.

    The filter is `[num_filters, C / groups, *filter_size]`. `padding` is one size, one per axis,
    `[top, bottom, left, right]`, a pair for each of the four axes, "SAME" or "VALID".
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
    """The `max` or `avg` of each window of `[N, C, H, W]`, or of all of it with `global_pooling`.

    `ceil_mode` keeps a last window that overhangs; `exclusive` leaves padding out of averages.
    `pool_padding` is as in `conv2d`.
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
