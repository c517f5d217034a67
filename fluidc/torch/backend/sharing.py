"""The memory that a captured graph shares with the calls that stay with PyTorch.

Such a call gets tensors with the strides and the aliases that it would have had. If it writes to a
storage, that storage is *foreign*: it lives in PyTorch, where all that touches it runs in the
original order, and fluidc reads copies of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fluidc.torch.backend.calls import Call, Store
from fluidc.torch.graphs.building import Graph
from fluidc.torch.graphs.memory import Alias, Memory, Storage
from fluidc.torch.graphs.moves import Result
from fluidc.torch.graphs.nodes import Node
from fluidc.torch.graphs.tracing import Layout, Slot


@dataclass(eq=False)
class SharedStorage(Storage):
    # The same in each attempt to capture a graph.
    name: Hashable = None
    is_foreign: bool = False


class SharedMemory(Memory):
    def __init__(self, foreign: set[Hashable]) -> None:
        super().__init__(Graph())
        self._foreign = foreign
        self._names: Iterator[Hashable] = iter(())
        # The last call whose place among the others matters.
        self.last_effect: list[Node] = []
        # For a tensor: the node that is its very self in PyTorch, and its storage's node then.
        self._real: dict[Alias, tuple[Node, Node | None]] = {}
        # Views that calls have returned, and the copies of foreign tensors since their last write.
        self._values: dict[Alias, Node] = {}
        self._copies: dict[Storage, dict[Alias, Node]] = {}

    def begin(self, call: Hashable) -> None:
        """New storages are named after this."""
        self._names = ((call, number) for number in itertools.count())

    def new(self, node: Node, layout: Layout, guard: str | None = None) -> Alias:
        storage = SharedStorage(node, guard, next(self._names))
        if storage.name in self._foreign:
            storage.is_foreign, storage.guard = True, "on memory that PyTorch uses too"
        return Alias(storage, layout)

    def adopt(self, node: Node, layout: Layout, shared: Storage | None, guard: str | None) -> Alias:
        """A tensor that PyTorch has made. It may be a view of a `shared` storage."""
        tensor = self.new(node, layout, guard) if shared is None else Alias(shared, layout)
        self._real[tensor] = node, tensor.storage.node
        if shared is not None:
            self._values[tensor] = node
            shared.guard = shared.guard or "on memory of which PyTorch has a view"
        return tensor

    def read(self, tensor: Alias) -> Node:
        storage: Any = tensor.storage
        if tensor.parent is not None:
            return super().read(tensor)
        if not storage.is_foreign:
            return self._values.get(tensor, storage.node)
        copies = self._copies.setdefault(storage, {})
        if tensor not in copies:
            call = Call(torch.clone, (Slot(0),), {}, "")
            (copies[tensor],) = self.called(call, [self.real(tensor)], [tensor.layout], True)
        return copies[tensor]

    def real(self, tensor: Alias) -> Node:
        """The node that gives PyTorch this tensor."""
        storage: Any = tensor.storage
        node, made_from = self._real.get(tensor, (None, None))
        if node is not None and made_from is storage.node:
            return node
        if tensor.parent is None or tensor.view is None:
            store = Store(tensor.layout, storage.is_foreign)
            node = self.graph.add(store, [storage.node], tensor.layout.shape, tensor.layout.dtype)
        else:
            view = tensor.view
            call = Call(view.function, (Slot(0), *view.arguments[1:]), view.options, "")
            operands = [self.real(tensor.parent)]
            (node,) = self.called(call, operands, [tensor.layout], storage.is_foreign)
        self._real[tensor] = node, storage.node
        return node

    def called(
        self, call: Call, operands: list[Node], layouts: Sequence[Layout], is_ordered: bool
    ) -> list[Node]:
        node = self.graph.add(call, operands + self.last_effect * is_ordered, (), None)
        if is_ordered:
            self.last_effect = [node]
        return [
            self.graph.add(Result(position), [node], layout.shape, layout.dtype)
            for position, layout in enumerate(layouts)
        ]

    def forget(self, storage: Storage) -> None:
        self._copies.pop(storage, None)
