"""From ids and positions to vectors."""

from collections.abc import Sequence
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.graph.dtypes import VarType
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.integers import integer, integer_list
from fluidc.ops.nn.lookups import NO_PADDING

__all__ = ["add_position_encoding", "embedding", "one_hot"]


def table_and_attributes(
    layer: Layer,
    size: Sequence[int],
    is_sparse: bool,
    padding_idx: int | None,
    param_attr: Any,
    dtype: Any,
) -> tuple[Variable, dict[str, Any]]:
    """An embedding's parameter, and the attributes of the operator that reads it."""
    size = integer_list(size, "size", layer.kind)
    if len(size) != 2 or min(size) < 1:
        raise ValueError(f"{layer.kind}: size must be [rows, width], but is {size}")
    padding = NO_PADDING
    if padding_idx is not None:
        padding = integer(padding_idx, "padding_idx", layer.kind)
        if padding < -size[0]:
            raise ValueError(f"{layer.kind}: padding_idx {padding} is outside {size[0]} rows")
        padding += size[0] if padding < 0 else 0
    table = layer.parameter(param_attr, size, dtype)
    return table, {"is_sparse": bool(is_sparse), "padding_idx": padding}


def _look_up(
    type: str,
    ids: Variable,
    size: Sequence[int],
    is_sparse: bool,
    is_distributed: bool,
    padding_idx: int | None,
    param_attr: Any,
    dtype: Any,
) -> Variable:
    layer = Layer("embedding")
    check_variable(ids, "input", "embedding")
    if is_distributed:
        raise UnsupportedError("embedding: is_distributed=True needs a parameter server")
    table, attrs = table_and_attributes(layer, size, is_sparse, padding_idx, param_attr, dtype)
    return layer.op(type, {"Ids": ids, "W": table}, attrs)


def embedding(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Any = None,
    dtype: Any = "float32",
) -> Variable:
    """Rows of a table of `size = [rows, width]`: ids `[..., 1]` give `[..., width]`.

    The id `padding_idx` reads zeros and gets no gradient. With `is_sparse`, the table's gradient
    holds only the rows that were read.
    """
    options = is_sparse, is_distributed, padding_idx, param_attr, dtype
    return _look_up("lookup_table", input, size, *options)


def embedding_v2(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Any = None,
    dtype: Any = "float32",
) -> Variable:
    """`fluid.embedding`: as `layers.embedding`, but ids `[...]` give `[..., width]`."""
    options = is_sparse, is_distributed, padding_idx, param_attr, dtype
    return _look_up("lookup_table_v2", input, size, *options)


def _encode(type: str, ids: Variable, depth: int | Variable, allow_out_of_range: bool) -> Variable:
    tensor = depth if isinstance(depth, Variable) else None
    out = emit(
        type,
        {"X": ids, "depth_tensor": tensor},
        depth=integer(depth, "depth", "one_hot") if tensor is None else -1,
        dtype=int(VarType.FP32),
        allow_out_of_range=bool(allow_out_of_range),
    )
    out.stop_gradient = type == "one_hot"  # As in Fluid. Ids have no gradient either way.
    return out


def one_hot(input: Variable, depth: int | Variable, allow_out_of_range: bool = False) -> Variable:
    """Ids `[..., 1]` as float32 `[..., depth]`. An id out of range, if allowed, gives zeros."""
    return _encode("one_hot", input, depth, allow_out_of_range)


def one_hot_v2(
    input: Variable, depth: int | Variable, allow_out_of_range: bool = False
) -> Variable:
    """`fluid.one_hot`: as `layers.one_hot`, but ids `[...]` give `[..., depth]`."""
    return _encode("one_hot_v2", input, depth, allow_out_of_range)


def add_position_encoding(
    input: Variable, alpha: float, beta: float, name: str | None = None
) -> Variable:
    """`alpha * input + beta * [sin(a), cos(a)]`, for `[N, T, 2H]` or for sequences of `[2H]`.

    At step `t`, `a[k] = t / 10000 ** (k / (H - 1))`.
    """
    return emit("add_position_encoding", {"X": input}, name, alpha=float(alpha), beta=float(beta))
