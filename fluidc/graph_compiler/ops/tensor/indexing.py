"""Reading and writing the elements that a tensor of indices names."""

import math

import numpy as np

from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype
from fluidc.graph_compiler.ops.algebra import moves
from fluidc.graph_compiler.ops.algebra.moves import checked_indices, positions
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.rearrangements import rearrangement
from fluidc.graph_compiler.ops.axis_rules import row_by_row
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Reach, Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import (
    check_dtypes,
    check_shape,
    lod_if_same_rows,
    unify,
    with_size,
)
from fluidc.graph_compiler.ops.tensor.shaping import at_least_a_vector
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime.tables import add_up_rows, gather_rows, sum_rows, with_rows


def _vector(index: Tensor, size: int) -> Tensor:
    is_column = index.ndim == 2 and unify(index.shape[1], 1)
    if index.ndim != 1 and not is_column:
        raise ValueError(f"the index must be [N] or [N, 1], but is {list(index.shape)}")
    return checked_indices(moves.drop_axes(index, [1]) if is_column else index, size)


@rearrangement("gather", "X Index", partial=True, reach=Reach.CHECKED)
def gather(x: Tensor, index: Tensor) -> Tensor:
    return moves.take(x, _vector(index, x.shape[0]), 0)


@rearrangement("index_select", "X Index", partial=True, lod=lod_if_same_rows, reach=None)
def index_select(x: Tensor, index: Tensor, *, dim: int = 0) -> Tensor:
    axis = checked_axis(dim, x.ndim)
    return moves.take(x, _vector(index, x.shape[axis]), axis)


@rearrangement("take", "X Index", partial=True, reach=Reach.CHECKED, internal=True)
def take(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    """As NumPy's, for indices of any shape that are not negative."""
    axis = checked_axis(axis, x.ndim)
    return moves.take(x, checked_indices(index, x.shape[axis]), axis)


def _as_table(shape: Shape, index: Tensor) -> tuple[Shape, Tensor]:
    """`shape` as a table of what the coordinates along the last axis of `index` address.

    And the ids of those rows.
    """
    depth = index.shape[-1]
    if depth > len(shape):
        raise ValueError(f"{depth} coordinates are too many for {list(shape)}")
    # Without coordinates, each entry addresses the whole tensor.
    zero = moves.reshape(positions(1, index), (1,) * index.ndim)
    ids = moves.broadcast(zero, (*index.shape[:-1], 1))
    for axis in range(depth):
        coordinates = moves.part(index, index.ndim - 1, axis, 1)
        ids = ids * shape[axis] + checked_indices(coordinates, shape[axis], "coordinate")
    return (math.prod(shape[:depth]), *shape[depth:]), moves.drop_axes(ids, [index.ndim - 1])


def _gathered_nd(x: Tensor, index: Tensor) -> Tensor:
    table, ids = _as_table(x.shape, index)
    return at_least_a_vector(moves.take(moves.reshape(x, table), ids, 0))


def _with_unknown_depth(x: Spec, index: Spec) -> Spec:
    return Spec(index.shape[:-1] + x.shape, lod_level=x.lod_level)


@rearrangement(
    "gather_nd",
    "X Index",
    partial=True,
    lod=lod_if_same_rows,
    undecided=_with_unknown_depth,
    reach=None,
)
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    return _gathered_nd(x, index)


@operator("scatter_nd_add", "X Index Updates", lod="X", native=True)
def scatter_nd_add(x: Array, index: Array, updates: Array) -> Array:
    check_dtypes(x, updates)
    (height, *row), ids = _as_table(x.shape, index)
    check_shape("updates", updates.shape, (*ids.shape, *row) or (1,))
    return x + add_up_rows(ids, updates.reshape((*ids.shape, *row)), height).reshape(x.shape)


@scatter_nd_add.gradient("X Updates")
def scatter_nd_add_grad(index: Array, d_out: Array, wanted: Wanted) -> tuple[Array, Array | None]:
    return d_out, _gathered_nd(d_out, index) if wanted[1] else None


@operator("put_rows", "X Ids Updates", infer=lambda x: Spec(x.shape), internal=True, native=True)
def put_rows(x: Array, ids: Array, updates: Array, *, combine: str = "") -> Array:
    """See `with_rows`. Only imported models have it, so it has no gradient."""
    return with_rows(x, _vector(ids, x.shape[0]), updates, combine)


def _last_of_each(ids: Array) -> Array:
    """The positions of the ids that do not come again."""
    return len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]


@operator("scatter", "X Ids Updates")
def scatter(x: Array, ids: Array, updates: Array, *, overwrite: bool = True) -> Array:
    ids = _vector(ids, len(x))
    check_dtypes(x, updates)
    check_shape("updates", updates.shape, with_size(x.shape, 0, len(ids)))
    out = x.copy()
    if overwrite:
        last = _last_of_each(ids)
        out[ids[last]] = updates[last]
    else:
        rows, slots = np.unique(ids, return_inverse=True)
        out[rows] = sum_rows(slots, updates, len(rows))
    return out


@scatter.gradient("X Updates")
def scatter_grad(
    ids: Array, d_out: Array, wanted: Wanted, *, overwrite: bool
) -> tuple[Array | None, Array]:
    ids, d_x = ids.ravel(), None
    if wanted[0]:
        d_x = d_out.copy()
        d_x[ids] = 0
    d_updates = gather_rows(d_out, ids)
    if overwrite:
        d_updates[np.delete(np.arange(len(ids)), _last_of_each(ids))] = 0
    return d_x, d_updates


@rearrangement("multiplex", "X* Ids", axes=row_by_row("X Ids"), reach=None)
def multiplex(x: list[Tensor], ids: Tensor) -> Tensor:
    rows, choices = x[0].shape[0], _vector(ids, len(x))
    for other in x[1:]:
        check_shape("every input", other.shape, x[0].shape)
    check_shape("the index", choices.shape, (rows,))
    places = moves.reshape(choices * rows + positions(rows, ids), (rows,))
    return moves.take(moves.concatenate(x, 0), places, 0)


@operator(
    "where_index", "Condition", infer=lambda condition: Spec((-1, len(condition.shape)), "int64")
)
def where_index(condition: Array) -> Array:
    return np.argwhere(condition).astype(np.int64, copy=False)


def _unique_with_counts_specs(x: Spec, *, dtype: int) -> tuple[Spec, ...]:
    return Spec((-1,)), Spec(x.shape, dtype), Spec((-1,), dtype)


@operator("unique_with_counts", "X", "Out Index Count", infer=_unique_with_counts_specs)
def unique_with_counts(x: Array, *, dtype: int = VarType.INT32) -> tuple[Array, ...]:
    check_shape("the input", x.shape, (-1,))
    _, first, slots, counts = np.unique(
        x, return_index=True, return_inverse=True, return_counts=True
    )
    order, integers = first.argsort(), as_numpy_dtype(dtype)
    return x[first[order]], order.argsort()[slots].astype(integers), counts[order].astype(integers)


def _unique_specs(x: Spec, *, dtype: int) -> tuple[Spec, ...]:
    return _unique_with_counts_specs(x, dtype=dtype)[:2]


@operator("unique", "X", "Out Index", infer=_unique_specs)
def unique(x: Array, *, dtype: int = VarType.INT32) -> tuple[Array, ...]:
    return unique_with_counts(x, dtype=dtype)[:2]
