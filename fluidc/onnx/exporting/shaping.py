"""ONNX forms of the operators that move elements without computing any."""

import functools
import math
from collections.abc import Sequence

from fluidc.graph_compiler.dtypes import VarType
from fluidc.onnx.exporting.formulas import Traced
from fluidc.onnx.exporting.graph import END, Graph, Integer
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require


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
    x, count, axis = call(), call.attrs["num"], call.attrs["axis"]
    parts = g.several(count, "Split", x.name, g.constant([1] * count), axis=x.axis(axis))
    return [_without_axes(g, part, x, [axis]) for part in parts]


@converts("split")
def split(g: Graph, call: Call) -> list[str]:
    x, axis = call(), call().axis(call.attrs["axis"])
    if count := call.attrs["num"]:
        return g.several(count, "Split", x.name, axis=axis)
    sections = call.attrs["sections"]
    given = sum(size for size in sections if size >= 0)
    rest = g("Sub", g.sizes(x.name, axis, axis + 1), g.constant(given))
    sizes = g.join(*(size if size >= 0 else rest for size in sections))
    return g.several(len(sections), "Split", x.name, sizes, axis=axis)


def _sizes_for(g: Graph, x: Tensor, target: str, rank: int) -> str:
    """`target`, which has `rank` entries, with the sizes of `x` that its 0s and its -1 mean."""
    one, width = g.constant(1), max(rank, x.rank)
    own = g.join(g("Shape", x.name), [1] * (width - x.rank))
    target = g.join(target, [1] * (width - rank))
    is_copied = g("Equal", target, g.constant(0))
    total, given = (g("ReduceProd", g("Where", is_copied, one, sizes)) for sizes in (own, target))
    rest = g("Div", total, g("Abs", given))
    sizes = g("Where", g("Equal", target, g.constant(-1)), rest, g("Where", is_copied, own, target))
    return g.slice(sizes, 0, 0, rank)


@converts("reshape2 reshape", "X* Shape ShapeTensor")
def reshape(g: Graph, call: Call) -> Tensor | str:
    x = Traced(g, call())
    if len(call.inputs) == 1:
        return x.reshape([size or x.shape[a] for a, size in enumerate(call.attrs["shape"])]).tensor
    require(not call().lengths, "it changes the rows of sequences")
    target, rank = integers_of(g, call, "shape", "ShapeTensor", "Shape"), len(call.specs[0].shape)
    require(rank, "the length of its shape is unknown")
    return g.reshape(call().name, _sizes_for(g, call(), target, rank))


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
    return functools.reduce(g.flip, sorted(axes), call().name)


@converts("roll")
def roll(g: Graph, call: Call) -> str:
    name = call().name
    for shift, axis in zip(call.attrs["shifts"], map(call().axis, call.attrs["dims"]), strict=True):
        size = g.size(name, axis)
        period = g("Max", size, g.constant(1))
        sources = g("Mod", g("Sub", g.positions(size), g.constant(shift)), period)
        name = g.gather(name, sources, axis)
    return name


@converts("tril_triu")
def triangle(g: Graph, call: Call) -> str:
    x = call()
    rows, columns = (g.positions(g.size(x.name, x.axis(axis))) for axis in (-2, -1))
    diagonals = g("Sub", columns, g.unsqueeze(rows, [1]))
    kind = "LessOrEqual" if call.attrs["lower"] else "GreaterOrEqual"
    is_kept = g(kind, diagonals, g.constant(call.attrs["diagonal"]))
    return g.where(is_kept, x.name, g.constant(0, x.dtype), x.dtype)


def _bounds(g: Graph, call: Call, attribute: str) -> Sequence[Integer]:
    """A slice's starts, ends or strides: one for each of its axes."""
    whole, count = attribute.title() + "Tensor", len(call.attrs["axes"])
    if whole not in call.inputs and whole + "List" not in call.inputs:
        return call.attrs.get(attribute) or [1] * count
    joined = integers_of(g, call, attribute, whole, whole + "List")
    return [g.slice(joined, 0, position, position + 1) for position in range(count)]


def _element(g: Graph, name: str, axis: int, size: int, index: Integer) -> str:
    """`index` counts from the end if it is negative. The axis stays, with a size of 1."""
    if isinstance(index, int) and -size <= index < size:
        return g.slice(name, axis, index % size, index % size + 1)
    index = g.vector(index)
    from_end = g("Add", index, g.sizes(name, axis, axis + 1))
    place = g("Where", g("Less", index, g.constant(0)), from_end, index)
    return g.gather(name, place, axis, what="a slice's index")


def _stop(g: Graph, end: Integer, step: Integer) -> Integer:
    """Going backwards, Fluid takes an end of -1 for the place before the first element."""
    if isinstance(step, int) and (step > 0 or isinstance(end, int)):
        return -END if step < 0 and end == -1 else end
    end, is_backward = g.vector(end), g("Less", g.vector(step), g.constant(0))
    is_open = g("And", is_backward, g("Equal", end, g.constant(-1)))
    return g("Where", is_open, g.vector(-END), end)


@converts(
    "slice strided_slice",
    "Input* StartsTensor EndsTensor StridesTensor "
    "StartsTensorList EndsTensorList StridesTensorList",
)
def window(g: Graph, call: Call) -> Tensor | str:
    x, dropped = call("Input"), call.attrs["decrease_axis"]
    name, bounds = x.name, [_bounds(g, call, key) for key in ("starts", "ends", "strides")]
    for axis, start, end, step in zip(call.attrs["axes"], *bounds, strict=True):
        if axis in dropped:
            name = _element(g, name, x.axis(axis), x.shape[axis], start)
        else:
            name = g.slice(name, x.axis(axis), start, _stop(g, end, step), step)
    return _without_axes(g, name, x, dropped)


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
    wanted = g("Shape", call("target_tensor").name)
    tiled = g("Tile", call().name, g("Div", wanted, own))
    is_short = g.differs(g("Shape", tiled), wanted)
    return g.checked(tiled, is_short, "copies do not fill the target", call().dtype)


def _padded(g: Graph, x: Tensor, paddings: Sequence[int], value: float, mode: str) -> str:
    """`paddings` has a size before and a size after each of Fluid's axes."""
    require(not (x.lengths and any(paddings[:2])), "it changes the rows of sequences")
    margins = [(0, 0)] * x.lod_level + list(zip(paddings[::2], paddings[1::2], strict=True))
    return g.pad(x.name, x.dtype, margins, value, mode)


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
