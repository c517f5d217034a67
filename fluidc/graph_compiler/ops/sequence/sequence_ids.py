"""Operators on sequences of integers: n-grams, erasing, scattering and masks."""

from collections.abc import Sequence

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import as_numpy_dtype
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import by_samples
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import (
    count_of,
    kept_offsets,
    owners,
    tokens_in,
)
from fluidc.graph_compiler.ops.sizes import integer_in
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe
from fluidc.runtime import arrays
from fluidc.runtime.dimensions import larger
from fluidc.runtime.sequences import as_rows, unfold
from fluidc.runtime.tables import gather_rows, sum_rows


def _windows_spec(x: Spec, *, win_size: int) -> Spec:
    return Spec((x.shape[0], win_size))


@operator("sequence_enumerate", infer=_windows_spec, lod="X", axes=by_samples(), native=True)
def sequence_enumerate(x: Array, x_lod: Lod, *, win_size: int, pad_value: int = 0) -> Array:
    if win_size < 1:
        raise ValueError(f"win_size must be positive, but is {win_size}")
    ids, offsets = tokens_in(x, x_lod, None, "X")
    # `unfold` pads with zeros.
    windows = unfold(ids - pad_value, offsets, 0, win_size) + pad_value
    return windows.astype(x.dtype, copy=False)


def _erased_spec(x: Spec) -> Spec:
    return Spec((-1, 1), lod_level=x.lod_level)


@operator("sequence_erase", outputs="Out Out.lod", infer=_erased_spec, axes=by_samples())
def sequence_erase(x: Array, x_lod: Lod, *, tokens: Sequence[int] = ()) -> tuple[Array, Lod]:
    ids, offsets = tokens_in(x, x_lod, None, "X")
    is_kept = np.isin(ids, tokens, invert=True)
    kept = ids[is_kept].astype(x.dtype, copy=False)
    return kept[:, None], (*x_lod[:-1], kept_offsets(offsets, is_kept))


@operator("sequence_scatter", "X Ids Updates", axes=by_samples("X Ids Updates"), native=True)
def sequence_scatter(x: Array, ids: Array, ids_lod: Lod, updates: Array) -> Array:
    columns, offsets = tokens_in(ids, ids_lod, None, "Ids")
    width = as_rows(x).shape[1]
    if count_of(offsets) != x.shape[0]:
        raise ValueError(f"X has {x.shape[0]} rows, but Ids has {count_of(offsets)} sequences")
    if updates.size != columns.size or updates.dtype != x.dtype:
        raise ValueError(f"expected one {x.dtype} update for each id, but got {describe(updates)}")
    checked = arrays.checked_integers(columns, 0, width - 1)
    if checked is None:
        outside = columns[(columns < 0) | (columns >= width)]
        raise ValueError(f"each id must be in [0, {width}), not {outside[0]}")
    places = owners(offsets, columns.size) * width + checked
    return x + sum_rows(places, updates.ravel(), x.size).reshape(x.shape)


@sequence_scatter.gradient("X Updates")
def sequence_scatter_grad(
    ids: Array, ids_lod: Lod, updates_shape: Shape, d_out: Array
) -> tuple[Array, Array]:
    columns, offsets = tokens_in(ids, ids_lod, None, "Ids")
    places = owners(offsets, columns.size) * as_rows(d_out).shape[1] + columns
    return d_out, gather_rows(d_out.ravel(), places).reshape(updates_shape)


def _mask_spec(x: Spec, max_len_tensor: Spec | None, *, maxlen: int, out_dtype: int) -> Spec:
    return Spec((*x.shape, max(maxlen, -1) if max_len_tensor is None else -1), out_dtype)


@operator("sequence_mask", "X MaxLenTensor?", "Y", infer=_mask_spec, axes=by_samples(), native=True)
def sequence_mask(
    x: Array, max_len_tensor: Array | None, *, maxlen: int = -1, out_dtype: int
) -> Array:
    if max_len_tensor is not None:
        maxlen = integer_in(max_len_tensor)
    if maxlen < 0:
        maxlen = larger(arrays.largest_in(x), 0)
    return arrays.converted(arrays.positions(maxlen) < x[..., None], as_numpy_dtype(out_dtype))


@sequence_mask.row_rule(any_dtype=True)
def sequence_mask_rows(x: Term, *, maxlen: int, out_dtype: int) -> Term:
    dtype = as_numpy_dtype(out_dtype)
    if maxlen < 0 or (dtype.kind == "f" and dtype != x.region.dtype):
        raise NoCompiledForm(
            f"it needs a maxlen, and a result of bools, integers or {x.region.dtype}"
        )
    return (x.region.positions(maxlen) < x.reshape((*x.shape, 1))).seen_as(dtype)
