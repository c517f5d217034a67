"""Convolution and pooling over two axes, such as time and features."""

import math
from collections.abc import Sequence
from typing import Any

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable
from fluidc.layers.integers import integer, integer_list
from fluidc.ops.nn.sliding import channels_first
from fluidc.params.initializer import NormalInitializer

__all__ = ["conv2d", "pool2d"]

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
    initializer = NormalInitializer(0.0, math.sqrt(2 / (channels * math.prod(window))))
    shape = [num_filters, channels // groups, *window]
    filters = layer.parameter(param_attr, shape, input.dtype, default_initializer=initializer)
    attrs = {
        "strides": _pair(layer, "stride", stride),
        "dilations": _pair(layer, "dilation", dilation),
        "groups": groups,
        **_padding_attrs(layer, padding, data_format),
    }
    out = layer.op("conv2d", {"Input": input, "Filter": filters}, attrs)
    if bias_attr is not False:
        bias = layer.parameter(bias_attr, [num_filters], input.dtype, is_bias=True)
        axis = 3 if data_format == "NHWC" else 1
        out = layer.op("elementwise_add", {"X": out, "Y": bias}, {"axis": axis})
    return layer.activation(out, act)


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
