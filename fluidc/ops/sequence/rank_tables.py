"""The operators that Paddle builds a DynamicRNN from. They are here to run its saved models."""

from fluidc.graph.dtypes import VarType
from fluidc.ops.control.tensor_arrays import position_of
from fluidc.ops.registry import Spec, operator
from fluidc.ops.sequence.nesting import Ranking, first_items, item_count, take_items
from fluidc.ops.values import Array, Item, Lod, TensorArray, innermost_offsets, offsets_of


@operator("lod_rank_table", infer=lambda: Spec((), type=VarType.LOD_RANK_TABLE))
def lod_rank_table(x_lod: Lod, *, level: int = 0) -> Ranking:
    innermost_offsets(x_lod)
    if not 0 <= level < len(x_lod):
        raise ValueError(f"level is {level}, but X has {len(x_lod)} levels of LoD")
    return Ranking(x_lod[level], x_lod[:level])


@operator("max_sequence_len", "RankTable", infer=lambda: Spec((1,), "int64"))
def max_sequence_len(rank_table: Ranking) -> Array:
    return offsets_of([rank_table.longest])[1:]


@operator("lod_tensor_to_array", "X RankTable")
def lod_tensor_to_array(x: Array, x_lod: Lod, rank_table: Ranking) -> TensorArray:
    inner = x_lod[len(rank_table.outer) + 1 :]
    steps = range(max(rank_table.longest, 1))
    return TensorArray([take_items(x, inner, rank_table.items_at(step)) for step in steps])


@operator("array_to_lod_tensor", "X RankTable", "Out Out.lod")
def array_to_lod_tensor(x: TensorArray, rank_table: Ranking) -> Item:
    return rank_table.restore(x.items())[0]


@operator("shrink_rnn_memory", "X I RankTable", "Out Out.lod")
def shrink_rnn_memory(x: Array, x_lod: Lod, i: Array, rank_table: Ranking) -> Item:
    return first_items(x, x_lod, rank_table.running(position_of(i)))


@operator("reorder_lod_tensor_by_rank", "X RankTable", "Out Out.lod")
def reorder_lod_tensor_by_rank(x: Array, x_lod: Lod, rank_table: Ranking) -> Item:
    if item_count(x, x_lod) != len(rank_table.order):
        raise ValueError(f"X must have one entry for each of {len(rank_table.order)} sequences")
    return take_items(x, x_lod, rank_table.order)
