"""ONNX forms of the operators that move elements without computing any."""

from collections.abc import Sequence

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.tensor.shaping import reshaped
from fluidc.onnx.exporting.formulas import Traced
from fluidc.onnx.exporting.graph import END, Graph
from fluidc.onnx.exporting.sizes import Integer
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require


def integers_of(g: Graph, call: Call, attribute: str, whole: str, each: str) -> str:
    """A list that Fluid gives as one tensor, or else a tensor per entry, or else an attribute."""
    given = call.inputs.get(whole) or call.inputs.get(each)
    if not given:
        return g.constant(list(call.attrs[attribute]))
    return g.join(*(g.cast(x.name, VarType.INT64) for x in given))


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
    if len(call.inputs) == 1:
        x = Traced(g, call())
        shape = reshaped(x.shape, call.attrs["shape"])
        # Reshape makes that check.
        g.dimensions.required = []
        return x.reshape(shape).tensor
    require(not call().lengths, "it changes the rows of sequences")
    target, rank = integers_of(g, call, "shape", "ShapeTensor", "Shape"), len(call.specs[0].shape)
    require(rank, "the length of its shape is unknown")
    return g.reshape(call().name, _sizes_for(g, call(), target, rank))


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
    return _padded(g, call(), call.attrs["paddings"], call.attrs["pad_value"], call.attrs["mode"])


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
