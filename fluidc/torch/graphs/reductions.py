"""The part of the table in `operations.py` that works along axes: sums, extremes and losses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fluidc.errors import NoCompiledForm
from fluidc.torch.graphs.building import Wanted, with_size
from fluidc.torch.graphs.moves import Reshape
from fluidc.torch.graphs.nodes import Node
from fluidc.torch.graphs.primitives import Along, CrossEntropy, Linear

# ATen's numbers for what a loss does with its terms.
_NONE, _MEAN = 0, 1


def _axes(x: Node, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim
    return [each % x.rank for each in dims] if dims and x.shape else list(range(x.rank))


def _reduction(function: Callable[[Node, Sequence[int]], Node]) -> Callable[..., Node]:
    """`function` keeps the axes, and its operand has the result's dtype."""

    def reduce(
        out: Wanted, x: Node, dim: Any = None, keepdim: Any = None, dtype: Any = None
    ) -> Node:
        return out.graph.reshaped(function(out.graph.cast(x, out.dtype), _axes(x, dim)), out.shape)

    return reduce


def _plain(name: str, x: Node, axes: Sequence[int]) -> Node:
    if (x.dtype == torch.bool) != (name in ("any", "all")):
        raise NoCompiledForm("it works on bools")
    return x.graph.reduced(name, x, axes)


def _is_finite(x: Node) -> Node:
    return x.graph.combined("lt", x.graph.combined("abs", x), math.inf)


def _extreme(name: str, x: Node, axes: Sequence[int]) -> Node:
    """Tied elements share the gradient."""
    graph, plain = x.graph, x.graph.detached(x)
    best = _plain(name, plain, axes)
    if not x.has_gradient:
        return best
    is_best = graph.combined("eq", plain, best)
    ties = graph.reduced("sum", graph.cast(is_best, x.dtype), axes)
    zeros = graph.where(is_best * _is_finite(plain), x - plain, 0)
    return best + graph.reduced("sum", zeros, axes) / ties


def _logsumexp(x: Node, axes: Sequence[int]) -> Node:
    graph = x.graph
    top = graph.reduced("amax", graph.detached(x), axes)
    top = graph.where(_is_finite(top), top, 0)
    return graph.combined("log", graph.reduced("sum", graph.combined("exp", x - top), axes)) + top


def _along(name: str, x: Node, axis: int) -> Node:
    is_position = name.startswith("arg")
    if not (x.shape and (x.is_real or name == "cumsum")) or x.dtype == torch.bool:
        raise NoCompiledForm("it works on integers, or on one number")
    if is_position:
        shape = with_size(x.shape, axis, 1)
        return x.graph.add(Along(axis, name), [x.graph.detached(x)], shape, torch.int64)
    return x.graph.add(Along(axis, name), [x], x.shape, x.dtype)


def _line_by_line(name: str, out: Wanted, x: Node, dim: int, *_: Any, dtype: Any = None) -> Node:
    return _along(name, out.graph.cast(x, out.dtype), dim % max(x.rank, 1))


def _position(name: str, out: Wanted, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    x = out.graph.reshaped(x, [-1]) if dim is None else x
    return out.graph.reshaped(_along(name, x, _axes(x, dim or 0)[0]), out.shape)


def _best(name: str, out: Wanted, x: Node, other: Any = None, keepdim: bool = False) -> Any:
    """`max` or `min`: of two tensors, of all elements, or along an axis with its position."""
    graph = out.graph
    if isinstance(other, Node):
        return graph.combined(name + "imum", graph.cast(x, out.dtype), graph.cast(other, out.dtype))
    if other is None:
        return graph.reshaped(_extreme("a" + name, x, range(x.rank)), ())
    axis = other % max(x.rank, 1)
    position = _along("arg" + name, x, axis)
    if x.has_gradient:
        is_best = graph.combined("eq", graph.positions(x.shape[axis], axis, x.rank), position)
        best = graph.reduced("sum", graph.where(is_best, x, 0), [axis])
    else:
        best = graph.reduced("a" + name, x, [axis])
    return [graph.reshaped(best, out.shape), graph.reshaped(position, out.shape)]


def _root(x: Node) -> Node:
    """Its gradient at 0 is 0, as that of PyTorch's norms is."""
    is_zero = x.graph.combined("eq", x, 0)
    return x.graph.where(is_zero, 0, x.graph.combined("sqrt", x.graph.where(is_zero, 1, x)))


def _norm(
    out: Wanted, x: Node, order: Any = 2, dim: Any = None, *_: Any, dtype: Any = None
) -> Node:
    graph, x = out.graph, out.graph.cast(x, out.dtype)
    if order not in (None, 1, 2):
        raise NoCompiledForm(f"its order is {order}")
    total = graph.reduced("sum", graph.combined("abs", x) if order == 1 else x * x, _axes(x, dim))
    return graph.reshaped(total if order == 1 else _root(total), out.shape)


def _variance(
    out: Wanted, x: Node, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Node:
    graph, axes = out.graph, _axes(x, dim)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    centred = x - graph.reduced("mean", x, axes)
    return graph.reshaped(graph.reduced("sum", centred * centred, axes) / max(count, 0), out.shape)


def _nll_loss(
    out: Wanted,
    x: Node,
    labels: Node,
    weight: Any = None,
    reduction: int = _MEAN,
    ignored: int = -100,
) -> Node:
    graph = out.graph
    if labels.dtype != torch.int64:
        raise NoCompiledForm("its labels are not int64")
    x, labels = graph.with_rank(x, 2), graph.reshaped(labels, [-1])
    counts = graph.combined("ne", labels, ignored)
    classes = graph.where(counts, labels, 0)
    if (logits := _logits_of(x)) is not None:
        losses = graph.add(CrossEntropy(ignored), [logits, labels], labels.shape, x.dtype)
    else:
        picked = graph.indexed(x, [graph.positions(labels.size, 0, 1), classes], wraps=False)
        losses = graph.where(counts, picked * -1, 0)
    shares = graph.cast(counts, x.dtype)
    if weight is not None:
        shares = graph.where(counts, graph.detached(graph.indexed(weight, [classes], False)), 0)
        losses = losses * shares
    if reduction != _NONE:
        losses = graph.reduced("sum", losses, [0])
    if reduction == _MEAN:
        total = graph.reduced("sum", shares, [0])
        # With no label that counts, the loss is NaN, but its gradient is 0.
        is_empty = graph.combined("eq", total, 0)
        losses = graph.where(is_empty, math.nan, losses / graph.where(is_empty, 1, total))
    return graph.reshaped(losses, out.shape)


def _logits_of(x: Node) -> Node | None:
    """If the matrix `x` is a `log_softmax` of its lines: of what."""
    source = x.operands[0] if x.is_a(Reshape) else x
    if source.primitive != Along(source.rank - 1, "log_softmax") or source.shape[-1] != x.shape[-1]:
        return None
    logits = source.operands[0]
    logits = logits.operands[0] if logits.is_a(Reshape) else logits
    if not logits.is_a(Linear) or logits.shape[-1] != x.shape[-1]:
        return x.graph.reshaped(logits, x.shape)
    # Right next to the loss, a projection never holds all its logits.
    rows = x.graph.reshaped(logits.operands[0], (x.shape[0], -1))
    return logits.primitive.rebuilt(logits, [rows, *logits.operands[1:]], x.shape)


def _nll_loss_nd(out: Wanted, x: Node, labels: Node, *settings: Any) -> Node:
    if x.rank > 2 and x.primitive == Along(1, "log_softmax"):
        x = _along("log_softmax", out.graph.moved(x.operands[0], 1, x.rank - 1), x.rank - 1)
    elif x.rank > 2:
        x = out.graph.moved(x, 1, x.rank - 1)
    return _nll_loss(out, out.graph.reshaped(x, (-1, x.shape[-1])), labels, *settings)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(partial(_plain, name)) for name in ("sum", "mean", "any", "all")},
    **{name: _reduction(partial(_extreme, name)) for name in ("amax", "amin")},
    **{name: partial(_best, name) for name in ("max", "min")},
    **{name: partial(_position, name) for name in ("argmax", "argmin")},
    **{name: partial(_line_by_line, name) for name in ("softmax", "log_softmax", "cumsum")},
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "logsumexp": _reduction(_logsumexp),
    "var.correction": _variance,
    "std.correction": lambda *arguments, **options: _root(_variance(*arguments, **options)),
    **dict.fromkeys(("nll_loss", "nll_loss_nd"), _nll_loss_nd),
}
