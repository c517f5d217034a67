"""Whether a step of a user's cell changes Python objects, which a compiled loop would not do.

It reads the cell's attributes, and the closures and globals of its functions. It writes nothing.
"""

from __future__ import annotations

import dis
import functools
import io
import logging
import operator
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as every

_NUMBERS = (bool, int, float, str, np.generic)
_LEAVES = (*_NUMBERS, type(None), Tensor, logging.Logger, io.IOBase)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LIBRARIES = {"torch", "numpy", "fluidc", *sys.stdlib_module_names} - {"__main__"}
_BOOKKEEPING = vars(nn.Module()).keys()
_NOT_IN_A_STEP = {"__init__", "__dict__", "__weakref__", "__annotations__", "__dataclass_fields__"}
# Each call reads this far, so that a vocabulary or a trainer costs little.
_DEEPEST, _MOST_ITEMS = 4, 256


def hook_in(cell: nn.Module) -> str | None:
    """A hook needs a Python loop."""
    if (
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    ):
        return "all modules have a hook, which must run in every step"
    for path, module in cell.named_modules():
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
        ):
            return f"{path or 'the cell'} has a hook, which must run in every step"
    return None


class _Reading(NamedTuple):
    """Some values, and a way to read them again."""

    read: Callable[[], Any]
    values: list[Any]
    # One for each value; or the last one stands for all.
    names: Sequence[Any]


class Survey:
    """Made before a step, and asked after it."""

    def __init__(self, cell: nn.Module) -> None:
        # Why a step could change something unnoticed, or should not be watched.
        self.refusal: str | None = None
        self._readings: list[_Reading] = []
        self._pending: deque[tuple[Any, Any, int]] = deque([("the cell", cell, _DEEPEST)])
        seen = {}
        while self._pending:
            name, value, depth = self._pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(name, value, depth)

    def change(self) -> str | None:
        """The first thing that is no longer as it was."""
        for read, before, names in self._readings:
            now = list(read())
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                continue
            if len(now) != len(before):
                return f"it changes {names[-1]}"
            for position, (new, old) in enumerate(zip(now, before, strict=True)):
                if not _are_same(new, old):
                    return f"it changes {names[min(position, len(names) - 1)]}"
        return None

    def _follow(self, name: Any, value: Any, depth: int) -> None:
        if depth and not isinstance(value, _LEAVES):
            self._pending.append((name, value, depth))

    def _watch(self, read: Callable[[], Any], names: Sequence[Any]) -> list[Any]:
        values = list(read())
        self._readings.append(_Reading(read, values, names))
        return values

    def _visit(self, name: Any, value: Any, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._visit_module(name, value, depth)
        elif isinstance(value, types.FunctionType):
            self._visit_function(name, value, depth)
        elif isinstance(value, type):
            self._visit_class(value, depth)
        elif isinstance(value, (tuple, list, set, dict, deque)):
            self._visit_container(name, value, depth)
        elif isinstance(value, (Iterator, random.SystemRandom)):
            self.refusal = f"it can reach {name}, which may give another value in each step"
        elif isinstance(value, _GENERATORS):
            self._watch(lambda: [pickle.dumps(value)], [f"the state of the generator {name}"])
        elif isinstance(value, np.ndarray):
            if value.size <= _MOST_ITEMS:
                self._watch(lambda: [value.tobytes()], [name])
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._follow(name, part, depth)
        elif isinstance(
            value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
        ):
            self._follow(name, value.__self__, depth)
            self._follow(name, getattr(value, "__func__", None), depth)
        elif isinstance(value, (staticmethod, classmethod, property)):
            self._follow(name, value.fget if isinstance(value, property) else value.__func__, depth)
        elif not isinstance(value, types.ModuleType):
            self._visit_object(name, value, depth)

    def _visit_module(self, name: Any, module: nn.Module, depth: int) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.refusal = f"{name} is TorchScript"
            return
        fields = vars(module)
        if fields.get("_compiled_call_impl") or "_orig_mod" in module._modules:
            self.refusal = f"torch.compile has taken {name}"
            return
        self._visit_fields(name, fields, depth, _BOOKKEEPING)
        for group in (module._parameters, module._buffers):
            self._watch(group.values, [*group, f"the tensors of {name}"])
        self._visit_fields(name, module._modules, depth + 1)
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            self._follow(f"a hook of {name}", hook, depth)
        self._follow(name, type(module), depth)

    def _visit_class(self, kind: type, depth: int) -> None:
        for base in kind.__mro__:
            if _is_users(base.__module__):
                self._visit_fields(base.__name__, vars(base), depth + 1, _NOT_IN_A_STEP)

    def _visit_function(self, name: Any, function: types.FunctionType, depth: int) -> None:
        if "_torchdynamo_orig_callable" in vars(function):
            self.refusal = f"torch.compile has taken {name}"
        # A decorator, such as `no_grad`, may be a library's.
        self._follow(name, vars(function).get("__wrapped__"), depth)
        if not _is_users(function.__globals__.get("__name__")):
            return
        if vars(function):
            self._visit_fields(name, vars(function), depth)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._follow(f"a default of {name}", default, depth - 1)
        code, cells = function.__code__, function.__closure__ or ()
        (global_names, names), space = _names_in(code), function.__globals__
        labels = [*code.co_freevars, *global_names]
        values = self._watch(lambda: [*map(_content, cells), *map(space.get, global_names)], labels)
        for label, value in zip(labels, values, strict=True):
            if isinstance(value, types.ModuleType):
                self._visit_package(value, names, depth - 1)
            else:
                self._follow(label, value, depth - 1)
        if "random" in names:
            self._visit_package(random, names, depth)
            self._visit_package(np.random, names, depth)

    def _visit_package(self, package: types.ModuleType, names: Sequence[str], depth: int) -> None:
        """Only what a function that has these names can take from it."""
        if package in (random, np.random):
            self._follow(package.__name__, package.random.__self__, 1)
        elif _is_users(package.__name__):
            values = self._watch(lambda: map(vars(package).get, names), names)
            for name, value in zip(names, values, strict=True):
                self._follow(name, value, depth)

    def _visit_container(self, name: Any, container: Any, depth: int) -> None:
        if len(container) > _MOST_ITEMS:
            self._watch(lambda: [len(container)], [name])
            return
        read = container.values if isinstance(container, dict) else lambda: container
        for item in self._watch(read, [name]):
            self._follow(name, item, depth - 1)

    def _visit_object(self, name: Any, value: Any, depth: int) -> None:
        kind = type(value)
        if kind.__dictoffset__:
            self._visit_fields(name, vars(value), depth)
        slots = getattr(kind, "__slots__", ())
        if slots and _is_users(kind.__module__):
            for item in self._watch(lambda: [getattr(value, s, None) for s in slots], [name]):
                self._follow(name, item, depth - 1)
        if callable(value):
            self._follow(name, kind, depth - 1)

    def _visit_fields(
        self, name: Any, fields: Mapping[str, Any], depth: int, skipped: Any = ()
    ) -> None:
        items = list(fields.items())
        self._watch(fields.values, [*dict(items), f"the attributes of {name}"])
        for key, value in items[:_MOST_ITEMS]:
            if key not in skipped:
                self._follow(key, value, depth - 1)


def _is_users(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Those of its globals, and those with its attributes. Inner functions count too."""
    global_names = {op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")}
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_globals, inner_names = _names_in(constant)
            global_names.update(inner_globals)
            names.update(inner_names)
    return sorted(global_names), sorted(names)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _are_same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    return type(now) is type(before) and isinstance(now, (*_NUMBERS, bytes)) and now == before
