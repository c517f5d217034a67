"""ONNX forms of the operators on sequences, which are padded there."""

from dataclasses import replace

import numpy as np

from fluidc.graph.dtypes import VarType
from fluidc.onnx.graph import Call, Graph, Tensor, converts, require


def sequences_in(call: Call, slot: str = "X") -> Tensor:
    require(call(slot).lengths, "its input is not declared as sequences (lod_level=1)")
    return call(slot)


@converts("sequence_pool")
def sequence_pool(g: Graph, call: Call) -> str:
    x, kind, time = sequences_in(call), call.attrs["pooltype"], g.constant([1])
    lengths = g.unsqueeze(x.lengths, range(1, x.rank - 1))
    if kind == "MAX":
        pooled = g("ReduceMax", g.filled(x, -np.inf), axes=[1], keepdims=0)
    elif kind == "FIRST":
        pooled = g("Gather", x.name, g.constant(0), axis=1)
    elif kind == "LAST":
        last = g("Max", g("Sub", x.lengths, g.constant(1)), g.constant(0))
        pooled = g("GatherND", x.name, g.unsqueeze(last, [1]), batch_dims=1)
    else:
        require(kind in ("SUM", "AVERAGE", "SQRT"), f"its pool type is {kind}")
        pooled, count = g("ReduceSum", g.filled(x, 0), time, keepdims=0), g.cast(lengths, x.dtype)
        if kind != "SUM":
            pooled = g("Div", pooled, g("Sqrt", count) if kind == "SQRT" else count)
    is_empty = g("Equal", lengths, g.constant(0))
    return g("Where", is_empty, g.constant(call.attrs["pad_value"], x.dtype), pooled)


@converts("sequence_softmax")
def sequence_softmax(g: Graph, call: Call) -> str:
    return g("Softmax", g.filled(sequences_in(call), -np.inf), axis=1)


@converts("sequence_reverse")
def sequence_reverse(g: Graph, call: Call) -> str:
    x = sequences_in(call)
    return g("ReverseSequence", x.name, x.lengths, batch_axis=0, time_axis=1)


@converts("sequence_conv", "X* Filter")
def sequence_conv(g: Graph, call: Call) -> str:
    x, start, width = sequences_in(call), call.attrs["contextstart"], call.attrs["contextlength"]
    require(len(x.shape) == 2 and call.attrs["contextstride"] == 1, "its rows are not vectors")
    weight = call("Filter").known.reshape(width, x.shape[1], -1).transpose(2, 1, 0)
    before, after = max(-start, 0), max(start + width - 1, 0)
    channels_first = g.swap(g.filled(x, 0), 3, 1)
    out = g("Conv", channels_first, g.constant(weight, x.dtype), pads=[before, after])
    first = g.constant([start + before])
    out = g("Slice", out, first, g("Add", first, g.sizes(x.name, 1, 2)), g.constant([2]))
    return g.swap(out, 3, 1)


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
    return replace(call())
