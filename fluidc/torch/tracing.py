"""One step of a user's cell: traced with `torch.fx`, and replayed with fluidc's layers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from fluidc import layers
from fluidc.errors import NoCompiledForm
from fluidc.graph.variable import Variable
from fluidc.torch.operations import OPERATIONS, RESHAPES

Step = Callable[..., list[Tensor]]


class _Watch(TorchFunctionMode):
    """Handles the uses of a tensor that would leave no mark in a trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.register_hook, Tensor.retain_grad):
            raise NoCompiledForm(f"it calls {func.__name__}, which must happen in every step")
        if getattr(func, "__self__", None) is Tensor.data:
            if func.__name__ != "__get__":
                raise NoCompiledForm("it assigns to a tensor's data")
            return args[0].detach()
        return func(*args, **kwargs or {})


def rehearse(step: Step, examples: Sequence[Tensor], need_gradients: Sequence[bool]) -> None:
    """Raises the step's own errors, and refuses gradients that its operations do not imply."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        pairs = zip(examples, need_gradients, strict=True)
        copies = [x.detach().clone().requires_grad_(needs).clone() for x, needs in pairs]
        with _Watch():
            results = step(*copies)
    if not all(isinstance(result, Tensor) for result in results):
        kinds = [type(result).__name__ for result in results]
        raise TypeError(f"the cell must return tensors, but returned {kinds}")
    pending: list[Any] = [result.grad_fn for result in results]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            if isinstance(node, BackwardCFunction):
                name = type(node).__name__.removesuffix("Backward")
                raise NoCompiledForm(f"{name} has a backward of its own")
            seen.add(node)
            pending += [source for source, _ in node.next_functions]


def traced(step: Step, examples: Sequence[Tensor]) -> fx.GraphModule:
    """Tracing changes neither the examples nor PyTorch's random numbers."""

    def watched(*given: Tensor) -> list[Tensor]:
        with _Watch():
            return step(*given)

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        try:
            trace = make_fx(watched, pre_dispatch=True)(*(x.detach().clone() for x in examples))
        except RuntimeError as error:
            raise NoCompiledForm(
                f"it cannot be traced: {str(error).partition('!')[0]:.120}"
            ) from None
    for found, wanted in zip(*(_elsewhere(f, examples) for f in (trace, step)), strict=True):
        if not torch.allclose(found, wanted, 1e-4, 1e-6, equal_nan=True):
            raise NoCompiledForm("it depends on something that a trace does not see")
    return trace


def _elsewhere(step: Step, examples: Sequence[Tensor]) -> list[Tensor]:
    """Its results for other numbers, which show if a trace took an example for a constant."""
    # The trace of a `no_grad` block ends by turning gradients on.
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(torch.is_grad_enabled()):
        others = (x.detach().nan_to_num(0, 0, 0) for x in examples)
        return step(*(torch.lerp(x, torch.rand_like(x), 0.1) for x in others))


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
