"""ONNX forms of arithmetic, products and lookups."""

import math

import numpy as np

from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ops.algebra import axes, pointwise
from fluidc.graph_compiler.ops.algebra.primitives import PRIMITIVES
from fluidc.graph_compiler.ops.algebra.products import matrix_product
from fluidc.onnx.exporting.formulas import Traced, convert_formula
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require

_DIVISIONS = ("div", "mod", "floordiv")
_ARITHMETIC = ("add", "sub", "mul", "max", "min", "pow", *_DIVISIONS)


@converts("assign rnn_memory_helper private_copy without_lod")
def same(g: Graph, call: Call) -> Tensor:
    return call()


@converts("clip")
def clip(g: Graph, call: Call) -> Tensor:
    bounds = np.array([call.attrs["min"], call.attrs["max"]])
    if call().dtype not in FLOATS:
        limits = np.iinfo(NUMPY_DTYPES[call().dtype])
        bounds = np.array([int(min(max(b, limits.min), limits.max)) for b in bounds.tolist()])
    return pointwise.clip(Traced(g, call()), *bounds).tensor


@converts("pow")
def power(g: Graph, call: Call) -> list[Tensor]:
    factor = call.attrs["factor"]
    is_natural = factor >= 0 and factor % 1 == 0
    require(is_natural or call().dtype in FLOATS, f"it raises integers to the power {factor}")
    return convert_formula(g, call)


@converts("scale")
def scale(g: Graph, call: Call) -> Tensor:
    x, factor, bias = Traced(g, call()), call.attrs["scale"], call.attrs["bias"]
    if x.dtype.kind == "i":
        factor, bias = np.array([factor, bias], np.int64).astype(x.dtype).tolist()
    if call.attrs["bias_after_scale"]:
        return pointwise.scale(x, factor, bias).tensor
    return ((x + bias) * factor).tensor


@converts("increment", "X")
def increment(g: Graph, call: Call) -> Tensor:
    return (Traced(g, call()) + call.attrs["step"]).tensor


@converts("dropout")
def dropout(g: Graph, call: Call) -> Tensor:
    require(call.attrs["is_test"], "it is in training mode")
    is_upscaled = call.attrs["dropout_implementation"] == "upscale_in_train"
    return (Traced(g, call()) * (1 if is_upscaled else 1 - call.attrs["dropout_prob"])).tensor


@converts("cast")
def cast(g: Graph, call: Call) -> Tensor:
    return g.converted(call(), call.specs[0].dtype)


@converts(" ".join(f"elementwise_{name}" for name in _ARITHMETIC), "X* Y*")
def binary(g: Graph, call: Call) -> Tensor:
    x, y, axis = call(), call("Y"), call.attrs["axis"]
    kind, rank = call.type.removeprefix("elementwise_"), max(len(x.shape), len(y.shape))
    if kind in (*_DIVISIONS, "pow") and y.dtype not in FLOATS:
        # A divisor of 0 or a negative exponent would fail the run, even in the padding.
        y = y.like(g.filled(y, 1))
    left, right = Traced(g, x), Traced(g, y)

    def from_axis(operand: Traced) -> Traced:
        return operand.reshape(((1,) * axis + operand.shape + (1,) * rank)[:rank])

    if axis != -1 and len(x.shape) < len(y.shape):
        left = from_axis(left)
    elif axis != -1 and x.shape != y.shape:
        right = from_axis(right)
    return PRIMITIVES[kind](left, right).tensor


def _to_average(g: Graph, x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else g.converted(x, VarType.INT64)


@converts("mean", "X")
def mean(g: Graph, call: Call) -> Tensor:
    x = Traced(g, _to_average(g, call()))
    return (axes.total(x, tuple(range(x.ndim))) / math.prod(x.shape)).reshape((1,)).tensor


@converts("reduce_mean")
def reduce_mean(g: Graph, call: Call) -> list[Tensor]:
    return convert_formula(g, call._replace(inputs={"X": [_to_average(g, call())]}))


def _flattened(g: Graph, x: Tensor, axis: int) -> str:
    """With all axes from `axis` on as one."""
    if axis == len(x.shape) - 1:
        return x.name
    traced = Traced(g, x)
    return traced.reshape((*traced.shape[:axis], math.prod(traced.shape[axis:]))).tensor.name


@converts("mul", "X* Y")
def mul(g: Graph, call: Call) -> str:
    require(len(call("Y").shape) == 2, "its weight is not a matrix")
    return g("MatMul", _flattened(g, call(), call.attrs["x_num_col_dims"]), call("Y").name)


@converts("matmul", "X* Y")
def matmul(g: Graph, call: Call) -> Tensor:
    x, y = Traced(g, call()), Traced(g, call("Y"))
    require(min(x.ndim, y.ndim) > 1, "it multiplies by a vector")
    scalars = (call.attrs[key] for key in ("transpose_x", "transpose_y", "alpha"))
    return matrix_product(x, y, *scalars).tensor


@converts("lookup_table lookup_table_v2", "W Ids*")
def lookup(g: Graph, call: Call) -> str:
    table, padding = call("W"), call.attrs["padding_idx"]
    # Whatever the padding of sequences has become, it must not be looked up.
    ids = g.cast(g.filled(call("Ids"), 0), VarType.INT64)
    is_padding = g("Equal", ids, g.constant(padding))
    if padding >= 0:
        # That id needs no row.
        ids = g("Where", is_padding, g.constant(0), ids)
    rows = g.gather(table.name, ids, what="an embedding's id")
    if padding >= 0:
        rows = g.where(g.unsqueeze(is_padding, [-1]), g.constant(0, table.dtype), rows, table.dtype)
    return g.squeeze(rows, [-2] if call.type == "lookup_table" else [])


@converts("one_hot one_hot_v2")
def one_hot(g: Graph, call: Call) -> str:
    ids, depth = g.cast(g.filled(call(), 0), VarType.INT64), call.attrs["depth"]
    if not call.attrs["allow_out_of_range"]:
        ids = g.in_range(ids, depth, "one_hot's id")
    column = g.unsqueeze(ids, [-1] if call.type == "one_hot_v2" else [])
    return g.cast(g("Equal", column, g.positions(g.constant(depth))), call.attrs["dtype"])


@converts("gather_nd", "X Index")
def gather_nd(g: Graph, call: Call) -> str:
    x, index = call(), call("Index")
    depth = index.shape[-1]
    require(depth > 0, "the number of its coordinates is unknown, or 0")
    places = g.in_range(index.name, g.sizes(x.name, 0, depth), "gather_nd's index")
    # Fluid has no tensors of rank 0.
    is_scalar = index.rank == 1 and depth == x.rank
    return g("GatherND", x.name, g.unsqueeze(places, [0] if is_scalar else []))


@converts("batch_norm", "X* Scale Bias Mean Variance")
def batch_norm(g: Graph, call: Call) -> tuple[str, Tensor, Tensor]:
    require(call.attrs["is_test"] or call.attrs["use_global_stats"], "it is in training mode")
    x, variance = call(), call("Variance")
    # In a loop's step the statistics are carried, and so are not known here.
    deviation = g(
        "Sqrt", g("Add", variance.name, g.constant(call.attrs["epsilon"], variance.dtype))
    )
    factor = g("Div", call("Scale").name, deviation)
    spare = range(1, len(x.shape) - 1 if call.attrs["data_layout"] == "NCHW" else 1)
    mean, gain, bias = (
        g.unsqueeze(n, spare) for n in (call("Mean").name, factor, call("Bias").name)
    )
    return g("Add", g("Mul", g("Sub", x.name, mean), gain), bias), call("Mean"), variance
