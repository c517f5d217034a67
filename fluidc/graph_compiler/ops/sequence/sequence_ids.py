"""Operators on sequences of integers: n-grams, erasing, scattering and masks."""

from collections.abc import Sequence

import numpy as np

from fluidc._kernels.row_copies import unfold
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import as_numpy_dtype
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import (
    as_rows,
    kept_offsets,
    one_integer_each,
    owners,
    tokens_in,
)
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe
from fluidc.runtime.tables import sum_rows


def _windows_spec(x: Spec, *, win_size: int) -> Spec:
    return Spec((x.shape[0], win_size))


@operator("sequence_enumerate", infer=_windows_spec, lod="X")
def sequence_enumerate(x: Array, x_lod: Lod, *, win_size: int, pad_value: int = 0) -> Array:
    if win_size < 1:
        raise ValueError(f"win_size must be positive, but is {win_size}")
    ids, offsets = tokens_in(x, x_lod, None, "X")
    # `unfold` pads with zeros.
    windows = unfold(ids - pad_value, offsets, 0, win_size) + pad_value
    return windows.astype(x.dtype, copy=False)


def _erased_spec(x: Spec) -> Spec:
    return Spec((-1, 1), lod_level=x.lod_level)


@operator("sequence_erase", outputs="Out Out.lod", infer=_erased_spec)
def sequence_erase(x: Array, x_lod: Lod, *, tokens: Sequence[int] = ()) -> tuple[Array, Lod]:
    ids, offsets = tokens_in(x, x_lod, None, "X")
    is_kept = np.isin(ids, tokens, invert=True)
    kept = ids[is_kept].astype(x.dtype, copy=False)
    return kept[:, None], (*x_lod[:-1], kept_offsets(offsets, is_kept))


@operator("sequence_scatter", "X Ids Updates")
def sequence_scatter(x: Array, ids: Array, ids_lod: Lod, updates: Array) -> Array:
    columns, offsets = tokens_in(ids, ids_lod, None, "Ids")
    width = as_rows(x).shape[1]
    if len(offsets) - 1 != len(x):
        raise ValueError(f"X has {len(x)} rows, but Ids has {len(offsets) - 1} sequences")
    if updates.size != len(columns) or updates.dtype != x.dtype:
        raise ValueError(f"expected one {x.dtype} update for each id, but got {describe(updates)}")
    if (outside := (columns < 0) | (columns >= width)).any():
        raise ValueError(f"each id must be in [0, {width}), not {columns[outside][0]}")
    out = sum_rows(owners(offsets) * width + columns, updates.reshape(-1), x.size).reshape(x.shape)
    out += x
    return out


@sequence_scatter.gradient("X Updates")
def sequence_scatter_grad(
    ids: Array, ids_lod: Lod, updates_shape: Shape, d_out: Array
) -> tuple[Array, Array]:
    return d_out, as_rows(d_out)[owners(ids_lod[-1]), ids.reshape(-1)].reshape(updates_shape)


def _mask_spec(x: Spec, max_len_tensor: Spec | None, *, maxlen: int, out_dtype: int) -> Spec:
    return Spec((*x.shape, max(maxlen, -1) if max_len_tensor is None else -1), out_dtype)


@operator("sequence_mask", "X MaxLenTensor?", "Y", infer=_mask_spec)
def sequence_mask(
    x: Array, max_len_tensor: Array | None, *, maxlen: int = -1, out_dtype: int
) -> Array:
    if max_len_tensor is not None:
        maxlen = one_integer_each(max_len_tensor, 1, "maxlen").item()
    if maxlen < 0:
        maxlen = int(x.max(initial=0))
    return (np.arange(maxlen) < x[..., None]).astype(as_numpy_dtype(out_dtype), copy=False)


@sequence_mask.row_rule(any_dtype=True)
def sequence_mask_rows(x: Term, *, maxlen: int, out_dtype: int) -> Term:
    dtype = as_numpy_dtype(out_dtype)
    if maxlen < 0 or (dtype.kind == "f" and dtype != x.region.dtype):
        raise NoCompiledForm(
            f"it needs a maxlen, and a result of bools, integers or {x.region.dtype}"
        )
    return (x.region.positions(maxlen) < x.reshape((*x.shape, 1))).seen_as(dtype)
