"""Scores for pairs of vectors."""

from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["bilinear_tensor_product", "cos_sim"]


def cos_sim(X: Variable, Y: Variable) -> Variable:
    """`sum(x * y) / (norm(x) * norm(y))` for each pair of rows: their cosine.

    A norm counts as at least 1e-4, so a row of zeros gives 0.

    Args:
        X: `[N, ...]` floats. The axes after the first are flattened.
        Y: A tensor of the same shape and dtype; or one row, `[1, ...]`, for all of those of `X`.

    Returns:
        `[N, 1]`, with the LoD of `X`.
    """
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
    """`out[n, k] = act(x[n] @ W[k] @ y[n] + b[k])`, like `nn.Bilinear`.

    Args:
        x: `[N, A]` floats.
        y: `[N, B]`, of the same dtype.
        size: The width of the result.
        act: The name of an activation to apply to the result, such as `"relu"`.
        param_attr: A `ParamAttr`, a name or an initializer for `W`, which is `[size, A, B]` and
            starts by `Xavier` by default.
        bias_attr: The same for `b`, which is stored as `[1, size]` and starts as zeros; False for
            no bias.

    Returns:
        `[N, size]`, with the LoD of `x`.
    """
    layer = Layer("bilinear_tensor_product", name)
    widths = [check_variable(v, "each input", layer.kind).shape[-1] for v in (x, y)]
    inputs = {"X": x, "Y": y, "Weight": layer.parameter(param_attr, [size, *widths], x.dtype)}
    if bias_attr is not False:
        inputs["Bias"] = layer.parameter(bias_attr, [1, size], x.dtype, is_bias=True)
    return layer.activation(layer.op(layer.kind, inputs), act)
