"""Matrix products, with and without parameters."""

import math
from collections.abc import Sequence
from typing import Any

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.params.param_attr import ParamAttr

__all__ = ["bmm", "fc", "matmul", "mul"]


def fc(
    input: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`act(sum(x_i @ W_i) + b)`, with one weight per input.

    An input's first `num_flatten_dims` axes are kept and the rest are flattened, so `[N, T, D]`
    gives `[N, size]` by default and `[N, T, size]` with 2. The first input's LoD is kept.
    """
    layer = Layer("fc", name)
    inputs: list[Any] = list(input) if isinstance(input, list | tuple) else [input]
    attrs = ParamAttr.to_attr(param_attr)
    attrs = attrs if isinstance(attrs, list) else [attrs]
    if not inputs or len(attrs) not in (1, len(inputs)):
        raise ValueError(f"fc: there are {len(inputs)} inputs, but {len(attrs)} param_attr")
    if not hasattr(size, "__index__") or size < 1:
        raise ValueError(f"fc: size must be a positive integer, but is {size!r}")
    products = []
    for x, attr in zip(inputs, attrs * len(inputs), strict=False):
        rank = len(check_variable(x, "input", "fc").shape)
        kept = rank - 1 if num_flatten_dims == -1 else num_flatten_dims
        if not 0 < kept < rank or -1 in x.shape[kept:]:
            raise ValueError(f"fc: the sizes after the first {kept} must be known, but got {x}")
        weight = layer.parameter(attr, [math.prod(x.shape[kept:]), size], x.dtype)
        flattening = {"x_num_col_dims": kept, "y_num_col_dims": 1}
        products.append(layer.op("mul", {"X": x, "Y": weight}, flattening))
    out = products[0] if len(products) == 1 else layer.op("sum", {"X": products})
    if bias_attr is not False:
        bias = layer.parameter(bias_attr, [size], out.dtype, is_bias=True)
        out = layer.op("elementwise_add", {"X": out, "Y": bias}, {"axis": kept})
    return layer.activation(out, act)


def mul(
    x: Variable,
    y: Variable,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    name: str | None = None,
) -> Variable:
    """The product of two tensors, each flattened to a matrix after that many leading axes."""
    inputs = {"X": x, "Y": y}
    return emit("mul", inputs, name, x_num_col_dims=x_num_col_dims, y_num_col_dims=y_num_col_dims)


def matmul(
    x: Variable,
    y: Variable,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Variable:
    """`alpha * x @ y` over the last two axes: `[..., M, K]` by `[..., K, N]` is `[..., M, N]`."""
    attrs = {"transpose_X": bool(transpose_x), "transpose_Y": bool(transpose_y)}
    return emit("matmul", {"X": x, "Y": y}, name, alpha=float(alpha), **attrs)


def bmm(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """`[B, M, K]` by `[B, K, N]` is `[B, M, N]`."""
    attrs = {"transpose_X": False, "transpose_Y": False, "alpha": 1.0}
    return Layer("bmm", name).op("matmul", {"X": x, "Y": y}, attrs)
