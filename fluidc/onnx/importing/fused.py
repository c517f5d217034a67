"""What onnxruntime's optimizer leaves in a model that it has saved."""

from collections.abc import Sequence
from typing import Literal

from fluidc.onnx.importing import windows
from fluidc.onnx.importing.arithmetic import Flag, add
from fluidc.onnx.importing.building import Build, Tensor, rank
from fluidc.onnx.importing.products import gemm, matmul, swapped
from fluidc.onnx.importing.reductions import layer_norm
from fluidc.onnx.importing.shapes import Integers
from fluidc.onnx.importing.table import CONVERTERS, converter
from fluidc.onnx.importing.views import moved_axis

Activation = Literal["", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip"]
_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}


def _activated(x: Tensor, activation: str, numbers: Sequence[float | None]) -> Tensor:
    if not activation:
        return x
    names = _PARAMETERS.get(activation, [])
    pairs = zip(names, numbers[: len(names)], strict=True)
    attrs = {name: number for name, number in pairs if number is not None}
    return CONVERTERS[activation].function(x.builder, x, **attrs)


@converter("com.microsoft.FusedConv", windows.has_three_axes)
def fused_conv(
    build: Build,
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    residual: Tensor = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    auto_pad: windows.AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tensor:
    attrs = {key: value for key, value in build.node.attrs.items() if "activation" not in key}
    y = windows.conv(build, x, weight, bias, **attrs)
    return _activated(y if residual is None else y + residual, activation, activation_params)


@converter("com.microsoft.FusedGemm")
def fused_gemm(
    build: Build,
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    activation: Literal["", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid"] = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: Flag = 0,
    transb: Flag = 0,
) -> Tensor:
    y = gemm(build, a, b, c, alpha=alpha, beta=beta, transa=transa, transb=transb)
    return _activated(y, activation, [activation_alpha, activation_beta])


@converter("com.microsoft.FusedMatMul")
def fused_matmul(
    build: Build,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transa: Flag = 0,
    transb: Flag = 0,
    transbatcha: Flag = 0,
    transbatchb: Flag = 0,
) -> Tensor:
    def factor(x: Tensor, has_rows_first: int, flips: int) -> Tensor:
        x = moved_axis(x, 0, -2) if has_rows_first else x
        return swapped(x) if flips and rank(x) > 1 else x

    return matmul(build, factor(a, transbatcha, transa), factor(b, transbatchb, transb)) * alpha


@converter("com.microsoft.BiasGelu")
def bias_gelu(build: Build, x: Tensor, bias: Tensor) -> Tensor:
    return build("gelu", add(build, x, bias))


@converter("com.microsoft.FastGelu")
def fast_gelu(build: Build, x: Tensor, bias: Tensor = None) -> Tensor:
    return build("gelu", x if bias is None else add(build, x, bias), approximate=True)


@converter("com.microsoft.QuickGelu")
def quick_gelu(build: Build, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return build("swish", x, beta=alpha)


@converter("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    build: Build,
    x: Tensor,
    skipped: Tensor,
    scale: Tensor,
    shift: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = (x if bias is None else add(build, x, bias)) + skipped
    return [*layer_norm(build, total, scale, shift, epsilon=epsilon), total]
