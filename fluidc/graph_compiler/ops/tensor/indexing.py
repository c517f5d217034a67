"""Reading and writing the elements that a tensor of indices names."""

import math

import numpy as np

from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype
from fluidc.graph_compiler.ops.algebra.checked import taken
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Reach, Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import check_dtypes, check_shape, lod_if_same_rows, with_size
from fluidc.graph_compiler.ops.values import (
    Array,
    Lod,
    Pieces,
    SelectedRows,
    Shape,
    add_rows,
    describe,
)
from fluidc.runtime import arrays
from fluidc.runtime.tables import gather_rows, sum_rows, take_rows


def checked_indices(
    index: Array, size: int, name: str = "index", ignored: int | None = None
) -> Array:
    """`index` as int64, each entry of which is in `range(size)`. Any that are `ignored` become
    -1.
    """
    if index.dtype.kind not in "iu":
        raise ValueError(f"the {name} must hold integers, but is {describe(index)}")
    checked = arrays.checked_integers(index, 0, size - 1, ignored)
    if checked is not None:
        return checked
    position = np.argwhere(((index < 0) | (index >= size)) & (index != ignored))[0].tolist()
    raise ValueError(
        f"{name} {index[tuple(position)]} at position {position} is outside the valid range "
        f"[0, {size})"
    )


def _index_count(shape: Shape) -> int:
    if shape[1:] not in ((), (1,), (-1,)):
        raise ValueError(f"the index must be [N] or [N, 1], but is {list(shape)}")
    return shape[0]


def _vector(index: Array, size: int) -> Array:
    return checked_indices(index.reshape(_index_count(index.shape)), size)


def _gather_spec(x: Spec, index: Spec) -> Spec:
    return Spec(with_size(x.shape, 0, _index_count(index.shape)))


@operator("gather", "X Index", infer=_gather_spec, native=True)
def gather(x: Array, index: Array) -> Array:
    return take_rows(x, _vector(index, x.shape[0]))


@gather.gradient("X", partial="X")
def gather_grad(x_shape: Shape, index: Array, d_out: Array) -> SelectedRows:
    return SelectedRows(_vector(index, x_shape[0]), d_out, x_shape[0])


@gather.row_rule(any_dtype=True, reach=Reach.CHECKED)
def gather_row_rule(x: Term, index: Term) -> Term:
    return taken(x, 0, index, _gather_spec(Spec(x.shape), Spec(index.shape)).shape)


def _index_select_spec(x: Spec, index: Spec, *, dim: int) -> Spec:
    shape = with_size(x.shape, checked_axis(dim, len(x.shape)), _index_count(index.shape))
    return Spec(shape, lod_level=x.lod_level)


@operator("index_select", "X Index", "Out Out.lod", infer=_index_select_spec)
def index_select(x: Array, x_lod: Lod, index: Array, *, dim: int = 0) -> tuple[Array, Lod]:
    out = x.take(_vector(index, x.shape[checked_axis(dim, x.ndim)]), dim)
    return out, lod_if_same_rows(out, x, x_lod)


@index_select.gradient("X", partial="X")
def index_select_grad(x_shape: Shape, index: Array, d_out: Array, *, dim: int) -> Pieces:
    def add_to(whole: Array) -> None:
        add_rows(whole.swapaxes(0, dim), index.ravel(), d_out.swapaxes(0, dim))

    return Pieces(x_shape, d_out.dtype, [(add_to,)])


def _addressed(shape: Shape, index: Shape) -> Shape:
    """The shape of what coordinates along the last axis of `index` pick from `shape`."""
    if index[-1] > len(shape):
        raise ValueError(f"{index[-1]} coordinates are too many for {list(shape)}")
    return index[:-1] + shape[max(index[-1], 0) :] or (1,)


def _as_table(shape: Shape, index: Array) -> tuple[Shape, Array]:
    """`shape` as a table whose rows are what `index` addresses, and the ids of those rows."""
    depth = index.shape[-1]
    ids = np.zeros(math.prod(index.shape[:-1]), np.int64)
    for axis in range(depth):
        coordinates = checked_indices(index[..., axis : axis + 1], shape[axis], "coordinate")
        ids = ids * shape[axis] + coordinates.ravel()
    return (math.prod(shape[:depth]), math.prod(shape[depth:])), ids


def _gathered_nd(x: Array, index: Array) -> Array:
    shape = _addressed(x.shape, index.shape)
    table, ids = _as_table(x.shape, index)
    return gather_rows(x.reshape(table), ids).reshape(shape)


def _summed_nd(shape: Shape, index: Array, values: Array) -> Array:
    (height, width), ids = _as_table(shape, index)
    return sum_rows(ids, values.reshape(len(ids), width), height).reshape(shape)


def _gather_nd_spec(x: Spec, index: Spec) -> Spec:
    return Spec(_addressed(x.shape, index.shape), lod_level=x.lod_level)


@operator("gather_nd", "X Index", "Out Out.lod", infer=_gather_nd_spec)
def gather_nd(x: Array, x_lod: Lod, index: Array) -> tuple[Array, Lod]:
    out = _gathered_nd(x, index)
    return out, lod_if_same_rows(out, x, x_lod)


@gather_nd.gradient("X", partial="X")
def gather_nd_grad(x_shape: Shape, index: Array, d_out: Array) -> Pieces:
    (height, width), ids = _as_table(x_shape, index)

    def add_to(whole: Array) -> None:
        add_rows(whole.reshape(height, width), ids, d_out.reshape(len(ids), width))

    return Pieces(x_shape, d_out.dtype, [(add_to,)])


@operator("scatter_nd_add", "X Index Updates", lod="X")
def scatter_nd_add(x: Array, index: Array, updates: Array) -> Array:
    check_dtypes(x, updates)
    check_shape("updates", updates.shape, _addressed(x.shape, index.shape))
    return x + _summed_nd(x.shape, index, updates)


@scatter_nd_add.gradient("X Updates")
def scatter_nd_add_grad(index: Array, d_out: Array, wanted: Wanted) -> tuple[Array, Array | None]:
    return d_out, _gathered_nd(d_out, index) if wanted[1] else None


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


@operator("multiplex", "X* Ids")
def multiplex(x: list[Array], ids: Array) -> Array:
    check_dtypes(*x)
    ids, candidates = _vector(ids, len(x)), np.stack(x)
    check_shape("the index", ids.shape, x[0].shape[:1])
    return candidates[ids, np.arange(len(ids))]


@multiplex.gradient("X")
def multiplex_grad(x_shape: list[Shape], ids: Array, d_out: Array) -> list[Array]:
    d_x = np.zeros((len(x_shape), *d_out.shape), d_out.dtype)
    d_x[ids.ravel(), np.arange(len(ids))] = d_out
    return list(d_x)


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
    _, first, slots, counts = np.unique(x, True, True, True)
    order, integers = first.argsort(), as_numpy_dtype(dtype)
    return x[first[order]], order.argsort()[slots].astype(integers), counts[order].astype(integers)


def _unique_specs(x: Spec, *, dtype: int) -> tuple[Spec, ...]:
    return _unique_with_counts_specs(x, dtype=dtype)[:2]


@operator("unique", "X", "Out Index", infer=_unique_specs)
def unique(x: Array, *, dtype: int = VarType.INT32) -> tuple[Array, ...]:
    return unique_with_counts(x, dtype=dtype)[:2]
