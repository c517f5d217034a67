"""Parts of tensors: boxes, runs of columns and each row's own columns; and coordinate grids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_dtypes, check_shape, integers_from
from fluidc.graph_compiler.ops.tensor.indexing import checked_indices
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime.tables import sum_rows

Box = tuple[slice, ...]


def _check_rank(whole: Shape, values: Sequence[int], name: str) -> None:
    if len(values) != len(whole):
        raise ValueError(f"{name} needs {len(whole)} entries, but is {list(values)}")


def _box(whole: Shape, sizes: Sequence[int], offsets: Sequence[int]) -> Box:
    """A size of -1 reaches to the end."""
    offsets = offsets or [0] * len(whole)
    _check_rank(whole, sizes, "shape")
    _check_rank(whole, offsets, "offsets")
    box = []
    for room, size, start in zip(whole, sizes, offsets, strict=True):
        end = room if size == -1 else start + size
        if not 0 <= start <= end <= room:
            raise ValueError(
                f"a box of {list(sizes)} at {list(offsets)} does not fit in {list(whole)}"
            )
        box.append(slice(start, end))
    return tuple(box)


def _crop_spec(x: Spec, y: Spec | None, *, shape: Sequence[int]) -> Spec:
    sizes = tuple(shape) if y is None else y.shape
    _check_rank(x.shape, sizes, "shape")
    return Spec(sizes)


@operator("crop", "X Y? Offsets?", "Out saved", infer=_crop_spec)
def crop(
    x: Array,
    y: Array | None,
    offsets_: Array | None,
    *,
    shape: Sequence[int] = (),
    offsets: Sequence[int] = (),
) -> tuple[Array, Box]:
    box = _box(x.shape, shape if y is None else y.shape, integers_from(offsets_, (), offsets))
    return x[box], box


def _crop_tensor_spec(x: Spec, *, shape: Sequence[int], offsets: Sequence[int]) -> Spec:
    """In the attributes, a size of 0 and an offset of -1 stand for tensors."""
    if not shape:
        return Spec((-1,) * len(x.shape))
    offsets = offsets or [-1] * len(x.shape)
    _check_rank(x.shape, shape, "shape")
    _check_rank(x.shape, offsets, "offsets")
    return Spec(
        tuple(
            room - start if size == -1 and min(room, start) >= 0 else size or -1
            for room, size, start in zip(x.shape, shape, offsets, strict=True)
        )
    )


@operator(
    "crop_tensor",
    "X Shape? Offsets? ShapeTensor*? OffsetsTensor*?",
    "Out saved",
    infer=_crop_tensor_spec,
)
def crop_tensor(
    x: Array,
    shape_: Array | None,
    offsets_: Array | None,
    shape_tensor: list[Array],
    offsets_tensor: list[Array],
    *,
    shape: Sequence[int] = (),
    offsets: Sequence[int] = (),
) -> tuple[Array, Box]:
    sizes = integers_from(shape_, shape_tensor, shape)
    box = _box(x.shape, sizes, integers_from(offsets_, offsets_tensor, offsets))
    return x[box], box


@crop.gradient("X")
@crop_tensor.gradient("X")
def crop_grad(x_shape: Shape, saved: Box, d_out: Array) -> Array:
    d_x = np.zeros(x_shape, d_out.dtype)
    d_x[saved] = d_out
    return d_x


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


@operator("partial_sum", "X*", infer=_partial_sum_spec, composite=True)
def partial_sum(build: Any, x: list[Any], *, start_index: int = 0, length: int = -1) -> Any:
    return build("sum", _cut(build, x, start_index, length))


@operator("partial_concat", "X*", infer=_partial_concat_spec, composite=True)
def partial_concat(build: Any, x: list[Any], *, start_index: int = 0, length: int = -1) -> Any:
    return build("concat", _cut(build, x, start_index, length), axis=1)


def _sampled_shape(x: Shape, index: Shape) -> Shape:
    check_shape("X", x, (-1, -1))
    check_shape("the index", index, (x[0], -1))
    return index


@operator(
    "index_sample", "X Index", infer=lambda x, index: Spec(_sampled_shape(x.shape, index.shape))
)
def index_sample(x: Array, index: Array) -> Array:
    _sampled_shape(x.shape, index.shape)
    return np.take_along_axis(x, checked_indices(index, x.shape[1]), 1)


@index_sample.gradient("X")
def index_sample_grad(x_shape: Shape, index: Array, d_out: Array) -> Array:
    rows, width = x_shape
    places = index + np.arange(rows)[:, None] * width
    return sum_rows(places.ravel(), d_out.reshape(-1, 1), rows * width).reshape(x_shape)


def _grid_shape(shapes: Sequence[Shape]) -> Shape:
    for shape in shapes:
        check_shape("each input", shape, (-1,))
    return tuple(shape[0] for shape in shapes)


def _meshgrid_specs(x: list[Spec]) -> list[Spec]:
    return [Spec(_grid_shape([each.shape for each in x]))] * len(x)


@operator("meshgrid", "X*", "Out*", infer=_meshgrid_specs)
def meshgrid(x: list[Array]) -> list[Array]:
    _grid_shape([each.shape for each in x])
    check_dtypes(*x)
    return list(np.meshgrid(*x, indexing="ij"))


@meshgrid.gradient("X")
def meshgrid_grad(d_out: list[Array | None]) -> list[Array | None]:
    axes = set(range(len(d_out)))
    return [None if d is None else d.sum(tuple(axes - {own})) for own, d in enumerate(d_out)]
