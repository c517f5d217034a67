"""Matching pairs of texts. A pair's grid, `[channels, rows, columns]`, is one flat sequence.

`row` and `col` are read for their LoD alone, which gives each grid's rows and columns.
"""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.integers import integer, integer_list
from fluidc.fluid_api.programs.variable import Variable


def match_matrix_tensor(
    x: Variable,
    y: Variable,
    channel_num: int,
    act: str | None = None,
    param_attr: Any = None,
    dtype: Any = "float32",
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """For each pair of sequences, the grid `out[c, i, j] = act(x[i] @ W[:, c] @ y[j])`.

    Args:
        x, y: `[N, D]` and `[M, E]` floats, with LoDs of equally many sequences.
        channel_num: The number of channels `c`.
        act: The name of an activation to apply last, such as `"relu"`.
        param_attr: For `W`, `[D, channel_num, E]`.
        dtype: That of `W`, which must be the inputs'.

    Returns:
        Two single columns. The first has a sequence for each pair, which is its flattened
        `[channel_num, len(x), len(y)]` grid. The second is `x @ W`, without a gradient.
    """
    layer = Layer("match_matrix_tensor", name)
    for argument, value in ("x", x), ("y", y):
        if len(check_variable(value, argument, layer.kind).shape) != 2:
            raise ValueError(f"{layer.kind}: {argument} must be [steps, D], but is {value}")
    channels = integer(channel_num, "channel_num", layer.kind)
    weight = layer.parameter(param_attr, [x.shape[1], channels, y.shape[1]], dtype)
    out, projected = layer.op(layer.kind, {"X": x, "Y": y, "W": weight}, {"dim_t": channels})
    projected.stop_gradient = True
    return layer.activation(out, act), projected


def _height_and_width(value: int | Sequence[int], argument: str) -> tuple[int, int]:
    sizes = integer_list(value, argument, "var_conv_2d")
    if len(sizes) not in (1, 2) or min(sizes) < 1:
        raise ValueError(f"var_conv_2d: {argument} must be 1 or 2 positive sizes, but is {value}")
    return sizes[0], sizes[-1]


def var_conv_2d(
    input: Variable,
    row: Variable,
    col: Variable,
    input_channel: int,
    output_channel: int,
    filter_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    param_attr: Any = None,
    act: str | None = None,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    """Convolve grids of different sizes, with centred windows and no bias.

    Args:
        input: A single column of floats, with each `[input_channel, rows, columns]` grid flattened
            in turn, as from `match_matrix_tensor`.
        row, col: Read only for their LoDs, whose lengths are each grid's rows and columns.
        input_channel, output_channel: The numbers of channels before and after.
        filter_size: `(h, w)`, or one size for both.
        stride: One size or a pair. A size becomes `ceil(size / stride)`.
        param_attr: For the filter, `[output_channel, input_channel * h * w]`.
        act: The name of an activation to apply last, such as `"relu"`.
        dtype: That of the filter, which must be the input's.

    Returns:
        A single column, with a sequence for each flattened grid of `output_channel` channels.
    """
    layer = Layer("var_conv_2d", name)
    height, width = _height_and_width(filter_size, "filter_size")
    down, across = _height_and_width(stride, "stride")
    depth = integer(input_channel, "input_channel", layer.kind)
    count = integer(output_channel, "output_channel", layer.kind)
    filters = layer.parameter(param_attr, [count, depth * height * width], dtype)
    attrs = {
        "InputChannel": depth,
        "OutputChannel": count,
        "StrideH": down,
        "StrideW": across,
        "KernelH": height,
        "KernelW": width,
    }
    out = layer.op(layer.kind, {"X": input, "ROW": row, "COLUMN": col, "W": filters}, attrs)
    return layer.activation(out, act)


def sequence_topk_avg_pooling(
    input: Variable, row: Variable, col: Variable, topks: Sequence[int], channel_num: int
) -> Variable:
    """For each row and channel of a grid, and each k in `topks`, `sum(k largest values) / k`.

    Args:
        input: A single column of floats, with each `[channel_num, rows, columns]` grid flattened in
            turn, as from `match_matrix_tensor`.
        row, col: Read only for their LoDs, whose lengths are each grid's rows and columns.
        topks: Positive integers. A row with fewer than k values is still divided by k.
        channel_num: The number of channels.

    Returns:
        `[rows, channel_num * len(topks)]`, with the LoD of `row`.
    """
    kind = "sequence_topk_avg_pooling"
    return emit(
        kind,
        {"X": input, "ROW": row, "COLUMN": col},
        topks=integer_list(topks, "topks", kind),
        channel_num=integer(channel_num, "channel_num", kind),
    )
