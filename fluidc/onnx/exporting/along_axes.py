"""ONNX forms of reductions, of softmax and its kin, and of the search for extremes.

In fluidc a NaN is above and below every number. ONNX leaves that open, so NaNs are sought apart.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType
from fluidc.onnx.exporting import integers
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require

# The floors of fluidc's softmax, as a share of the largest, and of its log_softmax.
_LEAST_SHARE, _LEAST_LOGARITHM = math.exp(-64), -1e20
_SHORT_SUM = 1024


def _with_elements(g: Graph, result: str, dtype: VarType, x: Tensor, axes: Sequence[int]) -> str:
    """`result`. The run fails if one of these axes of `x`, in Fluid's numbers, is empty."""
    sizes = [g.sizes(x.name, x.axis(a), x.axis(a) + 1) for a in axes if x.shape[a] < 1]
    if not sizes:
        return result
    is_empty = g("Equal", g.join(*sizes), g.constant(0))
    return g.checked(result, is_empty, "there is no extreme of no elements", dtype)


def nan_or(g: Graph, otherwise: str, x: str, axes: Sequence[int]) -> str:
    """NaN if `x` has one along these axes, which stay with a size of 1."""
    magnitude = g("ReduceL1", x, axes=list(axes))
    return g("Where", g("IsNaN", magnitude), magnitude, otherwise)


def extreme(g: Graph, kind: str, x: str, dtype: VarType, axes: Sequence[int]) -> str:
    """The "max" or the "min" along ONNX's axes, which stay with a size of 1."""
    found = g("Reduce" + kind.title(), x, axes=list(axes))
    return nan_or(g, found, x, axes) if dtype in FLOATS else found


def _summing_dtype(dtype: VarType, sizes: Sequence[int]) -> VarType:
    """As in fluidc, a sum that may be long is taken in float64."""
    is_short = -1 not in sizes and math.prod(sizes) <= _SHORT_SUM
    return VarType.FP64 if dtype == VarType.FP32 and not is_short else dtype


def total(g: Graph, x: str, dtype: VarType, axes: Sequence[int], sizes: Sequence[int]) -> str:
    """The sum of floats along ONNX's axes, which have these sizes, and stay with a size of 1."""
    terms = g.cast(x, _summing_dtype(dtype, sizes))
    return g.cast(g("ReduceSum", terms, g.constant(list(axes))), dtype)


def reduced(g: Graph, kind: str, x: Tensor, axes: Sequence[int]) -> str:
    """The "sum", "prod", "max" or "min" along Fluid's axes, which stay with a size of 1."""
    own_axes = list(map(x.axis, axes))
    if x.dtype == VarType.BOOL:
        # Any is true, or none is false.
        sought = g.cast(x.name if kind == "max" else g("Not", x.name), VarType.FP32)
        is_found = g(
            "Greater", g("ReduceSum", sought, g.constant(own_axes)), g.constant(0, VarType.FP32)
        )
        return is_found if kind == "max" else g("Not", is_found)
    if kind in ("max", "min"):
        return _with_elements(g, extreme(g, kind, x.name, x.dtype, own_axes), x.dtype, x, axes)
    if x.dtype not in FLOATS:
        for axis in own_axes:
            x = x.like(integers.reduced(g, kind, x, axis))
        return x.name
    if kind == "sum":
        return total(g, x.name, x.dtype, own_axes, [x.shape[axis] for axis in axes])
    return g("ReduceProd", x.name, axes=own_axes)


def log_softmax(g: Graph, x: str, dtype: VarType, axis: int) -> str:
    floored = g("Max", g("LogSoftmax", x, axis=axis), g.constant(_LEAST_LOGARITHM, dtype))
    top = extreme(g, "max", x, dtype, [axis])
    # A line whose largest element is not finite is all NaN.
    return g("Add", floored, g("Sub", top, top))


def floored_softmax(g: Graph, shares: str, floor: str, axis: int) -> str:
    """As in fluidc, no share is so small that its logarithm is infinite."""
    # The sum is 1, or else a NaN that must reach the whole line.
    return g("Div", g("Max", shares, floor), g("ReduceSum", shares, g.constant([axis])))


def _softmax(g: Graph, x: str, dtype: VarType, axis: int) -> str:
    shares = g("Softmax", x, axis=axis)
    floor = g("Mul", g("ReduceMax", shares, axes=[axis]), g.constant(_LEAST_SHARE, dtype))
    return floored_softmax(g, shares, floor, axis)


def _normalized(g: Graph, x: Tensor, epsilon: float) -> str:
    """ONNX's own operator refuses empty lines, and loses digits to a large mean."""
    axes = [x.axis(-1)]
    centred = g("Sub", x.name, g("ReduceMean", x.name, axes=axes))
    variance = g("ReduceMean", g("Mul", centred, centred), axes=axes)
    return g("Div", centred, g("Sqrt", g("Add", variance, g.constant(epsilon, x.dtype))))


def along_lines(g: Graph, kind: str, x: Tensor, scalars: Sequence[Any]) -> str:
    """The primitive of this name, along the last axis."""
    if kind == "cumsum":
        exclusive, reverse = map(int, scalars)
        terms = g.converted(x, _summing_dtype(x.dtype, x.shape[-1:]))
        sums = g("CumSum", terms.name, g.constant(x.axis(-1)), exclusive=exclusive, reverse=reverse)
        return g.converted(terms.like(sums), x.dtype).name
    if kind == "normalize":
        return _normalized(g, x, *scalars)
    require(kind in ("softmax", "log_softmax"), f"ONNX has no {kind}")
    return (_softmax if kind == "softmax" else log_softmax)(g, x.name, x.dtype, x.axis(-1))


@converts("arg_max arg_min")
def position_of_extreme(g: Graph, call: Call) -> str:
    x, (spec,), axis = call(), call.specs, call().axis(call.attrs["axis"])
    values = g.cast(x.name, VarType.INT32) if x.dtype == VarType.BOOL else x.name
    found = g(call.type.title().replace("_", ""), values, axis=axis)
    if x.dtype in FLOATS:
        first_nan = g("ArgMax", g.cast(g("IsNaN", values), x.dtype), axis=axis)
        found = g("Where", g("IsNaN", g("ReduceL1", values, axes=[axis])), first_nan, found)
    found = _with_elements(g, found, VarType.INT64, x, [call.attrs["axis"]])
    return g.cast(g.squeeze(found, [axis] if len(spec.shape) < len(x.shape) else []), spec.dtype)


def largest(g: Graph, x: str, dtype: VarType, axis: int, count: str) -> list[str]:
    """The `count` largest elements along the last axis, which is `axis`, and their positions."""
    if dtype not in FLOATS:
        return g.several(2, "TopK", x, count, axis=axis)
    finite = g("Min", x, g.constant(np.finfo(NUMPY_DTYPES[dtype]).max, dtype))
    keys = g("Where", g("IsNaN", x), g.constant(np.inf, dtype), finite)
    _, positions = g.several(2, "TopK", keys, count, axis=axis)
    return [g("GatherElements", x, positions, axis=axis), positions]


@converts("top_k")
def top_k(g: Graph, call: Call) -> list[str]:
    x, count = call(), g.vector(call.attrs["k"])
    values, positions = largest(g, x.name, x.dtype, x.axis(-1), count)
    if x.shape[-1] < 0:
        is_short = g("Less", g.sizes(x.name, x.rank - 1, x.rank), count)
        values = g.checked(values, is_short, "top_k has fewer than k elements", x.dtype)
        positions = g.checked(positions, is_short, "top_k has fewer than k elements")
    return [values, positions]
