"""The operators that Paddle builds a DynamicRNN from."""

import numpy as np

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.control.tensor_arrays import position_of
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.nesting import (
    Ranking,
    first_items,
    item_count,
    rows_of_items,
    take_items,
)
from fluidc.graph_compiler.ops.sparse_list import SparseList
from fluidc.graph_compiler.ops.values import (
    Array,
    ArrayGradient,
    Item,
    Lod,
    Shape,
    TensorArray,
    innermost_offsets,
    offsets_of,
)


@operator("lod_rank_table", infer=lambda: Spec((), type=VarType.LOD_RANK_TABLE))
def lod_rank_table(x_lod: Lod, *, level: int = 0) -> Ranking:
    innermost_offsets(x_lod)
    if not 0 <= level < len(x_lod):
        raise ValueError(f"level is {level}, but X has {len(x_lod)} levels of LoD")
    return Ranking(x_lod[level], x_lod[:level])


@operator("max_sequence_len", "RankTable", infer=lambda: Spec((1,), "int64"))
def max_sequence_len(rank_table: Ranking) -> Array:
    return offsets_of([rank_table.longest])[1:]


def _steps_spec(x: Spec) -> Spec:
    levels = max((x.lod_level or 0) - 1, 0)
    return Spec((-1, *x.shape[1:]), lod_level=levels, type=VarType.LOD_TENSOR_ARRAY)


def _sequences_spec(x: Spec) -> Spec:
    return Spec((-1, *x.shape[1:]), lod_level=(x.lod_level or 0) + 1)


def _items_spec(x: Spec) -> Spec:
    return Spec((-1, *x.shape[1:]), lod_level=x.lod_level)


def _rows_at(step: int, lod: Lod, rank_table: Ranking) -> Array:
    return rows_of_items(lod[len(rank_table.outer) + 1 :], rank_table.items_at(step))[0]


@operator("lod_tensor_to_array", "X RankTable", infer=_steps_spec)
def lod_tensor_to_array(x: Array, x_lod: Lod, rank_table: Ranking) -> TensorArray:
    inner = x_lod[len(rank_table.outer) + 1 :]
    if item_count(x, inner) != rank_table.offsets[-1]:
        raise ValueError(
            f"the table has {rank_table.offsets[-1]} steps, but X has {item_count(x, inner)}"
        )
    steps = range(max(rank_table.longest, 1))
    return TensorArray([take_items(x, inner, rank_table.items_at(step)) for step in steps])


@lod_tensor_to_array.gradient("X")
def lod_tensor_to_array_grad(
    x: Array, x_lod: Lod, rank_table: Ranking, d_out: ArrayGradient
) -> Array:
    d_x = np.zeros(x.shape, x.dtype)
    for step in range(rank_table.longest):
        if (part := d_out.get(step)) is not None:
            d_x[_rows_at(step, x_lod, rank_table)] = part
    return d_x


@operator("array_to_lod_tensor", "X RankTable", "Out Out.lod", infer=_sequences_spec)
def array_to_lod_tensor(x: TensorArray, rank_table: Ranking) -> Item:
    return rank_table.restore(x.items())[0]


@array_to_lod_tensor.gradient("X")
def array_to_lod_tensor_grad(out_lod: Lod, rank_table: Ranking, d_out: Array) -> ArrayGradient:
    d_x: ArrayGradient = SparseList()
    for step in range(rank_table.longest):
        d_x = d_x.put(step, d_out[_rows_at(step, out_lod, rank_table)])
    return d_x


@operator("shrink_rnn_memory", "X I RankTable", "Out Out.lod", infer=_items_spec)
def shrink_rnn_memory(x: Array, x_lod: Lod, i: Array, rank_table: Ranking) -> Item:
    return first_items(x, x_lod, rank_table.running(position_of(i)))


@shrink_rnn_memory.gradient("X")
def shrink_rnn_memory_grad(x_shape: Shape, d_out: Array) -> Array:
    d_x = np.zeros(x_shape, d_out.dtype)
    d_x[: len(d_out)] = d_out
    return d_x


@operator("reorder_lod_tensor_by_rank", "X RankTable", "Out Out.lod", infer=_items_spec)
def reorder_lod_tensor_by_rank(x: Array, x_lod: Lod, rank_table: Ranking) -> Item:
    if item_count(x, x_lod) != len(rank_table.order):
        raise ValueError(f"X must have one entry for each of {len(rank_table.order)} sequences")
    return take_items(x, x_lod, rank_table.order)


@reorder_lod_tensor_by_rank.gradient("X")
def reorder_lod_tensor_by_rank_grad(x_lod: Lod, rank_table: Ranking, d_out: Array) -> Array:
    d_x = np.empty(d_out.shape, d_out.dtype)
    d_x[rows_of_items(x_lod, rank_table.order)[0]] = d_out
    return d_x
