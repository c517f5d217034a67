"""A step as a graph of ATen's operators, and that graph in fluidc's operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.builder import Built
from fluidc.torch.dispatch import OperatorMode, is_random
from fluidc.torch.operations import OPERATIONS, RESHAPES, apply

_CHANGE_METADATA = {"t_", "transpose_", "detach_"}


def traced(
    step: Callable[..., list[Tensor]], shapes: Sequence[Sequence[int]], dtype: torch.dtype
) -> fx.Graph:
    """Unlike `make_fx`, this patches nothing that another thread could be using."""
    # Without autograd, operators such as `linear` and `gru_cell` arrive whole.
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        examples = [torch.zeros(shape, dtype=dtype, device="cpu") for shape in shapes]
        tracer = _Tracer(examples)
        try:
            with tracer:
                results = step(*examples)
        except RuntimeError as error:
            raise NoCompiledForm(f"it cannot be traced: {error!s:.120}") from None
    tracer.graph.output([tracer.node_of(result) for result in results])
    return tracer.graph


class _Tracer(OperatorMode):
    def __init__(self, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self._nodes: dict[int, fx.Node] = {}
        for number, example in enumerate(examples):
            self._bind(self.graph.placeholder(f"given{number}"), example)

    def node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            raise NoCompiledForm("one of its functions makes a tensor of its own")
        return self._nodes[id(tensor)]

    def _bind(self, node: fx.Node, value: Any) -> None:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
            return
        for position, part in enumerate(value):
            self._bind(self.graph.call_function(operator.getitem, (node, position)), part)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        plain_name = name.removesuffix("_")
        if func.namespace != "aten" or not (plain_name in OPERATIONS or plain_name in RESHAPES):
            raise NoCompiledForm(f"{name} is not supported")
        if is_random(func, args):
            raise NoCompiledForm(f"{name} must draw from PyTorch's generator")
        arguments, options = pytree.tree_map_only(Tensor, self.node_of, (args, kwargs))
        result = func(*args, **kwargs)
        self._bind(self.graph.call_function(func, arguments, options), result)
        return result


def gradient_sources(graph: fx.Graph) -> list[frozenset[int]]:
    """For each result, the positions of the inputs that its gradient reaches."""
    sources: dict[fx.Node, frozenset[int]] = {}
    *nodes, output = graph.nodes
    for position, node in enumerate(nodes):
        if node.op == "placeholder":
            sources[node] = frozenset([position])
        elif _name(node) == "detach":
            sources[node] = frozenset()
        elif _name(node) in RESHAPES:
            sources[node] = sources[node.args[0]]
        else:
            sources[node] = frozenset().union(*(sources[each] for each in node.all_input_nodes))
    return [sources[result] for result in output.args[0]]


def replay(graph: fx.Graph, given: Sequence[Built]) -> list[Built]:
    *nodes, output = graph.nodes
    values: dict[fx.Node, Any] = dict(zip(nodes[: len(given)], given, strict=True))
    for node in nodes[len(given) :]:
        arguments, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            values[node] = operator.getitem(*arguments)
        else:
            values[node] = _apply(node, arguments, options)
    return [values[result] for result in output.args[0]]


def _name(node: fx.Node) -> str:
    return node.target.__name__.partition(".")[0]


def _apply(node: fx.Node, arguments: Any, options: Any) -> Any:
    name, wanted = _name(node), node.meta["val"]
    if name.endswith("_"):
        if name[:-1] in RESHAPES or name in _CHANGE_METADATA:
            raise NoCompiledForm(f"{name} is not supported")
        if not _is_temporary(node.args[0], node):
            raise NoCompiledForm(f"{name} is not supported on an input or on shared memory")
        name = name[:-1]
    tensors = pytree.tree_leaves(wanted)
    dtype = node.all_input_nodes[0].meta["val"].dtype
    if any(tensor.dtype != dtype or not tensor.numel() for tensor in tensors):
        raise NoCompiledForm(f"{name} is not supported: its result is empty or of another dtype")
    try:
        if name in RESHAPES:
            result = apply("reshape2", arguments[0], shape=list(wanted.shape) or [1])
        else:
            result = OPERATIONS[name](*arguments, **options)
    except (TypeError, ValueError, AttributeError, ArithmeticError, NoCompiledForm) as error:
        why = error if isinstance(error, NoCompiledForm) else "not with these arguments"
        raise NoCompiledForm(f"{name} is not supported: {why}") from None
    shapes = [tuple(tensor.shape) or (1,) for tensor in tensors]
    if [value.shape for value in pytree.tree_leaves(result)] != shapes:
        raise NoCompiledForm(f"{name} is not supported: not with these shapes")
    return result


def _is_view(node: Any) -> bool:
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    is_alias = any(result.alias_info and not result.alias_info.is_write for result in returns)
    return is_alias or node.target is operator.getitem or "dropout" in str(node.target)


def _is_temporary(target: Any, writer: fx.Node) -> bool:
    """Whether changing it in place changes no input, and nothing that shares its memory."""
    views = (user for user in target.users if user is not writer and _is_view(user))
    return target.op == "call_function" and not _is_view(target) and not any(views)
