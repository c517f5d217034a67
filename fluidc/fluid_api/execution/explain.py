"""What the passes and the compiler make of a program, in words."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fluidc._kernels import bfloat16, int8
from fluidc.fluid_api.execution.plan import Plan
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.interpreter.dry_runs import Finding, dry_run
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.control.maps import map_rows
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.values import Item
from fluidc.graph_compiler.regions.layout import Layout
from fluidc.graph_compiler.regions.phases import AFTER, BEFORE, IN_LOOP
from fluidc.runtime.products import BY_ROWS, FROM_CODES

_PHASES = {BEFORE: "before the loop", IN_LOOP: "in each step", AFTER: "after the loop"}
_DIRECTIONS = ("forward", "backward")


def default_feeds(program: Program) -> tuple[str, ...]:
    return tuple(v.name for v in program.global_block().vars.values() if v.is_data)


def default_fetches(program: Program) -> list[str]:
    """The results that nothing reads, other than gradients and state."""
    block = program.global_block()
    read = {name for b in program.blocks for op in b.ops for name in op.input_arg_names}
    written = (n for op in block.ops if not op.requests_gradients for n in op.output_arg_names)
    variables = (block.var(name) for name in dict.fromkeys(written) if name not in read)
    kept = (v for v in variables if v.type == VarType.LOD_TENSOR and v.shape)
    return [v.name for v in kept if not v.persistable]


def explain(plan: Plan, feed: Mapping[str, Any]) -> str:
    graph, changes, options = plan.graph, plan.changes, plan.options
    lines = ["Passes:"]
    lines += [f"  {name}: {_listed(counts)}" for name, counts in changes] or ["  none"]
    findings = dry_run(graph, options, _tensors_in(feed, plan))
    for node, finding in findings.items():
        if node.op.compiler:
            lines += _region_lines(node, finding)
    if options.precision == "bfloat16":
        lines += _bfloat16_lines(findings)
    for precision, choice in ("int8", int8.choice), (BY_ROWS, int8.by_rows):
        if in_8_bits := _product_lines(findings, only=precision):
            lines += [f"int8: by the kernel {choice.selected()}", *in_8_bits]
    if options.precision != "bfloat16" and (decoded := _product_lines(findings, only=FROM_CODES)):
        lines += ["Filters that stay in 8 bits:", *decoded]
    lines += (
        _python_lines(graph, findings) if options.makes_tasks else ["In Python: every operator"]
    )
    return "\n".join([*lines, "After the passes:", str(graph)])


def _tensors_in(feed: Mapping[str, Any], plan: Plan) -> dict[Value, Item]:
    """A feed may name an input without giving it a value that fits."""
    found = {}
    for position, each in enumerate(plan.feeds):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if not each.is_array:
                found[plan.graph.params[position]] = Item(*each.convert(feed[each.name]))
    return found


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:+} {name}" for name, count in counts.items())


def _place(node: Node) -> str:
    return node.label + (f" at {node.origin}" if node.origin else "")


def _python_lines(graph: Graph, findings: Mapping[Node, Finding]) -> list[str]:
    lines = []
    for node in graph.nodes:
        reason, layouts = findings[node].reason, findings[node].layouts
        if reason:
            reason = "Python starts its native loop" if layouts else reason
            lines.append(f"  {node.type} ({_place(node)}): {reason}")
    return ["In Python:", *dict.fromkeys(lines)] if lines else ["In Python: nothing"]


def _bfloat16_lines(findings: Mapping[Node, Finding]) -> list[str]:
    if bfloat16.choice.selected() == "none":
        return ["bfloat16: this CPU gains nothing from it, so every product is in float32"]
    return [f"bfloat16: by the kernel {bfloat16.choice.selected()}", *_product_lines(findings)]


def _product_lines(findings: Mapping[Node, Finding], only: str = "") -> list[str]:
    lines = [
        f"  {_place(node)}: {depth} x {columns} in {verdict}"
        for node, finding in findings.items()
        for depth, columns, verdict in finding.products
        if only in ("", verdict)
    ]
    return list(dict.fromkeys(lines))


def _region_lines(node: Node, finding: Finding) -> list[str]:
    title = f"{'Map' if node.op is map_rows else 'Loop'} {_place(node)}"
    if not node.is_compiled:
        return [f"{title}: general path, because the pass compile_loops is off"]
    if finding.obstacle or not finding.layouts:
        return [f"{title}: general path, because {finding.obstacle or finding.reason}"]
    layouts = {_DIRECTIONS[i]: layout for i, layout in enumerate(finding.layouts) if layout}
    describe = {map_rows: _map_lines, scan: _scan_lines, while_loop: _while_lines}[node.op]
    first, *others = describe(layouts)
    return [f"{title}: {first}", *(f"  {line}" for line in others)]


def _scan_lines(layouts: dict[str, Layout]) -> list[str]:
    lines = ["compiled"]
    for direction, layout in layouts.items():
        for phase, title in _PHASES.items():
            if calls := _calls(layout, phase):
                lines.append(f"{direction}, {title}: {calls}")
    if "backward" in layouts and layouts["backward"].weight_products:
        lines.append(
            f"weight gradients: {layouts['backward'].weight_products} products over all steps"
        )
    return lines


def _while_lines(layouts: dict[str, Layout]) -> list[str]:
    layout = layouts["forward"]
    lines = ["compiled" if layout.region.batch else "compiled, as one row"]
    lines.append(f"in each step: {_calls(layout, IN_LOOP)}")
    if resting := sum(call.may_rest for call in layout.calls):
        lines.append(f"a row that has finished skips {resting} of these calls")
    return lines


def _map_lines(layouts: dict[str, Layout]) -> list[str]:
    lines = [f"fused, on {list(layouts['forward'].region.extent or ())} rows"]
    for direction, layout in layouts.items():
        if layout.calls:
            lines.append(f"{direction}: {', '.join(call.kernel for call in layout.calls)}")
    return lines


def _calls(layout: Layout, phase: int) -> str:
    chains = [[call.kernel for call in c.calls] for c in layout.chains if c.phase == phase]
    return ", ".join(
        f"fused({', '.join(chain)})" if len(chain) > 1 else chain[0] for chain in chains
    )
