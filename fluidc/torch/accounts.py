"""What the backend has to say about each graph that it has compiled, and whose graph that is."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

# For each of Dynamo's graphs: the tensors of its latest compilation, and its lines.
_accounts: weakref.WeakKeyDictionary[Any, tuple[list[Any], Callable[[], list[str]]]]
_accounts = weakref.WeakKeyDictionary()


def add(graph: Any, arguments: Sequence[Any], describe: Callable[[], list[str]]) -> None:
    _accounts[graph] = [weakref.ref(x) for x in arguments if isinstance(x, Tensor)], describe


def of(model: nn.Module) -> list[list[str]]:
    """Those of the graphs that were compiled for one of its parameters or buffers."""
    own = set(map(id, (*model.parameters(), *model.buffers())))
    return [
        describe()
        for tensors, describe in list(_accounts.values())
        if any(id(tensor()) in own for tensor in tensors)
    ]
