"""Slices, subscripts, and reading and writing by index."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.graph.dtypes import VarType, as_var_type
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit, temporary
from fluidc.layers.choice import choose
from fluidc.layers.integers import Integers, attribute_and_inputs, integer, integer_list
from fluidc.layers.shaping import squeeze, unsqueeze

__all__ = [
    "gather",
    "gather_nd",
    "index_select",
    "multiplex",
    "scatter",
    "scatter_nd",
    "scatter_nd_add",
    "slice",
    "strided_slice",
    "unique",
    "unique_with_counts",
    "where",
]

# The largest bound that a model file can hold.
_END = 2**31 - 1

Bound = int | Variable


def _window(
    x: Variable,
    axes: Sequence[int],
    dropped: Sequence[int] = (),
    out: Variable | None = None,
    **bounds: Integers,
) -> Variable:
    layer = Layer(
        "strided_slice" if "strides" in bounds else "slice", None if out is None else out.name
    )
    if check_variable(x, "input", layer.kind).type == VarType.LOD_TENSOR_ARRAY:
        raise UnsupportedError("a tensor array cannot be sliced or subscripted; use array_read")
    axes = integer_list(axes, "axes", layer.kind)
    flags = [1] * len(axes)
    inputs: dict[str, Any] = {"Input": x}
    attrs = {"axes": axes, "infer_flags": flags, "decrease_axis": list(dropped)}
    for name, values in bounds.items():
        slot = name.title() + "Tensor"
        known, tensors = attribute_and_inputs(layer, name, values, slot, slot + "List")
        attrs[name] = [max(-_END, min(bound, _END)) for bound in known]
        inputs.update(tensors)
        entries = [values] * len(axes) if isinstance(values, Variable) or not tensors else values
        for position, entry in enumerate(entries[: len(axes)]):
            if isinstance(entry, Variable):
                flags[position] = -1
    return layer.op(layer.kind, inputs, attrs, {"Out": out})


def slice(input: Variable, axes: Sequence[int], starts: Integers, ends: Integers) -> Variable:
    """`input[start:end]` along each of `axes`. The LoD is kept unless axis 0 is among them."""
    return _window(input, axes, starts=starts, ends=ends)


def strided_slice(
    input: Variable, axes: Sequence[int], starts: Integers, ends: Integers, strides: Integers
) -> Variable:
    """`input[start:end:stride]` along each of `axes`. Backwards, an end of -1 includes index 0."""
    return _window(input, axes, starts=starts, ends=ends, strides=strides)


def _one_part_per_axis(item: Any, rank: int) -> list[Any]:
    """The parts of a subscript, with whole slices for an ellipsis and for the axes left over."""
    parts = list(item) if isinstance(item, tuple) else [item]
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    missing = rank - sum(part is not None and part is not Ellipsis for part in parts)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"the subscript {item!r} does not fit a variable of {rank} axes")
    position = ellipses[0] if ellipses else len(parts)
    parts[position : position + 1] = [builtins.slice(None)] * missing
    return parts


def _bound(value: Any) -> Bound:
    if isinstance(value, Variable):
        return value
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(
            f"a subscript takes integers, slices, None, ... and Variables of one integer, but got "
            f"{value!r}; for several indices use gather"
        )
    return max(-_END, min(int(value), _END))


def _bounds(part: Any) -> tuple[Bound, Bound, Bound]:
    """The start, end and stride that make Fluid's operators read what NumPy does."""
    if not isinstance(part, builtins.slice):
        index = _bound(part)
        if isinstance(index, Variable):
            return index, emit("scale", {"X": index}, f"{index.name}_next", bias=1.0), 1
        return index, _END if index == -1 else index + 1, 1
    step = 1 if part.step is None else _bound(part.step)
    if isinstance(step, Variable) and (part.start is None or part.stop is None):
        raise TypeError("a slice whose step is a Variable needs both a start and a stop")
    backwards = isinstance(step, int) and step < 0
    start = (-1 if backwards else 0) if part.start is None else _bound(part.start)
    if part.stop is None:
        return start, -1 if backwards else _END, step
    end = _bound(part.stop)
    return start, _END if backwards and isinstance(end, int) and end == -1 else end, step


def _is_whole(part: Any, steps: tuple[int | None, ...]) -> bool:
    if not isinstance(part, builtins.slice) or isinstance(part.step, Variable):
        return False
    return part.start is None and part.stop is None and part.step in steps


def subscript(x: Variable, item: Any) -> Variable:
    """`x[item]` as in NumPy's basic indexing, except that a single element has the shape `[1]`."""
    parts = _one_part_per_axis(item, len(x.shape))
    by_axis = dict(enumerate(part for part in parts if part is not None))
    # As in Fluid, the results are named after `x`, and take no layer's number.
    source = x.name
    if mirrored := [axis for axis, part in by_axis.items() if _is_whole(part, (-1,))]:
        out = temporary(f"{source}_slice_reverse")
        x = Layer("reverse", out.name).op("reverse", {"X": x}, {"axis": mirrored}, {"Out": out})
    dropped = [axis for axis, part in by_axis.items() if not isinstance(part, builtins.slice)]
    if axes := [axis for axis, part in by_axis.items() if not _is_whole(part, (None, 1, -1))]:
        starts, ends, steps = zip(*(_bounds(by_axis[axis]) for axis in axes), strict=True)
        is_plain = all(isinstance(step, int) and step == 1 for step in steps)
        strides = {} if is_plain else {"strides": steps}
        out = temporary(f"{source}_slice" if is_plain else f"{source}_strided_slice")
        x = _window(x, axes, dropped, out, starts=starts, ends=ends, **strides)
    kept = [part for part in parts if part is None or isinstance(part, builtins.slice)]
    if inserted := [axis for axis, part in enumerate(kept) if part is None]:
        x = unsqueeze(x, inserted)
        return squeeze(x, [-1]) if len(dropped) == len(by_axis) else x
    return x


def gather(input: Variable, index: Variable, overwrite: bool = True) -> Variable:
    """The rows `input[index]`, for an index `[N]` or `[N, 1]`.

    The gradients of a repeated row add up, whatever `overwrite` says.
    """
    return emit("gather", {"X": input, "Index": index}, overwrite=bool(overwrite))


def index_select(input: Variable, index: Variable, dim: int = 0) -> Variable:
    """The slices along `dim` that the vector `index` names."""
    dim = integer(dim, "dim", "index_select")
    return emit("index_select", {"X": input, "Index": index}, dim=dim)


def gather_nd(input: Variable, index: Variable, name: str | None = None) -> Variable:
    """`out[i...] = input[tuple(index[i...])]`: the last axis of `index` holds coordinates."""
    return emit("gather_nd", {"X": input, "Index": index}, name)


def scatter(
    input: Variable,
    index: Variable,
    updates: Variable,
    name: str | None = None,
    overwrite: bool = True,
) -> Variable:
    """`input` with the rows `index` replaced by `updates`.

    A row that is named several times takes its last update, or their sum without `overwrite`.
    """
    inputs = {"X": input, "Ids": index, "Updates": updates}
    return emit("scatter", inputs, name, overwrite=bool(overwrite))


def scatter_nd_add(
    ref: Variable, index: Variable, updates: Variable, name: str | None = None
) -> Variable:
    """`ref` with `updates` added at the places that `gather_nd(ref, index)` reads."""
    return emit("scatter_nd_add", {"X": ref, "Index": index, "Updates": updates}, name)


def scatter_nd(
    index: Variable, updates: Variable, shape: Sequence[int], name: str | None = None
) -> Variable:
    """`scatter_nd_add` into zeros of `shape`."""
    dtype = check_variable(updates, "updates", "scatter_nd").dtype
    sizes = integer_list(shape, "shape", "scatter_nd")
    zeros = emit("fill_constant", {}, shape=sizes, dtype=int(dtype), value=0.0)
    return scatter_nd_add(zeros, index, updates, name)


def multiplex(inputs: Sequence[Variable], index: Variable) -> Variable:
    """`out[i] = inputs[index[i]][i]`, for inputs of one shape and an index `[N, 1]`."""
    return emit("multiplex", {"X": inputs, "Ids": index})


def where(
    condition: Variable, x: Variable | float | None = None, y: Variable | float | None = None
) -> Variable:
    """`x` where the bool `condition` holds, and `y` elsewhere. All three broadcast as in `+`.

    With `condition` alone: the coordinates of its true elements, as int64 `[count, rank]`.
    """
    if x is not None or y is not None:
        return choose(condition, x, y)
    return emit("where_index", {"Condition": condition})


def unique(x: Variable, dtype: Any = "int32") -> tuple[Variable, Variable]:
    """A vector's distinct values as they first appear, and an index: `values[index] == x`."""
    return emit("unique", {"X": x}, dtype=int(as_var_type(dtype)))


def unique_with_counts(x: Variable, dtype: Any = "int32") -> tuple[Variable, Variable, Variable]:
    """As `unique`, and how often each value appears."""
    return emit("unique_with_counts", {"X": x}, dtype=int(as_var_type(dtype)))
