"""From ids and positions to vectors."""

from collections.abc import Sequence
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.integers import integer, integer_list
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.nn.lookups import NO_PADDING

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
    """`W[input[..., 0]]`: rows of a learnt table, for ids with a last axis of 1.

    `fluid.embedding` takes ids without that axis, as `nn.Embedding` does.

    Args:
        input: `[..., 1]` int64 or int32 ids. One outside `[0, rows)` is an error.
        size: `[rows, width]`, the shape of the table `W`.
        is_sparse: Whether the table's gradient holds only the rows that were read.
        is_distributed: True is refused, since it needs a parameter server.
        padding_idx: An id that reads zeros and gets no gradient. A negative one counts from the end
            of the table, and one past the end needs no row.
        param_attr: A `ParamAttr`, a name or an initializer for `W`, which starts by `Xavier` by
            default. Layers that give one name share the table.
        dtype: The dtype of the table.

    Returns:
        `[..., width]`, with the input's LoD.

    Example:
        >>> ids = fluid.data("ids", [-1, 1], "int64")
        >>> ones = fluid.initializer.Constant(1.0)
        >>> vectors = layers.embedding(ids, [10, 2], padding_idx=0, param_attr=ones)
        >>> run(vectors, ids=[[7], [0]]).tolist()
        [[1.0, 1.0], [0.0, 0.0]]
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
    """`W[input]`: rows of a learnt table, as from `nn.Embedding`.

    Unlike `layers.embedding`, `fluid.embedding` keeps every axis of the ids, even a last one of 1.

    Args:
        input: int64 or int32 ids of any shape. One outside `[0, rows)` is an error.
        size: `[rows, width]`, the shape of the table `W`.
        is_sparse: Whether the table's gradient holds only the rows that were read.
        is_distributed: True is refused, since it needs a parameter server.
        padding_idx: An id that reads zeros and gets no gradient. A negative one counts from the end
            of the table, and one past the end needs no row.
        param_attr: A `ParamAttr`, a name or an initializer for `W`, which starts by `Xavier` by
            default. Layers that give one name share the table.
        dtype: The dtype of the table.

    Returns:
        `[*input.shape, width]`, with the input's LoD.

    Example:
        >>> ids = fluid.data("ids", [-1, 20], "int64")
        >>> fluid.embedding(ids, [1000, 64]).shape
        (-1, 20, 64)
    """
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
    """`out[..., c] = (input[..., 0] == c)`, for ids with a last axis of 1.

    `fluid.one_hot` takes ids without that axis.

    Args:
        input: `[..., 1]` integer ids.
        depth: The number of classes; an integer, or a variable of one integer.
        allow_out_of_range: Whether an id outside `[0, depth)` gives zeros, and not an error.

    Returns:
        float32 `[..., depth]`, with the input's LoD.

    Example:
        >>> ids = fluid.data("ids", [-1, 1], "int64")
        >>> run(layers.one_hot(ids, 3), ids=[[2], [0]]).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    return _encode("one_hot", input, depth, allow_out_of_range)


def one_hot_v2(
    input: Variable, depth: int | Variable, allow_out_of_range: bool = False
) -> Variable:
    """`out[..., c] = (input[...] == c)`.

    Unlike `layers.one_hot`, `fluid.one_hot` keeps every axis of the ids, even a last one of 1.

    Args:
        input: Integer ids of any shape.
        depth: The number of classes; an integer, or a variable of one integer.
        allow_out_of_range: Whether an id outside `[0, depth)` gives zeros, and not an error.

    Returns:
        float32 `[*input.shape, depth]`, with the input's LoD.
    """
    return _encode("one_hot_v2", input, depth, allow_out_of_range)


def add_position_encoding(
    input: Variable, alpha: float, beta: float, name: str | None = None
) -> Variable:
    """`alpha * input + beta * concat([sin(a), cos(a)])`, with angles `a` that grow by the step.

    At step `t`, `a[k] = t / 10000 ** (k / (H - 1))` for each `k < H`. The sines fill the first half
    of the width, and the cosines the second.

    Args:
        input: `[N, T, 2H]` floats; or `[steps, 2H]` with a LoD, where `t` starts at 0 in each
            sequence.
        alpha, beta: The factors of the input and of the encoding.

    Returns:
        A tensor with the shape, dtype and LoD of `input`.
    """
    return emit("add_position_encoding", {"X": input}, name, alpha=float(alpha), beta=float(beta))
