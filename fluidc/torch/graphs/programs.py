"""Running a graph: as few calls of fluidc's as possible, and PyTorch's operations between them."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fluidc.torch.graphs import nodes
from fluidc.torch.graphs.moves import Constant, Result, Window
from fluidc.torch.graphs.native import NativeFunction
from fluidc.torch.graphs.nodes import DTYPES, Lowering, Node
from fluidc.torch.graphs.primitives import CrossEntropy
from fluidc.torch.graphs.recurrence import Loop, Recurrent

# More operations outside loops than this would take seconds to compile.
_MOST_NATIVE = 3000
_MOST_OPERANDS = 32
# From this many single steps of a tensor on, PyTorch takes them all at once.
_MANY_STEPS = 8


class Part:
    """Nodes that are one call of fluidc's."""

    def __init__(self, members: list[Node], inputs: list[Node], results: list[Node]) -> None:
        self.members, self.inputs, self.results = members, inputs, results
        self._sources = nodes.gradient_sources(inputs, results)
        kinds = [(x.shape, x.dtype) for x in inputs]
        self.function = NativeFunction(kinds, self._on_fluidc, self._on_pytorch)

    def _on_fluidc(self, build: Lowering, values: list[Any]) -> list[Any]:
        return nodes.on_fluidc(build, dict(zip(self.inputs, values, strict=True)), self.results)

    def _on_pytorch(self, *tensors: Tensor) -> list[Tensor]:
        found = nodes.on_pytorch(dict(zip(self.inputs, tensors, strict=True)), self.results)
        # Like fluidc's, each is a tensor of its own, with at least one axis.
        return [x.reshape(x.shape or (1,)).clone() for x in found]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        pairs = zip(self.function(tensors, self._sources), self.results, strict=True)
        return [tensor if node.shape else tensor.reshape(()) for tensor, node in pairs]


class _Instruction(NamedTuple):
    """It gives a list, with a value for each of `writes`."""

    function: Callable[..., Sequence[Any]]
    reads: Sequence[Any]
    writes: Sequence[Any]
    frees: list[Any]


class Program:
    """Unless it `is_in_parts`, only its loops run on fluidc. The nodes that are `left` never do."""

    def __init__(
        self,
        inputs: Sequence[Node],
        results: Sequence[Node],
        is_in_parts: bool = True,
        left: Container[Node] = (),
    ) -> None:
        self._inputs, self._results = inputs, results
        self.nodes = nodes.ordered(results, set(inputs))
        self._constants: set[Node] = set()
        for node in self.nodes:
            is_view = node.primitive.is_view and node.operands[0] in self._constants
            if is_view or node.is_a(Constant):
                self._constants.add(node)
        work = [node for node in self.nodes if node not in self._constants]
        native = {node for node in work if is_in_parts and node not in left and _is_native(node)}
        self._stages = _stages(work, native if len(native) <= _MOST_NATIVE else set())
        self.parts = self._parts(work)
        self._instructions = self._scheduled(work)

    def _parts(self, work: list[Node]) -> list[Part]:
        readers, results, parts = nodes.readers_in(work), set(self._results), []
        for members in _worthwhile_groups(work, self._stages):
            inside = set(members)
            read = dict.fromkeys(x for node in members for x in node.operands)
            inputs = [x for x in read if x not in inside and x not in self._constants]
            made = [x for x in members if x in results or not inside.issuperset(readers[x])]
            parts.append(Part(members, inputs, made))
        return parts

    def _scheduled(self, work: list[Node]) -> list[_Instruction]:
        in_parts = {node for part in self.parts for node in part.members}
        self.on_pytorch = [node for node in work if node not in in_parts]
        read = [*self._results, *(x for node in self.on_pytorch for x in node.operands)]
        constants = nodes.ordered(x for x in read if x in self._constants)
        staged = [(0.0, each) for each in _on_pytorch(constants)]
        for each in _on_pytorch(self.on_pytorch):
            staged.append((min(self._stages[x] for x in each.writes), each))
        for part in self.parts:
            # A part reads nothing else of its stage, but PyTorch's nodes there may read it.
            stage = self._stages[part.members[0]] - 0.5
            staged.append((stage, _Instruction(part, part.inputs, part.results, [])))
        instructions = [each for _, each in sorted(staged, key=lambda pair: pair[0])]
        last = {x: each for each in instructions for x in each.reads}
        for x in last.keys() - set(self._results):
            last[x].frees.append(x)
        return instructions

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._inputs, tensors, strict=True))
        for function, reads, writes, frees in self._instructions:
            values.update(zip(writes, function(*[values[x] for x in reads]), strict=True))
            for x in frees:
                del values[x]
        return [values[x] for x in self._results]


def _is_native(node: Node) -> bool:
    if node.is_a(Result):
        return _is_native(node.operands[0])
    if node.is_a(Loop) and node.has_gradient and node.primitive.is_large(node.operands[0].shape[0]):
        return False
    tensors = [x for x in (node, *node.operands) if x.dtype is not None]
    is_plain = all(x.dtype in DTYPES and x.size for x in tensors)
    has_few = node.dtype is None or len(node.operands) <= _MOST_OPERANDS
    return node.primitive.is_native and is_plain and has_few


def _stages(work: Sequence[Node], native: Container[Node]) -> dict[Node, int]:
    """The earliest at which each can run. Even stages are PyTorch's, and odd ones fluidc's."""
    stages: dict[Node, int] = {}
    for node in work:
        stage = max((stages.get(x, 0) for x in node.operands), default=0)
        if node.is_a(Result):
            stages[node] = stage
        else:
            stages[node] = stage + (stage % 2 != (node in native))
    return stages


def _worthwhile_groups(work: Sequence[Node], stages: dict[Node, int]) -> list[list[Node]]:
    """For each of fluidc's stages, the nodes that are connected to one that PyTorch is slow at."""
    neighbours = defaultdict(list)
    for node in work:
        for x in node.operands:
            if stages[node] % 2 and stages.get(x) == stages[node]:
                neighbours[node].append(x)
                neighbours[x].append(node)
    slow = [x for x in work if stages[x] % 2 and x.is_a((Loop, Recurrent, CrossEntropy))]
    groups = defaultdict(list)
    for node in nodes.ordered(slow, (), neighbours.__getitem__):
        groups[stages[node]].append(node)
    return list(groups.values())


def _on_pytorch(work: Sequence[Node]) -> list[_Instruction]:
    """The gradient of each single step of a tensor would be as large as all of it."""

    def source_of(node: Node) -> tuple[Node, int] | None:
        is_step = node.is_a(Window) and node.shape[node.primitive.axis] == 1
        return (node.operands[0], node.primitive.axis) if is_step else None

    counts, splits, instructions = Counter(map(source_of, work)), dict[Any, Any](), []
    for node in work:
        source = source_of(node)
        if source is None or counts[source] < _MANY_STEPS:
            function = functools.partial(_alone, node)
            instructions.append(_Instruction(function, node.operands, [node], []))
            continue
        if source not in splits:
            steps: list[Node] = []
            splits[source] = steps
            function = functools.partial(_steps, steps, source[1])
            instructions.append(_Instruction(function, node.operands, steps, []))
        splits[source].append(node)
    return instructions


def _alone(node: Node, *tensors: Any) -> list[Any]:
    return [node.primitive.on_pytorch(node, *tensors)]


def _steps(windows: Sequence[Node], axis: int, x: Tensor) -> list[Tensor]:
    every = x.split(1, axis)
    return [every[window.primitive.start] for window in windows]
