"""The operators of click-through models.

`cvm` and `data_norm` hand counts to the optimizer in place of some gradients, as Fluid's do.
"""

import math
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.axes import total
from fluidc.graph_compiler.ops.algebra.pointwise import log1p
from fluidc.graph_compiler.ops.axis_rules import by_samples, row_by_row
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.nesting import rows_of_items
from fluidc.graph_compiler.ops.sequence.ragged import count_of, kept_offsets, lengths_of, repeated
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape, integer_in
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe, row_offsets
from fluidc.runtime import arrays
from fluidc.runtime.keys import generator

# A slot whose count of shows is nearer to 0 than this is empty.
_LEAST_SHOWS = 1e-7


def _cvm_shape(x: Shape, cvm: Shape, use_cvm: bool) -> Shape:
    check_shape("the input", x, (-1, -1))
    check_shape("cvm", cvm, (-1, 2))
    if 0 <= x[1] < 2:
        raise ValueError(f"the input must begin with 2 columns of counts, but has {x[1]}")
    return x if use_cvm or x[1] < 0 else (x[0], x[1] - 2)


def _cvm_spec(x: Spec, cvm: Spec, *, use_cvm: bool) -> Spec:
    return Spec(_cvm_shape(x.shape, cvm.shape, use_cvm))


@operator("cvm", "X CVM", "Y", infer=_cvm_spec, lod="X", axes=row_by_row("X CVM"), native=True)
def continuous_values(x: Array, cvm: Array, *, use_cvm: bool = True) -> Array:
    check_floats(x, cvm)
    _cvm_shape(x.shape, cvm.shape, use_cvm)
    if not use_cvm:
        return x[:, 2:]
    shows, clicks = log1p(x[:, :1]), log1p(x[:, 1:2])
    return arrays.concatenate([shows, clicks - shows, x[:, 2:]], 1)


@continuous_values.gradient("X")
def continuous_values_grad(x: Array, x_lod: Lod, cvm: Array, d_y: Array, *, use_cvm: bool) -> Array:
    rows = x.shape[0]
    check_shape("cvm", cvm.shape, (count_of(x_lod[-1]) if x_lod else rows, 2))
    counts = repeated(cvm, row_offsets(x_lod, rows), rows) if x_lod else cvm
    return arrays.concatenate([counts, d_y[:, 2:] if use_cvm else d_y], 1)


def _is_shown(x: Array, slot_dim: int) -> Array:
    """For each element, whether the first column of its slot is other than 0."""
    if x.shape[1] % slot_dim:
        raise ValueError(f"slot_dim must divide the {x.shape[1]} columns, but is {slot_dim}")
    is_shown = np.abs(x[:, ::slot_dim, None]) >= _LEAST_SHOWS
    return arrays.broadcast_to(is_shown, (*is_shown.shape[:2], slot_dim)).reshape(x.shape)


def _column_sums(x: Array) -> Array:
    return total(x, (0,))[0]


def _data_norm_spec(x: Spec) -> Spec:
    check_shape("the input", x.shape, (-1, -1))
    return Spec(x.shape)


@operator(
    "data_norm",
    "X BatchSize BatchSum BatchSquareSum scale_w? bias?",
    "Y",
    infer=_data_norm_spec,
    lod="X",
    axes=row_by_row(),
    spare="Means Scales",
    native=True,
)
def data_norm(
    x: Array,
    batch_size: Array,
    batch_sum: Array,
    batch_square_sum: Array,
    scale_w: Array | None,
    bias: Array | None,
    *,
    epsilon: float = 1e-4,
    slot_dim: int = -1,
    enable_scale_and_shift: bool = False,
) -> Array:
    check_floats(x, batch_size, batch_sum, batch_square_sum, scale_w, bias)
    check_shape("the input", x.shape, (-1, -1))
    for vector in (batch_size, batch_sum, batch_square_sum, scale_w, bias):
        if vector is not None:
            check_shape("each parameter", vector.shape, x.shape[1:])
    y = (x - batch_sum / batch_size) * np.sqrt(batch_size / batch_square_sum)
    if enable_scale_and_shift:
        if scale_w is None or bias is None:
            raise ValueError("enable_scale_and_shift needs the inputs scale_w and bias")
        y = y * scale_w + bias
    return y * _is_shown(x, slot_dim) if slot_dim > 0 else y


@data_norm.gradient("X BatchSize BatchSum BatchSquareSum scale_w bias")
def data_norm_grad(
    x: Array,
    batch_size: Array,
    batch_sum: Array,
    batch_square_sum: Array,
    scale_w: Array,
    d_y: Array,
    *,
    epsilon: float,
    slot_dim: int,
    enable_scale_and_shift: bool,
) -> tuple[Array | None, ...]:
    centred, scales = x - batch_sum / batch_size, np.sqrt(batch_size / batch_square_sum)
    counted = (
        _is_shown(x, slot_dim).astype(x.dtype) if slot_dim > 0 else arrays.full(x.shape, 1, x.dtype)
    )
    count, d_y = _column_sums(counted), d_y * counted
    sums = [count, _column_sums(x * counted), _column_sums(centred * centred * counted)]
    if slot_dim > 0:
        sums = [each / np.maximum(count, 1) for each in sums]
    sums[2] = sums[2] + count * epsilon
    if not enable_scale_and_shift:
        return d_y * scales, *sums, None, None
    return d_y * scales * scale_w, *sums, _column_sums(d_y * centred * scales), _column_sums(d_y)


def _filter_specs(ins: Spec) -> tuple[Spec, Spec]:
    check_shape("ins", ins.shape, (-1, -1))
    return Spec((-1, ins.shape[1]), lod_level=1), Spec((-1, 1), "float32", 1)


@operator(
    "filter_by_instag",
    "Ins Ins_tag Filter_tag",
    "Out Out.lod LossWeight LossWeight.lod saved",
    infer=_filter_specs,
    spare="IndexMap",
)
def filter_by_instag(
    ins: Array,
    ins_lod: Lod,
    ins_tag: Array,
    ins_tag_lod: Lod,
    filter_tag: Array,
    *,
    is_lod: bool,
    out_val_if_empty: int = 0,
) -> tuple[Array, Lod, Array, Lod, Array]:
    """Saves the rows that are kept."""
    check_shape("ins", ins.shape, (-1, -1))
    if ins_tag.dtype.kind not in "iu" or ins_tag.size != len(ins_tag):
        raise ValueError(f"ins_tag must have one integer a row, but is {describe(ins_tag)}")
    offsets = row_offsets(ins_lod, len(ins), "ins") if is_lod else np.arange(len(ins) + 1)
    tags = np.arange(len(ins_tag) + 1)
    tags = row_offsets(ins_tag_lod, len(ins_tag), "ins_tag") if ins_tag_lod else tags
    if len(tags) != len(offsets):
        raise ValueError(f"there are {len(offsets) - 1} instances, but tags for {len(tags) - 1}")
    kept = np.flatnonzero(lengths_of(kept_offsets(tags, np.isin(ins_tag.ravel(), filter_tag))))
    rows, lod = rows_of_items((offsets,), kept)
    if not len(kept):
        filler, lod = np.full((1, ins.shape[1]), out_val_if_empty, ins.dtype), (np.arange(2),)
        return filler, lod, np.zeros((1, 1), np.float32), lod, rows
    return ins[rows], lod, np.ones((len(kept), 1), np.float32), (np.arange(len(kept) + 1),), rows


@filter_by_instag.gradient("Ins")
def filter_by_instag_grad(ins_shape: Shape, saved: Array, d_out: Array) -> Array:
    d_ins = np.zeros(ins_shape, d_out.dtype)
    d_ins[saved] = d_out[: len(saved)]
    return d_ins


def _shuffle_specs(x: Spec) -> tuple[Spec, Spec, Spec]:
    return Spec(x.shape), Spec((-1,), "int64"), Spec((1,), "int64")


def _last_axis_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@operator(
    "shuffle_batch", "X Seed", "Out ShuffleIdx SeedOut", infer=_shuffle_specs, lod={"Out": "X"}
)
def shuffle_batch(x: Array, seed: Array) -> tuple[Array, Array, Array]:
    """Each run draws the next one's seed, so a checkpoint resumes the same series."""
    random, rows = generator(integer_in(seed) % 2**64), _last_axis_rows(x)
    order = random.permutation(len(rows))
    return rows[order].reshape(x.shape), order, random.integers(2**63, size=1)


@shuffle_batch.gradient("X")
def shuffle_batch_grad(shuffle_idx: Array, d_out: Array) -> Array:
    d_x = np.empty(d_out.shape, d_out.dtype)
    _last_axis_rows(d_x)[shuffle_idx] = _last_axis_rows(d_out)
    return d_x


def _pooled_embedding_spec(w: Spec, ids: Spec, *, combiner: str) -> Spec:
    if combiner != "sum":
        raise ValueError(f"combiner must be 'sum', but is {combiner!r}")
    check_shape("the table", w.shape, (-1, -1))
    if len(ids.shape) < 2 or ids.shape[-1] != 1 or -1 in ids.shape[1:]:
        raise ValueError(f"the ids must be [rows, ..., 1], but are {list(ids.shape)}")
    return Spec((-1, math.prod(ids.shape[1:]) * w.shape[1]))


@operator(
    "fused_embedding_seq_pool",
    "W Ids",
    infer=_pooled_embedding_spec,
    axes=by_samples("Ids"),
    composite=True,
)
def fused_embedding_seq_pool(
    build: Any,
    w: Any,
    ids: Any,
    *,
    combiner: str = "sum",
    padding_idx: int = -1,
    is_sparse: bool = False,
) -> Any:
    vectors = build("lookup_table", w, ids, padding_idx=padding_idx, is_sparse=is_sparse)
    return build("flatten", build("sequence_pool", vectors, pooltype="SUM"), axis=1)
