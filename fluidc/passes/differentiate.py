"""Reverse-mode differentiation. It runs after fusion, so fused operators get fused gradients."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from fluidc.errors import UnsupportedError
from fluidc.graph.dtypes import VarType
from fluidc.graph.program import Role
from fluidc.graph.variable import GRAD_SUFFIX
from fluidc.ir.dead_code import drop_dead_code
from fluidc.ir.graph import NOTHING, Graph, Node, Value
from fluidc.ops.control.control_flow import Recording
from fluidc.ops.registry import SAVED, OpDef, Slot, parameter_name, parameters_of
from fluidc.rows.compiler import LoopCompiler

# The inputs that a body's params stand for, in order, and those that change from step to step.
_PARAM_SLOTS = ("Inputs", "InitialStates", "StaticInputs", "Carried")
_FEEDBACK_SLOTS = ("InitialStates", "Carried")


def differentiate(graph: Graph, enclosing: Sequence[Node] = ()) -> None:
    """Replace each `backward` node with the gradient operators of the nodes before it."""
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in node.bodies:
            differentiate(body, [*enclosing, *nodes])
        node.update_captures()
        nodes += _expanded(node, [*enclosing, *nodes]) if node.type == "backward" else [node]
    graph.nodes = nodes
    _take_shapes_early(graph)


def _expanded(request: Node, earlier: list[Node]) -> list[Node]:
    sweep = _Sweep(earlier, request.inputs["Sources"], frozenset(request.attrs["stopped"]))
    seeds = dict(zip(request.attrs["seeded"], request.inputs["Seeds"], strict=True))
    for position, target in enumerate(request.inputs["Targets"]):
        inputs = {"X": [target], "Seed": [seeds[position]] if position in seeds else []}
        seed = _gradient_value(target)
        sweep.emitted.append(request.derived("seed_gradient", inputs, {"Out": [seed]}))
        sweep.parts[target].append(seed)
    sweep.run()
    for name, result in zip(request.attrs["sources"], request.outputs["Gradients"], strict=True):
        # Of a variable that is overwritten, the gradient is that of its first value in play.
        versions = [value for value in request.inputs["Sources"] if value.name == name]
        source = next((value for value in versions if sweep.parts[value]), versions[0])
        inputs = {"X": [source], "Gradient": [sweep.total(source, request)]}
        sparse = result.type == VarType.SELECTED_ROWS
        sweep.emitted.append(
            request.derived("gradient_of", inputs, {"Out": [result]}, sparse=sparse)
        )
    return sweep.emitted


def _gradient_value(value: Value) -> Value:
    return value.renamed(value.name + GRAD_SUFFIX)


class _Sweep:
    """One walk back over `nodes`. `parts` collects the terms of each value's gradient."""

    def __init__(self, nodes: list[Node], sources: Iterable[Value], stopped: frozenset[str]):
        self.nodes, self.stopped = nodes, stopped
        self.parts: defaultdict[Value, list[Value]] = defaultdict(list)
        self.emitted: list[Node] = []
        self.active = {value for value in sources if value.name not in stopped}
        for node in nodes:
            inputs, outputs = node.op.gradient_paths
            if _is_gradient(node):
                inputs, outputs = tuple(node.inputs), tuple(node.outputs)
            if any(value in self.active for slot in inputs for value in node.inputs.get(slot, ())):
                written = (value for slot in outputs for value in node.outputs.get(slot, ()))
                self.active.update(v for v in written if v.is_real and v.name not in stopped)

    def total(self, value: Value, blamed: Node) -> Value:
        parts = self.parts[value]
        if len(parts) > 1:
            outputs = {"Out": [_gradient_value(value)]}
            self.emitted.append(blamed.derived("accumulate", {"X": list(parts)}, outputs))
            parts[:] = outputs["Out"]
        return parts[0] if parts else NOTHING

    def run(self) -> None:
        for node in reversed(self.nodes):
            if not any(self.parts[value] and value in self.active for value in node.writes):
                continue
            if _is_gradient(node):
                raise UnsupportedError(
                    f"the gradient of a gradient is not supported (built at {node.origin}); "
                    "set stop_gradient=True on the inner one"
                )
            if any(self._wanted(node)):
                self._step(node)

    def _wanted(self, node: Node) -> tuple[bool, ...]:
        return tuple(
            any(value in self.active for value in node.inputs.get(slot, ()))
            for slot in node.op.differentiable
        )

    def _step(self, node: Node) -> None:
        wanted, definition = self._wanted(node), _gradient_op(node.op)
        attrs, forward = {**node.attrs, "wanted": wanted}, node
        if "body" in node.attrs:
            del attrs["body"]
            if node.attrs.get("recording"):
                forward = self._second_run(node)
            attrs["body_gradient"] = self._body_gradient(forward)
        inputs = {}
        for slot in definition.inputs:
            if slot.name.startswith("d_"):
                values = node.outputs.get(slot.name[2:], [])
                inputs[slot.name] = [
                    self.total(v, node) if v in self.active else NOTHING for v in values
                ]
            else:
                inputs[slot.name] = self._forward_values(forward, slot)
        outputs = {}
        for name, is_wanted in zip(node.op.differentiable, wanted, strict=True):
            if is_wanted:
                outputs[name] = [_gradient_value(value) for value in node.inputs[name]]
                for value, part in zip(node.inputs[name], outputs[name], strict=True):
                    if value in self.active:
                        self.parts[value].append(part)
        label = f"the gradient of {node.label}"
        self.emitted.append(
            Node(definition, inputs, outputs, attrs, label, node.origin, Role.BACKWARD, node.stream)
        )

    def _forward_values(self, node: Node, slot: Slot) -> list[Value]:
        name = slot.name.removesuffix("_shape")
        if name not in node.outputs and name in {s.name for s in node.op.returns}:
            node.outputs[name] = [Value(f"{node.writes[0].name}@{name}")]
        values = node.inputs.get(name) or node.outputs.get(name, [])
        if name == slot.name:
            return list(values)
        shapes = [Value(value.name + "@shape") for value in values]
        for value, shape in zip(values, shapes, strict=True):
            self.emitted.append(node.derived("shape_of", {"X": [value]}, {"Out": [shape]}))
        return shapes

    def _second_run(self, node: Node) -> Node:
        """A loop records what one gradient needs, so for another gradient it runs again."""
        body = _copy_of(node.attrs["body"])
        del body.results[node.attrs["recording"].results :]
        outputs = {s: [v.renamed(v.name) for v in vs] for s, vs in node.outputs.items()}
        attrs = {**node.attrs, "body": body, "recording": None}
        twin = Node(node.op, dict(node.inputs), outputs, attrs, node.label, node.origin)
        if node.attrs.get("compiler"):
            attrs["compiler"] = LoopCompiler(twin)
        self.emitted.append(twin)
        return twin

    def _body_gradient(self, node: Node) -> Graph:
        """Make `body: params -> results` return residuals too, and build its reverse.

        The reverse is `(d_results, residuals) -> (d_params, d_captured)`.
        """
        body, captured = node.attrs["body"], list(node.inputs["Captured"])
        given = [(slot, value) for slot in _PARAM_SLOTS for value in node.inputs.get(slot, ())]
        sources = [
            param
            for param, (slot, value) in zip(body.params, given, strict=False)
            if value in self.active or (slot in _FEEDBACK_SLOTS and param.is_real)
        ]
        sources += [value for value in captured if value in self.active]
        inner = _Sweep(body.nodes, sources, self.stopped)
        reverse = Graph([_gradient_value(result) for result in body.results])
        for result, gradient in zip(body.results, reverse.params, strict=True):
            if result in inner.active:
                inner.parts[result].append(gradient)
        inner.run()
        reverse.results = [inner.total(value, node) for value in [*body.params, *captured]]
        body.nodes += [n for n in inner.emitted if n.type == "shape_of"]
        reverse.nodes = [n for n in inner.emitted if n.type != "shape_of"]
        drop_dead_code(reverse)
        residuals = reverse.free_values()
        node.attrs["recording"] = Recording(len(body.results), captured, sources, self.stopped)
        reverse.params += residuals
        body.results += residuals
        _take_shapes_early(body)
        return reverse


def _is_gradient(node: Node) -> bool:
    return node.type in ("gradient_of", "accumulate") or "wanted" in node.attrs


def _copy_of(graph: Graph) -> Graph:
    """A copy with nodes of its own; bodies are functions, so they can share their values."""
    twin = Graph(list(graph.params), [copy.copy(node) for node in graph.nodes], list(graph.results))
    for node in twin.nodes:
        node.inputs, node.outputs = dict(node.inputs), dict(node.outputs)
        node.attrs = {k: _copy_of(v) if isinstance(v, Graph) else v for k, v in node.attrs.items()}
    return twin


@cache
def _gradient_op(forward: OpDef) -> OpDef:
    """The operator `<type>_grad`, with a slot for each thing that the gradient function names."""
    assert forward.backward is not None
    asked: Collection[str] = parameters_of(forward.backward)[0]
    inputs = []
    for slot in (*forward.inputs, *forward.outputs, Slot(SAVED, False, False)):
        name = parameter_name(slot.name)
        for role, parameters in (
            (slot.name, (name, name + "_lod")),
            (slot.name + "_shape", (name + "_shape",)),
            ("d_" + slot.name, ("d_" + name,)),
        ):
            if any(parameter in asked for parameter in parameters):
                inputs.append(Slot(role, True, slot.many))
    slots = {slot.name: slot for slot in forward.inputs}
    returns = tuple(slots[name] for name in forward.differentiable)
    return OpDef(forward.type + "_grad", forward.backward, tuple(inputs), returns, internal=True)


def _take_shapes_early(graph: Graph) -> None:
    """Read each shape as soon as its value exists, so that the value can be freed early."""
    made = graph.producers()
    after = defaultdict(list)
    for node in graph.nodes:
        if node.type == "shape_of":
            after[made.get(node.input())].append(node)
    others = [node for node in graph.nodes if node.type != "shape_of"]
    graph.nodes = after[None] + [n for node in others for n in (node, *after[node])]
