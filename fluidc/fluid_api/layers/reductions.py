"""Reductions over axes. Reducing every axis gives shape `[1]`; keeping the rows keeps the LoD."""

from collections.abc import Sequence

import numpy as np

from fluidc.fluid_api.layers.builder import Layer, emit, emit_named
from fluidc.fluid_api.layers.creation import constant, write
from fluidc.fluid_api.layers.promotion import as_floats
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable

__all__ = [
    "allclose",
    "argmax",
    "argmin",
    "argsort",
    "cumsum",
    "dot",
    "has_inf",
    "has_nan",
    "is_empty",
    "isfinite",
    "logsumexp",
    "mean",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "topk",
]

Dims = int | Sequence[int] | None


def _reduce(type: str, input: Variable, dim: Dims, keep_dim: bool, name: str | None) -> Variable:
    axes = [] if dim is None else list(dim) if isinstance(dim, Sequence) else [dim]
    attrs = {"dim": [axis.__index__() for axis in axes] or [0], "reduce_all": not axes}
    layer = Layer(type, name)
    input = as_floats(layer, input) if type == "reduce_mean" else input
    return layer.op(type, {"X": input}, {**attrs, "keep_dim": bool(keep_dim)})


def reduce_sum(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The sum along the axes `dim`.

    Args:
        input: Floats or integers of any shape; bools are refused.
        dim: An axis or a list of axes, which may be negative. None or `[]` means all.
        keep_dim: Whether those axes stay, with size 1.

    Returns:
        A tensor like `input` without those axes; `[1]` if none is left. It keeps the LoD unless
        axis 0 is reduced.

    Example:
        >>> x = layers.assign(np.array([[1, 2], [3, 4]]))
        >>> run(layers.reduce_sum(x)).tolist()
        [10]
        >>> run(layers.reduce_sum(x, dim=1, keep_dim=True)).tolist()
        [[3], [7]]
    """
    return _reduce("reduce_sum", input, dim, keep_dim, name)


def reduce_mean(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The mean along the axes `dim`.

    Args:
        input: A tensor of any shape. Integers and bools become float32.
        dim: An axis or a list of axes, which may be negative. None or `[]` means all.
        keep_dim: Whether those axes stay, with size 1.

    Returns:
        A tensor like `input` without those axes; `[1]` if none is left. It keeps the LoD unless
        axis 0 is reduced.

    Example:
        >>> x = fluid.data("x", [-1, 2])
        >>> run(layers.reduce_mean(x, dim=0), x=[[1, 2], [3, 5]]).tolist()
        [2.0, 3.5]
    """
    return _reduce("reduce_mean", input, dim, keep_dim, name)


def reduce_max(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The largest element along the axes `dim`. For its position, see `argmax`.

    Args:
        input: Floats or integers of any shape; bools are refused.
        dim: An axis or a list of axes, which may be negative. None or `[]` means all.
        keep_dim: Whether those axes stay, with size 1.

    Returns:
        A tensor like `input` without those axes; `[1]` if none is left. It keeps the LoD unless
        axis 0 is reduced.
    """
    return _reduce("reduce_max", input, dim, keep_dim, name)


def reduce_min(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The smallest element along the axes `dim`. For its position, see `argmin`.

    Args:
        input: Floats or integers of any shape; bools are refused.
        dim: An axis or a list of axes, which may be negative. None or `[]` means all.
        keep_dim: Whether those axes stay, with size 1.

    Returns:
        A tensor like `input` without those axes; `[1]` if none is left. It keeps the LoD unless
        axis 0 is reduced.
    """
    return _reduce("reduce_min", input, dim, keep_dim, name)


def reduce_prod(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The product along the axes `dim`.

    Args:
        input: Floats or integers of any shape; bools are refused.
        dim: An axis or a list of axes, which may be negative. None or `[]` means all.
        keep_dim: Whether those axes stay, with size 1.

    Returns:
        A tensor like `input` without those axes; `[1]` if none is left. It keeps the LoD unless
        axis 0 is reduced.
    """
    return _reduce("reduce_prod", input, dim, keep_dim, name)


def reduce_all(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """Whether every element is true along the axes `dim`.

    Args:
        input: Bools of any shape; numbers are refused.
        dim: An axis or a list of axes, which may be negative. None or `[]` means all.
        keep_dim: Whether those axes stay, with size 1.

    Returns:
        A tensor like `input` without those axes; `[1]` if none is left. It keeps the LoD unless
        axis 0 is reduced.
    """
    return _reduce("reduce_all", input, dim, keep_dim, name)


def reduce_any(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """Whether any element is true along the axes `dim`.

    Args:
        input: Bools of any shape; numbers are refused.
        dim: An axis or a list of axes, which may be negative. None or `[]` means all.
        keep_dim: Whether those axes stay, with size 1.

    Returns:
        A tensor like `input` without those axes; `[1]` if none is left. It keeps the LoD unless
        axis 0 is reduced.
    """
    return _reduce("reduce_any", input, dim, keep_dim, name)


def mean(x: Variable, name: str | None = None) -> Variable:
    """`sum(x) / size(x)`: the mean of all elements.

    Args:
        x: A tensor of any shape. Integers and bools become float32.

    Returns:
        `[1]`.
    """
    layer = Layer("mean", name)
    return layer.op("mean", {"X": as_floats(layer, x)})


def logsumexp(
    x: Variable,
    dim: Dims = None,
    keepdim: bool = False,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """`log(sum(exp(x)))` along the axes `dim`, without overflow.

    Args:
        x: Floats of any shape.
        dim: An axis or a list of axes, which may be negative. None or `[]` means all.
        keepdim: Whether those axes stay, with size 1.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor like `x` without those axes; `[1]` if none is left. It keeps the LoD unless axis 0
        is reduced.
    """
    # In Fluid these are the layers exp, reduce_sum and log, whose numbers later names depend on.
    layer, limit = Layer("logsumexp", "logsumexp"), float(np.finfo(np.float32).max)
    # The shift cancels, so it needs no gradient. It is kept finite because inf - inf is NaN.
    largest = reduce_max(x, dim, keep_dim=True, name=layer.name)
    shift = constant(layer, "clip", {"X": largest}, {"min": -limit, "max": limit})
    terms = emit("exp", {"X": layer.op("elementwise_sub", {"X": x, "Y": shift})})
    logarithm = layer.op("log", {"X": reduce_sum(terms, dim, keepdim)})
    inputs = {"X": logarithm, "Y": reduce_sum(shift, dim, keepdim, name=layer.name)}
    return write(Layer("log", name), "elementwise_add", inputs, {}, out)


def cumsum(
    x: Variable,
    axis: int | None = None,
    exclusive: bool | None = None,
    reverse: bool | None = None,
) -> Variable:
    """`out[i] = x[0] + ... + x[i]`: running sums along `axis`.

    Args:
        x: Floats or integers of any shape.
        axis: By default the last.
        exclusive: Leave `x[i]` itself out, so that the sums start at 0.
        reverse: Add up from the end of the axis.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    axis = -1 if axis is None else axis
    return emit("cumsum", {"X": x}, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))


def dot(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """`sum(x * y)` along the last axis.

    Args:
        x, y: `[..., D]` floats or integers, of one shape and dtype.

    Returns:
        `[..., 1]`, without LoD.
    """
    return emit_named("dot", {"X": x, "Y": y}, name)


def isfinite(x: Variable) -> Variable:
    """Whether every element is finite. Unlike PyTorch's, it gives one answer for the whole tensor.

    Args:
        x: Floats or integers of any shape.

    Returns:
        A bool `[1]`.
    """
    return emit("isfinite", {"X": x})


def has_inf(x: Variable) -> Variable:
    """Whether any element is `inf` or `-inf`.

    Args:
        x: Floats or integers of any shape.

    Returns:
        A bool `[1]`.
    """
    return emit("isinf", {"X": x})


def has_nan(x: Variable) -> Variable:
    """Whether any element is NaN.

    Args:
        x: Floats or integers of any shape.

    Returns:
        A bool `[1]`.
    """
    return emit("isnan", {"X": x})


def is_empty(x: Variable, cond: Variable | None = None) -> Variable:
    """Whether `x` has no elements in this run.

    Args:
        x: A tensor of any shape and dtype.
        cond: A variable to write the result to, instead of a new one.

    Returns:
        A bool `[1]`.
    """
    return constant(Layer("is_empty"), "is_empty", {"X": x}, {}, cond)


def allclose(
    input: Variable,
    other: Variable,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    name: str | None = None,
) -> Variable:
    """Whether `|input - other| <= atol + rtol * |other|` everywhere.

    Args:
        input, other: Tensors of one shape and dtype; they do not broadcast.
        rtol, atol: The relative and the absolute tolerance.
        equal_nan: Whether NaN is close to NaN.

    Returns:
        A bool `[1]`.
    """
    inputs, flag = {"Input": input, "Other": other}, bool(equal_nan)
    return emit("allclose", inputs, name, rtol=float(rtol), atol=float(atol), equal_nan=flag)


def argmax(x: Variable, axis: int = 0) -> Variable:
    """The position of the first largest element along `axis`.

    NaN counts as the largest.

    Args:
        x: Floats or integers of any shape.
        axis: The axis to search. The default is the first, and not the flattened tensor.

    Returns:
        int64 in the shape of `x` without `axis`, or `[1]` for a vector. It has no LoD.

    Example:
        >>> x = fluid.data("x", [-1, 3])
        >>> run(layers.argmax(x, axis=1), x=[[1, 5, 5], [7, 2, 3]]).tolist()
        [1, 0]
    """
    return constant(Layer("arg_max"), "arg_max", {"X": x}, {"axis": axis})


def argmin(x: Variable, axis: int = 0) -> Variable:
    """The position of the first smallest element along `axis`.

    NaN counts as the smallest.

    Args:
        x: Floats or integers of any shape.
        axis: The axis to search. The default is the first, and not the flattened tensor.

    Returns:
        int64 in the shape of `x` without `axis`, or `[1]` for a vector. It has no LoD.
    """
    return constant(Layer("arg_min"), "arg_min", {"X": x}, {"axis": axis})


def _stopped(values: Variable, indices: Variable) -> tuple[Variable, Variable]:
    values.stop_gradient, indices.stop_gradient = quirks.active.trains_by_fluids_rules, True
    return values, indices


def argsort(
    input: Variable, axis: int = -1, descending: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """The values sorted along `axis`, and their positions, as from `torch.sort`.

    Ties keep their order.

    Args:
        input: Floats or integers of any shape.
        axis: The axis to sort along.
        descending: Whether the largest comes first.

    Returns:
        The values and their int64 positions, both with the shape and LoD of `input`.
    """
    return _stopped(*emit("argsort", {"X": input}, name, axis=axis, descending=bool(descending)))


def topk(input: Variable, k: int | Variable, name: str | None = None) -> tuple[Variable, Variable]:
    """The `k` largest along the last axis, in falling order, and their positions.

    A tie goes to the lower position, and NaN counts as the largest.

    Args:
        input: `[..., D]` floats or integers.
        k: From 1 to `D`; an integer, or a variable of one integer.

    Returns:
        The values and their int64 positions, both `[..., k]` with the input's LoD.

    Example:
        >>> x = fluid.data("x", [-1, 4])
        >>> values, positions = run(*layers.topk(x, 2), x=[[1, 9, 4, 7]])
        >>> values.tolist(), positions.tolist()
        ([[9.0, 7.0]], [[1, 3]])
    """
    if isinstance(k, Variable):
        return _stopped(*emit("top_k", {"X": input, "K": k}, name))
    return _stopped(*emit("top_k", {"X": input}, name, k=k.__index__()))
