"""The parts for writing a loop over sequences by hand, from the longest to the shortest."""

from fluidc.graph.dtypes import VarType
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.creation import constant
from fluidc.layers.integers import integer

__all__ = [
    "array_to_lod_tensor",
    "lod_rank_table",
    "lod_tensor_to_array",
    "max_sequence_len",
    "reorder_lod_tensor_by_rank",
    "shrink_memory",
]


def _table(value: Variable, layer: str) -> Variable:
    if check_variable(value, "the table", layer).type != VarType.LOD_RANK_TABLE:
        raise TypeError(f"{layer}: the table must come from lod_rank_table, but is {value}")
    return value


def _by_rank(kind: str, x: Variable, table: Variable) -> Variable:
    return emit(kind, {"X": x, "RankTable": _table(table, kind)})


def lod_rank_table(x: Variable, level: int = 0) -> Variable:
    """The sequences at one level of `x`, ordered by falling length. Ties keep their order."""
    attrs = {"level": integer(level, "level", "lod_rank_table")}
    return constant(Layer("lod_rank_table"), "lod_rank_table", {"X": x}, attrs)


def max_sequence_len(rank_table: Variable) -> Variable:
    """The length of the table's longest sequence, as int64 `[1]`."""
    kind = "max_sequence_len"
    return constant(Layer(kind), kind, {"RankTable": _table(rank_table, kind)}, {})


def lod_tensor_to_array(x: Variable, table: Variable) -> Variable:
    """An array whose entry t has step t of each sequence that has one, in the table's order."""
    return _by_rank("lod_tensor_to_array", x, table)


def array_to_lod_tensor(x: Variable, table: Variable) -> Variable:
    """The inverse of `lod_tensor_to_array`."""
    if check_variable(x, "x", "array_to_lod_tensor").type != VarType.LOD_TENSOR_ARRAY:
        raise TypeError(f"array_to_lod_tensor: x must be a tensor array, but is {x}")
    return _by_rank("array_to_lod_tensor", x, table)


def reorder_lod_tensor_by_rank(x: Variable, rank_table: Variable) -> Variable:
    """The sequences of `x`, or without LoD its rows, in the table's order."""
    return _by_rank("reorder_lod_tensor_by_rank", x, rank_table)


def shrink_memory(x: Variable, i: Variable, table: Variable) -> Variable:
    """The first rows or sequences of `x`: one for each of the table's that has a step `i`."""
    inputs = {"X": x, "I": i, "RankTable": _table(table, "shrink_memory")}
    return Layer("shrink_memory").op("shrink_rnn_memory", inputs)
