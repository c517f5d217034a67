"""Windows of a tensor, with bounds from attributes or from other tensors."""

from collections.abc import Sequence
from itertools import repeat

from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import integers_from
from fluidc.graph_compiler.ops.values import Array, Lod, Pieces, Shape
from fluidc.runtime.views import run_of

_BOUNDS = "StartsTensor? EndsTensor? StartsTensorList*? EndsTensorList*?"
_WHOLE = slice(None)

Index = tuple[int | slice | None, ...]


def window(
    shape: Shape,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    strides: Sequence[int] | None,
    decrease_axis: Sequence[int],
) -> Index:
    """The NumPy index of a slice. Axes in `decrease_axis` are read at their start, and dropped."""
    if not len(axes) == len(starts) == len(ends) == len(axes if strides is None else strides):
        raise ValueError(f"each of the axes {list(axes)} needs one start, one end and one stride")
    index: list[int | slice | None] = [_WHOLE] * len(shape)
    dropped = 0
    for given, start, end, step in zip(axes, starts, ends, strides or repeat(1), strict=False):
        axis = checked_axis(given, len(shape))
        if step == 0 or index[axis] is not _WHOLE:
            raise ValueError(f"axis {axis} must be named once, with a stride other than 0")
        if given in decrease_axis:
            if shape[axis] >= 0 and not -shape[axis] <= start < shape[axis]:
                raise ValueError(f"index {start} is out of range for axis {axis} of {list(shape)}")
            index[axis], dropped = start, dropped + 1
        else:
            # Going backwards, Fluid takes an end of -1 for the place before the first element.
            index[axis] = slice(start, None if step < 0 and end == -1 else end, step)
    # There are no scalars, so a single element keeps one axis.
    return (*index, None) if dropped == len(shape) else tuple(index)


def _strided_slice_spec(
    input: Spec,
    *,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    strides: Sequence[int] | None,
    infer_flags: Sequence[int],
    decrease_axis: Sequence[int],
) -> Spec:
    """An axis whose flag is -1 has a bound that only a run can tell."""
    shape = list(input.shape)
    for axis, flag in zip(axes, infer_flags, strict=False):
        if flag == -1:
            shape[checked_axis(axis, len(shape))] = -1
    unknown = [-1] * len(axes)
    index = window(
        tuple(shape), axes, starts or unknown, ends or unknown, strides or None, decrease_axis
    )
    sizes = tuple(
        -1 if size < 0 else len(range(size)[part])
        for size, part in zip(shape, index, strict=False)
        if isinstance(part, slice)
    )
    return Spec(sizes or (1,), lod_level=input.lod_level if index[0] is _WHOLE else 0)


def _slice_spec(
    input: Spec,
    *,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    infer_flags: Sequence[int],
    decrease_axis: Sequence[int],
) -> Spec:
    return _strided_slice_spec(
        input,
        axes=axes,
        starts=starts,
        ends=ends,
        strides=None,
        infer_flags=infer_flags,
        decrease_axis=decrease_axis,
    )


@operator(
    "strided_slice",
    f"Input {_BOUNDS} StridesTensor? StridesTensorList*?",
    "Out Out.lod saved",
    infer=_strided_slice_spec,
    native=True,
)
def strided_slice(
    input: Array,
    input_lod: Lod,
    starts_tensor: Array | None,
    ends_tensor: Array | None,
    starts_tensor_list: list[Array],
    ends_tensor_list: list[Array],
    strides_tensor: Array | None,
    strides_tensor_list: list[Array],
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    strides: Sequence[int] = (),
    infer_flags: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> tuple[Array, Lod, Index]:
    starts = integers_from(starts_tensor, starts_tensor_list, starts)
    ends = integers_from(ends_tensor, ends_tensor_list, ends)
    strides = integers_from(strides_tensor, strides_tensor_list, strides)
    index = window(input.shape, axes, starts, ends, strides, decrease_axis)
    return input[index], input_lod if index[0] is _WHOLE else (), index


@operator("slice", f"Input {_BOUNDS}", "Out Out.lod saved", infer=_slice_spec, native=True)
def plain_slice(
    input: Array,
    input_lod: Lod,
    starts_tensor: Array | None,
    ends_tensor: Array | None,
    starts_tensor_list: list[Array],
    ends_tensor_list: list[Array],
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    infer_flags: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> tuple[Array, Lod, Index]:
    starts = integers_from(starts_tensor, starts_tensor_list, starts)
    ends = integers_from(ends_tensor, ends_tensor_list, ends)
    index = window(input.shape, axes, starts, ends, None, decrease_axis)
    return input[index], input_lod if index[0] is _WHOLE else (), index


@plain_slice.gradient("Input", partial="Input")
@strided_slice.gradient("Input", partial="Input")
def slice_grad(input_shape: Shape, saved: Index, d_out: Array) -> Pieces:
    return Pieces(input_shape, d_out.dtype, [(_add_to_window, saved, d_out)])


def _add_to_window(whole: Array, index: Index, values: Array) -> None:
    part = whole[index]
    part += values


@strided_slice.row_rule(any_dtype=True)
def strided_slice_rows(
    input: Term,
    *,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    strides: Sequence[int] | None,
    decrease_axis: Sequence[int],
) -> Term:
    index = window(input.shape, axes, starts, ends, strides, decrease_axis)
    out, kept = input, []
    for axis, size in enumerate(input.shape):
        part = index[axis]
        if isinstance(part, int):
            out = out.part(axis, part + size if part < 0 else part, 1)
            continue
        if isinstance(part, slice) and part is not _WHOLE:
            out = out.part(axis, *run_of(part, size))
        kept.append(out.shape[axis])
    return out.reshape(kept or [1])


@plain_slice.row_rule(any_dtype=True)
def slice_rows(
    input: Term,
    *,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    decrease_axis: Sequence[int],
) -> Term:
    return strided_slice_rows(
        input, axes=axes, starts=starts, ends=ends, strides=None, decrease_axis=decrease_axis
    )
