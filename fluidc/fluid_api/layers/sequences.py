"""Layers on batches of sequences, whose rows are stacked and told apart by a LoD.

`[N, ...]` has N rows in all, of B sequences. With two LoD levels, the inner one is meant.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit, refuse_ignored
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import as_var_type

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
    """Reduce each sequence to one row.

    Args:
        input: `[N, ...]` floats, the rows of B sequences (LoD).
        pool_type: `"sum"`, `"average"`, `"sqrt"` for `sum / sqrt(length)`, `"max"`, `"first"` or
            `"last"`.
        is_test: A hint without effect.
        pad_value: What an empty sequence gives.

    Returns:
        `[B, ...]`, without the innermost LoD level.

    Example:
        >>> x = fluid.data("x", [-1, 1], lod_level=1)
        >>> batch = fluid.create_lod_tensor(np.float32([[1], [3], [7]]), [[2, 1]], fluid.CPUPlace())
        >>> run(layers.sequence_pool(x, "average"), x=batch).tolist()
        [[2.0], [7.0]]
    """
    attrs = {"pooltype": str(pool_type).upper(), "pad_value": float(pad_value)}
    return Layer("sequence_pool").op(
        "sequence_pool", {"X": input}, {**attrs, "is_test": bool(is_test)}
    )


def sequence_first_step(input: Variable) -> Variable:
    """The first row of each sequence, or zeros for an empty one.

    Args:
        input: `[N, ...]`, the rows of B sequences (LoD).

    Returns:
        `[B, ...]`, without the innermost LoD level.
    """
    return sequence_pool(input, "first")


def sequence_last_step(input: Variable) -> Variable:
    """The last row of each sequence, or zeros for an empty one.

    Args:
        input: `[N, ...]`, the rows of B sequences (LoD).

    Returns:
        `[B, ...]`, without the innermost LoD level.

    Example:
        >>> x = fluid.data("x", [-1, 1], lod_level=1)
        >>> batch = fluid.create_lod_tensor(np.float32([[1], [3], [7]]), [[2, 1]], fluid.CPUPlace())
        >>> run(layers.sequence_last_step(x), x=batch).tolist()
        [[3.0], [7.0]]
    """
    return sequence_pool(input, "last")


def sequence_softmax(input: Variable, use_cudnn: bool = False, name: str | None = None) -> Variable:
    """`exp(x) / sum(exp(x))` within each sequence.

    Args:
        input: `[N]` or `[N, 1]` floats with a LoD.
        use_cudnn: A hint without effect.

    Returns:
        The shape and LoD of `input`.
    """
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

    Rows outside the sequence are zeros, so no window reads another sequence.

    Args:
        input: `[N, D]` floats with a LoD and a known D.
        num_filters: The width of the result.
        filter_size: The number of rows in a window.
        filter_stride: Any but 1 is refused.
        padding: False is refused, since the zeros cannot be switched off.
        padding_start: `start`. By default `-(filter_size // 2)`; `1 - filter_size` is causal.
        bias_attr: For `b`, `[num_filters]`. False leaves it out.
        param_attr: For `W`, `[filter_size * D, num_filters]`.
        act: The name of an activation to apply last, such as `"relu"`.

    Returns:
        `[N, num_filters]`, with the input's LoD.
    """
    layer = Layer("sequence_conv", name)
    row = check_variable(input, "input", layer.kind).shape[1:]
    if not row or -1 in row:
        raise ValueError(f"sequence_conv: the width of the rows must be known, but got {input}")
    if padding is False:
        refuse_ignored("sequence_conv always pads; leave padding=False out, and slice the result")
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
    """The lookahead `act(sum(x[t + k] * W[k]))` over k from 0 to `future_context_size`.

    Columns do not mix, and rows past the end of a sequence are zeros.

    Args:
        input: Floats, `[N, D]` with a LoD or `[B, T, D]` without one.
        future_context_size: How many later rows each result reads.
        param_attr: For `W`, `[future_context_size + 1, D]`.
        act: The name of an activation to apply last, such as `"relu"`.

    Returns:
        The shape and LoD of `input`.
    """
    layer = Layer("row_conv")
    width = check_variable(input, "input", layer.kind).shape[-1]
    taps = 1 + at_least(0, future_context_size, "future_context_size", layer.kind)
    weight = layer.parameter(param_attr, [taps, width], input.dtype)
    return layer.activation(layer.op("row_conv", {"X": input, "Filter": weight}), act)


def sequence_concat(input: Sequence[Variable], name: str | None = None) -> Variable:
    """Join in time: sequence i of the result is sequence i of each input in turn.

    Args:
        input: A list of `[N, ...]` variables that agree in dtype, the shape of a row, the number of
            LoD levels and the number of outermost sequences, which are the ones joined.

    Returns:
        All their rows, with a LoD of as many outermost sequences.
    """
    return emit("sequence_concat", {"X": input}, name)


def sequence_slice(
    input: Variable, offset: Variable, length: Variable, name: str | None = None
) -> Variable:
    """`sequence[offset[i] : offset[i] + length[i]]` for each sequence i.

    Args:
        input: `[N, ...]`, the rows of B sequences (LoD).
        offset, length: `[B, 1]` or `[B]` integers. A slice that leaves its sequence is refused.

    Returns:
        `[sum(length), ...]`, with `length` as its innermost LoD level.
    """
    return emit("sequence_slice", {"X": input, "Offset": offset, "Length": length}, name)


def sequence_expand(
    x: Variable, y: Variable, ref_level: int = -1, name: str | None = None
) -> Variable:
    """Repeat sequence i of `x` as many times as sequence i of `y` is long.

    Args:
        x: B sequences with one LoD level, or B rows without a LoD.
        y: Read only for its LoD, which has B sequences at `ref_level`.
        ref_level: A level of `y`, where 0 is the outermost and -1 the innermost.

    Returns:
        `[M, ...]`, in which each copy is a sequence. If `x` has no LoD, the result has none either.
    """
    level = at_least(-1, ref_level, "ref_level", "sequence_expand")
    return emit("sequence_expand", {"X": x, "Y": y}, name, ref_level=level)


def sequence_expand_as(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """Repeat row i of `x` for each row of sequence i of `y`.

    Args:
        x: `[B, ...]`.
        y: Read only for its LoD, which has N rows in B innermost sequences.

    Returns:
        `[N, ...]`, with the LoD of `y`.
    """
    return emit("sequence_expand_as", {"X": x, "Y": y}, name)


def sequence_pad(
    x: Variable, pad_value: Variable, maxlen: int | None = None, name: str | None = None
) -> tuple[Variable, Variable]:
    """Turn sequences (LoD) into a batch that is padded at the end, and their lengths.

    Args:
        x: `[N, ...]`, the rows of B sequences.
        pad_value: A variable with the dtype of `x`, holding one number or one row. Its
            `stop_gradient` is set.
        maxlen: T, by default the longest length. A longer sequence is refused, not cut.

    Returns:
        `[B, T, ...]` without the innermost LoD level, and the int64 lengths, `[B]`.

    Example:
        >>> x = fluid.data("x", [-1, 1], lod_level=1)
        >>> padded, lengths = layers.sequence_pad(x, layers.zeros([1], "float32"))
        >>> batch = fluid.create_lod_tensor(np.float32([[1], [3], [7]]), [[2, 1]], fluid.CPUPlace())
        >>> [result.tolist() for result in run(padded, lengths, x=batch)]
        [[[[1.0], [3.0]], [[7.0], [0.0]]], [2, 1]]
    """
    steps = -1 if maxlen is None else at_least(-1, maxlen, "maxlen", "sequence_pad")
    out, length = emit("sequence_pad", {"X": x, "PadValue": pad_value}, name, padded_length=steps)
    pad_value.stop_gradient = length.stop_gradient = True
    return out, length


def sequence_unpad(x: Variable, length: Variable, name: str | None = None) -> Variable:
    """Turn a padded batch into sequences (LoD), of which the i-th is `x[i, :length[i]]`.

    Args:
        x: `[B, T, ...]`.
        length: `[B]` or `[B, 1]` integers, from 0 to T.

    Returns:
        `[sum(length), ...]` with one LoD level. `[B, T]` gives `[sum(length), 1]`.
    """
    return emit("sequence_unpad", {"X": x, "Length": length}, name)


def sequence_reshape(input: Variable, new_dim: int) -> Variable:
    """Cut each sequence's elements into rows of another width.

    Args:
        input: `[N, D]` with a LoD.
        new_dim: The new width, which divides `length * D` for every sequence.

    Returns:
        `[N * D / new_dim, new_dim]`, with each length scaled by `D / new_dim`.
    """
    width = at_least(1, new_dim, "new_dim", "sequence_reshape")
    return emit("sequence_reshape", {"X": input}, new_dim=width)


def sequence_reverse(x: Variable, name: str | None = None) -> Variable:
    """Each sequence's rows in reverse order.

    Args:
        x: `[N, ...]` with a LoD. The innermost sequences are reversed.

    Returns:
        The shape and LoD of `x`.
    """
    return emit("sequence_reverse", {"X": x}, name)


def sequence_scatter(
    input: Variable, index: Variable, updates: Variable, name: str | None = None
) -> Variable:
    """A copy of `input`, with `updates[t]` added at `[i, index[t]]` for each t of sequence i.

    Args:
        input: `[B, D]` floats.
        index: `[N, 1]` column numbers, with a LoD of B sequences. Repeats add up.
        updates: `[N, 1]`, with the input's dtype.

    Returns:
        `[B, D]`.
    """
    return emit("sequence_scatter", {"X": input, "Ids": index, "Updates": updates}, name)


def sequence_enumerate(
    input: Variable, win_size: int, pad_value: int = 0, name: str | None = None
) -> Variable:
    """The n-gram that starts at each id.

    Args:
        input: `[N, 1]` integers with a LoD.
        win_size: n.
        pad_value: The id for places past the end of a sequence.

    Returns:
        `[N, win_size]`, with the input's dtype and LoD.
    """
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
    """`out[..., t] = t < x[...]`: from lengths, a mask of the steps that are not padding.

    Args:
        x: Lengths of any shape, usually `[B]` integers.
        maxlen: The number of steps, as an int or an integer `[1]` variable. By default the largest
            length in `x`.
        dtype: That of the result.

    Returns:
        Ones and zeros, `[*x.shape, maxlen]`, without a gradient.

    Example:
        >>> n = fluid.data("n", [-1], "int64")
        >>> run(layers.sequence_mask(n, maxlen=4), n=np.array([3, 1])).tolist()
        [[1, 1, 1, 0], [1, 0, 0, 0]]
    """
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
    """The rows of `x`, divided into other sequences.

    Args:
        x: `[N, ...]`, with or without a LoD.
        y: A variable whose LoD to take. If it has none, its values are integer offsets.
        target_lod: Without `y`, a list of offsets, not lengths, that rise from 0 to N.

    Returns:
        The values of `x`, with only the new LoD.
    """
    if y is None and target_lod is None:
        raise ValueError("lod_reset: give either y or target_lod")
    return _with_level("lod_reset", x, target_lod if y is None else y, "target_lod")


def lod_append(x: Variable, level: Variable | Iterable[int]) -> Variable:
    """The rows of `x`, with one more LoD level inside the others.

    Args:
        x: `[N, ...]`, with or without a LoD.
        level: Offsets into the rows, from 0 to N, as a list or an integer variable. A variable that
            has a LoD gives the result that whole LoD instead.

    Returns:
        The values of `x`, with the longer LoD.
    """
    return _with_level("lod_append", x, level, "level")
