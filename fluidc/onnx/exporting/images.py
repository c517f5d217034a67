"""ONNX forms of convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.dtypes import VarType
from fluidc.onnx.exporting.along_axes import extreme
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require

_NO_FLOAT64 = "it is float64, and onnxruntime has it in float32 only"
_CHANNELS_FIRST, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def _margins(call: Call) -> list[tuple[int, int]]:
    """The explicit padding before and after the rows, and the columns."""
    sizes = call.attrs["paddings"] if call.attrs["padding_algorithm"] == "EXPLICIT" else (0, 0)
    if len(sizes) == 2:
        return [(size, size) for size in sizes]
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def _windows(call: Call) -> dict[str, Any]:
    if call.attrs["padding_algorithm"] == "SAME":
        return {"auto_pad": "SAME_UPPER", "strides": list(call.attrs["strides"])}
    (top, bottom), (left, right) = _margins(call)
    return {"pads": [top, left, bottom, right], "strides": list(call.attrs["strides"])}


def _reordered(g: Graph, call: Call, name: str, axes: list[int]) -> str:
    """ONNX has channels first, so an operator with channels last is put between transposes."""
    return g("Transpose", name, perm=axes) if call.attrs["data_format"] == "NHWC" else name


def _image(g: Graph, call: Call, x: Tensor, window: Sequence[int]) -> str:
    """Without the end that no window reaches, for which ONNX's SAME would pad by less than 0."""
    name = _reordered(g, call, x.name, _CHANNELS_FIRST)
    if call.attrs["padding_algorithm"] != "SAME":
        return name
    for axis, size, stride in zip((2, 3), window, call.attrs["strides"], strict=True):
        if stride > size:
            last, step = g("Sub", g.sizes(name, axis, axis + 1), g.constant(1)), g.constant(stride)
            end = g("Add", g("Mul", g("Div", last, step), step), g.constant(size))
            name = g.slice(name, axis, 0, end)
    return name


@converts("conv2d depthwise_conv2d", "Input Filter")
def conv2d(g: Graph, call: Call) -> str:
    require(call("Input").dtype != VarType.FP64, _NO_FLOAT64)
    windows = _windows(call)
    if "pads" in windows:
        windows["dilations"] = list(call.attrs["dilations"])
    image = _image(g, call, call("Input"), call("Filter").shape[2:])
    result = g("Conv", image, call("Filter").name, group=call.attrs["groups"], **windows)
    return _reordered(g, call, result, _CHANNELS_LAST)


def _has_wide_padding(call: Call) -> bool:
    """Whether a window may hold nothing but padding. onnxruntime does not load such a pool."""
    pairs = zip(_margins(call), call.attrs["ksize"], strict=True)
    return any(max(margin) >= size for margin, size in pairs)


def _maxima(g: Graph, call: Call, image: str) -> str:
    require(not _has_wide_padding(call), "it takes a maximum with padding as wide as its window")
    dtype, windows = call().dtype, _windows(call) | {"kernel_shape": list(call.attrs["ksize"])}
    # A runtime's maximum may pass over a NaN.
    nans = g("MaxPool", g.cast(g("IsNaN", image), dtype), **windows)
    has_nan = g("Greater", nans, g.constant(0, dtype))
    return g("Where", has_nan, g.constant(np.nan, dtype), g("MaxPool", image, **windows))


def _averages(g: Graph, call: Call, image: str) -> str:
    require(call().dtype != VarType.FP64, _NO_FLOAT64)
    window, is_exclusive = list(call.attrs["ksize"]), call.attrs["exclusive"]
    if not _has_wide_padding(call):
        counting = {"count_include_pad": int(not is_exclusive)}
        return g("AveragePool", image, kernel_shape=window, **counting, **_windows(call))

    def pooled(x: str) -> str:
        padded = g.pad(x, VarType.FP32, [(0, 0), (0, 0), *_margins(call)])
        # onnxruntime would merge a Pad into the pool that follows it, and then refuse that.
        padded = g.reshape(padded, g("Shape", padded))
        return g("AveragePool", padded, kernel_shape=window, strides=list(call.attrs["strides"]))

    if not is_exclusive:
        return pooled(image)
    shares = pooled(g.full(g.join(1, 1, g.sizes(image, 2, 4)), 1, VarType.FP32))
    least_share = g.constant(1 / math.prod(window), VarType.FP32)
    return g("Div", pooled(image), g("Max", shares, least_share))


@converts("pool2d", "X")
def pool2d(g: Graph, call: Call) -> str:
    x, attrs, is_max = call(), call.attrs, call.attrs["pooling_type"] == "max"
    axes = [1, 2] if attrs["data_format"] == "NHWC" else [2, 3]
    if attrs["global_pooling"]:
        pooled = extreme(g, "max", x.name, x.dtype, axes)
        pooled = pooled if is_max else g("ReduceMean", x.name, axes=axes)
        least_sizes = [1, 1]
    else:
        require(
            not attrs["adaptive"] and not attrs["ceil_mode"], "it is adaptive, or has ceil_mode"
        )
        pooled = (_maxima if is_max else _averages)(g, call, _image(g, call, x, attrs["ksize"]))
        pooled = _reordered(g, call, pooled, _CHANNELS_LAST)
        window = [1, 1] if attrs["padding_algorithm"] == "SAME" else attrs["ksize"]
        least_sizes = [size - sum(m) for size, m in zip(window, _margins(call), strict=True)]
    if all(x.shape[axis] > 0 for axis in axes):
        return pooled
    is_small = g("Less", g.sizes(x.name, axes[0], axes[1] + 1), g.constant(least_sizes))
    return g.checked(pooled, is_small, "a pool's window does not fit in its image", x.dtype)
