"""Softmax and its logarithm, along one axis."""

from fluidc._kernels import dense, rowwise
from fluidc.ops.math.elementary import exp
from fluidc.ops.math.reductions import summed
from fluidc.ops.operands import checked_axis, on_floats, same_spec_along_axis
from fluidc.ops.registry import operator
from fluidc.ops.values import Array


def _along(axis: int, kernel: str, *inputs: Array) -> Array:
    if axis == -1:
        return dense.along_last_axis(kernel, *inputs)
    axis = checked_axis(axis, inputs[0].ndim)
    return dense.along_last_axis(kernel, *(x.swapaxes(axis, -1) for x in inputs)).swapaxes(axis, -1)


@operator("softmax", infer=same_spec_along_axis, lod="X")
@on_floats
def softmax(x: Array, *, axis: int = -1) -> Array:
    return _along(axis, "softmax", x)


@softmax.gradient("X")
@on_floats
def softmax_grad(out: Array, d_out: Array, *, axis: int) -> Array:
    return _along(axis, "softmax_grad", out, d_out)


@operator("log_softmax", infer=same_spec_along_axis, lod="X")
@on_floats
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    return _along(axis, "log_softmax", x)


@log_softmax.gradient("X")
@on_floats
def log_softmax_grad(out: Array, d_out: Array, *, axis: int) -> Array:
    weighted = exp(out)
    weighted *= summed(d_out, (axis % out.ndim,))
    return rowwise.elementwise("sub", (d_out, weighted), (), (weighted,))
