"""Joining tensors along an axis, and taking them apart."""

from collections.abc import Sequence

import numpy as np

from fluidc.graph_compiler.ops.algebra.moves import concatenate, drop_axes, insert_axis, part
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.rearrangements import rearrangement
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Spec
from fluidc.graph_compiler.ops.sizes import (
    hints_in,
    if_known,
    integer_in,
    integers_from,
    lod_if_same_rows,
    unify,
)
from fluidc.graph_compiler.ops.tensor.shaping import at_least_a_vector
from fluidc.graph_compiler.ops.values import Array, Lod, offsets_of
from fluidc.runtime.dimensions import larger


def _chosen_axis(axis_tensor: Tensor | None, axis: int, rank: int) -> int:
    return checked_axis(axis if axis_tensor is None else integer_in(axis_tensor), rank)


def _joined_lod(x: list[Array], x_lod: list[Lod], axis_tensor: Array | None, *, axis: int) -> Lod:
    """Along the rows, the sequences of each tensor in turn; none unless every tensor has some."""
    if _chosen_axis(axis_tensor, axis, x[0].ndim):
        return x_lod[0]
    if not all(x_lod):
        return ()
    if any(len(lod) != len(x_lod[0]) for lod in x_lod):
        raise ValueError(f"the numbers of LoD levels differ: {[len(lod) for lod in x_lod]}")
    return tuple(
        offsets_of(np.concatenate([np.diff(offsets) for offsets in level]))
        for level in zip(*x_lod, strict=True)
    )


def _of_any_sizes(x: Spec) -> Spec:
    return Spec((-1,) * len(x.shape), lod_level=x.lod_level)


@rearrangement(
    "concat", "X* AxisTensor#?", lod=_joined_lod, undecided=lambda x: _of_any_sizes(x[0])
)
def concat(x: list[Tensor], axis_tensor: Tensor | None, *, axis: int = 0) -> Tensor:
    return concatenate(x, _chosen_axis(axis_tensor, axis, x[0].ndim))


def _split_sizes(total: int, num: int, sections: Sequence[int]) -> list[int]:
    """`num` equal parts of `total`, or else `sections`, where one -1 takes the rest."""
    if num > 0:
        if not unify(total // num * num, total):
            raise ValueError(f"cannot split a size of {total} into {num} equal parts")
        return [total // num] * num
    sizes = list(sections)
    with if_known():
        if not sizes or sizes.count(-1) > 1 or any(size < -1 for size in sizes):
            raise ValueError(f"sections must be sizes, of which one may be -1, but are {sizes}")
    if -1 in sizes:
        sizes[sizes.index(-1)] = larger(total - sum(sizes) - 1, 0)
    if not unify(sum(sizes), total):
        raise ValueError(f"cannot split a size of {total} into the sections {list(sections)}")
    return sizes


def _split_lod(x: Array, x_lod: Lod, axis_tensor: Array | None, *, axis: int) -> Lod:
    return x_lod if _chosen_axis(axis_tensor, axis, x.ndim) else ()


def _parts_of_any_sizes(x: Spec, *, num: int, sections: Sequence[int]) -> list[Spec]:
    return [_of_any_sizes(x)] * (num or len(sections))


@rearrangement(
    "split",
    "X AxisTensor#? SectionsTensorList#*?",
    "Out*",
    lod=_split_lod,
    undecided=_parts_of_any_sizes,
)
def split(
    x: Tensor,
    axis_tensor: Tensor | None,
    sections_tensor_list: list[Tensor],
    *,
    axis: int = 0,
    num: int = 0,
    sections: Sequence[int] = (),
) -> list[Tensor]:
    axis = _chosen_axis(axis_tensor, axis, x.ndim)
    sections = integers_from(None, sections_tensor_list, sections, hints_in(sections))
    start, parts = 0, []
    for size in _split_sizes(x.shape[axis], num, sections):
        parts.append(part(x, axis, start, size))
        start += size
    return parts


def _stacked_lod(out: Array, x: list[Array], x_lod: list[Lod]) -> Lod:
    return lod_if_same_rows(out, x[0], x_lod[0])


@rearrangement("stack", "X*", "Y", lod=_stacked_lod)
def stack(x: list[Tensor], *, axis: int = 0) -> Tensor:
    axis = checked_axis(axis, x[0].ndim + 1)
    if any(other.ndim != x[0].ndim for other in x):
        raise ValueError(f"the inputs differ in rank: {[list(each.shape) for each in x[:4]]}")
    return concatenate([insert_axis(each, axis) for each in x], axis)


@rearrangement("unstack", "X", "Y*")
def unstack(x: Tensor, *, axis: int = 0, num: int) -> list[Tensor]:
    axis = checked_axis(axis, x.ndim)
    if num < 1 or not unify(x.shape[axis], num):
        raise ValueError(f"cannot unstack axis {axis} of {list(x.shape)} into {num} tensors")
    return [at_least_a_vector(drop_axes(part(x, axis, index, 1), [axis])) for index in range(num)]
