"""Watching the ATen operators that one thread runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """Unlike its base, it sets no flag of the process, which other threads would see."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Dynamo is off wherever this runs, and importing it takes seconds.
        return False

    def __enter__(self) -> OperatorMode:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *details: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def is_random(operator: Any, arguments: Sequence[Any]) -> bool:
    if operator.overloadpacket.__name__ in ("dropout", "dropout_"):
        _, probability, train = arguments
        return bool(probability and train)
    return torch.Tag.nondeterministic_seeded in operator.tags


def written_by(operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """The arguments that it changes in place."""
    return [
        arguments[position] if position < len(arguments) else options.get(declared.name)
        for position, declared in enumerate(operator._schema.arguments)
        if declared.alias_info and declared.alias_info.is_write
    ]
