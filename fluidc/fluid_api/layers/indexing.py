"""Slices, subscripts, and reading and writing by index."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.layers.builder import Layer, check_variable, emit, temporary
from fluidc.fluid_api.layers.choice import choose
from fluidc.fluid_api.layers.integers import Integers, attribute_and_inputs, integer, integer_list
from fluidc.fluid_api.layers.shaping import squeeze, unsqueeze
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType, as_var_type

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
    """`input[start:end]` along each of `axes`. Subscripts such as `x[:, 1:3]` work too.

    Args:
        input: A tensor of any dtype. A tensor array is refused; use `array_read`.
        axes: The axes to cut, each named once.
        starts, ends: A bound for each of `axes`, as a list of integers and integer `[1]` variables,
            or as one integer vector. As in Python, a negative bound counts from the end, and one
            out of range is clipped.

    Returns:
        A tensor of the same rank. The LoD is kept unless axis 0 is among `axes`.

    Example:
        >>> x = layers.assign(np.array([[1, 2, 3], [4, 5, 6]]))
        >>> run(layers.slice(x, axes=[1], starts=[-2], ends=[100])).tolist()
        [[2, 3], [5, 6]]
    """
    return _window(input, axes, starts=starts, ends=ends)


def strided_slice(
    input: Variable, axes: Sequence[int], starts: Integers, ends: Integers, strides: Integers
) -> Variable:
    """`input[start:end:stride]` along each of `axes`.

    Unlike in Python, with a negative stride an end of -1 runs through index 0.

    Args:
        input: A tensor of any dtype. A tensor array is refused; use `array_read`.
        axes: The axes to cut, each named once.
        starts, ends, strides: An entry for each of `axes`, as a list of integers and integer `[1]`
            variables, or as one integer vector. A stride may be negative, but not 0.

    Returns:
        A tensor of the same rank. The LoD is kept unless axis 0 is among `axes`.
    """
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
    """`out[i] = input[index[i]]`: whole rows, as from `torch.index_select` along axis 0.

    For `torch.gather` along the rows of a matrix, see `index_sample`.

    Args:
        input: `[M, ...]`, of any dtype.
        index: `[N]` or `[N, 1]` integers. One outside `[0, M)` is an error.
        overwrite: A hint, without effect. The gradients of a repeated row always add up.

    Returns:
        `[N, ...]`, without LoD.

    Example:
        >>> x = layers.assign(np.array([[1, 2], [3, 4], [5, 6]]))
        >>> index = fluid.data("index", [-1], "int64")
        >>> run(layers.gather(x, index), index=[2, 0, 2]).tolist()
        [[5, 6], [1, 2], [5, 6]]
    """
    return emit("gather", {"X": input, "Index": index}, overwrite=bool(overwrite))


def index_select(input: Variable, index: Variable, dim: int = 0) -> Variable:
    """`numpy.take(input, index, dim)`: the slices along `dim` that `index` names.

    Args:
        input: A tensor of any shape and dtype.
        index: `[N]` or `[N, 1]` integers. One that is negative or too large is an error.
        dim: The axis to select along.

    Returns:
        A tensor like `input` with the size `N` along `dim`. The LoD is kept if the number of rows
        is.
    """
    dim = integer(dim, "dim", "index_select")
    return emit("index_select", {"X": input, "Index": index}, dim=dim)


def gather_nd(input: Variable, index: Variable, name: str | None = None) -> Variable:
    """`out[i...] = input[tuple(index[i...])]`: the last axis of `index` holds coordinates.

    Args:
        input: A tensor of any dtype, with at least `K` axes.
        index: `[..., K]` integers. One that is negative or too large is an error.

    Returns:
        A tensor with the axes of `index` but its last, then those of `input` after the first `K`;
        `[1]` if there are none. The LoD of `input` is kept if the number of rows is.

    Example:
        >>> x = layers.assign(np.array([[1, 2], [3, 4]]))
        >>> run(layers.gather_nd(x, layers.assign(np.array([[0, 1], [1, 0]])))).tolist()
        [2, 3]
    """
    return emit("gather_nd", {"X": input, "Index": index}, name)


def scatter(
    input: Variable,
    index: Variable,
    updates: Variable,
    name: str | None = None,
    overwrite: bool = True,
) -> Variable:
    """A copy of `input` with `out[index[i]] = updates[i]`: whole rows are replaced.

    Args:
        input: `[M, ...]`.
        index: `[N]` or `[N, 1]` integers. One outside `[0, M)` is an error.
        updates: `[N, ...]`, in the dtype of `input`.
        overwrite: A row that is named several times takes its last update if this is true, and
            their sum otherwise. Its old value is dropped either way; to add to that, use
            `scatter_nd_add`.

    Returns:
        A tensor with the shape and dtype of `input`, without LoD.
    """
    inputs = {"X": input, "Ids": index, "Updates": updates}
    return emit("scatter", inputs, name, overwrite=bool(overwrite))


def scatter_nd_add(
    ref: Variable, index: Variable, updates: Variable, name: str | None = None
) -> Variable:
    """A copy of `ref` with `updates` added at the places that `gather_nd(ref, index)` reads.

    Args:
        ref: Numbers, with at least `K` axes.
        index: `[..., K]` integer coordinates. The updates of a repeated place add up.
        updates: A tensor of the shape `index.shape[:-1] + ref.shape[K:]`, in the dtype of `ref`.

    Returns:
        A tensor with the shape, dtype and LoD of `ref`.
    """
    return emit("scatter_nd_add", {"X": ref, "Index": index, "Updates": updates}, name)


def scatter_nd(
    index: Variable, updates: Variable, shape: Sequence[int], name: str | None = None
) -> Variable:
    """`scatter_nd_add(zeros(shape), index, updates)`.

    Args:
        index: `[..., K]` integer coordinates. The updates of a repeated place add up.
        updates: Numbers of the shape `index.shape[:-1] + shape[K:]`.
        shape: A list of at least `K` known sizes.

    Returns:
        A tensor of `shape`, in the dtype of `updates`.
    """
    dtype = check_variable(updates, "updates", "scatter_nd").dtype
    sizes = integer_list(shape, "shape", "scatter_nd")
    zeros = emit("fill_constant", {}, shape=sizes, dtype=int(dtype), value=0.0)
    return scatter_nd_add(zeros, index, updates, name)


def multiplex(inputs: Sequence[Variable], index: Variable) -> Variable:
    """`out[i] = inputs[index[i]][i]`: each row from the tensor that `index` picks for it.

    Args:
        inputs: A list of `[N, ...]` tensors of one shape and dtype.
        index: `[N, 1]` or `[N]` integers in `[0, len(inputs))`.

    Returns:
        `[N, ...]`, without LoD.
    """
    return emit("multiplex", {"X": inputs, "Ids": index})


def where(
    condition: Variable, x: Variable | float | None = None, y: Variable | float | None = None
) -> Variable:
    """`x` where `condition` holds, and `y` elsewhere; or the places where it holds.

    Args:
        condition: A bool tensor. On its own it may also hold numbers, which are true unless 0.
        x, y: Both or neither. Each is a number or a variable of numbers. They and `condition`
            broadcast as in `+`.

    Returns:
        With `x` and `y`, a tensor of the broadcast shape in the dtype of `x + y`; two Python
        integers give int64, and two other numbers float32. With `condition` alone, the
        coordinates of its true elements, as int64 `[count, rank]`.

    Example:
        >>> x = layers.assign(np.array([3, -1, 2]))
        >>> run(layers.where(x > 0, x, 0)).tolist()
        [3, 0, 2]
        >>> run(layers.where(x > 0)).tolist()
        [[0], [2]]
    """
    if x is not None or y is not None:
        return choose(condition, x, y)
    return emit("where_index", {"Condition": condition})


def unique(x: Variable, dtype: Any = "int32") -> tuple[Variable, Variable]:
    """A vector's distinct values, in the order in which they first appear, and not sorted.

    Args:
        x: `[N]`.
        dtype: The dtype of the index, such as `"int64"`.

    Returns:
        `values`, `[U]` in the dtype of `x`, and `index`, `[N]`, such that `values[index] == x`.
    """
    return emit("unique", {"X": x}, dtype=int(as_var_type(dtype)))


def unique_with_counts(x: Variable, dtype: Any = "int32") -> tuple[Variable, Variable, Variable]:
    """A vector's distinct values as they first appear, and how often each does.

    Args:
        x: `[N]`.
        dtype: The dtype of the index and of the counts, such as `"int64"`.

    Returns:
        `values`, `[U]` in the dtype of `x`; `index`, `[N]`, such that `values[index] == x`; and the
        counts, `[U]`.
    """
    return emit("unique_with_counts", {"X": x}, dtype=int(as_var_type(dtype)))
