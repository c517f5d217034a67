"""ONNX forms of the operators on sequences, which are padded there."""

from dataclasses import replace

import numpy as np

from fluidc.graph.dtypes import FLOATS, VarType
from fluidc.onnx.graph import Call, Graph, Tensor, converts, require


def sequences_in(call: Call, slot: str = "X") -> Tensor:
    require(call(slot).lengths, "its input is not declared as sequences (lod_level=1)")
    return call(slot)


@converts("sequence_pool")
def sequence_pool(g: Graph, call: Call) -> Tensor:
    x, kind, time = sequences_in(call), call.attrs["pooltype"], g.constant([1])
    require(x.dtype in FLOATS or kind in ("FIRST", "LAST"), "it pools integers")
    lengths = g.unsqueeze(x.lengths, range(1, x.rank - 1))
    if kind == "MAX":
        pooled = g("ReduceMax", g.filled(x, -np.inf), axes=[1], keepdims=0)
    elif kind == "FIRST":
        pooled = g("Gather", x.name, g.constant(0), axis=1)
    elif kind == "LAST":
        last = g("Max", g("Sub", x.lengths, g.constant(1)), g.constant(0))
        pooled = g.squeeze(g.from_each_row(x.name, x.rank, g.unsqueeze(last, [1])), [1])
    else:
        require(kind in ("SUM", "AVERAGE", "SQRT"), f"its pool type is {kind}")
        pooled, count = g("ReduceSum", g.filled(x, 0), time, keepdims=0), g.cast(lengths, x.dtype)
        if kind != "SUM":
            pooled = g("Div", pooled, g("Sqrt", count) if kind == "SQRT" else count)
    is_empty, padding = g("Equal", lengths, g.constant(0)), call.attrs["pad_value"]
    pooled = g.where(is_empty, g.constant(padding, x.dtype), pooled, x.dtype)
    return Tensor(pooled, (-1, *x.shape[1:]), x.dtype)


@converts("sequence_softmax")
def sequence_softmax(g: Graph, call: Call) -> str:
    return g("Softmax", g.filled(sequences_in(call), -np.inf), axis=1)


@converts("sequence_reverse")
def sequence_reverse(g: Graph, call: Call) -> str:
    x = sequences_in(call)
    return g.reversed_within(x.name, x.rank, x.lengths)


@converts("sequence_conv", "X* Filter")
def sequence_conv(g: Graph, call: Call) -> str:
    x, start, width = sequences_in(call), call.attrs["contextstart"], call.attrs["contextlength"]
    require(len(x.shape) == 2 and call.attrs["contextstride"] == 1, "its rows are not vectors")
    before, after = max(-start, 0), max(start + width - 1, 0)
    padded = g("Pad", g.filled(x, 0), g.constant([0, before, 0, 0, after, 0]))
    # A product, since onnxruntime's Conv has no float64.
    firsts = [g.constant([before + start + offset]) for offset in range(width)]
    steps, time = g.sizes(x.name, 1, 2), g.constant([1])
    shifted = (g("Slice", padded, first, g("Add", first, steps), time) for first in firsts)
    return g("MatMul", g("Concat", *shifted, axis=2), call("Filter").name)


@converts("sequence_expand sequence_expand_as", "X Y*")
def sequence_expand(g: Graph, call: Call) -> Tensor:
    x, y = call(), sequences_in(call, "Y")
    shape = g.join(g.sizes(y.name, 0, 2), [1] * (x.rank - 1))
    spread = g("Expand", g.unsqueeze(x.name, [1]), shape)
    is_bare = call.type == "sequence_expand"
    return Tensor(spread, (-1, *x.shape[1:]), x.dtype, y.lengths, has_lost_lod=is_bare)


@converts("sequence_state")
def sequence_state(g: Graph, call: Call) -> Tensor:
    shape = g.join(g.sizes(sequences_in(call).name, 0, 1), call.attrs["shape"])
    (spec,) = call.specs
    return Tensor(g.full(shape, call.attrs["value"], spec.dtype), spec.shape, spec.dtype)


@converts("sequence_mask", "X MaxLenTensor")
def sequence_mask(g: Graph, call: Call) -> str:
    lengths = g.cast(call().name, VarType.INT64)
    if given := call.optional("MaxLenTensor"):
        count = g.cast(given.name, VarType.INT64)
    elif call.attrs["maxlen"] >= 0:
        count = g.constant([call.attrs["maxlen"]])
    else:
        count = g("Reshape", g("ReduceMax", lengths), g.constant([1]))
    return g.cast(g.below(count, lengths), call.attrs["out_dtype"])


@converts("sequence_pad", "X* PadValue")
def sequence_pad(g: Graph, call: Call) -> list[Tensor]:
    x, given = sequences_in(call), call.attrs["padded_length"]
    longest = g("ReduceMax", g.join(x.lengths, [0]), keepdims=0)
    times = g.positions(longest if given < 0 else g.constant(given))
    last = g("Sub", g.size(x.name, 1), g.constant(1))
    steps = g("Gather", x.name, g("Min", times, last), axis=1)
    padded = g.within(steps, x.rank, x.lengths, call("PadValue").name, x.dtype)
    lengths = Tensor(x.lengths, (-1,), VarType.INT64)
    return [Tensor(padded, (-1, given, *x.shape[1:]), x.dtype), lengths]


@converts("sequence_unpad", "X Length")
def sequence_unpad(g: Graph, call: Call) -> Tensor:
    x = call()
    name = g.unsqueeze(x.name, [2] if x.rank == 2 else [])
    lengths = g.clamped_lengths(call("Length"), name)
    return Tensor(name, (-1, *(x.shape[2:] or [1])), x.dtype, lengths)


@converts("lod_reset", "X* Y*")
def lod_reset(g: Graph, call: Call) -> Tensor:
    source = call.optional("Y")
    is_same = source and call().lengths and source.lengths == call().lengths
    require(is_same and not call.attrs["append"], "it regroups rows into other sequences")
    return replace(call(), has_lost_lod=False)
