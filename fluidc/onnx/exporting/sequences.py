"""ONNX forms of the operators on sequences, which are padded there."""

from dataclasses import replace

import numpy as np

from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType
from fluidc.onnx.exporting.along_axes import extreme, floored_softmax, total
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.sizes import Integer
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require


def sequences_in(call: Call, slot: str = "X") -> Tensor:
    require(call(slot).lengths, "its input is not declared as sequences (lod_level=1)")
    return call(slot)


def _with_a_step(g: Graph, x: Tensor) -> str:
    return g.nonempty(x.name, x.rank, x.dtype, [1])


@converts("sequence_pool")
def sequence_pool(g: Graph, call: Call) -> Tensor:
    x, kind = sequences_in(call), call.attrs["pooltype"]
    require(x.dtype in FLOATS or kind in ("FIRST", "LAST"), "it pools integers")
    lengths = g.unsqueeze(x.lengths, range(1, x.rank))
    if kind == "MAX":
        pooled = extreme(g, "max", g.filled(x, -np.inf), x.dtype, [1])
    elif kind == "FIRST":
        pooled = g.slice(_with_a_step(g, x), 1, 0, 1)
    elif kind == "LAST":
        last = g("Max", g("Sub", x.lengths, g.constant(1)), g.constant(0))
        pooled = g.from_each_row(_with_a_step(g, x), x.rank, g.unsqueeze(last, [1]))
    else:
        require(kind in ("SUM", "AVERAGE", "SQRT"), f"its pool type is {kind}")
        pooled, count = total(g, g.filled(x, 0), x.dtype, [1], [-1]), g.cast(lengths, x.dtype)
        if kind != "SUM":
            pooled = g("Div", pooled, g("Sqrt", count) if kind == "SQRT" else count)
    is_empty, padding = g("Equal", lengths, g.constant(0)), call.attrs["pad_value"]
    pooled = g.where(is_empty, g.constant(padding, x.dtype), pooled, x.dtype)
    return Tensor(g.squeeze(pooled, [1]), (-1, *x.shape[1:]), x.dtype)


@converts("sequence_softmax")
def sequence_softmax(g: Graph, call: Call) -> str:
    x = sequences_in(call)
    floor = g.constant(1024 * np.finfo(NUMPY_DTYPES[x.dtype]).tiny, x.dtype)
    return floored_softmax(g, g("Softmax", g.filled(x, -np.inf), axis=1), floor, 1)


@converts("sequence_reverse")
def sequence_reverse(g: Graph, call: Call) -> str:
    x = sequences_in(call)
    return g.reversed_within(x.name, x.rank, x.lengths)


@converts("sequence_conv", "X* Filter")
def sequence_conv(g: Graph, call: Call) -> str:
    x, start, width = sequences_in(call), call.attrs["contextstart"], call.attrs["contextlength"]
    require(len(x.shape) == 2 and call.attrs["contextstride"] == 1, "its rows are not vectors")
    before, after = max(-start, 0), max(start + width - 1, 0)
    padded = g.pad(g.filled(x, 0), x.dtype, [(0, 0), (before, after), (0, 0)])
    # A product, since onnxruntime's Conv has no float64.
    firsts = [g.constant([before + start + offset]) for offset in range(width)]
    steps = g.sizes(x.name, 1, 2)
    shifted = (g.slice(padded, 1, first, g("Add", first, steps)) for first in firsts)
    return g("MatMul", g("Concat", *shifted, axis=2), call("Filter").name)


@converts("sequence_expand sequence_expand_as", "X Y*")
def sequence_expand(g: Graph, call: Call) -> Tensor:
    x, y = call(), sequences_in(call, "Y")
    shape = g.join(g.sizes(y.name, 0, 2), [1] * (x.rank - 1))
    is_other = g.differs(g.sizes(x.name, 0, 1), g.sizes(y.name, 0, 1))
    shape = g.checked(shape, is_other, "there is not one row to expand for each sequence")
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
    lengths = call() if call().dtype in FLOATS else g.converted(call(), VarType.INT64)
    flat = g.reshape(g.cast(lengths.name, VarType.INT64), -1)
    longest, count = g("ReduceMax", g.join(flat, 0)), g.vector(call.attrs["maxlen"])
    if given := call.optional("MaxLenTensor"):
        count = g.cast(given.name, VarType.INT64)
        count = g("Where", g("Less", count, g.constant(0)), longest, count)
    elif call.attrs["maxlen"] < 0:
        count = longest
    times = g.cast(g.positions(g.squeeze(count, [0])), lengths.dtype)
    return g.cast(g("Less", times, g.unsqueeze(lengths.name, [-1])), call.attrs["out_dtype"])


@converts("sequence_pad", "X* PadValue")
def sequence_pad(g: Graph, call: Call) -> list[Tensor]:
    x, given = sequences_in(call), call.attrs["padded_length"]
    longest = g("ReduceMax", g.join(x.lengths, [0]))
    count = longest
    if given >= 0:
        is_short = g("Less", g.constant(given), longest)
        count = g.checked(g.vector(given), is_short, "a sequence is longer than maxlen")
    margins: list[tuple[Integer, Integer]] = [(0, 0)] * x.rank
    margins[1] = 0, g("Max", g("Sub", count, g.sizes(x.name, 1, 2)), g.constant(0))
    steps = g.slice(g.pad(x.name, x.dtype, margins), 1, 0, count)
    padded = g.within(steps, x.rank, x.lengths, call("PadValue").name, x.dtype)
    lengths = Tensor(x.lengths, (-1,), VarType.INT64)
    return [Tensor(padded, (-1, given, *x.shape[1:]), x.dtype), lengths]


@converts("sequence_unpad", "X Length")
def sequence_unpad(g: Graph, call: Call) -> Tensor:
    x = call()
    name = g.unsqueeze(x.name, [2] if x.rank == 2 else [])
    lengths = g.checked_lengths(call("Length").name, name)
    return Tensor(name, (-1, *(x.shape[2:] or [1])), x.dtype, lengths)


@converts("lod_reset", "X* Y*")
def lod_reset(g: Graph, call: Call) -> Tensor:
    source = call.optional("Y")
    is_same = source and call().lengths and source.lengths == call().lengths
    require(is_same and not call.attrs["append"], "it regroups rows into other sequences")
    return replace(call(), has_lost_lod=False)
