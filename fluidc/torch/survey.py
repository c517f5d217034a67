"""What a user's cell holds: its tensors, and all else in it that a trace could depend on."""

from __future__ import annotations

import dataclasses
import logging
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as every

from fluidc.errors import NoCompiledForm

_PLAIN = (bool, int, float, str, type(None), np.number, np.bool_)
_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger)
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
# Each call reads an attribute this far, so that a vocabulary or a trainer costs little.
_DEEPEST, _MOST_ITEMS = 3, 256


class _Identity:
    """Like `id`, but never equal to that of a later object at the same address."""

    def __init__(self, value: object) -> None:
        self.address = id(value)
        # A bound method must not keep its cell alive.
        is_weak = type(value).__weakrefoffset__
        self.get: Callable[[], object] = weakref.ref(value) if is_weak else lambda: value

    def __hash__(self) -> int:
        return self.address

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Identity):
            return False
        return self.address == other.address and self.get() is other.get()


class Survey:
    """Raises NoCompiledForm if the cell has a hook."""

    def __init__(self, cell: nn.Module) -> None:
        self.cell = cell
        # By path: the tensors, and a hashable summary of each other attribute.
        self.tensors: dict[str, Tensor] = {}
        self.settings: dict[str, object] = {}
        self._containers: list[Any] = []
        if (
            every._global_forward_hooks
            or every._global_forward_pre_hooks
            or every._global_backward_hooks
            or every._global_backward_pre_hooks
        ):
            raise NoCompiledForm("all modules have a hook, which must run in every step")
        for path, module in cell.named_modules():
            self._visit(path, module)

    def _visit(self, path: str, module: nn.Module) -> None:
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
        ):
            raise NoCompiledForm(f"{path or 'the cell'} has a hook, which must run in every step")
        self.settings[path] = type(module)
        prefix, groups = path and f"{path}.", (module._parameters, module._buffers, vars(module))
        self._containers += groups
        for group in groups:
            for name, value in group.items():
                if name in _BOOKKEEPING:
                    continue
                if isinstance(value, Tensor):
                    self.tensors[prefix + name] = value
                else:
                    self.settings[prefix + name] = self._summary(value, _DEEPEST)

    def _summary(self, value: Any, depth: int) -> object:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor):
            return _Identity(value), value.requires_grad
        if isinstance(value, np.ndarray) and value.size <= _MOST_ITEMS:
            return _Identity(value), value.tobytes()
        if isinstance(value, tuple | list | set | dict):
            if not isinstance(value, tuple):
                self._containers.append(value)
            if not depth or len(value) > _MOST_ITEMS:
                return id(value), len(value)
            return tuple(self._summary(part, depth - 1) for part in _parts(value))
        if not depth or isinstance(value, _OPAQUE):
            return _Identity(value)
        slots = tuple(getattr(value, name, None) for name in getattr(value, "__slots__", ()))
        count = len(self._containers)
        fields = self._summary(getattr(value, "__dict__", slots), depth)
        if not isinstance(value, types.SimpleNamespace) and not dataclasses.is_dataclass(value):
            # Others may share such an object, so its changes are not ours to undo.
            del self._containers[count:]
        return _Identity(value), fields

    def call_with(self, tensors: dict[str, Tensor], arguments: tuple[Any, ...]) -> Any:
        """Call the cell with these tensors for its own. A change to it is undone and refused."""
        saved, left = [(each, each.copy()) for each in self._containers], dict(tensors)
        result = torch.func.functional_call(self.cell, left, arguments, tie_weights=False)
        after = Survey(self.cell)
        changed = {name for name, _ in self.settings.items() ^ after.settings.items()}
        changed |= after.tensors.keys() - tensors.keys()
        changed |= {name for name in tensors if left[name] is not tensors[name]}
        if not changed:
            return result
        for container, contents in saved:
            if list(map(id, _parts(container))) != list(map(id, _parts(contents))):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
        raise NoCompiledForm(f"it changes its attribute {min(changed)}")


def _parts(container: Any) -> Any:
    return [*container, *container.values()] if isinstance(container, dict) else container
