"""Windows of a tensor, with bounds from attributes or from other tensors."""

from collections.abc import Sequence

from fluidc.graph_compiler.ops.algebra.moves import Run, drop_axes, window
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.rearrangements import rearrangement
from fluidc.graph_compiler.ops.named_sizes import named_sizes_of
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.sizes import Hints, if_known, integers_from
from fluidc.graph_compiler.ops.tensor.shaping import at_least_a_vector
from fluidc.graph_compiler.ops.values import Array, Lod
from fluidc.runtime.dimensions import Undecided
from fluidc.runtime.views import run_of

_BOUNDS = "StartsTensor#? EndsTensor#? StartsTensorList#*? EndsTensorList#*?"


def _run(x: Tensor, axis: int, start: int, end: int, step: int, is_dropped: bool) -> Run:
    size = x.shape[axis]
    try:
        if not is_dropped:
            # Going backwards, Fluid takes an end of -1 for the place before the first element.
            part = slice(start, None if step < 0 and end == -1 else end, step)
            return Run(axis, *run_of(part, size))
        with if_known():
            if not -size <= start < size:
                raise ValueError(
                    f"index {start} is out of range for axis {axis} of {list(x.shape)}"
                )
        return Run(axis, start + size if start < 0 else start, 1)
    except Undecided:
        if (named := named_sizes_of(size, start, end, step)) is None:
            raise
        return Run(axis, named.new_size(), 1 if is_dropped else named.new_size())


def _sliced(
    x: Tensor,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    strides: Sequence[int],
    decrease_axis: Sequence[int],
) -> Tensor:
    """The axes in `decrease_axis` are read at their start, and dropped."""
    if not len(axes) == len(starts) == len(ends) == len(strides):
        raise ValueError(f"each of the axes {list(axes)} needs one start, one end and one stride")
    runs, dropped = {}, []
    for given, start, end, step in zip(axes, starts, ends, strides, strict=True):
        axis = checked_axis(given, x.ndim)
        if step == 0 or axis in runs:
            raise ValueError(f"axis {axis} must be named once, with a stride other than 0")
        runs[axis] = _run(x, axis, start, end, step, given in decrease_axis)
        if given in decrease_axis:
            dropped.append(axis)
    out = window(x, [runs[axis] for axis in sorted(runs)])
    return at_least_a_vector(drop_axes(out, dropped)) if dropped else out


def _hints(attribute: Sequence[int], axes: Sequence[int], infer_flags: Sequence[int]) -> Hints:
    """An axis whose flag is -1 has a bound that only a run can tell."""
    if not len(attribute) == len(infer_flags) == len(axes):
        return [None] * len(axes)
    pairs = zip(attribute, infer_flags, strict=True)
    return [None if flag == -1 else entry for entry, flag in pairs]


def _lod_if_rows_are_whole(input: Array, input_lod: Lod, *, axes: Sequence[int]) -> Lod:
    return () if any(axis % input.ndim == 0 for axis in axes) else input_lod


@rearrangement(
    "strided_slice",
    f"Input {_BOUNDS} StridesTensor#? StridesTensorList#*?",
    moved="Input",
    partial=True,
    lod=_lod_if_rows_are_whole,
)
def strided_slice(
    input: Tensor,
    starts_tensor: Tensor | None,
    ends_tensor: Tensor | None,
    starts_tensor_list: list[Tensor],
    ends_tensor_list: list[Tensor],
    strides_tensor: Tensor | None,
    strides_tensor_list: list[Tensor],
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    strides: Sequence[int] = (),
    infer_flags: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Tensor:
    bounds = [
        integers_from(tensor, scalars, attribute, _hints(attribute, axes, infer_flags))
        for tensor, scalars, attribute in (
            (starts_tensor, starts_tensor_list, starts),
            (ends_tensor, ends_tensor_list, ends),
            (strides_tensor, strides_tensor_list, strides),
        )
    ]
    return _sliced(input, axes, bounds[0], bounds[1], bounds[2], decrease_axis)


@rearrangement("slice", f"Input {_BOUNDS}", moved="Input", partial=True, lod=_lod_if_rows_are_whole)
def plain_slice(
    input: Tensor,
    starts_tensor: Tensor | None,
    ends_tensor: Tensor | None,
    starts_tensor_list: list[Tensor],
    ends_tensor_list: list[Tensor],
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    infer_flags: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Tensor:
    starts = integers_from(
        starts_tensor, starts_tensor_list, starts, _hints(starts, axes, infer_flags)
    )
    ends = integers_from(ends_tensor, ends_tensor_list, ends, _hints(ends, axes, infer_flags))
    return _sliced(input, axes, starts, ends, [1] * len(axes), decrease_axis)
