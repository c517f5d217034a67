"""The table of ATen's operations, which `scan` and the backend share.

Each function takes the result that PyTorch has given, as a `Wanted`, and then ATen's arguments with
a node for each tensor. An operation that is not here is decomposed by PyTorch: see `tracing.py`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fluidc.errors import NoCompiledForm
from fluidc.torch import equations
from fluidc.torch.graphs import reductions
from fluidc.torch.graphs.building import Wanted, with_size
from fluidc.torch.graphs.einsum import einsum
from fluidc.torch.graphs.elementwise import COMPARISONS, ELEMENTWISE, TAKE_NUMBERS
from fluidc.torch.graphs.nodes import Input, Node, Shape
from fluidc.torch.graphs.primitives import Convolve, Normalize
from fluidc.torch.graphs.reading import product_by_steps, step_of


def _as_floats(out: Wanted, arguments: Sequence[Any]) -> list[Any]:
    if not out.dtype.is_floating_point:
        raise NoCompiledForm("it computes in integers")
    return [out.graph.cast(x, out.dtype) if isinstance(x, Node) else x for x in arguments]


def _function(name: str, out: Wanted, *arguments: Any, **options: Any) -> Node:
    if name == "round" and options:
        raise NoCompiledForm("it keeps decimals")
    if any(isinstance(x, float) and math.isnan(x) for x in arguments):
        raise NoCompiledForm("an argument is NaN")
    return out.graph.elementwise(name, _as_floats(out, arguments), out.dtype, **options)


def _arithmetic(name: str, out: Wanted, x: Any, y: Any, alpha: Any = 1, **options: Any) -> Node:
    if options.get("rounding_mode"):
        raise NoCompiledForm("it rounds")
    x, y = out.graph.cast(x, out.dtype), out.graph.cast(y, out.dtype)
    return out.graph.combined(name, x, y if alpha == 1 else y * alpha)


def _promoted(x: Node, y: Any) -> Any:
    def example(operand: Any) -> Any:
        if not isinstance(operand, Node):
            return operand
        return torch.empty([1] * bool(operand.shape), dtype=operand.dtype, device="cpu")

    return torch.result_type(example(x), example(y))


def _comparison(name: str, out: Wanted, x: Node, y: Any) -> Node:
    dtype = _promoted(x, y)
    dtype = torch.int64 if dtype == torch.bool else dtype
    return out.graph.combined(name, out.graph.cast(x, dtype), out.graph.cast(y, dtype))


def _logic(name: str, out: Wanted, *operands: Any) -> Node:
    if out.dtype != torch.bool:
        raise NoCompiledForm("it works on the bits of integers")
    return out.graph.combined(name, *(out.graph.cast(x, torch.bool) for x in operands))


def _sign(out: Wanted, x: Node) -> Node:
    graph = out.graph
    below = graph.where(graph.combined("lt", x, 0), -1, 0, x.dtype)
    # As in PyTorch, the gradient is zeros and not None.
    return graph.where(graph.combined("gt", x, 0), 1, below) + graph.where(
        graph.full((), False, torch.bool), x, 0
    )


def _filled(value: Any, out: Wanted, *arguments: Any, **options: Any) -> Node:
    return out.graph.full(out.shape, value, out.dtype)


def _copied(out: Wanted, source: Any) -> Node:
    return out.graph.expanded(out.graph.cast(source, out.dtype), out.shape)


def _same(out: Wanted, x: Node, *arguments: Any, **options: Any) -> Node:
    return out.graph.cast(x, out.dtype)


def _drawn(method: str, defaults: Sequence[float], out: Wanted, *given: float) -> Node:
    return out.graph.drawn(out.shape, out.dtype, method, *given, *defaults[len(given) :])


def _noise(method: str, out: Wanted, *arguments: Any, **options: Any) -> Node:
    return _drawn(method, (0, 1), out)


def _bernoulli(out: Wanted, x: Node, chance: Any = None) -> Node:
    if isinstance(chance, int | float):
        return _drawn("bernoulli_", (), out, chance)
    chances = x if chance is None else chance
    draws = out.graph.drawn(out.shape, chances.dtype, "uniform_", 0, 1)
    return out.graph.cast(out.graph.combined("lt", draws, chances), out.dtype)


def _dropout(out: Wanted, x: Node, probability: float, train: bool) -> Node:
    if not (train and probability):
        return x
    kept = 1 - probability
    return x * (_drawn("bernoulli_", (), out, kept) * (1 / kept if kept else 0))


def _reshaped(out: Wanted, x: Node, *arguments: Any) -> Node:
    if out.dtype != x.dtype:
        raise NoCompiledForm("it reads the bits of another dtype")
    return out.graph.reshaped(x, out.shape)


def _transposed(out: Wanted, x: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return out.graph.permuted(x, order)


def _sliced(
    out: Wanted, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Node:
    first = slice(start, end, step).indices(x.shape[dim])[0]
    return out.graph.window(x, dim % x.rank, first, out.shape[dim], step)


def _flipped(out: Wanted, x: Node, dims: Sequence[int]) -> Node:
    for dim in dims if x.shape else ():
        x = out.graph.window(x, dim % x.rank, x.shape[dim] - 1, x.shape[dim], -1)
    return x


def _cat(out: Wanted, parts: Sequence[Node], dim: int = 0) -> Node:
    filled = [out.graph.cast(part, out.dtype) for part in parts if part.size]
    return out.graph.joined(filled, dim % len(out.shape))


def _stack(out: Wanted, parts: Sequence[Node], dim: int = 0) -> Node:
    shape = with_size(out.shape, dim % len(out.shape), 1)
    return _cat(out, [out.graph.reshaped(part, shape) for part in parts], dim)


def _repeated(out: Wanted, x: Node, counts: Sequence[int]) -> Node:
    x = out.graph.with_rank(x, len(counts))
    for axis, count in enumerate(counts):
        apart = out.graph.reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))
        copies = out.graph.expanded(apart, with_size(apart.shape, axis, count))
        x = out.graph.reshaped(copies, with_size(x.shape, axis, out.shape[axis]))
    return x


def _rolled(out: Wanted, x: Node, shifts: Sequence[int], dims: Sequence[int] = ()) -> Node:
    graph = out.graph
    x = x if dims else graph.reshaped(x, [-1])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis, size = dim % x.rank, x.shape[dim]
        if moved := shift % size:
            kept = size - moved
            x = graph.joined(
                [graph.window(x, axis, kept, moved), graph.window(x, axis, 0, kept)], axis
            )
    return graph.reshaped(x, out.shape)


def _padded(out: Wanted, x: Node, margins: Sequence[int], value: Any = 0) -> Node:
    for axis, before, after in zip(itertools.count(x.rank - 1, -1), margins[::2], margins[1::2]):
        count = x.shape[axis] + min(before, 0) + min(after, 0)
        if count < 1:
            raise NoCompiledForm("it cuts everything off")
        first, last = (
            [out.graph.full(with_size(x.shape, axis, size), value, x.dtype)] if size > 0 else []
            for size in (before, after)
        )
        x = out.graph.joined(
            [*first, out.graph.window(x, axis, max(-before, 0), count), *last], axis
        )
    return x


def _triangle(name: str, out: Wanted, x: Node, diagonal: int = 0) -> Node:
    rows, columns = (out.graph.positions(x.shape[axis - 2], axis, 2) for axis in range(2))
    return out.graph.where(out.graph.combined(name, columns - rows, diagonal), x, 0)


def _embedding(
    out: Wanted,
    table: Node,
    ids: Node,
    padding: int = -1,
    scales: bool = False,
    sparse: bool = False,
) -> Node:
    if (scales or sparse) and table.has_gradient:
        raise NoCompiledForm("its gradient is sparse, or scaled by frequency")
    graph = out.graph
    rows = graph.indexed(table, [ids], wraps=False)
    if padding < 0 or not table.has_gradient:
        return rows
    is_padding = graph.combined("eq", graph.reshaped(ids, (*ids.shape, 1)), padding)
    return graph.where(is_padding, graph.detached(rows), rows)


def _indexed(out: Wanted, x: Node, indices: Sequence[Node | None], wraps: bool = True) -> Node:
    axes = [axis for axis, ids in enumerate(indices) if ids is not None]
    ids = [each for each in indices if each is not None]
    others = [axis for axis in range(x.rank) if axis not in axes]
    taken = out.graph.indexed(out.graph.permuted(x, axes + others), ids, wraps)
    # Where the indices are neighbours, their axes take their place.
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    count = taken.rank - len(others)
    order = [*range(count, count + before), *range(count), *range(count + before, taken.rank)]
    return out.graph.reshaped(out.graph.permuted(taken, order), out.shape)


def _gathered(out: Wanted, x: Node, dim: int, ids: Node, sparse_grad: bool = False) -> Node:
    if sparse_grad or not x.shape or not ids.shape:
        raise NoCompiledForm("its gradient is sparse, or it has no axes")
    every = [out.graph.positions(size, axis, ids.rank) for axis, size in enumerate(ids.shape)]
    every[dim] = ids
    return out.graph.indexed(x, every, wraps=False)


def _index_selected(out: Wanted, x: Node, dim: int, ids: Node) -> Node:
    x = x if x.shape else out.graph.with_rank(x, 1)
    return _indexed(out, x, [*[None] * (dim % x.rank), ids], wraps=False)


def _one_hot(out: Wanted, ids: Node, count: int = -1) -> Node:
    if not 0 < count <= 1024:
        raise NoCompiledForm("it has many classes, or takes their number from the data")
    table = out.graph.constant(torch.eye(count, device="cpu").numpy(), out.dtype)
    return out.graph.indexed(table, [ids], wraps=False)


def _matmul(out: Wanted, x: Node, y: Node) -> Node:
    graph, (x, y) = out.graph, _as_floats(out, [x, y])
    if y.rank == 1 or (x.rank == 1 and y.rank > 2):
        rows, vector = (x, y) if y.rank == 1 else (graph.flipped(y), x)
        if x.rank == 2 and x.is_a(Input) and x.primitive.is_weight:
            return graph.linear(y, graph.flipped(x))
        return graph.reshaped(graph.reduced("sum", rows * vector, [rows.rank - 1]), out.shape)
    return product_by_steps(x, y)


def _linear(out: Wanted, x: Node, weight: Node, bias: Node | None = None) -> Node:
    x, weight = _as_floats(out, [x, weight])
    if weight.rank == 2:
        return out.graph.linear(x, out.graph.flipped(weight), bias)
    product = _matmul(out, x, weight)
    return product if bias is None else product + bias


def _added_product(
    out: Wanted, bias: Node, x: Node, y: Node, beta: float = 1, alpha: float = 1
) -> Node:
    if not beta:
        raise NoCompiledForm("its beta is 0")
    product = _matmul(out, x, y)
    return (product if alpha == 1 else product * alpha) + (bias if beta == 1 else bias * beta)


def _convolved(
    out: Wanted,
    x: Node,
    filters: Node,
    bias: Node | None = None,
    stride: Sequence[int] = (1,),
    padding: Any = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Node:
    graph, (x, filters) = out.graph, _as_floats(out, [x, filters])
    if isinstance(padding, str):
        total = dilation[0] * (filters.shape[2] - 1) * (padding == "same")
        x, padding = _padded(out, x, [total // 2, total - total // 2]), (0,)
    steps = graph.flipped(graph.with_rank(x, 3))
    shape = steps.shape[0], out.shape[-1], out.shape[-2]
    convolve = Convolve(stride[0], padding[0], dilation[0], groups)
    result = graph.add(convolve, [steps, filters], shape, out.dtype)
    return graph.reshaped(graph.flipped(result if bias is None else result + bias), out.shape)


def _affine(x: Node, weight: Node | None, bias: Node | None = None) -> Node:
    if any(other is not None and other.dtype != x.dtype for other in (weight, bias)):
        raise NoCompiledForm("its weights have another dtype")
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalized(x: Node, axis: int, eps: float) -> Node:
    return x.graph.add(Normalize(axis, float(eps)), [x], x.shape, x.dtype)


def _layer_norm(
    out: Wanted,
    x: Node,
    shape: Shape,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Node:
    if len(shape) == x.rank:
        return out.graph.reshaped(
            _layer_norm(out, out.graph.with_rank(x, x.rank + 1), shape, weight, bias, eps), x.shape
        )
    return _affine(_normalized(x, x.rank - len(shape), eps), weight, bias)


def _group_norm(
    out: Wanted,
    x: Node,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Node:
    graph, by_channel = out.graph, (-1, *[1] * (x.rank - 2))
    normal = graph.reshaped(
        _normalized(graph.reshaped(x, (x.shape[0], groups, -1)), 2, eps), x.shape
    )
    return _affine(normal, *(each and graph.reshaped(each, by_channel) for each in (weight, bias)))


def _rms_norm(out: Wanted, x: Node, shape: Shape, weight: Any = None, eps: Any = None) -> Node:
    mean = out.graph.reduced("mean", x * x, range(x.rank - len(shape), x.rank))
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(x * out.graph.combined("rsqrt", mean + eps), weight)


def _glu(out: Wanted, x: Node, dim: int = -1) -> Node:
    values, gates = _on_nodes("split", x, num=2, axis=dim)
    return values * _on_nodes("sigmoid", gates)


def _on_nodes(type: str, x: Any, *others: Node, **attrs: Any) -> Any:
    """The operators that `equations` applies."""
    if type == "sum":
        return functools.reduce(Node.__add__, x)
    if type == "matmul":
        return x.graph.linear(x, x.graph.flipped(others[0]))
    if type == "split":
        axis, size = attrs["axis"] % x.rank, x.shape[attrs["axis"]] // attrs["num"]
        return [x.graph.window(x, axis, part * size, size) for part in range(attrs["num"])]
    return x.graph.combined(type, x)


def cell_step(mode: str, x: Node, states: Sequence[Node], weights: equations.Weights) -> list[Node]:
    return equations.step(_on_nodes, mode, x, list(states), weights)


def _cell(mode: str, out: Wanted, x: Node, states: Any, *weights: Any) -> list[Node]:
    states = [states] if isinstance(states, Node) else states
    return cell_step(mode, x, states, equations.Weights(*weights))


# Their result shares the memory of their first argument.
VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("t", "transpose"), _transposed),
    "permute": lambda out, x, order: out.graph.permuted(x, order),
    "expand": lambda out, x, *arguments, **options: out.graph.expanded(x, out.shape),
    "slice": _sliced,
    "select": lambda out, x, dim, index: step_of(x, dim % x.rank, index % x.shape[dim]),
    "alias": _same,
    "detach": lambda out, x: out.graph.detached(x),
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_function, name) for name in ELEMENTWISE},
    **{name: partial(_arithmetic, name) for name in (*TAKE_NUMBERS, "maximum", "minimum")},
    **{name: partial(_comparison, name) for name in COMPARISONS},
    **{
        f"{family}_{name}": partial(_logic, f"logical_{name}")
        for family in ("logical", "bitwise")
        for name in ("and", "or", "xor", "not")
    },
    "rsub": lambda out, x, y, alpha=1: _arithmetic("sub", out, y, x, alpha),
    "neg": lambda out, x: x * -1,
    "sign": _sign,
    "isnan": lambda out, x: _comparison("ne", out, x, x),
    "addcmul": lambda out, x, a, b, value=1: _arithmetic(
        "add", out, x, _arithmetic("mul", out, a, b), value
    ),
    "where": lambda out, condition, x, y: out.graph.where(condition, x, y, out.dtype),
    "masked_fill": lambda out, x, mask, value: out.graph.where(mask, value, x, out.dtype),
    "glu": _glu,
    # New tensors.
    **dict.fromkeys(("clone", "_to_copy"), _same),
    "_unsafe_view": _reshaped,
    "copy": lambda out, x, source, non_blocking=False: _copied(out, source),
    "fill": lambda out, x, value: _copied(out, value),
    **{
        pattern.format(name): partial(_filled, value)
        for name, value in (("zeros", 0), ("ones", 1), ("empty", 0))
        for pattern in ("{}", "{}_like", "new_{}")
    },
    "zero": partial(_filled, 0),
    "scalar_tensor": lambda out, value, **options: _filled(value, out),
    **dict.fromkeys(("full", "full_like"), lambda out, _, value, **options: _filled(value, out)),
    "new_full": lambda out, x, shape, value, **options: _filled(value, out),
    # Random ones.
    **dict.fromkeys(("rand", "rand_like"), partial(_noise, "uniform_")),
    **dict.fromkeys(("randn", "randn_like"), partial(_noise, "normal_")),
    "uniform_": lambda out, x, *bounds: _drawn("uniform_", (0, 1), out, *bounds),
    "normal_": lambda out, x, *moments: _drawn("normal_", (0, 1), out, *moments),
    "exponential_": lambda out, x, *rate: _drawn("exponential_", (1,), out, *rate),
    "normal": lambda out, mean, deviation=1, *size, **options: _arithmetic(
        "add", out, mean, _arithmetic("mul", out, _noise("normal_", out), deviation)
    ),
    "bernoulli": _bernoulli,
    "dropout": _dropout,
    # Moves.
    "cat": _cat,
    "stack": _stack,
    "flip": _flipped,
    "repeat": _repeated,
    "roll": _rolled,
    "constant_pad_nd": _padded,
    "tril": partial(_triangle, "le"),
    "triu": partial(_triangle, "ge"),
    "embedding": _embedding,
    "index": _indexed,
    "index_select": _index_selected,
    "gather": _gathered,
    "one_hot": _one_hot,
    # Products and layers.
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _added_product),
    "linear": _linear,
    "einsum": lambda out, text, operands, path=None: einsum(
        text, _as_floats(out, operands), out.shape
    ),
    "conv1d": _convolved,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
    "gru_cell": partial(_cell, "GRU"),
    "lstm_cell": partial(_cell, "LSTM"),
    "rnn_tanh_cell": partial(_cell, "RNN_TANH"),
    "rnn_relu_cell": partial(_cell, "RNN_RELU"),
    **reductions.OPERATIONS,
}
