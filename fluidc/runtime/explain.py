"""What the passes and the loop compiler make of a program, in words."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fluidc.graph.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph.program import Program
from fluidc.ir.graph import Graph, Node, Value
from fluidc.ops.control.stepping import Operands, Settings
from fluidc.ops.values import Array, Lod, TensorArray
from fluidc.rows.layout import AFTER, BEFORE, IN_LOOP, Layout
from fluidc.rows.rows import Unsupported

# Sizes for the axes that a program leaves unknown: primes, to match nothing by chance.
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
    for inner in graph.walk():
        for node in inner.nodes:
            if node.type == "scan":
                lines += _loop_lines(node)
            elif node.type == "loop" and not node.attrs["once"]:
                lines.append(f"{_title(node)}: general path, as its length is not known in advance")
    return "\n".join([*lines, "After the passes:", str(graph)])


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:+} {name}" for name, count in counts.items())


def _title(node: Node) -> str:
    return f"Loop {node.label}" + (f" at {node.origin}" if node.origin else "")


def _loop_lines(node: Node) -> list[str]:
    settings = Settings(*(node.attrs[field] for field in Settings._fields))
    try:
        if node.attrs["compiler"] is None:
            raise Unsupported("the pass compile_loops is off")
        step = node.attrs["compiler"].prepare(_stand_ins(node, settings), settings)[1].step
    except (Unsupported, ValueError) as reason:
        return [f"{_title(node)}: general path, because {reason}"]
    lines = [f"{_title(node)}: compiled"]
    for direction, layout in (("forward", step.forward), ("backward", step.backward)):
        lines += [f"  {direction}, {line}" for line in _layout_lines(layout)] if layout else []
    if step.weight_terms:
        lines.append(f"  weight gradients: {len(step.weight_terms)} products over all steps")
    return lines


def _layout_lines(layout: Layout) -> list[str]:
    lines = []
    for phase, title in _PHASES.items():
        chains = [
            [call.kernel for call in calls] for own, _, calls in layout.chains if own == phase
        ]
        parts = [f"fused({', '.join(chain)})" if chain[1:] else chain[0] for chain in chains]
        lines += [f"{title}: {', '.join(parts)}"] if parts else []
    return lines


def _stand_ins(node: Node, settings: Settings) -> Operands:
    """Operands of the declared shapes, which take no memory."""
    inputs = {slot: node.inputs.get(slot, []) for slot in (s.name for s in node.op.inputs)}
    is_padded, axis = settings.layout != "sequences", int(settings.layout == "time_major")
    declared = [v.shape[axis] for v in inputs["Inputs"] if is_padded and len(v.shape) > axis]
    declared += [v.shape[0] for v in inputs["InitialStates"] if is_padded and v.shape]
    batch = next((size for size in declared if size > 0), _BATCH)

    def array(value: Value, batch_axis: int = 0) -> Array:
        if value.type != VarType.LOD_TENSOR:
            return TensorArray()  # type: ignore[return-value]
        sizes = [batch if i == batch_axis else _OTHER for i in range(len(value.shape))]
        shape = [
            size if size >= 0 else guess for size, guess in zip(value.shape, sizes, strict=True)
        ]
        return np.broadcast_to(np.zeros((), NUMPY_DTYPES[value.dtype]), shape or [1])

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
