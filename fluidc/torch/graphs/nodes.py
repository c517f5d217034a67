"""A graph of tensors that never change. Asking twice for the same work gives the same node."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.builder import Builder

Shape = tuple[int, ...]
# Those that a graph computes with, by fluidc's names.
DTYPES = {
    torch.float32: "float32",
    torch.float64: "float64",
    torch.int64: "int64",
    torch.int32: "int32",
    torch.bool: "bool",
}


class Primitive:
    """What a node does, with its settings. Equal ones do the same."""

    # Whether it only rearranges its one operand.
    is_view: ClassVar[bool] = False
    # Whether fluidc can run it.
    is_native: ClassVar[bool] = True

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def on_pytorch(self, node: Node, *tensors: Any) -> Any:
        raise NotImplementedError

    def on_fluidc(self, build: Lowering, node: Node, *values: Any) -> Any:
        """Each value is a Builder's, and has the shape `[1]` where its node has no axes."""
        raise NotImplementedError

    def over_time(self, node: Node, operands: Sequence[Node], count: int) -> Node:
        """`node` for `count` steps at once. Each operand has a new first axis, of `count` or 1."""
        shape = (count, *node.shape)
        return self.shifted().rebuilt(node, [_all_steps(x, count) for x in operands], shape)

    def shifted(self) -> Primitive:
        """The same work on operands that have one more axis in front."""
        raise NoCompiledForm(f"{self.label} cannot be done for all steps at once")

    def rebuilt(self, node: Node, operands: Sequence[Node], shape: Shape) -> Node:
        return operands[0].graph.add(self, operands, shape, node.dtype)

    def gradient_sources(self, node: Node, sources: Sequence[Any]) -> Any:
        """What its gradient reaches, from what that of each operand does."""
        return frozenset().union(*sources) if node.is_real else frozenset()


def _all_steps(x: Node, count: int) -> Node:
    return x.graph.expanded(x, (count, *x.shape[1:]))


class Lowering(Builder):
    """A Builder that knows whether it is adding to the step of a loop."""

    is_in_loop = False


@dataclass(frozen=True, eq=False)
class Input(Primitive):
    has_gradient: bool
    is_weight: bool
    is_native = False


@dataclass(eq=False, slots=True, repr=False)
class Node:
    graph: Any
    primitive: Any
    operands: tuple[Node, ...]
    shape: Shape
    # None for a node that has several results.
    dtype: Any
    has_gradient: bool
    # Operands have lower numbers.
    number: int
    # How often it was asked for.
    requests: int = 1
    # Whether it is one step of a large tensor, which is better never computed whole.
    is_inlined: bool = False
    # Whether it is one step of work that the model does after its loop, but that belongs inside.
    is_trailing: bool = False

    def __repr__(self) -> str:
        return f"{self.primitive.label}%{self.number}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_real(self) -> bool:
        return self.dtype is None or self.dtype.is_floating_point

    def is_a(self, kind: Any) -> bool:
        return isinstance(self.primitive, kind)

    def __add__(self, other: Any) -> Node:
        return self.graph.combined("add", self, other)

    def __sub__(self, other: Any) -> Node:
        return self.graph.combined("sub", self, other)

    def __rsub__(self, other: Any) -> Node:
        return self.graph.combined("sub", other, self)

    def __mul__(self, other: Any) -> Node:
        return self.graph.combined("mul", self, other)

    def __truediv__(self, other: Any) -> Node:
        return self.graph.combined("div", self, other)

    __radd__, __rmul__ = __add__, __mul__


class Nodes:
    def __init__(self) -> None:
        self._known: dict[object, Node] = {}

    @property
    def count(self) -> int:
        return len(self._known)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._known.values())

    def add(
        self,
        primitive: Primitive,
        operands: Sequence[Node],
        shape: Sequence[int],
        dtype: Any,
        may_share: bool = True,
    ) -> Node:
        operands, shape = tuple(operands), tuple(shape)
        key = (primitive, operands, shape, dtype) if may_share else object()
        if (node := self._known.get(key)) is not None:
            node.requests += 1
            return node
        node = Node(self, primitive, operands, shape, dtype, False, self.count)
        sources = [primitive] if isinstance(primitive, Input) else operands
        node.has_gradient = node.is_real and any(x.has_gradient for x in sources)
        self._known[key] = node
        return node

    def input(
        self, shape: Sequence[int], dtype: Any, has_gradient: bool = True, is_weight: bool = False
    ) -> Node:
        return self.add(Input(has_gradient, is_weight), (), shape, dtype)


def ordered(
    results: Iterable[Node],
    known: Container[Node] = (),
    operands_of: Callable[[Node], Iterable[Node]] = lambda node: node.operands,
) -> list[Node]:
    """The nodes that the results need, other than the `known` ones, in the order of making."""
    found: set[Node] = set()
    pending = list(results)
    while pending:
        node = pending.pop()
        if node not in found and node not in known:
            found.add(node)
            pending += operands_of(node)
    return sorted(found, key=lambda node: node.number)


def readers_in(nodes: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    readers = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            readers[operand].append(node)
    return readers


def following(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and those of `nodes`, which are in order, that depend on one."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def gradient_sources(inputs: Sequence[Node], results: Sequence[Node]) -> list[Set[int]]:
    """For each result, the positions of the inputs that its gradient reaches."""
    found: dict[Node, Any] = {
        node: frozenset([position] if node.is_real else []) for position, node in enumerate(inputs)
    }
    for node in ordered(results, found):
        found[node] = node.primitive.gradient_sources(node, [found[x] for x in node.operands])
    return [found[result] for result in results]


def on_pytorch(values: dict[Node, Any], results: Sequence[Node]) -> list[Any]:
    """The results' tensors, from those of the inputs."""
    for node in ordered(results, values):
        values[node] = node.primitive.on_pytorch(node, *(values[x] for x in node.operands))
    return [values[result] for result in results]


def on_fluidc(build: Lowering, values: dict[Node, Any], results: Sequence[Node]) -> list[Any]:
    """The results' values in `build`, from those of the inputs."""
    for node in ordered(results, values):
        operands = [values[x] for x in node.operands]
        try:
            values[node] = node.primitive.on_fluidc(build, node, *operands)
        except (ValueError, ArithmeticError, NoCompiledForm) as error:
            raise NoCompiledForm(f"{node.primitive.label} is not supported: {error}") from None
    return [values[result] for result in results]
