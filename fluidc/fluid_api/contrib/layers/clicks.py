"""Layers and running totals for recommendation models."""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api import layers
from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.layers.lookups import table_and_attributes
from fluidc.fluid_api.params.state import state_variable
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.defaults import default_startup_program, program_guard
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.sizes import shapes_agree


def fused_embedding_seq_pool(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    padding_idx: int | None = None,
    combiner: str = "sum",
    param_attr: Any = None,
    dtype: Any = "float32",
) -> Variable:
    """The sum of each sequence's embeddings, like PyTorch's `nn.EmbeddingBag(mode="sum")`.

    Args:
        input: `[N, 1]` integer ids, the rows of B sequences (LoD).
        size: The table's `[rows, width]`.
        is_sparse: Give the table a sparse gradient, of the rows that were read.
        padding_idx: An id that adds nothing and is not trained. A negative one counts from the end.
        combiner: Any but `"sum"` is refused.
        param_attr: For the table.
        dtype: That of the table and the result.

    Returns:
        `[B, width]`.
    """
    layer = Layer("fused_embedding_seq_pool")
    table, attrs = table_and_attributes(layer, size, is_sparse, padding_idx, param_attr, dtype)
    return layer.op(layer.kind, {"Ids": input, "W": table}, {**attrs, "combiner": combiner})


def shuffle_batch(x: Variable, seed: int | Variable | None = None) -> Variable:
    """The vectors along the last axis of `x`, in another random order in each run.

    Args:
        x: `[..., D]`. All axes but the last are shuffled as one.
        seed: Starts the series of orders; by default the startup program draws it. If it is an
            int64 `[1]` variable, each run leaves the next seed in it.

    Returns:
        The shape and dtype of `x`.
    """
    layer, state = Layer("shuffle_batch"), seed
    if not isinstance(state, Variable):
        first = 0 if seed is None else integer(seed, "seed", layer.kind)
        state = state_variable(unique_name.generate("shuffle_batch_seed"), [1], "int64", first)
    if seed is None:
        startup = default_startup_program()
        with program_guard(startup):
            attrs = {"shape": [1], "low": 0, "high": 2**31 - 1, "dtype": int(state.dtype)}
            out = {"Out": startup.global_block().var(state.name)}
            layer.op("randint", {}, attrs, out)
    return layer.op(layer.kind, {"X": x, "Seed": state}, outputs={"SeedOut": state})[0]


def _of_columns(kind: str, input: Any, start_index: int, length: int) -> Variable:
    start, count = integer(start_index, "start_index", kind), integer(length, "length", kind)
    return emit(kind, {"X": input}, start_index=start, length=count)


def partial_concat(input: Sequence[Variable], start_index: int = 0, length: int = -1) -> Variable:
    """The same range of columns from each input, side by side.

    Args:
        input: A list of `[N, D]` variables of one shape and dtype.
        start_index: The first column. A negative one counts from the end.
        length: The number of columns. -1 takes the rest.

    Returns:
        `[N, len(input) * length]`.
    """
    return _of_columns("partial_concat", input, start_index, length)


def partial_sum(input: Sequence[Variable], start_index: int = 0, length: int = -1) -> Variable:
    """The sum over the inputs of the same range of columns.

    Args:
        input: A list of `[N, D]` variables of one shape and dtype.
        start_index: The first column. A negative one counts from the end.
        length: The number of columns. -1 takes the rest.

    Returns:
        `[N, length]`.
    """
    return _of_columns("partial_sum", input, start_index, length)


def ctr_metric_bundle(input: Variable, label: Variable) -> tuple[Variable, ...]:
    """Running totals for scoring a click model, to which every run adds its batch.

    Args:
        input: The predictions `p`, `[N, 1]`.
        label: The labels `y`, `[N, 1]`.

    Returns:
        Six persistable float32 `[1]` variables, which sum `(p - y) ** 2`, `abs(p - y)`, `p`,
        `sigmoid(p)`, `y` and 1. The startup program sets them to 0.
    """
    kind = "ctr_metric_bundle"
    shape = check_variable(input, "input", kind).shape
    if not shapes_agree(shape, check_variable(label, "label", kind).shape):
        raise ValueError(f"{kind}: input and label must have one shape, but are {input}, {label}")
    # Made in Fluid's order, which their names follow.
    absolute, squared, *others = (
        layers.create_global_var([1], 0, "float32", True) for _ in range(6)
    )
    p, y = layers.cast(input, "float32"), layers.cast(label, "float32")
    error, ones = p - y, layers.fill_constant_batch_size_like(y, [-1, 1], "float32", 1)
    terms = layers.square(error), layers.abs(error), p, layers.sigmoid(p), y, ones
    totals = squared, absolute, *others
    for total, term in zip(totals, terms, strict=True):
        layers.sums([total, layers.reduce_sum(term)], total)
    return totals
