"""ONNX forms of convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from fluidc.graph.dtypes import VarType
from fluidc.onnx.graph import Call, Graph, Tensor, converts, require

_NO_FLOAT64 = "it is float64, and onnxruntime has it in float32 only"
_CHANNELS_FIRST, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def _windows(call: Call) -> dict[str, Any]:
    attrs = call.attrs
    if attrs["padding_algorithm"] != "EXPLICIT":
        mode = "VALID" if attrs["padding_algorithm"] == "VALID" else "SAME_UPPER"
        return {"auto_pad": mode, "strides": list(attrs["strides"])}
    pads = list(attrs["paddings"])
    pads = pads * 2 if len(pads) == 2 else pads[::2] + pads[1::2]
    return {"pads": pads, "strides": list(attrs["strides"])}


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
            name = g("Slice", name, g.constant([0]), end, g.constant([axis]))
    return name


@converts("conv2d depthwise_conv2d", "Input Filter")
def conv2d(g: Graph, call: Call) -> str:
    require(call("Input").dtype != VarType.FP64, _NO_FLOAT64)
    windows = _windows(call)
    if windows.get("auto_pad") != "SAME_UPPER":
        windows["dilations"] = list(call.attrs["dilations"])
    image = _image(g, call, call("Input"), call("Filter").shape[2:])
    result = g("Conv", image, call("Filter").name, group=call.attrs["groups"], **windows)
    return _reordered(g, call, result, _CHANNELS_LAST)


@converts("pool2d", "X")
def pool2d(g: Graph, call: Call) -> str:
    attrs, windows = call.attrs, _windows(call)
    kind = "MaxPool" if attrs["pooling_type"] == "max" else "AveragePool"
    is_plain_max = kind == "MaxPool" and not attrs["global_pooling"]
    require(call().dtype != VarType.FP64 or is_plain_max, _NO_FLOAT64)
    if attrs["global_pooling"]:
        image = _reordered(g, call, call().name, _CHANNELS_FIRST)
        return _reordered(g, call, g("Global" + kind, image), _CHANNELS_LAST)
    require(not attrs["adaptive"] and not attrs["ceil_mode"], "it is adaptive, or has ceil_mode")
    if kind == "AveragePool":
        windows["count_include_pad"] = int(not attrs["exclusive"])
    image = _image(g, call, call(), attrs["ksize"])
    result = g(kind, image, kernel_shape=list(attrs["ksize"]), **windows)
    return _reordered(g, call, result, _CHANNELS_LAST)
