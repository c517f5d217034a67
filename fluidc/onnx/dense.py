"""ONNX forms of arithmetic, products and lookups."""

import functools
import math

import numpy as np

from fluidc.graph.dtypes import FLOATS, NUMPY_DTYPES, VarType
from fluidc.onnx.formulas import Traced
from fluidc.onnx.graph import NARROW, Call, Graph, Tensor, converts, require
from fluidc.ops.algebra import axes, pointwise
from fluidc.ops.algebra.primitives import PRIMITIVES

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
def power(g: Graph, call: Call) -> Tensor:
    return pointwise.power(Traced(g, call()), call.attrs["factor"]).tensor


@converts("scale")
def scale(g: Graph, call: Call) -> Tensor:
    x, factor, bias = Traced(g, call()), call.attrs["scale"], call.attrs["bias"]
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
def cast(g: Graph, call: Call) -> str:
    return g.cast(call().name, call.attrs["out_dtype"])


@converts(" ".join(f"elementwise_{name}" for name in _ARITHMETIC), "X* Y*")
def binary(g: Graph, call: Call) -> Tensor:
    x, y, axis = call(), call("Y"), call.attrs["axis"]
    kind, rank = call.type.removeprefix("elementwise_"), max(len(x.shape), len(y.shape))
    if kind in _DIVISIONS and y.dtype not in FLOATS:
        # An integer division by zero fails, even in the padding.
        y = y.like(g.filled(y, 1))

    def aligned(tensor: Tensor) -> Traced:
        operand, spare = Traced(g, tensor), rank - len(tensor.shape)
        if axis == -1 or not spare:
            return operand
        return operand.reshape(((1,) * axis + operand.shape + (1,) * rank)[:rank])

    return PRIMITIVES[kind](aligned(x), aligned(y)).tensor


@converts("sum")
def add_all(g: Graph, call: Call) -> Tensor:
    return functools.reduce(pointwise.add, (Traced(g, x) for x in call.inputs["X"])).tensor


@converts("mean", "X")
def mean(g: Graph, call: Call) -> Tensor:
    x = Traced(g, call())
    return (axes.total(x, tuple(range(x.ndim))) / math.prod(x.shape)).reshape((1,)).tensor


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
def matmul(g: Graph, call: Call) -> str:
    x, y = call(), call("Y")
    require(min(len(x.shape), len(y.shape)) > 1, "it multiplies by a vector")
    is_rowwise = len(y.shape) == 2 and not call.attrs["transpose_x"]
    require(is_rowwise or not x.lengths, "it works along the rows of sequences")
    factors = (
        g.swap(factor.name, factor.rank, factor.rank - 2) if call.attrs[key] else factor.name
        for factor, key in ((x, "transpose_x"), (y, "transpose_y"))
    )
    product, alpha = g("MatMul", *factors), call.attrs["alpha"]
    return product if alpha == 1 else g("Mul", product, g.constant(alpha, x.dtype))


@converts("lookup_table lookup_table_v2", "W Ids*")
def lookup(g: Graph, call: Call) -> str:
    # Whatever the padding has become, it must not be looked up.
    table, ids = call("W").name, g.filled(call("Ids"), 0)
    if (padding := call.attrs["padding_idx"]) >= 0:
        rows = call("W").known.copy()
        if padding >= len(rows):
            ids = g.cast(ids, VarType.INT64)
            ids = g("Where", g("Equal", ids, g.constant(padding)), g.constant(len(rows)), ids)
            rows, padding = np.pad(rows, [(0, 1), (0, 0)]), len(rows)
        rows[padding] = 0
        table = g.constant(rows, call("W").dtype)
    return g("Gather", table, g.squeeze(ids, [-1] if call.type == "lookup_table" else []))


@converts("one_hot one_hot_v2")
def one_hot(g: Graph, call: Call) -> str:
    ids = g.unsqueeze(g.cast(call().name, VarType.INT64), [-1] if call.type == "one_hot_v2" else [])
    classes = g.positions(g.constant(call.attrs["depth"]))
    return g.cast(g("Equal", ids, classes), call.attrs["dtype"])


@converts("gather", "X Index*")
def gather(g: Graph, call: Call) -> str:
    index = call("Index")
    if index.lengths:
        rows = g.squeeze(g.filled(index, 0), [-1] if len(index.shape) > 1 else [])
        return g("Gather", call().name, rows)
    return g("Gather", call().name, g("Reshape", index.name, g.constant([-1])))


@converts("gather_nd", "X Index")
def gather_nd(g: Graph, call: Call) -> str:
    require(call("Index").rank > 1 and call("Index").shape[-1] > 0, "its index is not a matrix")
    return g("GatherND", call().name, g.cast(call("Index").name, VarType.INT64))


@converts("batch_norm", "X* Scale Bias Mean Variance")
def batch_norm(g: Graph, call: Call) -> tuple[str, Tensor, Tensor]:
    require(call.attrs["is_test"] or call.attrs["use_global_stats"], "it is in training mode")
    x, variance = call(), call("Variance")
    # In a loop's step the statistics are carried, and so are not known here.
    deviation = g(
        "Sqrt", g("Add", variance.name, g.constant(call.attrs["epsilon"], variance.dtype))
    )
    factor = g("Div", call("Scale").name, deviation)
    shift = g("Sub", call("Bias").name, g("Mul", call("Mean").name, factor))
    spare = range(1, len(x.shape) - 1 if call.attrs["data_layout"] == "NCHW" else 1)
    gain, bias = (g.unsqueeze(g.cast(name, x.dtype), spare) for name in (factor, shift))
    return g("Add", g("Mul", x.name, gain), bias), call("Mean"), variance


def _comparable(g: Graph, x: Tensor) -> str:
    return g.cast(x.name, VarType.INT32) if x.dtype in NARROW else x.name


@converts("arg_max arg_min")
def position_of_extreme(g: Graph, call: Call) -> str:
    x, (spec,) = call(), call.specs
    kind, keeps_axis = call.type.title().replace("_", ""), len(spec.shape) == len(x.shape)
    values = _comparable(g, x)
    if x.dtype in FLOATS:
        # In fluidc a NaN wins, and ONNX leaves that open.
        extreme = g.constant(np.inf if call.type == "arg_max" else -np.inf, x.dtype)
        values = g("Where", g("IsNaN", values), extreme, values)
    found = g(kind, values, axis=x.axis(call.attrs["axis"]), keepdims=int(keeps_axis))
    return g.cast(found, spec.dtype)


@converts("top_k")
def top_k(g: Graph, call: Call) -> tuple[str, str]:
    x, count = call(), g.constant([call.attrs["k"]])
    values, positions = g.several(2, "TopK", _comparable(g, x), count, axis=x.axis(-1))
    return g.cast(values, x.dtype), positions
