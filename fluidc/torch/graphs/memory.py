"""PyTorch's tensors, which share memory and change, as nodes, which do neither.

A tensor is a storage and the views that lead to it. Writing to one undoes those views, and gives
the storage a new node. So `buffer[:, t] = y` becomes `Overwrite(buffer, y)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fluidc.errors import NoCompiledForm
from fluidc.torch.graphs.building import Graph, Wanted, with_size
from fluidc.torch.graphs.nodes import Node
from fluidc.torch.graphs.operations import OPERATIONS, VIEWS
from fluidc.torch.graphs.tracing import Layout, Operation, Slot, Trace, found_in, mapped

# They do not read what they overwrite.
_REPLACING = ("copy", "fill", "zero")


@dataclass(eq=False)
class Storage:
    node: Node
    # Why it may not be written to, if so.
    guard: str | None = None


@dataclass(eq=False)
class Alias:
    """A tensor: all of its storage, or a view of its parent."""

    storage: Storage
    layout: Layout
    parent: Alias | None = None
    view: Operation | None = None
    # Its node, and the one of its storage from which that was made.
    known: tuple[Node, Node] | None = None


class Memory:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Whether operations pass no gradient on, as under `no_grad`.
        self.detaches = False

    def new(self, node: Node, layout: Layout, guard: str | None = None) -> Alias:
        return Alias(Storage(node, guard), layout)

    def read(self, tensor: Alias) -> Node:
        if tensor.parent is None or tensor.view is None:
            return tensor.storage.node
        parent = self.read(tensor.parent)
        if tensor.known is None or tensor.known[1] is not parent:
            view = tensor.view
            arguments = (parent, *view.arguments[1:])
            (node,) = self._computed(view, VIEWS, arguments, view.options, [tensor.layout])
            tensor.known = node, parent
        return tensor.known[0]

    def replay(self, trace: Trace, given: Sequence[Alias]) -> Any:
        """The trace's result. If this raises NoCompiledForm, nothing has been written."""
        tensors, before = list(given), [tensor.storage.node for tensor in given]
        try:
            for operation in trace.operations:
                tensors += self._apply(operation, tensors)
        except NoCompiledForm:
            for tensor, node in zip(given, before, strict=True):
                tensor.storage.node = node
            raise
        return mapped(lambda slot: tensors[slot.number], Slot, trace.result)

    def _apply(self, operation: Operation, tensors: list[Alias]) -> list[Alias]:
        if operation.name == "constant":
            (layout,) = operation.results
            return [self.new(self.graph.constant(operation.function, layout.dtype), layout)]
        if operation.name in VIEWS:
            parent = tensors[operation.arguments[0].number]
            view = Alias(parent.storage, operation.results[0], parent, operation)
            if operation.function._overloadname == "dtype":
                raise NoCompiledForm("view is not supported: it reads the bits of another dtype")
            cuts_gradient = self.detaches and parent.storage.node.has_gradient
            return [self._detached(view) if cuts_gradient else view]

        def read(slot: Slot) -> Node:
            node = self.read(tensors[slot.number])
            return self.graph.detached(node) if self.detaches else node

        given = operation.arguments
        if operation.name in _REPLACING:
            given = (None, *given[1:])
        arguments, options = mapped(read, Slot, (given, operation.options))
        if not operation.is_in_place:
            nodes = self._computed(operation, OPERATIONS, arguments, options, operation.results)
            return list(map(self.new, nodes, operation.results))
        target = tensors[operation.arguments[0].number]
        self._check_is_writable(operation, target, found_in(Node, arguments))
        (node,) = self._computed(operation, OPERATIONS, arguments, options, [target.layout])
        self._write(target, node)
        return []

    def _detached(self, tensor: Alias) -> Alias:
        view = Operation(torch.ops.aten.detach.default, "detach", (Slot(0),), {}, [tensor.layout])
        return Alias(tensor.storage, tensor.layout, tensor, view)

    def _computed(
        self, operation: Operation, table: Any, arguments: Any, options: Any, layouts: list[Layout]
    ) -> list[Node]:
        name, (shape, _, dtype) = operation.name, layouts[0]
        if 0 in shape:
            return [self.graph.constant(np.empty(each.shape), each.dtype) for each in layouts]
        try:
            takes_empty = name == "cat" or name.startswith("new_")
            if not takes_empty and any(not x.size for x in found_in(Node, arguments)):
                raise NoCompiledForm("a tensor is empty")
            result = table[name](Wanted(self.graph, shape, dtype), *arguments, **options)
        except (TypeError, NoCompiledForm) as error:
            why = error if isinstance(error, NoCompiledForm) else "not with these arguments"
            raise NoCompiledForm(f"{name} is not supported: {why}") from None
        nodes = [result] if isinstance(result, Node) else result
        if [(x.shape, x.dtype) for x in nodes] != [(x.shape, x.dtype) for x in layouts]:
            raise NoCompiledForm(f"{name} is not supported: not with these shapes")
        return nodes

    def _check_is_writable(self, operation: Operation, target: Alias, operands: list[Node]) -> None:
        reason = target.storage.guard
        if self.detaches and target.storage.node.has_gradient:
            reason = "without its gradient"
        if operation.name != "copy" and any(
            x.dtype.itemsize > target.layout.dtype.itemsize and x.is_real for x in operands
        ):
            reason = "with a wider operand"
        while target.parent is not None and target.view is not None:
            name, arguments = target.view.name, target.view.arguments
            is_strided = name == "slice" and len(arguments) > 4 and arguments[4] != 1
            if is_strided or name == "expand" or name == "detach":
                reason = f"through a view from {name}"
            target = target.parent
        if reason:
            raise NoCompiledForm(
                f"{operation.function.overloadpacket.__name__} is not supported {reason}"
            )

    def _write(self, tensor: Alias, node: Node) -> None:
        if not node.size:
            return
        while tensor.parent is not None and tensor.view is not None:
            node = self._undone(tensor.view, self.read(tensor.parent), node)
            tensor = tensor.parent
        tensor.storage.node = node

    def _undone(self, view: Operation, whole: Node, part: Node) -> Node:
        """`whole`, with `part` for this view of it."""
        graph, arguments = self.graph, view.arguments[1:]
        if view.name in ("select", "slice"):
            dim = arguments[0] if arguments else 0
            start: Any = arguments[1] if len(arguments) > 1 else None
            axis, size = dim % whole.rank, whole.shape[dim]
            if view.name == "select":
                part, start = graph.reshaped(part, with_size(whole.shape, axis, 1)), start % size
            return graph.overwritten(whole, part, axis, slice(start, None).indices(size)[0])
        if view.name == "permute":
            order: Any = [axis % whole.rank for axis in arguments[0]]
            return graph.permuted(part, sorted(range(whole.rank), key=order.__getitem__))
        if view.name in ("t", "transpose"):
            return VIEWS[view.name](Wanted(graph, whole.shape, whole.dtype), part, *arguments)
        return graph.reshaped(part, whole.shape)
