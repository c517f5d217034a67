"""ONNX forms of the operators that move elements without computing any."""

import functools
import math
from collections.abc import Sequence

from fluidc.graph.dtypes import VarType
from fluidc.onnx.formulas import Traced
from fluidc.onnx.graph import END, NARROW, Call, Graph, Tensor, converts, require


def integers_of(g: Graph, call: Call, attribute: str, whole: str, each: str) -> str:
    """A list that Fluid gives as one tensor, or else a tensor per entry, or else an attribute."""
    given = call.inputs.get(whole) or call.inputs.get(each)
    if not given:
        return g.constant(list(call.attrs[attribute]))
    return g.join(*(g.cast(x.name, VarType.INT64) for x in given))


@converts("concat")
def concat(g: Graph, call: Call) -> str:
    parts = call.inputs["X"]
    require(len({x.lod_level for x in parts}) == 1, "it mixes rows and sequences")
    return g("Concat", *(x.name for x in parts), axis=call().axis(call.attrs["axis"]))


@converts("stack", "X")
def stack(g: Graph, call: Call) -> str:
    axis = call.attrs["axis"]
    return g("Concat", *(g.unsqueeze(x.name, [axis]) for x in call.inputs["X"]), axis=axis)


@converts("unstack")
def unstack(g: Graph, call: Call) -> list[str]:
    x = call()
    places = [g.constant(n if x.rank > 1 else [n]) for n in range(call.attrs["num"])]
    return [g("Gather", x.name, place, axis=x.axis(call.attrs["axis"])) for place in places]


@converts("split")
def split(g: Graph, call: Call) -> list[str]:
    x, axis = call(), call.attrs["axis"]
    sizes = [spec.shape[axis] for spec in call.specs]
    require(call.attrs["num"] or min(sizes) >= 0, "the size of a section is unknown")
    given = [] if call.attrs["num"] else [g.constant(sizes)]
    return g.several(len(sizes), "Split", x.name, *given, axis=x.axis(axis))


@converts("reshape2 reshape", "X* Shape ShapeTensor")
def reshape(g: Graph, call: Call) -> Tensor | str:
    x = Traced(g, call())
    if len(call.inputs) > 1:
        require(not call().lengths, "it changes the rows of sequences")
        return g("Reshape", call().name, integers_of(g, call, "shape", "ShapeTensor", "Shape"))
    shape = [size or x.shape[axis] for axis, size in enumerate(call.attrs["shape"])]
    if call.attrs["shape"][0] == 0 and -1 in call.attrs["shape"] and -1 not in call().shape[1:]:
        # An empty batch would leave the size of -1 open.
        shape[shape.index(-1, 1)] = math.prod(x.shape[1:]) // -math.prod(shape[1:])
    return x.reshape(shape).tensor


@converts("flatten2 flatten")
def flatten(g: Graph, call: Call) -> Tensor:
    x, axis = Traced(g, call()), call.attrs["axis"]
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))).tensor


@converts("transpose2 transpose")
def transpose(g: Graph, call: Call) -> Tensor:
    x = Traced(g, call())
    return x.transpose([axis % x.ndim for axis in call.attrs["axis"]]).tensor


@converts("squeeze2 squeeze")
def squeeze(g: Graph, call: Call) -> str:
    x, axes = call(), call.attrs["axes"]
    if not axes:
        # Fluid drops the batch too, whenever it has one row.
        require(-1 not in x.shape, "without axes its rank depends on the input; name the axes")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return _without_axes(g, x.name, x, axes)


def _without_axes(g: Graph, name: str, like: Tensor, axes: Sequence[int]) -> str:
    dropped = sorted(set(map(like.axis, axes)))
    # Fluid has no tensors of rank 0.
    return g.squeeze(name, dropped[1:] if len(dropped) == like.rank else dropped)


@converts("unsqueeze2 unsqueeze")
def unsqueeze(g: Graph, call: Call) -> str:
    x = call()
    for given in call.attrs["axes"]:
        axis = given % (len(x.shape) + 1)
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        wider = Tensor(x.name, shape, x.dtype, x.lengths)
        x = wider.like(g.unsqueeze(x.name, [wider.axis(axis)]))
    return x.name


@converts("reverse flip")
def reverse(g: Graph, call: Call) -> str:
    axes = set(map(call().axis, call.attrs["axis" if call.type == "reverse" else "dims"]))
    return functools.reduce(lambda x, a: g.slice(x, a, -1, -END, -1), sorted(axes), call().name)


@converts("roll")
def roll(g: Graph, call: Call) -> str:
    name = call().name
    for shift, axis in zip(call.attrs["shifts"], map(call().axis, call.attrs["dims"]), strict=True):
        size = g.size(name, axis)
        sources = g("Mod", g("Sub", g.positions(size), g.constant(shift)), size)
        name = g("Gather", name, sources, axis=axis)
    return name


@converts("tril_triu")
def triangle(g: Graph, call: Call) -> str:
    x = call()
    rows, columns = (g.positions(g.size(x.name, x.axis(axis))) for axis in (-2, -1))
    diagonals = g("Sub", columns, g.unsqueeze(rows, [1]))
    kind = "LessOrEqual" if call.attrs["lower"] else "GreaterOrEqual"
    is_kept = g(kind, diagonals, g.constant(call.attrs["diagonal"]))
    return g.where(is_kept, x.name, g.constant(0, x.dtype), x.dtype)


def is_last_step(type: str, attrs: dict[str, object]) -> bool:
    """Whether the operator is `x[-1]`."""
    wanted = {"axes": [0], "starts": [-1], "decrease_axis": [0]}
    return type == "slice" and all(attrs[key] in (v, tuple(v)) for key, v in wanted.items())


@converts("slice strided_slice", "Input*")
def window(g: Graph, call: Call) -> Tensor | str:
    x, attrs = call("Input"), call.attrs
    if x.last_step and is_last_step(call.type, attrs):
        return x.last_step
    name, strides = x.name, attrs.get("strides") or [1] * len(attrs["axes"])
    bounds = zip(attrs["axes"], attrs["starts"], attrs["ends"], strides, strict=True)
    for axis, start, end, step in bounds:
        if axis in attrs["decrease_axis"]:
            end, step = start + 1 or END, 1
        elif step < 0 and end == -1:
            end = -END
        name = g.slice(name, x.axis(axis), start, end, step)
    return _without_axes(g, name, x, attrs["decrease_axis"])


@converts("expand", "X* ExpandTimes expand_times_tensor")
def expand(g: Graph, call: Call) -> str:
    x, times = call(), integers_of(g, call, "expand_times", "ExpandTimes", "expand_times_tensor")
    if x.lengths:
        keeps_rows = len(call.inputs) == 1 and call.attrs["expand_times"][0] == 1
        require(keeps_rows, "it changes the rows of sequences")
        times = g.join([1], times)
    return g("Tile", x.name, times)


@converts("expand_as", "X target_tensor")
def expand_as(g: Graph, call: Call) -> str:
    own = g("Max", g("Shape", call().name), g.constant(1))
    return g("Tile", call().name, g("Div", g("Shape", call("target_tensor").name), own))


def _padded(g: Graph, x: Tensor, paddings: Sequence[int], value: float, mode: str) -> str:
    """`paddings` has a size before and a size after each of Fluid's axes."""
    require(not (x.lengths and any(paddings[:2])), "it changes the rows of sequences")
    sizes = [0, 0] * x.lod_level + list(paddings)
    dtype = VarType.INT32 if x.dtype in NARROW else x.dtype
    margins = g.constant(sizes[::2] + sizes[1::2])
    padded = g("Pad", g.cast(x.name, dtype), margins, g.constant(value, dtype), mode=mode)
    return g.cast(padded, x.dtype)


@converts("pad")
def pad(g: Graph, call: Call) -> str:
    return _padded(g, call(), call.attrs["paddings"], call.attrs["pad_value"], "constant")


@converts("pad2d")
def pad2d(g: Graph, call: Call) -> str:
    attrs = call.attrs
    sizes = list(attrs["paddings"])
    sizes = [0, 0, 0, 0, *sizes] if attrs["data_format"] == "NCHW" else [0, 0, *sizes, 0, 0]
    return _padded(g, call(), sizes, attrs["pad_value"], attrs["mode"])


@converts("shape", "Input")
def shape_of(g: Graph, call: Call) -> str:
    return g.cast(g("Shape", call("Input").name), VarType.INT32)


@converts("is_empty", "X")
def is_empty(g: Graph, call: Call) -> str:
    return g("Equal", g("ReduceMin", g("Shape", call().name)), g.constant(0))
