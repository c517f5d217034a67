"""The primitives that take steps: a loop, and one of PyTorch's recurrent layers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fluidc.errors import NoCompiledForm
from fluidc.torch import autocast, bridge
from fluidc.torch.graphs import nodes
from fluidc.torch.graphs.building import Graph
from fluidc.torch.graphs.moves import Result
from fluidc.torch.graphs.native import NativeFunction
from fluidc.torch.graphs.nodes import Lowering, Node, Primitive
from fluidc.torch.loops import PythonLoop
from fluidc.torch.stack import Layer, Stack, run_layer

# A loop keeps only some of its states for the gradient if all of them would take more bytes than
# this, and this many times as many as its inputs and outputs.
_MOST_KEPT_BYTES, _LARGE_STATE = 1 << 24, 2
# Each stretch between two kept states has at least this many bytes of them.
_STRETCH_BYTES = 1 << 21


class Step(NamedTuple):
    """A graph of its own. The first three are its inputs, of which the `fixed` never change."""

    inputs: list[Node]
    states: list[Node]
    fixed: list[Node]
    outputs: list[Node]
    new_states: list[Node]

    @property
    def given(self) -> list[Node]:
        return [*self.inputs, *self.states, *self.fixed]

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *self.new_states]

    def rewritten(self, rewrite: Callable[[Graph, Node, list[Node]], Node]) -> Step:
        """In a new graph. `rewrite` is given each node, inputs too, with its new operands."""
        graph, new = Graph(), dict[Node, Node]()
        for node in nodes.ordered([*self.given, *self.results]):
            new[node] = rewrite(graph, node, [new[x] for x in node.operands])
        return Step(*([new[node] for node in group] for group in self))


def results_of(primitive: Primitive, operands: Sequence[Node], kinds: Sequence[Any]) -> list[Node]:
    """`kinds` has the shape and the dtype of each."""
    graph = operands[0].graph
    node = graph.add(primitive, operands, (), None)
    return [graph.add(Result(position), [node], *kind) for position, kind in enumerate(kinds)]


def _bytes(tensors: Sequence[Node]) -> int:
    return sum(x.size * x.dtype.itemsize for x in tensors)


class Loop(Primitive):
    """Its operands are those of its step, the inputs with time in front, and then any lengths.

    Its results are the outputs and the last states. Inputs, states and outputs start with a batch.
    """

    def __init__(self, step: Step, has_lengths: bool, reverse: bool) -> None:
        self.step, self._has_lengths, self._reverse = step, has_lengths, reverse
        self._sources = nodes.gradient_sources(step.given, step.results)
        self._reach = functools.lru_cache(maxsize=64)(self._reach_after)
        inputs = [((-1, *x.shape), x.dtype) for x in step.inputs]
        inputs += [(x.shape, x.dtype) for x in (*step.states, *step.fixed)]
        inputs += [(step.states[0].shape[:1], torch.int64)] * has_lengths
        self.function = NativeFunction(inputs, self._scan, self._in_python)

    def _parts(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any], Any]:
        edges = itertools.pairwise([0, *itertools.accumulate(map(len, self.step[:3]))])
        inputs, states, fixed = (list(values[start:stop]) for start, stop in edges)
        return inputs, states, fixed, values[-1] if self._has_lengths else None

    def _outputs_and_states(self, results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count = len(self.step.outputs)
        return list(results[:count]), list(results[count:])

    def is_large(self, count: int) -> bool:
        step, size = self.step, _bytes(self.step.states)
        is_mostly_state = size > _LARGE_STATE * _bytes([*step.inputs, *step.outputs])
        return is_mostly_state and size * count > _MOST_KEPT_BYTES

    def on_fluidc(self, build: Lowering, node: Node, *values: Any) -> list[Any]:
        if build.is_in_loop:
            raise NoCompiledForm("it is inside another")
        return self._scan(build, list(values))

    def _scan(self, build: Lowering, values: list[Any]) -> list[Any]:
        inputs, states, fixed, lengths = self._parts(values)

        def take_step(x: list[Any], old: list[Any]) -> Any:
            given = dict(zip(self.step.given, [*x, *old, *fixed], strict=True))
            build.is_in_loop = True
            results = nodes.on_fluidc(build, given, self.step.results)
            build.is_in_loop = False
            return self._outputs_and_states(results)

        outputs, finals = bridge.native_scan(
            build, take_step, inputs, states, lengths, "time_major", self._reverse
        )
        return [*outputs, *finals]

    def _in_python(self, *tensors: Tensor) -> list[Tensor]:
        inputs, states, fixed, lengths = self._parts(tensors)

        def take_step(x: list[Tensor], old: list[Tensor]) -> Any:
            given = dict(zip(self.step.given, [*x, *old, *fixed], strict=True))
            return self._outputs_and_states(nodes.on_pytorch(given, self.step.results))

        outputs, finals = PythonLoop(inputs, states, lengths, self._reverse).finish(take_step)
        return [*outputs, *finals]

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Sequence[Tensor]:
        """As a function of its own, which suits any number of steps."""
        count = len(tensors[0])
        has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if has_gradient and self.is_large(count):
            return self._in_stretches(tensors)
        return self.function(tensors, self._reach(count))

    def _in_stretches(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """It keeps the state before each stretch, and the gradient computes the others again."""
        inputs, states, fixed, lengths = self._parts(tensors)
        count = len(inputs[0])
        size = max(math.isqrt(count), _STRETCH_BYTES // _bytes(self.step.states))
        stretches = list(enumerate(zip(*(x.split(size) for x in inputs), strict=True)))
        outputs: list[Any] = [None] * len(stretches)
        for number, own in reversed(stretches) if self._reverse else stretches:
            steps = len(own[0])
            ends = [] if lengths is None else [(lengths - number * size).clamp(0, steps)]
            results = self.function([*own, *states, *fixed, *ends], self._reach(steps), True)
            outputs[number], states = self._outputs_and_states(results)
        return [*map(torch.cat, zip(*outputs, strict=True)), *states]

    def gradient_sources(self, node: Node, sources: Sequence[Any]) -> Any:
        reach = self._reach(node.operands[0].shape[0])
        return [frozenset().union(*(sources[p] for p in positions)) for positions in reach]

    def _reach_after(self, count: int) -> list[Set[int]]:
        """Where a Python loop would leave a gradient of None, an optimizer skips the weight."""
        first = len(self.step.inputs)
        states = slice(first, first + len(self.step.states))
        given = [{position} for position in range(len(self.step.given))]
        outputs: list[set[int]] = [set() for _ in self.step.outputs]
        for _ in range(count):
            results = [set().union(*(given[p] for p in sources)) for sources in self._sources]
            step_outputs, new = self._outputs_and_states(results)
            outputs = list(map(set.union, outputs, step_outputs))
            if self._has_lengths:
                new = list(map(set.union, new, given[states]))
            if new == given[states]:
                break
            given[states] = new
        return [*outputs, *given[states]]


@dataclass(frozen=True)
class Recurrent(Primitive):
    """One layer of a stack, with the operands and the results of `stack.Layer`."""

    stack: Stack
    is_first: bool
    # None follows the others.
    precision: str | None

    @property
    def label(self) -> str:
        return self.stack.mode.partition("_")[0]

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Sequence[Tensor]:
        precision = self.precision or autocast.default_precision()
        return run_layer(self.stack, self.is_first, tensors, None, precision)

    def on_fluidc(self, build: Lowering, node: Node, *values: Any) -> list[Any]:
        if build.is_in_loop:
            raise NoCompiledForm("it takes several steps inside a loop")
        precision = "" if self.precision == "float32" else self.precision or build.precision
        layer = Layer(self.stack.mode, self.stack.directions, is_packed=False)
        with build.in_precision(precision):
            return layer.outputs_of(build, list(values))
