"""Tensors that are filled or counted, to sizes that only a run can tell."""

from typing import Any

from fluidc.graph_compiler.dtypes import FLOATS, VarType
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.shaping import integers_of
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require


def _filling(call: Call) -> Any:
    """The operator's own reading of its value, which a file may hold as text."""
    attrs = {key: call.attrs[key] for key in ("dtype", "value", "str_value")}
    return OPERATORS["fill_constant"](None, [], None, **attrs)[0]


@converts("fill_constant", "ShapeTensor ShapeTensorList")
def fill_constant(g: Graph, call: Call) -> str:
    shape = integers_of(g, call, "shape", "ShapeTensor", "ShapeTensorList")
    return g.full(shape, _filling(call), call.attrs["dtype"])


@converts("fill_constant_batch_size_like", "Input*")
def batch_constant(g: Graph, call: Call) -> Tensor:
    like, shape, (spec,) = call("Input"), list(call.attrs["shape"]), call.specs
    source = call.attrs["input_dim_idx"] % len(like.shape)
    target = call.attrs["output_dim_idx"] % len(shape)
    require(not like.has_lost_lod, "it counts the rows of sequences")
    # The batch size of sequences is their number.
    axis = like.axis(source) if source else 0
    sizes = g.join(shape[:target], g.sizes(like.name, axis, axis + 1), shape[target + 1 :])
    return Tensor(g.full(sizes, _filling(call), spec.dtype), spec.shape, spec.dtype)


@converts("fill_zeros_like fill_any_like")
def fill_like(g: Graph, call: Call) -> str:
    return g.full(g("Shape", call().name), call.attrs.get("value", 0), call.specs[0].dtype)


@converts("range", "Start End Step")
def arange(g: Graph, call: Call) -> str:
    bounds, dtype = [call(slot).name for slot in ("Start", "End", "Step")], call("Start").dtype
    if dtype not in FLOATS:
        return g.cast(g.arange(*(g.cast(name, VarType.INT64) for name in bounds)), dtype)
    # In the tensors' own precision, 0.3 / 0.1 is 3 steps and not a little more.
    start, end, step = bounds
    count = g("Ceil", g("Div", g("Sub", end, start), step))
    is_endless = g("Or", g("IsNaN", count), g("IsInf", count))
    count = g.checked(g.cast(count, VarType.INT64), is_endless, "a range has no end")
    steps = g.arange(g.vector(0), count, g.vector(1))
    start, step, steps = (g.cast(name, VarType.FP64) for name in (start, step, steps))
    return g.cast(g("Add", start, g("Mul", steps, step)), dtype)
