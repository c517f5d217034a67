"""Scores for pairs of vectors."""

from typing import Any

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit

__all__ = ["bilinear_tensor_product", "cos_sim"]


def cos_sim(X: Variable, Y: Variable) -> Variable:
    """`x . y / (|x| |y|)` for each row, as `[N, 1]`. `Y` may be one row, for all of `X`'s."""
    return emit("cos_sim", {"X": X, "Y": Y})


def bilinear_tensor_product(
    x: Variable,
    y: Variable,
    size: int,
    act: str | None = None,
    name: str | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
) -> Variable:
    """`act(x @ W[k] @ y + b[k])` for each `k < size`: `[N, A]` and `[N, B]` give `[N, size]`."""
    layer = Layer("bilinear_tensor_product", name)
    widths = [check_variable(v, "each input", layer.kind).shape[-1] for v in (x, y)]
    inputs = {"X": x, "Y": y, "Weight": layer.parameter(param_attr, [size, *widths], x.dtype)}
    if bias_attr is not False:
        inputs["Bias"] = layer.parameter(bias_attr, [1, size], x.dtype, is_bias=True)
    return layer.activation(layer.op(layer.kind, inputs), act)
