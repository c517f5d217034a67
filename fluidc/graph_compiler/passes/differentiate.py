"""Reverse-mode differentiation. It runs after fusion, so fused operators get fused gradients."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.gradient_requests import gradient_requests
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ops.algebra.sweep import Sweep
from fluidc.graph_compiler.ops.control.branches import branch
from fluidc.graph_compiler.ops.control.control_flow import Recording
from fluidc.graph_compiler.ops.control.gradients import shape_of
from fluidc.graph_compiler.ops.control.maps import map_rows
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.registry import SAVED, OpDef, Slot, parameter_name, parameters_of
from fluidc.graph_compiler.roles import GRAD_SUFFIX, Role

# The inputs that a body's params stand for, in order, and those that change from step to step.
_PARAM_SLOTS = ("Inputs", "InitialStates", "StaticInputs", "Carried")
_FEEDBACK_SLOTS = ("InitialStates", "Carried")


# The second runs of loops and maps, each keyed by the node that it must follow.
_Reruns = defaultdict[Node, list[Node]]


def differentiate(graph: Graph) -> None:
    """Replace each `backward` node with the gradient operators of the nodes before it."""
    _expand_requests(graph, [], defaultdict(list))


def _expand_requests(graph: Graph, enclosing: list[Node], reruns: _Reruns) -> None:
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in filter(gradient_requests, node.bodies):
            _expand_requests(body, enclosing + nodes, reruns)
            node.update_captures()
        if node.requests_gradients:
            nodes += _expanded(node, enclosing + nodes, reruns)
        else:
            nodes.append(node)
    graph.nodes = nodes
    graph.insert(before={}, after=reruns)
    _take_shapes_early(graph)


def _expanded(request: Node, earlier: list[Node], reruns: _Reruns) -> list[Node]:
    stopped = frozenset(request.attrs["stopped"])
    sweep = _GraphSweep(earlier, request.inputs["Sources"], stopped, request, reruns)
    seeds = dict(zip(request.attrs["seeded"], request.inputs["Seeds"], strict=True))
    for position, target in enumerate(request.inputs["Targets"]):
        inputs = {"X": [target], "Seed": [seeds[position]] if position in seeds else []}
        seed = _gradient_value(target)
        kept = request.attrs.get("checkpoints", ())
        sweep.emitted.append(
            request.derived("seed_gradient", inputs, {"Out": [seed]}, checkpoints=kept)
        )
        sweep.parts[target].append(seed)
    sweep.run()
    versions = defaultdict(list)
    for value in request.inputs["Sources"]:
        versions[value.name].append(value)
    for name, result in zip(request.attrs["sources"], request.outputs["Gradients"], strict=True):
        # Of a variable that is overwritten, the gradient is that of its first value in play.
        source = next((v for v in versions[name] if sweep.parts[v]), versions[name][0])
        inputs = {"X": [source], "Gradient": [sweep.total_in_parts(source)]}
        sparse = result.type == VarType.SELECTED_ROWS
        sweep.emitted.append(
            request.derived("gradient_of", inputs, {"Out": [result]}, sparse=sparse)
        )
    return sweep.emitted


def _gradient_value(value: Value) -> Value:
    return value.renamed(value.name + GRAD_SUFFIX)


class _GraphSweep(Sweep[Value, Node]):
    """Its gradients are values, and `emitted` has the nodes that compute them."""

    def __init__(
        self,
        nodes: list[Node],
        sources: Iterable[Value],
        stopped: frozenset[str],
        blamed: Node,
        reruns: _Reruns,
    ) -> None:
        self.stopped, self.blamed, self.reruns = stopped, blamed, reruns
        self.emitted: list[Node] = []
        # The gradients that may hold only what was read of their value.
        self.partial: set[Value] = set()
        super().__init__(nodes, (value for value in sources if value.name not in stopped))

    def inputs_of(self, step: Node) -> Iterator[Value]:
        slots = step.inputs if step.is_gradient else step.op.gradient_paths[0]
        return (value for slot in slots for value in step.inputs.get(slot, ()))

    def outputs_of(self, step: Node) -> Iterator[Value]:
        slots = step.outputs if step.is_gradient else step.op.gradient_paths[1]
        values = (value for slot in slots for value in step.outputs.get(slot, ()))
        return (value for value in values if value.is_real and value.name not in self.stopped)

    def add_up(self, value: Value, parts: list[Value], whole: bool = True) -> Value:
        if len(parts) == 1 and not (whole and parts[0] in self.partial):
            return parts[0]
        total = _gradient_value(value)
        node = self.blamed.derived("accumulate", {"X": list(parts)}, {"Out": [total]}, whole=whole)
        self.emitted.append(replace(node, role=Role.BACKWARD))
        return total

    def total_in_parts(self, value: Value) -> Value:
        """A source's gradient, for a reader that takes it without filling in the zeros."""
        parts = self.parts[value]
        return self.add_up(value, parts, whole=False) if parts else NOTHING

    def _whole_gradient(self, value: Value) -> Value:
        return (self.total(value) if value in self.active else None) or NOTHING

    def pull_back(self, step: Node) -> None:
        if step.is_gradient:
            raise UnsupportedError(
                f"the gradient of a gradient is not supported (built at {step.origin}); "
                "set stop_gradient=True on the inner one"
            )
        self.blamed = step
        definition = _gradient_op(step.op)
        forward = self._second_run(step) if step.recording else step
        reverse, else_reverse = (
            body and self._reverse_of_body(forward, body, step)
            for body in (forward.body, forward.else_body)
        )
        inputs = {}
        for slot in definition.inputs:
            if slot.name.startswith("d_"):
                values = step.outputs.get(slot.name[2:], [])
                inputs[slot.name] = list(map(self._whole_gradient, values))
            else:
                inputs[slot.name] = self._forward_values(forward, slot)
        outputs = {}
        for name in step.op.differentiable:
            if not self.active.isdisjoint(values := step.inputs.get(name, [])):
                outputs[name] = list(map(_gradient_value, values))
                for value, part in zip(values, outputs[name], strict=True):
                    self.seed(value, part)
                self.partial.update(outputs[name] if name in step.op.partial else ())
        node = Node(definition, inputs, outputs, dict(step.attrs), f"the gradient of {step.label}")
        node.origin, node.role, node.stream = step.origin, Role.BACKWARD, step.stream
        node.body, node.else_body = reverse, else_reverse
        node.is_compiled, node.precision = step.is_compiled, step.precision
        node.wanted = tuple(name in outputs for name in step.op.differentiable)
        self.emitted.append(node)

    def _forward_values(self, node: Node, slot: Slot) -> list[Value]:
        name = slot.name.removesuffix("_shape")
        if name not in node.outputs and name in {s.name for s in node.op.returns}:
            node.outputs[name] = [Value(f"{node.writes[0].name}@{name}")]
        values = node.inputs.get(name) or node.outputs.get(name, [])
        if name == slot.name:
            return list(values)
        shapes = [Value(value.name + "@shape") for value in values]
        for value, shape in zip(values, shapes, strict=True):
            reader = node.derived("shape_of", {"X": [value]}, {"Out": [shape]})
            self.emitted.append(replace(reader, role=Role.BACKWARD))
        return shapes

    def _second_run(self, node: Node) -> Node:
        """A body records what one gradient needs, so for another gradient it runs again."""
        assert node.recording
        twin = _copy_of(node)
        for body in twin.bodies:
            del body.results[node.recording.results :]
        twin.outputs = {s: [v.renamed(v.name) for v in vs] for s, vs in node.outputs.items()}
        twin.recording = None
        self.reruns[node].append(twin)
        return twin

    def _reverse_of_body(self, node: Node, body: Graph, original: Node) -> Graph:
        """Make the body return residuals too, and build its reverse.

        body     params -> results, residuals
        reverse  d_results, residuals -> d_params, d_captured
        """
        captured = list(node.inputs["Captured"])
        given = [(slot, value) for slot in _PARAM_SLOTS for value in node.inputs.get(slot, ())]
        sources = [
            param
            for param, (slot, value) in zip(body.params, given, strict=True)
            if value in self.active or (slot in _FEEDBACK_SLOTS and param.is_real)
        ]
        sources += [value for value in captured if value in self.active]
        inner = _GraphSweep(body.nodes, sources, self.stopped, node, self.reruns)
        seeded = self._results_with_gradients(original, body, inner)
        reverse = Graph(list(map(_gradient_value, body.results)))
        for position in sorted(seeded):
            inner.seed(body.results[position], reverse.params[position])
        inner.run()
        reverse.results = [inner.total(param) or NOTHING for param in body.params]
        reverse.results += map(inner.total_in_parts, captured)
        body.nodes += [n for n in inner.emitted if n.op is shape_of]
        reverse.nodes = [n for n in inner.emitted if n.op is not shape_of]
        drop_dead_code(reverse)
        residuals = reverse.free_values()
        node.recording = Recording(len(body.results), seeded, frozenset(sources), self.stopped)
        reverse.params += residuals
        body.results += residuals
        body.insert(before={}, after=self.reruns)
        _take_shapes_early(body)
        return reverse

    def _results_with_gradients(
        self, node: Node, body: Graph, inner: _GraphSweep
    ) -> frozenset[int]:
        """By position. The others get none at all: zeros could meet an infinity, and give NaN."""
        if node.op in (while_loop, branch):
            return frozenset(range(len(body.results)))
        outputs = [v for slot in node.op.outputs for v in node.outputs.get(slot.name, ())]
        seeded = {i for i, v in enumerate(outputs) if v in self.active and self.parts.get(v)}
        if node.op is map_rows:
            return frozenset(seeded)
        first_state = len(node.outputs["Outputs"])
        if node.attrs["hold_outputs"]:
            seeded = {i + first_state if i < first_state else i for i in seeded}
        slots = [slot for slot in _PARAM_SLOTS for _ in node.inputs.get(slot, ())]
        fed_back = itertools.compress(body.params, (slot in _FEEDBACK_SLOTS for slot in slots))
        positions = {param: position for position, param in enumerate(fed_back, first_state)}
        while True:
            reached = inner.reached_from(body.results[position] for position in seeded)
            more = {position for param, position in positions.items() if param in reached} - seeded
            if not more:
                return frozenset(seeded)
            seeded |= more


def _copy_of(node: Node) -> Node:
    """A copy with inner nodes of its own; bodies are functions, so they can share their values."""
    twin = replace(node, inputs=dict(node.inputs), outputs=dict(node.outputs))
    twin.body, twin.else_body = (
        body and Graph(list(body.params), list(map(_copy_of, body.nodes)), list(body.results))
        for body in (node.body, node.else_body)
    )
    return twin


@cache
def _gradient_op(forward: OpDef) -> OpDef:
    """The operator `<type>_grad`, with a slot for each thing that the gradient function names."""
    assert forward.backward is not None
    asked: Collection[str] = parameters_of(forward.backward)[0]
    inputs = []
    for slot in (*forward.inputs, *forward.outputs, Slot(SAVED, optional=False, many=False)):
        name = parameter_name(slot.name)
        for role, parameters in (
            (slot.name, (name, name + "_lod")),
            (slot.name + "_shape", (name + "_shape",)),
            ("d_" + slot.name, ("d_" + name,)),
        ):
            if any(parameter in asked for parameter in parameters):
                inputs.append(Slot(role, optional=True, many=slot.many))
    slots = {slot.name: slot for slot in forward.inputs}
    returns = tuple(slots[name] for name in forward.differentiable)
    definition = OpDef(forward.type + "_grad", forward.backward, tuple(inputs), returns)
    definition.internal, definition.native = True, forward.native
    return definition


def _take_shapes_early(graph: Graph) -> None:
    """Read each shape as soon as its value exists, so that the value can be freed early."""
    made = graph.producers()
    after = defaultdict(list)
    for node in graph.nodes_of(shape_of):
        after[made.get(node.input())].append(node)
    others = [node for node in graph.nodes if node.op is not shape_of]
    graph.nodes = after[None] + [new for node in others for new in (node, *after[node])]
