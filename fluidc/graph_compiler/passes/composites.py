"""Expanding operators that are declared in terms of others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fluidc.errors import EnforceNotMet
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.registry import parameter_name, parameters_of

Step = Callable[..., list[Value]]


class Builder:
    """The `build` that a composite operator's function is given."""

    def __init__(self, origin: Node) -> None:
        self.origin = origin
        self.nodes: list[Node] = []

    def __call__(self, type: str, *arguments: Value | list[Value] | None, **attrs: Any) -> Any:
        """Apply an operator to one argument per input slot."""
        definition = OPERATORS[type]
        inputs = {
            slot.name: given if isinstance(given, list) else [given]
            for slot, given in zip(definition.inputs, arguments, strict=False)
            if given is not None
        }
        name = f"{self.origin.type}.{type}"
        outputs = {
            slot: [Value(name, s.shape, s.dtype, s.lod_level or 0, s.type) for s in specs]
            for slot, specs in definition.infer_outputs(inputs, attrs).items()
        }
        node = self.origin.derived(type, inputs, outputs, **attrs)
        if definition.is_random:
            # Each draws its own numbers, in a range that lowering leaves free.
            node.stream = (self.origin.stream + 1 << 34) + len(self.nodes)
        self.nodes.append(node)
        results = [outputs[s.name] if s.many else outputs[s.name][0] for s in definition.outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def scan(
        self,
        step: Step,
        sequences: Value,
        states: Sequence[Value],
        reverse: bool,
    ) -> list[Value]:
        """Each state after each `step(build, x, *states)` along the innermost LoD level."""
        node = self._loop(step, sequences, sequences, states, "sequences", reverse)
        return node.outputs["Outputs"]

    def time_major_scan(
        self, step: Step, steps: Value, states: Sequence[Value], reverse: bool
    ) -> tuple[list[Value], list[Value]]:
        """As `scan` along the first axis; and the last states."""
        one_step = Value(steps.name, steps.shape[1:], steps.dtype)
        node = self._loop(step, steps, one_step, states, "time_major", reverse)
        for stacked in node.outputs["Outputs"]:
            stacked.shape = (steps.shape[0], *stacked.shape)
        return node.outputs["Outputs"], node.outputs["FinalStates"]

    def _loop(
        self,
        step: Step,
        sequences: Value,
        one_step: Value,
        states: Sequence[Value],
        layout: str,
        reverse: bool,
    ) -> Node:
        inner = Builder(self.origin)
        params = [value.renamed(f"{self.origin.type}.step") for value in (one_step, *states)]
        new_states = step(inner, *params)
        body = Graph(params, inner.nodes, new_states * 2)
        inputs = {"Inputs": [sequences], "InitialStates": list(states)}
        outputs = {
            "Outputs": [value.renamed(value.name) for value in new_states],
            "FinalStates": [value.renamed(value.name) for value in new_states],
        }
        node = self.origin.derived(
            "scan", inputs, outputs, layout=layout, level=-1, reverse=reverse
        )
        node.body = body
        self.nodes.append(node)
        return node


def expand_composites(root: Graph) -> None:
    """Replace `gru`, `lstm` and the like with the operators and loops that define them."""
    for graph in root.walk():
        graph.nodes = [new for node in graph.nodes for new in _expanded(node)]
    root.update_captures()


def _expanded(node: Node) -> list[Node]:
    if not node.op.composite:
        return [node]
    build = Builder(node)
    lists = {slot.name for slot in node.op.inputs if slot.many}
    given = {
        parameter_name(slot): values if slot in lists else values[0]
        for slot, values in node.inputs.items()
    }
    names = parameters_of(node.op.compute)[0][1:]
    try:
        node.op.infer_outputs(node.inputs, node.attrs)
        results = node.op.compute(build, *(given.get(name) for name in names), **node.attrs)
    except (ValueError, IndexError) as error:
        where = f"\n  built at {node.origin}" if node.origin else ""
        raise EnforceNotMet(f"{node.label}: {error}{where}") from None
    results = results if isinstance(results, tuple) else (results,)
    renamed = {
        result: node.output(slot.name)
        for slot, result in zip(node.op.outputs, results, strict=True)
        if slot.name in node.outputs
    }
    for new in build.nodes:
        new.outputs = {s: [renamed.get(v, v) for v in vs] for s, vs in new.outputs.items()}
    Graph(nodes=build.nodes).replace_values(renamed)
    return build.nodes
