"""One step of a user's cell: traced with `torch.fx`, and replayed with fluidc's layers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fluidc import layers
from fluidc.errors import NoCompiledForm
from fluidc.graph.variable import Variable
from fluidc.torch.operations import OPERATIONS, RESHAPES


def traced(step: Callable[..., list[Tensor]], examples: Sequence[Tensor]) -> fx.GraphModule:
    """Tracing changes neither the examples nor PyTorch's random numbers."""
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        copies = [example.clone() for example in examples]
        step(*(copy.clone() for copy in copies))
        try:
            with torch.enable_grad():
                return make_fx(step, pre_dispatch=True)(*copies)
        except RuntimeError as error:
            raise NoCompiledForm(
                f"it cannot be traced: {str(error).partition('!')[0]:.120}"
            ) from None


def constants_of(trace: fx.GraphModule) -> list[Tensor]:
    """The tensors that the cell reads from elsewhere than its arguments and its module."""
    return [getattr(trace, str(node.target)) for node in trace.graph.nodes if node.op == "get_attr"]


def replay(
    trace: fx.GraphModule, given: Sequence[Variable], constants: Sequence[Variable]
) -> list[Variable]:
    sources = {"placeholder": iter(given), "get_attr": iter(constants)}
    values: dict[fx.Node, Any] = {}
    for node in trace.graph.nodes:
        arguments, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return list(arguments[0])
        if node.op in sources:
            values[node] = next(sources[node.op])
        elif node.target is operator.getitem:
            values[node] = operator.getitem(*arguments)
        else:
            values[node] = _apply(node, arguments, options)
    raise AssertionError("a trace ends with its output")


def _apply(node: fx.Node, arguments: Any, options: Any) -> Any:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if name.endswith("_") and _is_temporary(node.args[0], node):
        name = name[:-1]
    if name == "lift_fresh_copy":
        return arguments[0]
    if name in RESHAPES and node.meta["val"].dtype == node.args[0].meta["val"].dtype:
        return layers.reshape(arguments[0], list(node.meta["val"].shape) or [1])
    if name not in OPERATIONS:
        raise NoCompiledForm(f"{name} is not supported")
    try:
        result = OPERATIONS[name](*arguments, **options)
    except (TypeError, ValueError, AttributeError, NoCompiledForm) as error:
        why = error if isinstance(error, NoCompiledForm) else "not with these arguments"
        raise NoCompiledForm(f"{name} is not supported: {why}") from None
    if isinstance(result, Variable) and result.shape != (tuple(node.meta["val"].shape) or (1,)):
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
