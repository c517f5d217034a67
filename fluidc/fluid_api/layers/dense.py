"""Matrix products, with and without parameters."""

import math
from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.promotion import promoted
from fluidc.fluid_api.params.param_attr import ParamAttr
from fluidc.fluid_api.programs.variable import Variable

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
    """`act(x @ W + b)`: a linear layer that makes its own parameters.

    An input's first `num_flatten_dims` axes are kept and the rest are flattened, so unlike in
    `nn.Linear`, `[N, T, D]` gives `[N, size]` by default and `[N, T, size]` with 2. Several inputs
    have a weight each, and give `act(sum(x_i @ W_i) + b)`.

    Args:
        input: A float32 or float64 tensor, or a list of them that agree in the kept axes. The
            flattened sizes must be known.
        size: The width of the result.
        num_flatten_dims: How many leading axes are kept; -1 keeps all but the last.
        param_attr: A `ParamAttr`, a name or an initializer for `W`, or a list with one for each
            input. `W` is `[flattened width, size]`, the transpose of PyTorch's, and starts by
            `Xavier` by default.
        bias_attr: The same for `b`, which is `[size]` and starts as zeros; False for no bias.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        `[*kept axes, size]`, with the first input's LoD.

    Example:
        >>> x = fluid.data("x", [-1, 10, 4])
        >>> layers.fc(x, 3).shape
        (-1, 3)
        >>> layers.fc(x, 3, num_flatten_dims=2, act="tanh").shape
        (-1, 10, 3)
    """
    layer = Layer("fc", name)
    inputs: list[Any] = list(input) if isinstance(input, list | tuple) else [input]
    attrs = ParamAttr.to_attr(param_attr)
    attrs = attrs if isinstance(attrs, list) else [attrs]
    if not inputs or len(attrs) not in (1, len(inputs)):
        raise ValueError(f"fc: there are {len(inputs)} inputs, but {len(attrs)} param_attr")
    if not hasattr(size, "__index__") or size < 1:
        raise ValueError(f"fc: size must be a positive integer, but is {size!r}")
    if len(attrs) == 1:
        attrs = attrs * len(inputs)
    products = []
    for x, attr in zip(inputs, attrs, strict=True):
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
    """`x @ y`, once each is flattened to a matrix. For `x * y`, see `elementwise_mul`.

    Args:
        x, y: Both float32 or both float64. The matrix of `x` must have as many columns as that of
            `y` has rows.
        x_num_col_dims, y_num_col_dims: How many leading axes of each make up its rows. The others,
            at least one, make up its columns.

    Returns:
        A tensor with the row axes of `x` and then the column axes of `y`, and the LoD of `x`.
    """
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
    """`alpha * x @ y` over the last two axes. The axes before them broadcast as in NumPy.

    A vector is a row on the left and a column on the right, before any transposing. The result
    lacks that axis of size 1, and two vectors give `[1]`.

    Args:
        x: `[..., M, K]`, float32 or float64.
        y: `[..., K, N]`, of the same dtype. Either factor may be integers or bools instead.
        transpose_x, transpose_y: Whether to swap the last two axes of that factor first.
        alpha: A number to multiply the product by.

    Returns:
        `[..., M, N]`, with the LoD of `x`.

    Example:
        >>> queries, keys = fluid.data("queries", [-1, 5, 8]), fluid.data("keys", [-1, 7, 8])
        >>> layers.matmul(queries, keys, transpose_y=True, alpha=8**-0.5).shape
        (-1, 5, 7)
    """
    attrs = {"transpose_X": bool(transpose_x), "transpose_Y": bool(transpose_y)}
    layer = Layer("matmul", name)
    x, y = promoted(layer, x, y)
    return layer.op("matmul", {"X": x, "Y": y}, {"alpha": float(alpha), **attrs})


def bmm(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """`out[b] = x[b] @ y[b]`. It is `matmul`, so other ranks and broadcasting work too.

    Args:
        x: `[B, M, K]`, float32 or float64.
        y: `[B, K, N]`, of the same dtype.

    Returns:
        `[B, M, N]`, with the LoD of `x`.
    """
    attrs = {"transpose_X": False, "transpose_Y": False, "alpha": 1.0}
    return Layer("bmm", name).op("matmul", {"X": x, "Y": y}, attrs)
