"""ONNX forms of tensor arrays, which are their items stacked, and of a branch's result."""

from fluidc.graph_compiler.dtypes import VarType
from fluidc.onnx.exporting.graph import END, Graph
from fluidc.onnx.exporting.repetition import chosen, either
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require

_ARRAY = VarType.LOD_TENSOR_ARRAY


@converts("empty_array", "")
def empty_array(g: Graph, call: Call) -> Tensor:
    return Tensor("", (), VarType.FP32, type=_ARRAY)


@converts("write_to_array", "X I Array")
def write_to_array(g: Graph, call: Call) -> Tensor:
    x, array, one = call(), call("Array"), g.constant(1)
    position = g.in_range(call("I").name, END, "an array's index")
    item = g.unsqueeze(x.name, [0])
    items = array.name if array.has_name else item
    # It grows by copies of its last item, which Fluid would not let anything read.
    length = g.sizes(items, 0, 1)
    wanted = g.positions(g.squeeze(g("Max", length, g("Add", position, one)), [0]))
    sources = g(
        "Where", g("Equal", wanted, position), length, g("Min", wanted, g("Sub", length, one))
    )
    written = g.gather(g("Concat", items, item, axis=0), sources)
    result = Tensor(written, x.shape, x.dtype, type=_ARRAY)
    return either(result, array) if array.has_name else result


@converts("read_from_array", "X I")
def read_from_array(g: Graph, call: Call) -> str:
    return g.squeeze(g.gather(call().name, call("I").name, what="an array's index"), [0])


@converts("lod_array_length", "X")
def array_length(g: Graph, call: Call) -> str:
    return g.sizes(call().name, 0, 1) if call().has_name else g.constant([0])


@converts("tensor_array_to_tensor", "X")
def joined(g: Graph, call: Call) -> tuple[str, str]:
    x, stacks = call(), call.attrs["use_stack"]
    axis = call.attrs["axis"] % (len(x.shape) + stacks)
    name = g("Transpose", x.name, perm=[*range(1, axis + 1), 0, *range(axis + 1, x.rank)])
    count, own_axis = g.sizes(x.name, 0, 1), call.attrs["axis"]
    name = g.checked(name, g("Equal", count, g.constant(0)), "an array is empty", x.dtype)
    size = g.constant([1])
    if -len(x.shape) <= own_axis < len(x.shape):
        place = own_axis % len(x.shape) + 1
        size = g.sizes(x.name, place, place + 1)
    if not stacks:
        before, after = g.sizes(name, 0, axis), g.sizes(name, axis + 2, x.rank)
        name = g.reshape(name, before, g("Mul", count, size), after)
    return name, g.cast(g("Expand", size, count), VarType.INT32)


@converts("select_input", "X Mask")
def select_input(g: Graph, call: Call) -> Tensor:
    require(len(call.inputs["X"]) == 2, "it chooses among more than two branches")
    return chosen(g, g.cast(call("Mask").name, VarType.BOOL), *call.inputs["X"])
