"""Changing the class of a model's recurrent layers in place, and changing it back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from fluidc.torch import bridge
from fluidc.torch.modules import GRU, LSTM, RNN, Accelerated, last_obstacles
from fluidc.torch.precision import PRECISIONS

Model = TypeVar("Model", bound=nn.Module)
_OURS: dict[type, type] = {nn.GRU: GRU, nn.LSTM: LSTM, nn.RNN: RNN}


def accelerate(model: Model, precision: str = "float32") -> Model:
    """Make each `nn.GRU`, `nn.LSTM` and `nn.RNN` in `model` run on fluidc, and return `model`.

    The modules and their parameters stay the same objects, so an existing optimizer still works.
    With the precision "int8", their float32 weights multiply in 8 bits, for inference only.
    """
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, but is {precision!r}")
    found = list(_recurrent_layers(model))
    for name, module in found if precision == "int8" else ():
        if any(parameter.dtype != torch.float32 for parameter in module.parameters()):
            raise ValueError(
                f"int8 needs float32 weights, which '{name or 'the layer'}' does not have"
            )
    for _, module in found:
        if not isinstance(module, Accelerated) and not _has_own_forward(module):
            _change_class(module, _accelerated)
        if isinstance(module, Accelerated):
            module.precision = precision
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return `model`. A pickle of it then opens without fluidc."""
    for _, module in _recurrent_layers(model):
        if Accelerated in parametrize.type_before_parametrizations(module).__bases__:
            _change_class(module, lambda accelerated: accelerated.__bases__[-1])
            vars(module).pop("precision", None)
    return model


def report(model: nn.Module) -> str:
    """A line for each recurrent layer: whether it runs on fluidc, and if not, why."""
    lines = [
        f"{name or type(module).__name__}: {_verdict(module)}"
        for name, module in _recurrent_layers(model)
    ]
    return "\n".join(lines) or "there is no nn.GRU, nn.LSTM or nn.RNN in this model"


def _recurrent_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    return (pair for pair in model.named_modules() if isinstance(pair[1], tuple(_OURS)))


def _has_own_forward(module: nn.Module) -> bool:
    known = [kind.forward for kind in (Accelerated, nn.GRU, nn.LSTM, nn.RNN)]
    return "forward" in vars(module) or type(module).forward not in known


def _verdict(module: nn.Module) -> str:
    if not isinstance(module, Accelerated):
        why = (
            "it has a forward of its own"
            if _has_own_forward(module)
            else "accelerate has not seen it"
        )
        return f"on PyTorch, because {why}"
    if reason := bridge.obstacle(list(module.parameters())):
        return f"on PyTorch, because {reason}"
    if reason := last_obstacles.get(module):
        return f"accelerated, but its last call ran on PyTorch, because {reason}"
    return "accelerated, in int8" if module.precision == "int8" else "accelerated"


def _change_class(module: nn.Module, change: Callable[[type], type]) -> None:
    kind = type(module)
    if parametrize.is_parametrized(module):
        # PyTorch has made a class for this one module, and will take its base as the original.
        kind.__bases__ = (change(kind.__bases__[0]),)
    else:
        module.__class__ = change(kind)


@functools.cache
def _accelerated(plain: type) -> type:
    if plain in _OURS:
        return _OURS[plain]

    def reduce(module: nn.Module, protocol: int) -> Any:
        return empty_module, (plain,), module.__getstate__()

    return type(plain.__name__, (Accelerated, plain), {"__reduce_ex__": reduce})


def empty_module(plain: type) -> nn.Module:
    """Pickles of users' accelerated subclasses call this, so its name and its place must stay."""
    return object.__new__(_accelerated(plain))
