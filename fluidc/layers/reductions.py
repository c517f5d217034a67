"""Reductions over axes. Reducing every axis gives shape `[1]`; keeping the rows keeps the LoD."""

from collections.abc import Sequence

import numpy as np

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, emit, emit_named
from fluidc.layers.creation import constant, write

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
    return Layer(type, name).op(type, {"X": input}, {**attrs, "keep_dim": bool(keep_dim)})


def reduce_sum(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The sum along the axes `dim`, by default all."""
    return _reduce("reduce_sum", input, dim, keep_dim, name)


def reduce_mean(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The mean along the axes `dim`, by default all."""
    return _reduce("reduce_mean", input, dim, keep_dim, name)


def reduce_max(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The largest element along the axes `dim`, by default all."""
    return _reduce("reduce_max", input, dim, keep_dim, name)


def reduce_min(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The smallest element along the axes `dim`, by default all."""
    return _reduce("reduce_min", input, dim, keep_dim, name)


def reduce_prod(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """The product along the axes `dim`, by default all."""
    return _reduce("reduce_prod", input, dim, keep_dim, name)


def reduce_all(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """Whether every element is true along the axes `dim`, by default all."""
    return _reduce("reduce_all", input, dim, keep_dim, name)


def reduce_any(
    input: Variable, dim: Dims = None, keep_dim: bool = False, name: str | None = None
) -> Variable:
    """Whether any element is true along the axes `dim`, by default all."""
    return _reduce("reduce_any", input, dim, keep_dim, name)


def mean(x: Variable, name: str | None = None) -> Variable:
    """The mean of all elements: `[1]`."""
    return emit("mean", {"X": x}, name)


def logsumexp(
    x: Variable,
    dim: Dims = None,
    keepdim: bool = False,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """`log(sum(exp(x)))` along the axes `dim`, without overflow."""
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
    """Running sums along `axis`, by default the last. `exclusive` omits the element itself."""
    axis = -1 if axis is None else axis
    return emit("cumsum", {"X": x}, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))


def dot(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """`sum(x * y)` along the last axis: two of `[..., D]` give `[..., 1]`."""
    return emit_named("dot", {"X": x, "Y": y}, name)


def isfinite(x: Variable) -> Variable:
    """Whether every element is finite: a bool `[1]`."""
    return emit("isfinite", {"X": x})


def has_inf(x: Variable) -> Variable:
    """Whether any element is infinite: a bool `[1]`."""
    return emit("isinf", {"X": x})


def has_nan(x: Variable) -> Variable:
    """Whether any element is NaN: a bool `[1]`."""
    return emit("isnan", {"X": x})


def is_empty(x: Variable, cond: Variable | None = None) -> Variable:
    """Whether `x` has no elements: a bool `[1]`, written to `cond` if that is given."""
    return constant(Layer("is_empty"), "is_empty", {"X": x}, {}, cond)


def allclose(
    input: Variable,
    other: Variable,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    name: str | None = None,
) -> Variable:
    """Whether `|input - other| <= atol + rtol * |other|` everywhere: a bool `[1]`."""
    inputs, flag = {"Input": input, "Other": other}, bool(equal_nan)
    return emit("allclose", inputs, name, rtol=float(rtol), atol=float(atol), equal_nan=flag)


def argmax(x: Variable, axis: int = 0) -> Variable:
    """The int64 position of the first largest element along `axis`, which is dropped."""
    return constant(Layer("arg_max"), "arg_max", {"X": x}, {"axis": axis})


def argmin(x: Variable, axis: int = 0) -> Variable:
    """The int64 position of the first smallest element along `axis`, which is dropped."""
    return constant(Layer("arg_min"), "arg_min", {"X": x}, {"axis": axis})


def _stopped(values: Variable, indices: Variable) -> tuple[Variable, Variable]:
    values.stop_gradient = indices.stop_gradient = True
    return values, indices


def argsort(
    input: Variable, axis: int = -1, descending: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """The values sorted along `axis`, and their int64 positions. Ties keep their order.

    As in Fluid, the values have `stop_gradient` set; clear it to train through them.
    """
    return _stopped(*emit("argsort", {"X": input}, name, axis=axis, descending=bool(descending)))


def topk(input: Variable, k: int | Variable, name: str | None = None) -> tuple[Variable, Variable]:
    """The `k` largest along the last axis, in falling order, and their int64 positions.

    A tie goes to the lower position, and NaN counts as the largest. As in Fluid, the values have
    `stop_gradient` set; clear it to train through them.
    """
    if isinstance(k, Variable):
        return _stopped(*emit("top_k", {"X": input, "K": k}, name))
    return _stopped(*emit("top_k", {"X": input}, name, k=k.__index__()))
