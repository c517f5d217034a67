"""ONNX forms of arithmetic, dense layers, lookups and changes of shape."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from fluidc.graph.dtypes import NUMPY_DTYPES, VarType, as_var_type
from fluidc.onnx.graph import END, Call, Graph, Tensor, converts, require
from fluidc.ops import OPERATORS

_UNARY = {
    name.lower(): name
    for name in ("Abs", "Exp", "Log", "Relu", "Sigmoid", "Softplus", "Softsign", "Sqrt", "Tanh")
}
_BINARY = {
    f"elementwise_{name.lower()}": name
    for name in ("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub")
}


@converts(" ".join(_UNARY))
def unary(g: Graph, call: Call) -> str:
    return g(_UNARY[call.type], call().name)


@converts("leaky_relu elu")
def leaky(g: Graph, call: Call) -> str:
    kind = "Elu" if call.type == "elu" else "LeakyRelu"
    return g(kind, call().name, alpha=float(call.attrs["alpha"]))


@converts("square")
def square(g: Graph, call: Call) -> str:
    return g("Mul", call().name, call().name)


@converts("clip")
def clip(g: Graph, call: Call) -> str:
    return g(
        "Clip", call().name, *(g.constant(call.attrs[k], call().dtype) for k in ("min", "max"))
    )


@converts("assign rnn_memory_helper private_copy")
def same(g: Graph, call: Call) -> Tensor:
    return call()


def _affine(g: Graph, x: Tensor, factor: float, bias: float) -> Tensor:
    name = x.name if factor == 1 else g("Mul", x.name, g.constant(factor, x.dtype))
    name = g("Add", name, g.constant(bias, x.dtype)) if bias else name
    return Tensor(name, x.shape, x.dtype, x.lengths)


@converts("scale")
def scale(g: Graph, call: Call) -> Tensor:
    factor, bias = call.attrs["scale"], call.attrs["bias"]
    return _affine(g, call(), factor, bias if call.attrs["bias_after_scale"] else bias * factor)


@converts("dropout")
def dropout(g: Graph, call: Call) -> Tensor:
    require(call.attrs["is_test"], "it is in training mode")
    is_upscaled = call.attrs["dropout_implementation"] == "upscale_in_train"
    return _affine(g, call(), 1 if is_upscaled else 1 - call.attrs["dropout_prob"], 0)


@converts("cast")
def cast(g: Graph, call: Call) -> str:
    return g.cast(call().name, call.attrs["out_dtype"])


@converts(" ".join(_BINARY), "X* Y*")
def binary(g: Graph, call: Call) -> Tensor:
    x, y, axis = call(), call("Y"), call.attrs["axis"]
    rank, lengths = max(len(x.shape), len(y.shape)), x.lengths or y.lengths

    def aligned(operand: Tensor) -> str:
        spare = rank - len(operand.shape)
        start = spare if axis == -1 or not spare else axis
        spans_rows = start == 0 and (operand.lod_level == 1 or operand.shape[0] != 1)
        require(not lengths or spans_rows == bool(operand.lengths), "it mixes rows and sequences")
        require(start <= spare, "its second operand has axes past the first one's")
        return g.unsqueeze(operand.name, range(start - spare, 0))

    (spec,) = OPERATORS[call.type].infer_outputs(call.inputs, call.attrs)["Out"]
    return Tensor(g(_BINARY[call.type], aligned(x), aligned(y)), spec.shape, x.dtype, lengths)


def _alike(tensors: list[Tensor]) -> list[str]:
    require(len({x.lod_level for x in tensors}) == 1, "it mixes rows and sequences")
    return [x.name for x in tensors]


@converts("sum")
def add_all(g: Graph, call: Call) -> str:
    return functools.reduce(functools.partial(g, "Add"), _alike(call.inputs["X"]))


def _flattened(g: Graph, x: Tensor, axis: int) -> str:
    """With all axes from `axis` on as one."""
    if axis == len(x.shape) - 1:
        return x.name
    return g("Reshape", x.name, g.constant([0] * x.axis(axis) + [-1]))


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
    return _affine(g, replace(x, _name=g("MatMul", *factors)), call.attrs["alpha"], 0).name


@converts("softmax log_softmax")
def softmax(g: Graph, call: Call) -> str:
    kind = "Softmax" if call.type == "softmax" else "LogSoftmax"
    return g(kind, call().name, axis=call().axis(call.attrs["axis"]))


@converts("lookup_table lookup_table_v2", "W Ids*")
def lookup(g: Graph, call: Call) -> str:
    table, ids = call("W").name, call("Ids").name
    if (padding := call.attrs["padding_idx"]) >= 0:
        rows = call("W").known.copy()
        rows[padding] = 0
        table = g.constant(rows, call("W").dtype)
    return g("Gather", table, g.squeeze(ids, [-1] if call.type == "lookup_table" else []))


@converts("layer_norm", "X* Scale Bias")
def layer_norm(g: Graph, call: Call) -> str:
    x, axis = call(), call.attrs["begin_norm_axis"]
    gain, bias = (
        g.constant(given.known.reshape(x.shape[axis:]) if given else np.full(1, usual), x.dtype)
        for given, usual in ((call.optional("Scale"), 1), (call.optional("Bias"), 0))
    )
    ones = g.constant(np.ones(x.shape[axis:]), x.dtype)
    normal = g("LayerNormalization", x.name, ones, axis=x.axis(axis), epsilon=call.attrs["epsilon"])
    return g("Add", g("Mul", normal, gain), bias)


@converts("batch_norm", "X* Scale Bias Mean Variance")
def batch_norm(g: Graph, call: Call) -> tuple[str, Tensor, Tensor]:
    require(call.attrs["is_test"] or call.attrs["use_global_stats"], "it is in training mode")
    x = call()
    factor = call("Scale").known / np.sqrt(call("Variance").known + call.attrs["epsilon"])
    shift = call("Bias").known - call("Mean").known * factor
    shape = [-1] + [1] * (len(x.shape) - 2 if call.attrs["data_layout"] == "NCHW" else 0)
    gain, bias = (g.constant(array.reshape(shape), x.dtype) for array in (factor, shift))
    return g("Add", g("Mul", x.name, gain), bias), call("Mean"), call("Variance")


@converts("reduce_sum reduce_mean reduce_max reduce_min")
def reduce(g: Graph, call: Call) -> str:
    x, kind = call(), call.type.title().replace("_", "")
    dims = range(len(x.shape)) if call.attrs["reduce_all"] else call.attrs["dim"]
    axes = sorted(set(map(x.axis, dims)))
    kept = g(kind, x.name, g.constant(axes)) if kind == "ReduceSum" else g(kind, x.name, axes=axes)
    # Fluid has no tensors of rank 0.
    return kept if call.attrs["keep_dim"] else g.squeeze(kept, axes[len(axes) == x.rank :])


@converts("arg_max")
def arg_max(g: Graph, call: Call) -> Tensor:
    x, axis = call(), call().axis(call.attrs["axis"])
    (spec,) = OPERATORS[call.type].infer_outputs(call.inputs, call.attrs)["Out"]
    name = g("ArgMax", x.name, axis=axis, keepdims=int(len(spec.shape) == len(x.shape)))
    return Tensor(g.cast(name, spec.dtype), spec.shape, spec.dtype, x.lengths)


def _windows(call: Call) -> dict[str, Any]:
    attrs = call.attrs
    require(attrs["data_format"] == "NCHW", "its layout is not NCHW")
    if attrs["padding_algorithm"] != "EXPLICIT":
        mode = "VALID" if attrs["padding_algorithm"] == "VALID" else "SAME_UPPER"
        return {"auto_pad": mode, "strides": list(attrs["strides"])}
    pads = list(attrs["paddings"])
    pads = pads * 2 if len(pads) == 2 else pads[::2] + pads[1::2]
    return {"pads": pads, "strides": list(attrs["strides"])}


@converts("conv2d depthwise_conv2d", "Input Filter")
def conv2d(g: Graph, call: Call) -> str:
    windows = _windows(call)
    if windows.get("auto_pad") != "SAME_UPPER":
        windows["dilations"] = list(call.attrs["dilations"])
    return g("Conv", call("Input").name, call("Filter").name, group=call.attrs["groups"], **windows)


@converts("pool2d", "X")
def pool2d(g: Graph, call: Call) -> str:
    attrs, windows = call.attrs, _windows(call)
    kind = "MaxPool" if attrs["pooling_type"] == "max" else "AveragePool"
    if attrs["global_pooling"]:
        return g("Global" + kind, call().name)
    require(not attrs["adaptive"] and not attrs["ceil_mode"], "it is adaptive, or has ceil_mode")
    if kind == "AveragePool":
        windows["count_include_pad"] = int(not attrs["exclusive"])
    return g(kind, call().name, kernel_shape=list(attrs["ksize"]), **windows)


@converts("concat")
def concat(g: Graph, call: Call) -> Tensor:
    name = g("Concat", *_alike(call.inputs["X"]), axis=call().axis(call.attrs["axis"]))
    (spec,) = OPERATORS[call.type].infer_outputs(call.inputs, call.attrs)["Out"]
    return Tensor(name, spec.shape, spec.dtype, call().lengths)


@converts("stack", "X")
def stack(g: Graph, call: Call) -> str:
    axis = call.attrs["axis"]
    return g("Concat", *(g.unsqueeze(x.name, [axis]) for x in call.inputs["X"]), axis=axis)


@converts("split")
def split(g: Graph, call: Call) -> list[Tensor]:
    x, axis = call(), call.attrs["axis"]
    specs = OPERATORS["split"].infer_outputs(call.inputs, call.attrs)["Out"]
    sizes = [spec.shape[axis] for spec in specs]
    require(call.attrs["num"] or min(sizes) >= 0, "the size of a section is unknown")
    given = [] if call.attrs["num"] else [g.constant(sizes)]
    names = g.several(len(specs), "Split", x.name, *given, axis=x.axis(axis))
    return [Tensor(n, s.shape, x.dtype, x.lengths) for n, s in zip(names, specs, strict=True)]


@converts("reshape2 reshape")
def reshape(g: Graph, call: Call) -> Tensor:
    x, shape = call(), list(call.attrs["shape"])
    (spec,) = OPERATORS[call.type].infer_outputs(call.inputs, call.attrs)["Out"]
    if x.lengths:
        row = x.shape[1:]
        keeps_rows = shape[0] == 0 or (shape[0] == -1 and np.prod(spec.shape[1:]) == np.prod(row))
        require(keeps_rows, "it changes the rows of sequences")
        shape = [0, 0, *shape[1:]]
    return Tensor(g("Reshape", x.name, g.constant(shape)), spec.shape, x.dtype, x.lengths)


@converts("transpose2 transpose", "X")
def transpose(g: Graph, call: Call) -> str:
    return g("Transpose", call().name, perm=[axis % call().rank for axis in call.attrs["axis"]])


@converts("squeeze2 squeeze")
def squeeze(g: Graph, call: Call) -> str:
    x = call()
    axes = [a for a in call.attrs["axes"] or range(len(x.shape)) if x.shape[a] == 1]
    require(all(x.shape[a] >= 0 for a in call.attrs["axes"]), "a size that it drops is unknown")
    return g.squeeze(x.name, sorted(set(map(x.axis, axes)))[len(axes) == x.rank :])


@converts("unsqueeze2 unsqueeze", "X")
def unsqueeze(g: Graph, call: Call) -> str:
    return functools.reduce(lambda x, axis: g.unsqueeze(x, [axis]), call.attrs["axes"], call().name)


@converts("reverse", "X")
def reverse(g: Graph, call: Call) -> str:
    return functools.reduce(
        lambda x, axis: g.slice(x, axis, -1, -END, -1), call.attrs["axis"], call().name
    )


@converts("slice", "Input")
def plain_slice(g: Graph, call: Call) -> Tensor | str:
    x, axes, dropped = call("Input"), list(call.attrs["axes"]), list(call.attrs["decrease_axis"])
    starts, ends = list(call.attrs["starts"]), list(call.attrs["ends"])
    if x.last_step and (axes, starts, dropped) == ([0], [-1], [0]):
        return x.last_step
    # Fluid writes `x[-1]` as the range from -1 to 0.
    bounds = zip(axes, starts, ends, strict=True)
    ends = [END if (start, end) == (-1, 0) and a in dropped else end for a, start, end in bounds]
    cut = g("Slice", x.name, *map(g.constant, (starts, ends, axes)))
    return g.squeeze(cut, dropped[len(dropped) == x.rank :])


@converts("shape", "Input")
def shape_of(g: Graph, call: Call) -> str:
    return g.cast(g("Shape", call("Input").name), VarType.INT32)


@converts("fill_constant assign_value", "")
def constant(g: Graph, call: Call) -> Tensor:
    definition = OPERATORS[call.type]
    array = definition(*([] if slot.many else None for slot in definition.inputs), **call.attrs)
    dtype = as_var_type(array.dtype)
    return Tensor(g.constant(array, dtype), array.shape, dtype, constant=array)


@converts("fill_constant_batch_size_like", "Input")
def batch_constant(g: Graph, call: Call) -> str:
    attrs, shape = call.attrs, list(call.attrs["shape"])
    source, target = attrs["input_dim_idx"], attrs["output_dim_idx"]
    sizes = g.join(
        shape[:target], g.sizes(call("Input").name, source, source + 1), shape[target + 1 :]
    )
    value = np.array([float(attrs["str_value"] or attrs["value"])])
    return g("ConstantOfShape", sizes, value=value.astype(NUMPY_DTYPES[attrs["dtype"]]))
