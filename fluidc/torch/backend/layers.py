"""`modules.layers_in_graph` as nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fluidc.torch import equations
from fluidc.torch.graphs.building import Wanted
from fluidc.torch.graphs.memory import Alias, Memory
from fluidc.torch.graphs.nodes import Node
from fluidc.torch.graphs.operations import OPERATIONS, cell_step
from fluidc.torch.graphs.recurrence import Recurrent, results_of
from fluidc.torch.graphs.tracing import Layout
from fluidc.torch.modules import own_precision
from fluidc.torch.stack import Stack, share


def recurrent_layers(
    memory: Memory, sizes: Sequence[Any], dropout: float, mark: str, *tensors: Alias
) -> tuple[Alias, ...]:
    stack, graph = Stack(*sizes), memory.graph
    kinds = len(stack.state_shapes())
    x, *others = (
        graph.detached(memory.read(each)) if memory.detaches else memory.read(each)
        for each in tensors
    )
    states = [
        graph.selected(state, 0, position)
        for position in range(stack.num_layers * stack.directions)
        for state in others[:kinds]
    ]
    finals: list[Node] = []
    for number in range(stack.num_layers):
        if number:
            x = OPERATIONS["dropout"](Wanted(graph, x.shape, x.dtype), x, dropout, True)
        own, weights = (share(each, number, stack.num_layers) for each in (states, others[kinds:]))
        x, *last = _layer(Recurrent(stack, number == 0, own_precision(mark)), x, own, weights)
        finals += last
    results = [x]
    for kind in range(kinds):
        results.append(graph.joined([graph.with_rank(each, 3) for each in finals[kind::kinds]], 0))
    return tuple(memory.new(node, Layout.dense(node.shape, node.dtype)) for node in results)


def _layer(layer: Recurrent, x: Node, states: list[Node], weights: list[Node]) -> list[Node]:
    graph, (count, batch, _) = x.graph, x.shape
    stack = layer.stack
    if count == 1 and stack.directions == 1 and layer.precision is None:
        # As a decoder calls it: this may be a step of a loop.
        step = graph.reshaped(x, x.shape[1:])
        new = cell_step(stack.mode, step, states, equations.weights_of(weights))
        return [graph.with_rank(new[0], 3), *new]
    output = (count, batch, stack.directions * states[0].shape[1])
    kinds = [(shape, x.dtype) for shape in (output, *(state.shape for state in states))]
    return results_of(layer, [x, *states, *weights], kinds)
