"""`GRU`, `LSTM` and `RNN`, which make accelerated layers, and the pickles that name them."""

from __future__ import annotations

import abc
from typing import Any

from torch import nn

from fluidc.runtime.products import BY_ROWS
from fluidc.torch.modules import MARK, kind_of, precision_of


class _Recognising(abc.ABCMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        if cls in _PYTORCHS:
            return isinstance(instance, _PYTORCHS[cls]) and precision_of(instance) is not None
        return super().__instancecheck__(instance)


class _Accelerated(nn.RNNBase, metaclass=_Recognising):
    """An instance takes PyTorch's own type once it is made, unless it is of a user's subclass."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        setattr(self, MARK, "float32")
        self._take_pytorchs_type()

    def __getstate__(self) -> dict[str, Any]:
        # A state without the mark would count as accelerated, even after `restore`.
        return {MARK: None, **super().__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(with_mark(state))
        self._take_pytorchs_type()

    def _take_pytorchs_type(self) -> None:
        if type(self) in _PYTORCHS:
            self.__class__ = kind_of(self)


class GRU(_Accelerated, nn.GRU):
    """Makes an accelerated `torch.nn.GRU`, from the same arguments."""

    __module__ = "fluidc.torch"


class LSTM(_Accelerated, nn.LSTM):
    """Makes an accelerated `torch.nn.LSTM`, from the same arguments."""

    __module__ = "fluidc.torch"


class RNN(_Accelerated, nn.RNN):
    """Makes an accelerated `torch.nn.RNN`, from the same arguments."""

    __module__ = "fluidc.torch"


_PYTORCHS: dict[type, type] = {GRU: nn.GRU, LSTM: nn.LSTM, RNN: nn.RNN}


def with_mark(state: dict[str, Any]) -> dict[str, Any]:
    """A pickle's state in today's form. One without the mark has `precision`, or means float32."""
    if MARK in state:
        return state
    state = dict(state)
    is_ours = state.get("precision") in ("float32", "int8")
    state[MARK] = BY_ROWS if is_ours and state.pop("precision") == "int8" else "float32"
    return state
