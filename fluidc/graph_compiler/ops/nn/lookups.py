"""From ids and positions to vectors: embeddings, one-hot codes and sinusoids."""

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype
from fluidc.graph_compiler.ops.algebra.checked import require, taken
from fluidc.graph_compiler.ops.algebra.moves import checked_indices
from fluidc.graph_compiler.ops.algebra.pointwise import cos, equal, sin, times
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import along_last, by_samples, element_wise
from fluidc.graph_compiler.ops.registry import Reach, Spec, operator
from fluidc.graph_compiler.ops.sequence import ragged
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape, integer_in
from fluidc.graph_compiler.ops.values import Array, Lod, SelectedRows, Shape, row_offsets
from fluidc.runtime import arrays, sequences, tables
from fluidc.runtime.dimensions import fixed, is_static

NO_PADDING = -1


def _without_last_one(ids: Shape, alternative: str) -> Shape:
    if ids[-1:] != (1,):
        raise ValueError(
            f"the ids must have a last axis of 1, but are {list(ids)}; "
            f"{alternative} takes ids of any shape"
        )
    return ids[:-1]


def _padding(padding_idx: int) -> int | None:
    return None if padding_idx == NO_PADDING else padding_idx


def _lookup_spec(w: Spec, ids: Spec) -> Spec:
    check_shape("the table", w.shape, (-1, -1))
    return Spec((*_without_last_one(ids.shape, "fluid.embedding"), w.shape[1]))


def _lookup_v2_spec(w: Spec, ids: Spec) -> Spec:
    check_shape("the table", w.shape, (-1, -1))
    return Spec((*ids.shape, w.shape[1]))


@operator(
    "lookup_table", "W Ids", infer=_lookup_spec, lod="Ids", axes=along_last("Ids"), native=True
)
def lookup_table(
    w: Array, ids: Array, *, padding_idx: int = NO_PADDING, is_sparse: bool = False
) -> Array:
    shape = _without_last_one(ids.shape, "fluid.embedding")
    return tables.gather_rows(w, ids, _padding(padding_idx)).reshape(shape + w.shape[1:])


@operator(
    "lookup_table_v2",
    "W Ids",
    infer=_lookup_v2_spec,
    lod="Ids",
    axes=element_wise("Ids"),
    native=True,
)
def lookup_table_v2(
    w: Array, ids: Array, *, padding_idx: int = NO_PADDING, is_sparse: bool = False
) -> Array:
    return tables.gather_rows(w, ids, _padding(padding_idx))


@lookup_table.gradient("W", partial="W")
@lookup_table_v2.gradient("W", partial="W")
def lookup_table_grad(
    w_shape: Shape, ids: Array, d_out: Array, *, padding_idx: int
) -> SelectedRows:
    return table_gradient(w_shape, ids, d_out, padding_idx)


@lookup_table_v2.row_rule(any_dtype=True, reach=Reach.CHECKED)
def lookup_table_v2_rows(w: Term, ids: Term, *, padding_idx: int) -> Term:
    return taken(w, 0, ids, _lookup_v2_spec(Spec(w.shape), Spec(ids.shape)).shape, padding_idx)


@lookup_table.row_rule(any_dtype=True, reach=Reach.CHECKED)
def lookup_table_rows(w: Term, ids: Term, *, padding_idx: int) -> Term:
    return taken(w, 0, ids, _lookup_spec(Spec(w.shape), Spec(ids.shape)).shape, padding_idx)


def table_gradient(
    shape: Shape, ids: Array, d_rows: Array, padding: int = NO_PADDING
) -> SelectedRows:
    """The gradient of a table of `shape`, from those of the rows that `ids` read."""
    rows = tables.checked_ids(ids.ravel(), shape[0], _padding(padding))
    gradient = SelectedRows(rows, arrays.reshaped(d_rows, (ids.size, *shape[1:])), shape[0])
    return gradient if arrays.is_deferred(rows) else SelectedRows.from_run(*gradient)


def _one_hot_v2_spec(x: Spec, *, depth: int, dtype: int) -> Spec:
    return Spec((*x.shape, depth), dtype)


@operator(
    "one_hot_v2",
    "X depth_tensor?",
    infer=_one_hot_v2_spec,
    lod="X",
    axes=element_wise(),
    native=True,
)
def one_hot_v2(
    x: Array,
    depth_tensor: Array | None,
    *,
    depth: int = -1,
    dtype: int = VarType.FP32,
    allow_out_of_range: bool = False,
) -> Array:
    depth = depth if depth_tensor is None else integer_in(depth_tensor)
    if depth < 1:
        raise ValueError(f"depth must be positive, but is {depth}")
    ids = x if allow_out_of_range and x.dtype.kind in "iu" else checked_indices(x, depth, "id")
    is_hot = equal(arrays.converted(ids, np.int64)[..., None], arrays.positions(depth))
    return arrays.converted(is_hot, as_numpy_dtype(dtype))


def _one_hot_spec(x: Spec, *, depth: int, dtype: int) -> Spec:
    return Spec((*_without_last_one(x.shape, "fluid.one_hot"), depth), dtype)


@operator(
    "one_hot", "X depth_tensor?", infer=_one_hot_spec, lod="X", axes=along_last(), native=True
)
def one_hot(
    x: Array,
    depth_tensor: Array | None,
    *,
    depth: int = -1,
    dtype: int = VarType.FP32,
    allow_out_of_range: bool = False,
) -> Array:
    shape = _without_last_one(x.shape, "fluid.one_hot")
    out = one_hot_v2(
        x, depth_tensor, depth=depth, dtype=dtype, allow_out_of_range=allow_out_of_range
    )
    return out.reshape(*shape, out.shape[-1])


@one_hot_v2.row_rule(any_dtype=True, reach=Reach.CHECKED)
def one_hot_v2_rows(x: Term, *, depth: int, dtype: int, allow_out_of_range: bool) -> Term:
    if x.dtype.kind != "i" or as_numpy_dtype(dtype) != x.region.dtype or depth < 1:
        raise NoCompiledForm(f"it does not turn integers into {x.region.dtype}")
    if not allow_out_of_range:
        require(x, 0, depth)
    return equal(x.reshape((*x.shape, 1)), x.region.positions(depth)).seen_as(x.region.dtype)


@one_hot.row_rule(any_dtype=True, reach=Reach.CHECKED)
def one_hot_rows(x: Term, *, depth: int, dtype: int, allow_out_of_range: bool) -> Term:
    ids = x.reshape(_without_last_one(x.shape, "fluid.one_hot"))
    return one_hot_v2_rows(ids, depth=depth, dtype=dtype, allow_out_of_range=allow_out_of_range)


def _sinusoids(steps: int, width: int) -> Array:
    """In float64. For a fixed number of steps, a trace holds them as a constant."""
    positions = np.arange(steps) if is_static(steps) else arrays.positions(steps)
    # Counting down, a single frequency is the lowest one, as in Fluid.
    angles = positions[:, None] / 10000 ** np.linspace(1, 0, width // 2)[::-1]
    waves = (sin, cos) if arrays.is_deferred(angles) else (np.sin, np.cos)
    return arrays.concatenate([wave(angles) for wave in waves], 1)


@operator("add_position_encoding", lod="X", axes=by_samples(), native=True)
def add_position_encoding(x: Array, x_lod: Lod, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    check_floats(x)
    if x.ndim != (2 if x_lod else 3) or x.shape[-1] % 2:
        raise ValueError("expected [N, T, D], or sequences of [D], where D is even")
    offsets = row_offsets(x_lod, x.shape[0]) if x_lod else None
    steps = x.shape[1] if offsets is None else sequences.longest_of(offsets)
    waves = (beta * _sinusoids(steps, fixed(x.shape[-1]))).astype(x.dtype)
    if offsets is not None:
        starts = arrays.zeros((ragged.count_of(offsets),), np.int64)
        waves = ragged.taken(waves, starts, offsets, x.shape[0])
    return times(x, alpha) + waves


@add_position_encoding.gradient("X")
def add_position_encoding_grad(d_out: Array, *, alpha: float) -> Array:
    return times(d_out, alpha)
