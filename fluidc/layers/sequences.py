"""Layers on batches of sequences, whose rows are stacked and told apart by a LoD.

`[N, ...]` has N rows in all, of B sequences. With two LoD levels, the inner one is meant.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from fluidc.graph.dtypes import as_var_type
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.integers import integer

__all__ = [
    "lod_append",
    "lod_reset",
    "row_conv",
    "sequence_concat",
    "sequence_conv",
    "sequence_enumerate",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_first_step",
    "sequence_last_step",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_scatter",
    "sequence_slice",
    "sequence_softmax",
    "sequence_unpad",
]


def at_least(least: int, value: Any, argument: str, layer: str) -> int:
    """`value`, which must be an integer and no less than `least`, as a plain int."""
    if (number := integer(value, argument, layer)) < least:
        raise ValueError(f"{layer}: {argument} must be at least {least}, but is {number}")
    return number


def sequence_pool(
    input: Variable, pool_type: str, is_test: bool = False, pad_value: float = 0.0
) -> Variable:
    """One row for each sequence: `[N, ...]` to `[B, ...]`, without the innermost LoD level.

    `pool_type` is "sum", "average", "sqrt" (the sum over the root of the length), "max", "first"
    or "last". An empty sequence gives `pad_value`. `is_test` changes no result.
    """
    attrs = {"pooltype": str(pool_type).upper(), "pad_value": float(pad_value)}
    return Layer("sequence_pool").op(
        "sequence_pool", {"X": input}, {**attrs, "is_test": bool(is_test)}
    )


def sequence_first_step(input: Variable) -> Variable:
    """The first row of each sequence: `[N, ...]` to `[B, ...]`."""
    return sequence_pool(input, "first")


def sequence_last_step(input: Variable) -> Variable:
    """The last row of each sequence: `[N, ...]` to `[B, ...]`."""
    return sequence_pool(input, "last")


def sequence_softmax(input: Variable, use_cudnn: bool = False, name: str | None = None) -> Variable:
    """`exp(x) / sum(exp(x))` within each sequence of `[N]` or `[N, 1]`."""
    return emit("sequence_softmax", {"X": input}, name)


def sequence_conv(
    input: Variable,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: Any = None,
    param_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`act(concat(x[t + start], ..., x[t + start + filter_size - 1]) @ W + b)` for each row t.

    `[N, D]` gives `[N, num_filters]`. `start` is `padding_start`, or `-(filter_size // 2)`.
    Rows outside the sequence are zeros: as in Fluid, `padding` cannot switch that off.
    """
    layer = Layer("sequence_conv", name)
    row = check_variable(input, "input", layer.kind).shape[1:]
    if not row or -1 in row:
        raise ValueError(f"sequence_conv: the width of the rows must be known, but got {input}")
    if padding is False:
        warnings.warn("sequence_conv always pads; padding=False has no effect", stacklevel=2)
    size = at_least(1, filter_size, "filter_size", layer.kind)
    filters = at_least(1, num_filters, "num_filters", layer.kind)
    start = -(size // 2) if padding_start is None else padding_start
    window = {
        "contextLength": size,
        "contextStart": integer(start, "padding_start", layer.kind),
        "contextStride": integer(filter_stride, "filter_stride", layer.kind),
    }
    weight = layer.parameter(param_attr, [size * math.prod(row), filters], input.dtype)
    out = layer.op("sequence_conv", {"X": input, "Filter": weight}, window)
    if bias_attr is not False:
        bias = layer.parameter(bias_attr, [filters], input.dtype, is_bias=True)
        out = layer.op("elementwise_add", {"X": out, "Y": bias}, {"axis": 1})
    return layer.activation(out, act)


def row_conv(
    input: Variable, future_context_size: int, param_attr: Any = None, act: str | None = None
) -> Variable:
    """The lookahead `act(sum(x[t + k] * W[k]))` for k up to `future_context_size`.

    `input` is `[N, D]` with a LoD, or `[B, T, D]` without one; the result has its shape.
    """
    layer = Layer("row_conv")
    width = check_variable(input, "input", layer.kind).shape[-1]
    taps = 1 + at_least(0, future_context_size, "future_context_size", layer.kind)
    weight = layer.parameter(param_attr, [taps, width], input.dtype)
    return layer.activation(layer.op("row_conv", {"X": input, "Filter": weight}), act)


def sequence_concat(input: Sequence[Variable], name: str | None = None) -> Variable:
    """Sequence i of the result is sequence i of each input in turn, at the outermost level."""
    return emit("sequence_concat", {"X": input}, name)


def sequence_slice(
    input: Variable, offset: Variable, length: Variable, name: str | None = None
) -> Variable:
    """`length[i]` rows of sequence i, from its row `offset[i]`; both are `[B, 1]` or `[B]`."""
    return emit("sequence_slice", {"X": input, "Offset": offset, "Length": length}, name)


def sequence_expand(
    x: Variable, y: Variable, ref_level: int = -1, name: str | None = None
) -> Variable:
    """Sequence i of `x`, as many times as sequence i is long at level `ref_level` of `y`.

    If `x` has no LoD, its rows are repeated instead, and the result has none either.
    """
    level = at_least(-1, ref_level, "ref_level", "sequence_expand")
    return emit("sequence_expand", {"X": x, "Y": y}, name, ref_level=level)


def sequence_expand_as(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """Row i of `x` for each row of sequence i of `y`: `[B, ...]` to `[N, ...]`, with y's LoD."""
    return emit("sequence_expand_as", {"X": x, "Y": y}, name)


def sequence_pad(
    x: Variable, pad_value: Variable, maxlen: int | None = None, name: str | None = None
) -> tuple[Variable, Variable]:
    """`[N, ...]` as `[B, maxlen, ...]`, and the int64 lengths `[B]`.

    `pad_value` is one number or one row. `maxlen` defaults to the longest length.
    """
    steps = -1 if maxlen is None else at_least(-1, maxlen, "maxlen", "sequence_pad")
    out, length = emit("sequence_pad", {"X": x, "PadValue": pad_value}, name, padded_length=steps)
    pad_value.stop_gradient = length.stop_gradient = True
    return out, length


def sequence_unpad(x: Variable, length: Variable, name: str | None = None) -> Variable:
    """The first `length[i]` steps of each `x[i]`: `[B, T, ...]` to `[N, ...]` with a LoD.

    `[B, T]` gives `[N, 1]`.
    """
    return emit("sequence_unpad", {"X": x, "Length": length}, name)


def sequence_reshape(input: Variable, new_dim: int) -> Variable:
    """Each sequence cut into rows of `new_dim`: `[N, D]` to `[N * D / new_dim, new_dim]`."""
    width = at_least(1, new_dim, "new_dim", "sequence_reshape")
    return emit("sequence_reshape", {"X": input}, new_dim=width)


def sequence_reverse(x: Variable, name: str | None = None) -> Variable:
    """Each sequence's rows in reverse order."""
    return emit("sequence_reverse", {"X": x}, name)


def sequence_scatter(
    input: Variable, index: Variable, updates: Variable, name: str | None = None
) -> Variable:
    """The `[B, D]` input, with `updates[t]` added at `[i, index[t]]` for t in sequence i."""
    return emit("sequence_scatter", {"X": input, "Ids": index, "Updates": updates}, name)


def sequence_enumerate(
    input: Variable, win_size: int, pad_value: int = 0, name: str | None = None
) -> Variable:
    """The n-gram that starts at each id: `[N, 1]` to `[N, win_size]`; `pad_value` past the end."""
    layer = Layer("sequence_enumerate", name)
    attrs = {
        "win_size": at_least(1, win_size, "win_size", layer.kind),
        "pad_value": integer(pad_value, "pad_value", layer.kind),
    }
    out = layer.op("sequence_enumerate", {"X": input}, attrs)
    out.stop_gradient = True
    return out


def sequence_mask(
    x: Variable, maxlen: int | Variable | None = None, dtype: Any = "int64", name: str | None = None
) -> Variable:
    """`out[..., t] = t < x[...]` for `t < maxlen`, which defaults to the largest length in `x`."""
    inputs, attrs = {"X": x}, {"out_dtype": int(as_var_type(dtype))}
    if isinstance(maxlen, Variable):
        inputs["MaxLenTensor"] = maxlen
    elif maxlen is not None:
        attrs["maxlen"] = integer(maxlen, "maxlen", "sequence_mask")
    out = emit("sequence_mask", inputs, name, **attrs)
    out.stop_gradient = True
    return out


def _with_level(kind: str, x: Variable, level: Any, argument: str) -> Variable:
    attrs: dict[str, Any] = {"append": kind == "lod_append"}
    if isinstance(level, Variable):
        return Layer(kind).op("lod_reset", {"X": x, "Y": level}, attrs)
    if not isinstance(level, Iterable):
        raise ValueError(f"{kind}: {argument} must be a list of offsets, but is {level!r}")
    attrs["target_lod"] = [integer(n, f"each offset in {argument}", kind) for n in level]
    return Layer(kind).op("lod_reset", {"X": x}, attrs)


def lod_reset(
    x: Variable, y: Variable | None = None, target_lod: Iterable[int] | None = None
) -> Variable:
    """`x` with the LoD of `y`. If `y` has none, its values are offsets, as `target_lod`'s are."""
    if y is None and target_lod is None:
        raise ValueError("lod_reset: give either y or target_lod")
    return _with_level("lod_reset", x, target_lod if y is None else y, "target_lod")


def lod_append(x: Variable, level: Variable | Iterable[int]) -> Variable:
    """`x` with one more LoD level inside the others; `level` holds its offsets into the rows."""
    return _with_level("lod_append", x, level, "level")
