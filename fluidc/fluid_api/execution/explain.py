"""What the passes and the compiler make of a program, in words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ir.examples import example_shapes
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import plausible_shape
from fluidc.graph_compiler.ops.control.walks import Operands
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, TensorArray
from fluidc.graph_compiler.regions.layout import Layout
from fluidc.graph_compiler.regions.loops import LoopCompiler
from fluidc.graph_compiler.regions.maps import MapCompiler
from fluidc.graph_compiler.regions.phases import AFTER, BEFORE, IN_LOOP
from fluidc.graph_compiler.regions.steps import StepCompiler
from fluidc.graph_compiler.regions.whiles import WhileCompiler

# Sizes for the axes that a program leaves unknown, which are taken to agree with each other.
_BATCH, _OTHER = 10007, 13
_PHASES = {BEFORE: "before the loop", IN_LOOP: "in each step", AFTER: "after the loop"}


def default_feeds(program: Program) -> tuple[str, ...]:
    return tuple(v.name for v in program.global_block().vars.values() if v.is_data)


def default_fetches(program: Program) -> list[str]:
    """The results that nothing reads, other than gradients and state."""
    block = program.global_block()
    read = {name for b in program.blocks for op in b.ops for name in op.input_arg_names}
    written = (n for op in block.ops if op.type != "backward" for n in op.output_arg_names)
    variables = (block.var(name) for name in dict.fromkeys(written) if name not in read)
    kept = (v for v in variables if v.type == VarType.LOD_TENSOR and v.shape)
    return [v.name for v in kept if not v.persistable]


def explain(graph: Graph, changes: Sequence[tuple[str, Counter[str]]]) -> str:
    lines = ["Passes:"]
    lines += [f"  {name}: {_listed(counts)}" for name, counts in changes] or ["  none"]
    lines += _region_lines(graph, example_shapes(graph))
    return "\n".join([*lines, "After the passes:", str(graph)])


def _region_lines(graph: Graph, shapes: Mapping[Value, Shape]) -> Iterator[str]:
    for node in graph.nodes:
        lines = []
        if node.type == "scan":
            lines = _loop_lines(node)
        elif node.type == "map":
            lines = (_step_lines if node.attrs["has_products"] else _map_lines)(node, shapes)
        elif node.type == "loop" and not node.attrs["once"]:
            lines = _while_lines(node, shapes)
        yield from lines
        # The regions inside a compiled one serve only its general path.
        if node.body and not lines[1:]:
            yield from _region_lines(node.body, shapes)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:+} {name}" for name, count in counts.items())


def _title(node: Node) -> str:
    kind = "Loop" if node.type != "map" else "Step" if node.attrs["has_products"] else "Map"
    return f"{kind} {node.label}" + (f" at {node.origin}" if node.origin else "")


def _loop_lines(node: Node) -> list[str]:
    try:
        if not node.is_compiled:
            raise NoCompiledForm("the pass compile_loops is off")
        step = LoopCompiler(node).prepare(_stand_ins(node))[0].step
    except (NoCompiledForm, ValueError) as reason:
        return [f"{_title(node)}: general path, because {reason}"]
    lines = [f"{_title(node)}: compiled"]
    for direction, layout in (("forward", step.forward), ("backward", step.backward)):
        for phase, title in _PHASES.items():
            if layout and (calls := _calls(layout, phase)):
                lines.append(f"  {direction}, {title}: {calls}")
    if step.weight_terms:
        lines.append(f"  weight gradients: {len(step.weight_terms)} products over all steps")
    return lines


def _while_lines(node: Node, shapes: Mapping[Value, Shape]) -> list[str]:
    carried, captured = (
        [_stand_in(value, shapes[value]) for value in node.inputs[slot]]
        for slot in ("Carried", "Captured")
    )
    compiled, _ = WhileCompiler(node).find(carried, captured)
    if not node.is_compiled:
        compiled = "the pass compile_loops is off"
    elif not isinstance(compiled, str) and any(value.lod_level for value in node.reads):
        compiled = "it works on sequences (LoD)"
    if isinstance(compiled, str):
        return [f"{_title(node)}: general path, because {compiled}"]
    layout = compiled.layout
    lines = [f"{_title(node)}: compiled" + ("" if layout.region.batch else ", as one row")]
    lines.append(f"  in each step: {_calls(layout, IN_LOOP)}")
    if resting := sum(call.may_rest for call in layout.calls):
        lines.append(f"  an example whose beams have all finished skips {resting} of these calls")
    return lines


def _step_lines(node: Node, shapes: Mapping[Value, Shape]) -> list[str]:
    arrays = [_stand_in(value, shapes[value]) for value in node.inputs["Captured"]]
    compiled, _ = StepCompiler(node).variants.find(arrays)
    if isinstance(compiled, str):
        return [f"{_title(node)}: general path, because {compiled}"]
    lines = [f"{_title(node)}: compiled"]
    for direction, layout in (("forward", compiled.forward), ("backward", compiled.backward)):
        if layout:
            lines.append(f"  {direction}: {_calls(layout, *_PHASES)}")
    return lines


def _map_lines(node: Node, shapes: Mapping[Value, Shape]) -> list[str]:
    values, find = node.inputs["Captured"], MapCompiler(node).variants.find
    compiled, _ = find([_stand_in(value, shapes[value]) for value in values])
    if isinstance(compiled, str):
        # The example's unknown sizes may not be those that these operands need.
        compiled, _ = find([_stand_in(value, plausible_shape(value, values)) for value in values])
    if isinstance(compiled, str):
        return [f"{_title(node)}: general path, because {compiled}"]
    lines = [f"{_title(node)}: fused, on {list(compiled.region.extent or ())} rows"]
    for direction, layout in (
        ("forward", compiled.forward_layout),
        ("backward", compiled.backward_layout),
    ):
        if layout and layout.calls:
            lines.append(f"  {direction}: {', '.join(call.kernel for call in layout.calls)}")
    return lines


def _calls(layout: Layout, *phases: int) -> str:
    chains = [[call.kernel for call in c.calls] for c in layout.chains if c.phase in phases]
    return ", ".join(f"fused({', '.join(chain)})" if chain[1:] else chain[0] for chain in chains)


def _stand_in(value: Value, shape: Sequence[int]) -> Any:
    """An operand that takes no memory."""
    if value.type != VarType.LOD_TENSOR:
        return TensorArray()
    return np.broadcast_to(np.zeros((), NUMPY_DTYPES[value.dtype]), shape or [1])


def _stand_ins(node: Node) -> Operands:
    inputs = {slot: node.inputs.get(slot, []) for slot in (s.name for s in node.op.inputs)}
    is_padded, axis = node.attrs["layout"] != "sequences", int(node.attrs["layout"] == "time_major")
    declared = [v.shape[axis] for v in inputs["Inputs"] if is_padded and len(v.shape) > axis]
    declared += [v.shape[0] for v in inputs["InitialStates"] if is_padded and v.shape]
    batch = next((size for size in declared if size > 0), _BATCH)

    def array(value: Value, batch_axis: int = 0) -> Array:
        guesses = [batch if axis == batch_axis else _OTHER for axis in range(len(value.shape))]
        pairs = zip(value.shape, guesses, strict=True)
        return _stand_in(value, [size if size >= 0 else guess for size, guess in pairs])

    def lods(slot: str, least: int = 0) -> list[Lod]:
        return [(np.arange(batch + 1),) * max(value.lod_level, least) for value in inputs[slot]]

    return Operands(
        [array(value, axis) for value in inputs["Inputs"]],
        lods("Inputs", least=int(not is_padded)),
        list(map(array, inputs["InitialStates"])),
        lods("InitialStates"),
        list(map(array, inputs["StaticInputs"])),
        lods("StaticInputs"),
        np.ones(batch, np.int64) if inputs["Lengths"] else None,
        inputs["Carried"],
        list(map(array, inputs["Captured"])),
        lods("Captured"),
    )
