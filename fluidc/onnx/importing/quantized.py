"""Operators on 8-bit codes, as onnxruntime's quantizer writes them.

The codes are held as floats, exactly, and a product with a weight reads them as 16-bit integers. An
integer tensor is made only if something reads it as such.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from fluidc.onnx.importing import recurrent, windows
from fluidc.onnx.importing.arithmetic import Flag, add
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, is_single, rank
from fluidc.onnx.importing.model import DTYPES, Graph
from fluidc.onnx.importing.products import matmul, swapped
from fluidc.onnx.importing.reductions import extreme
from fluidc.onnx.importing.shapes import Integers
from fluidc.onnx.importing.sizes import cast, size
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import along, reshaped, unsqueezed
from fluidc.runtime.products import WHOLE_NUMBERS

F32 = np.float32


def _as_integers(floats: Tensor, dtype: Any) -> Tensor:
    codes = cast(floats, dtype)
    floats.builder.floats[codes] = floats
    return codes


def _lined_up(x: Tensor, axis: int, count: int) -> Tensor:
    """A scale or a zero point, for all elements or for each along this axis."""
    if x is None:
        return None
    return reshaped(x, [1] * min(count, 1)) if is_single(x) else along(x, axis, count)


def _centred(codes: Tensor, zero: Tensor, dtype: Any = F32) -> Tensor:
    return cast(codes, dtype) if zero is None else cast(codes, dtype) - cast(zero, dtype)


def _multiplying_codes(*factors: tuple[Tensor, Tensor]) -> contextlib.AbstractContextManager[None]:
    """For a product of these (codes, zero point). A layer that is folded later is built anew."""
    kinds = [{dtype_of(x).name for x in pair if x is not None} for pair in factors]
    are_bytes = all(kind in ({"uint8"}, {"int8"}) for kind in kinds)
    return factors[0][0].builder.in_precision(WHOLE_NUMBERS if are_bytes else "")


def _product(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, dtype: Any = F32) -> Tensor:
    left, right = _centred(a, _by_row(a_zero), dtype), _centred(b, b_zero, dtype)
    with _multiplying_codes((a, a_zero), (b, b_zero)):
        return matmul(a.builder, left, right)


def _encoded(x: Tensor, scale: Tensor, zero: Tensor, dtype: Any) -> Tensor:
    build, bounds = x.builder, np.iinfo(dtype)
    codes = build("round", cast(x, F32) / cast(scale, F32))
    codes = codes if zero is None else codes + cast(zero, F32)
    return _as_integers(build("clip", codes, min=float(bounds.min), max=float(bounds.max)), dtype)


@converter("QuantizeLinear")
def quantize(
    build: Build,
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
    output_dtype: Literal[0, 2, 3, 5] = 0,
    precision: Literal[0, 1] = 0,
    saturate: Flag = 1,
) -> Tensor:
    dtype = DTYPES[output_dtype or 2] if zero is None else dtype_of(zero)
    return _encoded(x, _lined_up(scale, axis, rank(x)), _lined_up(zero, axis, rank(x)), dtype)


@converter("DequantizeLinear")
def dequantize(
    build: Build,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
    output_dtype: Literal[0, 1, 10] = 0,
) -> Tensor:
    scales, zeros = (_lined_up(x, axis, rank(codes)) for x in (scale, zero))
    y = _centred(codes, zeros) * cast(scales, F32)
    return cast(y, DTYPES.get(output_dtype, dtype_of(scale)))


@converter("DynamicQuantizeLinear")
def quantize_by_range(build: Build, x: Tensor) -> list[Tensor]:
    low, high = (reshaped(extreme(x, range(rank(x)), is_high), [1]) for is_high in (False, True))
    below, above = build("relu", -low), build("relu", high)
    span = above + below
    scale = build("select", span > 0, span / 255, build.like(1, span))
    zero = build("round", below / scale)
    codes = _encoded(x, _lined_up(scale, 0, rank(x)), _lined_up(zero, 0, rank(x)), np.uint8)
    return [codes, reshaped(scale, []), _as_integers(reshaped(zero, []), np.uint8)]


def _becomes_float32(graph: Graph, name: str, passes_sums: bool = True) -> bool:
    readers = graph.readers.get(name, [])
    return len(readers) == graph.uses[name] and all(
        node.attrs.get("to") == 1
        or (passes_sums and node.type == "Add" and _becomes_float32(graph, node.outputs[0], False))
        for node in readers
    )


def _exactly(build: Build, product: Callable[[Any], Tensor]) -> Tensor:
    """Sums beyond 2**24 need float64, unless the model rounds them to float32 anyway."""
    is_rounded = _becomes_float32(build.scope.graph, build.node.outputs[0])
    return _as_integers(product(F32 if is_rounded else np.float64), np.int32)


def _by_row(x: Tensor) -> Tensor:
    return unsqueezed(x, [1]) if x is not None and rank(x) == 1 and not is_single(x) else x


@converter("MatMulInteger")
def matmul_integer(
    build: Build, a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None
) -> Tensor:
    return _exactly(build, lambda dtype: _product(a, b, a_zero, b_zero, dtype))


@converter("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    build: Build,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor = None,
    b_zero: Tensor = None,
    bias: Tensor = None,
) -> Tensor:
    sums = _product(a, b, a_zero, b_zero)
    y = cast(sums * cast(_by_row(a_scale) * b_scale, F32), dtype_of(a_scale))
    return y if bias is None else add(build, y, bias)


@converter("com.microsoft.DynamicQuantizeMatMul")
def matmul_quantized_by_range(
    build: Build, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor = None, bias: Tensor = None
) -> Tensor:
    codes, scale, zero = quantize_by_range(build, a)
    return matmul_integer_to_float(build, codes, b, scale, b_scale, zero, b_zero, bias)


@converter("QLinearMatMul")
def matmul_of_codes(
    build: Build,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    scales = cast(a_scale, F32), cast(b_scale, F32)
    y = matmul_integer_to_float(build, a, b, *scales, a_zero, b_zero)
    return _encoded(y, scale, zero, dtype_of(zero))


def _convolved(
    x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, dtype: Any, attrs: Any
) -> Tensor:
    image = _centred(x, _lined_up(x_zero, 1, rank(x)), dtype)
    filters = _centred(w, _lined_up(w_zero, 0, rank(w)), dtype)
    with _multiplying_codes((x, x_zero), (w, w_zero)):
        return windows.conv(x.builder, image, filters, **attrs)


@converter("ConvInteger", windows.has_three_axes)
def conv_integer(
    build: Build,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor = None,
    w_zero: Tensor = None,
    *,
    auto_pad: windows.AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tensor:
    return _exactly(build, lambda dtype: _convolved(x, w, x_zero, w_zero, dtype, build.node.attrs))


@converter("QLinearConv", windows.has_three_axes)
def conv_of_codes(
    build: Build,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: windows.AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tensor:
    sums = _convolved(x, w, x_zero, w_zero, F32, build.node.attrs)
    if bias is not None:
        sums = add(build, sums, along(cast(bias, F32), 1, rank(x)))
    y = sums * _lined_up(x_scale * w_scale, 1, rank(x))
    return _encoded(y, scale, zero, dtype_of(zero))


@converter("com.microsoft.DynamicQuantizeLSTM", recurrent.unknown_activations)
def lstm_of_codes(
    build: Build,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    c: Tensor = None,
    peepholes: Tensor = None,
    w_scale: Tensor = None,
    w_zero: Tensor = None,
    r_scale: Tensor = None,
    r_zero: Tensor = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: recurrent.Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Flag = 0,
) -> list[Tensor]:
    """It multiplies in fluidc's own 8 bits, whose rounding is as coarse as onnxruntime's."""

    def decoded(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        scale, zero = (reshaped(each, [size(codes, 0), 1, -1]) for each in (scale, zero))
        return swapped(_centred(codes, zero) * scale)

    weights = decoded(w, w_scale, w_zero), decoded(r, r_scale, r_zero)
    with build.in_precision("int8"):
        return recurrent.lstm(build, x, *weights, b, lengths, h, c, peepholes, **build.node.attrs)
