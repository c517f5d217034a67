"""The parts for writing a loop over sequences by hand, from the longest to the shortest."""

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.creation import constant
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType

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
    """The order of a batch's sequences by falling length. Ties keep their order.

    Args:
        x: A variable with a LoD. Its values are not read.
        level: The LoD level whose sequences are ranked. 0 is the outermost.

    Returns:
        A rank table, which is not a tensor, for `lod_tensor_to_array` and its companions.
    """
    attrs = {"level": integer(level, "level", "lod_rank_table")}
    return constant(Layer("lod_rank_table"), "lod_rank_table", {"X": x}, attrs)


def max_sequence_len(rank_table: Variable) -> Variable:
    """The length of a table's longest sequence.

    Args:
        rank_table: A result of `lod_rank_table`.

    Returns:
        int64 `[1]`.
    """
    kind = "max_sequence_len"
    return constant(Layer(kind), kind, {"RankTable": _table(rank_table, kind)}, {})


def lod_tensor_to_array(x: Variable, table: Variable) -> Variable:
    """Regroup sequences by time step.

    Args:
        x: `[N, ...]`, with the lengths that the table was made from.
        table: A result of `lod_rank_table`.

    Returns:
        A tensor array whose entry t has step t of each sequence that has one, in the table's order.
        LoD levels inside the table's stay with the entries.
    """
    return _by_rank("lod_tensor_to_array", x, table)


def array_to_lod_tensor(x: Variable, table: Variable) -> Variable:
    """The inverse of `lod_tensor_to_array`: from time steps back to sequences.

    Args:
        x: A tensor array whose entry t has an item for each sequence that has a step t.
        table: The result of `lod_rank_table` that ordered those items.

    Returns:
        `[N, ...]` with a LoD, and the sequences in their original order.
    """
    if check_variable(x, "x", "array_to_lod_tensor").type != VarType.LOD_TENSOR_ARRAY:
        raise TypeError(f"array_to_lod_tensor: x must be a tensor array, but is {x}")
    return _by_rank("array_to_lod_tensor", x, table)


def reorder_lod_tensor_by_rank(x: Variable, rank_table: Variable) -> Variable:
    """Put a batch in a table's order, longest sequence first.

    Args:
        x: An outermost sequence, or without a LoD a row, for each of the table's sequences.
        rank_table: A result of `lod_rank_table`.

    Returns:
        The same sequences or rows, reordered.
    """
    return _by_rank("reorder_lod_tensor_by_rank", x, rank_table)


def shrink_memory(x: Variable, i: Variable, table: Variable) -> Variable:
    """Drop the states of the sequences that have ended before step `i`.

    Args:
        x: Rows, or sequences, in the table's order.
        i: The step, an integer `[1]` that counts from 0.
        table: A result of `lod_rank_table`.

    Returns:
        The first rows or sequences of `x`, one for each of the table's that is longer than `i`.
    """
    inputs = {"X": x, "I": i, "RankTable": _table(table, "shrink_memory")}
    return Layer("shrink_memory").op("shrink_rnn_memory", inputs)
