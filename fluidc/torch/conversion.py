"""Marking a model's recurrent layers to run on fluidc, and telling which of them do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.ao.nn import quantizable
from torch.ao.nn.quantized.dynamic.modules import rnn as quantized

from fluidc.errors import warn_once
from fluidc.graph_compiler.layer_names import checked_layers, is_of_layer
from fluidc.graph_compiler.options import check_precision
from fluidc.runtime.products import IN_8_BITS
from fluidc.torch import accounts, modules, obstacles
from fluidc.torch.classes import with_mark
from fluidc.torch.modules import BY_DEFAULT, KINDS, MARK, ONLY_FLOAT32, precision_of

Model = TypeVar("Model", bound=nn.Module)
_SCRIPTED = {"GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"}


def accelerate(
    model: Model, precision: str | None = None, precision_exclude: str | Iterable[str] = ()
) -> Model:
    """Make each `nn.GRU`, `nn.LSTM` and `nn.RNN` in `model` run on fluidc, and return `model`.

    The modules, their types and their parameters stay the same, so an existing optimizer still
    works.

    Args:
        model: Any module.
        precision: Of their products: `"float32"`, `"bfloat16"` or, for inference only, `"int8"`.
            None follows CPU autocast and `FLAGS_precision`.
        precision_exclude: The modules, by their names in `model`, whose products stay in float32.
    """
    if precision is not None:
        check_precision(precision, "precision")
    found = {name: module for name, module in _named(model) if isinstance(module, KINDS)}
    excluded = checked_layers(precision_exclude, found, "precision_exclude")
    if not found:
        warn_once(f"accelerate has changed nothing: {'; '.join(report(model).splitlines()[:3])}")
    mark = ONLY_FLOAT32 if precision == "float32" else precision or BY_DEFAULT
    marks = {name: ONLY_FLOAT32 if is_of_layer(name, excluded) else mark for name in found}
    for name, module in found.items():
        if marks[name] == "int8" and any(p.dtype != torch.float32 for p in module.parameters()):
            raise ValueError(f"int8 needs float32 weights, which '{name}' does not have")
    for name, module in found.items():
        vars(module)[MARK] = marks[name]
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return `model`."""
    for _, module in _named(model):
        if isinstance(module, KINDS):
            vars(module).pop(MARK, None)
    return model


def report(model: nn.Module) -> str:
    """A line for each recurrent layer or cell: whether it runs on fluidc, and if not, why.

    Once `torch.compile` has run the model with the backend "fluidc", it tells instead what runs
    where in each of its graphs.
    """
    named = _named(model)
    if graphs := accounts.of(model):
        return "\n".join(
            f"graph {number}: {line}" for number, lines in enumerate(graphs, 1) for line in lines
        )
    verdicts = ((name, _verdict(module)) for name, module in named)
    lines = [f"{name}: {verdict}" for name, verdict in verdicts if verdict]
    return "\n".join(lines) or "there is no nn.GRU, nn.LSTM or nn.RNN in this model"


def _named(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    return [(name or type(module).__name__, module) for name, module in model.named_modules()]


def _verdict(module: nn.Module) -> str | None:
    """None for a module that is not recurrent."""
    if reason := _why_on_pytorch(module):
        return f"on PyTorch, because {reason}"
    if not isinstance(module, KINDS):
        return None
    if reason := modules.last_obstacles.get(module):
        return f"accelerated, but its last call ran on PyTorch, because {reason}"
    mark = precision_of(module)
    verdict = f"accelerated, in {mark}" if mark in ("bfloat16", *IN_8_BITS) else "accelerated"
    has_run = module in modules.last_obstacles
    if not has_run and modules.has_own_forward(module, modules.kind_of(module)):
        return f"{verdict}, if its own forward calls PyTorch's, which it has not done yet"
    return verdict


def _why_on_pytorch(module: nn.Module) -> str | None:
    if isinstance(module, KINDS):
        if precision_of(module) is None:
            return "accelerate has not seen it"
        weights = list(module.parameters()) or module._flat_weights
        return modules.standing_obstacle(module) or obstacles.of_tensors(weights)
    if isinstance(module, nn.RNNCellBase):
        return "it is a cell: a loop over it needs fluidc.torch.scan or torch.compile"
    if isinstance(module, quantized.RNNBase | quantized.RNNCellBase | quantizable.LSTM):
        return 'it is quantized: accelerate the original with precision="int8"'
    if isinstance(module, torch.jit.ScriptModule) and module.original_name in _SCRIPTED:
        return "it is TorchScript: accelerate the module that it was made from"
    return None


def empty_module(plain: type) -> nn.Module:
    """Stored pickles of users' subclasses call this, so its name and its place must stay."""
    module: Any = object.__new__(plain)

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(with_mark(state))

    vars(module)["__setstate__"] = set_state
    return module
