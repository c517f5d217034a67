"""Parts of tensors: boxes, runs of columns and each row's own columns; and coordinate grids."""

from collections.abc import Sequence
from typing import Any

from fluidc.graph_compiler.ops.algebra import moves
from fluidc.graph_compiler.ops.algebra.moves import Run, checked_indices, positions
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.rearrangements import rearrangement
from fluidc.graph_compiler.ops.axis_rules import row_by_row
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import (
    check_shape,
    hints_in,
    if_known,
    integers_from,
    with_size,
)


def _box(x: Tensor, sizes: Sequence[int], offsets: Sequence[int]) -> Tensor:
    """A size of -1 reaches to the end."""
    offsets = offsets or [0] * x.ndim
    for name, values in (("shape", sizes), ("offsets", offsets)):
        if len(values) != x.ndim:
            raise ValueError(f"{name} needs {x.ndim} entries, but is {list(values)}")
    runs = []
    for axis, (room, size, start) in enumerate(zip(x.shape, sizes, offsets, strict=True)):
        end = room if size == -1 else start + size
        with if_known():
            if not 0 <= start <= end <= room:
                raise ValueError(
                    f"a box of {list(sizes)} at {list(offsets)} does not fit in {list(x.shape)}"
                )
        runs.append(Run(axis, start, end - start))
    return moves.window(x, runs)


@rearrangement("crop", "X Y? Offsets#?", reach=None)
def crop(
    x: Tensor,
    y: Tensor | None,
    offsets_: Tensor | None,
    *,
    shape: Sequence[int] = (),
    offsets: Sequence[int] = (),
) -> Tensor:
    offsets = integers_from(offsets_, (), offsets, [None] * x.ndim)
    return _box(x, shape if y is None else y.shape, offsets)


@rearrangement("crop_tensor", "X Shape#? Offsets#? ShapeTensor#*? OffsetsTensor#*?", reach=None)
def crop_tensor(
    x: Tensor,
    shape_: Tensor | None,
    offsets_: Tensor | None,
    shape_tensor: list[Tensor],
    offsets_tensor: list[Tensor],
    *,
    shape: Sequence[int] = (),
    offsets: Sequence[int] = (),
) -> Tensor:
    sizes = integers_from(shape_, shape_tensor, shape, hints_in(shape or [0] * x.ndim, 0))
    hints = hints_in(offsets or [-1] * x.ndim)
    return _box(x, sizes, integers_from(offsets_, offsets_tensor, offsets, hints))


def _columns(x: Sequence[Spec], start_index: int, length: int) -> tuple[int, int]:
    check_shape("each input", x[0].shape, (-1, -1))
    for other in x[1:]:
        check_shape("each input", other.shape, x[0].shape)
    width = x[0].shape[1]
    start = start_index + width if start_index < 0 else start_index
    end = width if length < 0 else start + length
    if not 0 <= start < end <= width:
        raise ValueError(
            f"start_index={start_index} and length={length} do not suit {width} columns"
        )
    return start, end


def _cut(build: Any, x: Sequence[Any], start_index: int, length: int) -> list[Any]:
    start, end = _columns(x, start_index, length)
    return [build("slice", each, axes=[1], starts=[start], ends=[end]) for each in x]


def _partial_sum_spec(x: list[Spec], *, start_index: int, length: int) -> Spec:
    start, end = _columns(x, start_index, length)
    return Spec((x[0].shape[0], end - start))


def _partial_concat_spec(x: list[Spec], *, start_index: int, length: int) -> Spec:
    start, end = _columns(x, start_index, length)
    return Spec((x[0].shape[0], len(x) * (end - start)))


@operator("partial_sum", "X*", infer=_partial_sum_spec, axes=row_by_row(), composite=True)
def partial_sum(build: Any, x: list[Any], *, start_index: int = 0, length: int = -1) -> Any:
    return build("sum", _cut(build, x, start_index, length))


@operator("partial_concat", "X*", infer=_partial_concat_spec, axes=row_by_row(), composite=True)
def partial_concat(build: Any, x: list[Any], *, start_index: int = 0, length: int = -1) -> Any:
    return build("concat", _cut(build, x, start_index, length), axis=1)


@rearrangement("index_sample", "X Index", axes=row_by_row("X Index"), reach=None)
def index_sample(x: Tensor, index: Tensor) -> Tensor:
    check_shape("X", x.shape, (-1, -1))
    rows, width = x.shape
    check_shape("the index", index.shape, (rows, -1))
    firsts = moves.broadcast(moves.insert_axis(positions(rows, x), 1), index.shape) * width
    places = firsts + checked_indices(index, width)
    return moves.take(moves.reshape(x, (rows * width,)), places, 0)


@rearrangement("meshgrid", "X*", "Out*", reach=None)
def meshgrid(x: list[Tensor]) -> list[Tensor]:
    for each in x:
        check_shape("each input", each.shape, (-1,))
    shape, ones = tuple(each.shape[0] for each in x), (1,) * len(x)
    lines = [moves.reshape(each, with_size(ones, axis, shape[axis])) for axis, each in enumerate(x)]
    return [moves.broadcast(line, shape) for line in lines]
