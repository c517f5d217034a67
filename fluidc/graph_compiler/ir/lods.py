"""Which input's LoD each output of a node has. Most are settled before any run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from fluidc.graph_compiler.ir.graph import NOTHING, Node, Value
from fluidc.graph_compiler.ir.row_form import without_maps
from fluidc.graph_compiler.ops.values import Shape

# These compute their LoD, but join a map only where they work within each row, and so keep it.
_WITHIN_ROWS = ("concat", "split", "slice", "strided_slice")


class Loan(NamedTuple):
    # NOTHING if the output has no LoD, or computes its own.
    lender: Value
    # In a map, the (input, output) of each reshaping on the way. One that changes the number of
    # rows drops the LoD, and only a run can tell: `squeeze` may do so for a batch of one.
    reshapings: tuple[tuple[Value, Value], ...] = ()


def lod_loans(node: Node) -> dict[Value, Loan]:
    if node.type != "map":
        return {
            value: Loan(_first_input(node, node.op.lod.get(slot)))
            for slot, values in node.outputs.items()
            for value in values
        }
    (body,) = node.bodies
    inner_loans: dict[Value, Loan] = {}
    for inner in without_maps(body.nodes):
        for slot, values in inner.outputs.items():
            source = _first_input(inner, inner.op.lod_source(slot))
            lender, reshapings = inner_loans.get(source, Loan(source))
            for value in values:
                own = ((source, value),) if _may_change_rows(inner, slot) else ()
                inner_loans[value] = Loan(lender, reshapings + own)
    loans = dict.fromkeys(node.writes, Loan(NOTHING))
    for position, output in enumerate(node.outputs["Out"]):
        loans[output] = inner_loans[body.results[position]]
    return loans


def _first_input(node: Node, slot: str | None) -> Value:
    values = node.inputs.get(slot or "")
    return values[0] if values else NOTHING


def _may_change_rows(node: Node, slot: str) -> bool:
    if slot in node.op.lod or node.op.lod_source(slot) is None:
        return False
    return node.type not in _WITHIN_ROWS and not (node.op.rows and node.op.rows.maps)


def keeps_rows(region: Node, loan: Loan) -> Callable[..., bool]:
    """Tells from the shapes of a map's captured values whether the LoD gets through."""
    captured, nodes = region.inputs["Captured"], list(without_maps(region.bodies[0].nodes))
    _, last_reshaped = loan.reshapings[-1]

    @lru_cache(maxsize=1024)
    def for_shapes(*given: Shape) -> bool:
        shapes = dict(zip(captured, given, strict=True))
        for node in nodes:
            if last_reshaped in shapes:
                break
            inputs = {
                slot: [replace(value, shape=shapes[value]) for value in values]
                for slot, values in node.inputs.items()
            }
            for slot, specs in node.op.infer_outputs(inputs, node.attrs).items():
                shapes.update(zip(node.outputs[slot], [spec.shape for spec in specs], strict=True))
        return all(shapes[before][0] == shapes[after][0] for before, after in loan.reshapings)

    return for_shapes
