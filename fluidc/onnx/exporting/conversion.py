"""Converting the nodes of an optimised graph, one after another."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.ir import graph as ir
from fluidc.graph_compiler.passes.composites import expanded
from fluidc.onnx.exporting.cell_loops import CellLoop
from fluidc.onnx.exporting.control_flow import convert_branch, convert_while
from fluidc.onnx.exporting.formulas import convert_formula, is_formula, with_sizes_checked
from fluidc.onnx.exporting.graph import WIDER, Graph
from fluidc.onnx.exporting.scans import convert_scan
from fluidc.onnx.exporting.tensors import CONVERTERS, SLOTS, Call, Tensor, require

# These give their results a LoD of their own choosing.
_MAKE_SEQUENCES = ("sequence_unpad", "sequence_expand", "sequence_expand_as", "lod_reset")
_WITH_BODIES = {"scan": convert_scan, "while_loop": convert_while, "if": convert_branch}


class _Refusal(UnsupportedError):
    """It names its operator already, so the loops around that one pass it on."""


class _Tensors(dict[ir.Value, Tensor]):
    def __missing__(self, value: ir.Value) -> Tensor:
        raise UnsupportedError(f"'{value.name}' is neither fed nor computed")


def convert_graph(
    g: Graph, outer: Mapping[ir.Value, Tensor], graph: ir.Graph, params: Sequence[Tensor] = ()
) -> list[Tensor]:
    """The results of `graph`, whose first params are given here, and all others in `outer`."""
    tensors = _Tensors({**outer, **dict(zip(graph.params, params, strict=False))})
    uses = graph.use_counts()
    for node in graph.nodes:
        try:
            made = _as_own_operators(g, node, tensors)
            if made is None or any(uses[value] and not x.has_name for value, x in made.items()):
                made = dict(zip(node.writes, _in_general(g, node, tensors), strict=True))
        except _Refusal:
            raise
        except (UnsupportedError, ValueError, LookupError) as error:
            what = f"{node.label or node.type} ('{node.writes[0].name}')"
            raise _Refusal(f"cannot export {what} to ONNX: {error}") from None
        tensors |= made
    return [tensors[value] for value in graph.results]


def _as_own_operators(g: Graph, node: ir.Node, tensors: _Tensors) -> dict[ir.Value, Tensor] | None:
    """A recurrence as ONNX's GRU and LSTM, which are faster than a `Loop`, if they can do it."""
    with contextlib.suppress(UnsupportedError):
        if node.type == "scan":
            return CellLoop(g, node, tensors, partial(_convert_call, g)).results
        if node.op.composite and node.type in CONVERTERS:
            return _convert_call(g, node, tensors.__getitem__)
    return None


def _in_general(g: Graph, node: ir.Node, tensors: _Tensors) -> list[Tensor]:
    run = partial(convert_graph, g, tensors)
    if node.op.composite:
        return run(ir.Graph([], expanded(node), node.writes))
    if node.body is not None:
        return _WITH_BODIES[node.type](g, node, tensors, run)
    return list(_convert_call(g, node, tensors.__getitem__).values())


def _convert_call(
    g: Graph, node: ir.Node, tensor_of: Callable[[ir.Value], Tensor]
) -> dict[ir.Value, Tensor]:
    require(node.body is None, "it has a loop inside its step")
    inputs = {slot: list(map(tensor_of, values)) for slot, values in node.inputs.items()}
    call = Call(node.type, inputs, node.attrs)
    constants = {value: value.constant for value in node.writes if value.constant is not None}
    if len(constants) == len(node.writes):
        return {value: replace(g.known(array), origin=call) for value, array in constants.items()}
    made = iter(_results_of(g, call))
    results = {}
    for slot in node.op.outputs:
        values = node.outputs.get(slot.name, [])
        tensors = [next(made) for _ in range(len(values) if slot.many else 1)]
        lender = call.optional(node.op.lod_source(slot.name) or "")
        keeps_lod = bool(lender and lender.lengths and not lender.has_lost_lod)
        for value, x in zip(values, tensors, strict=False):
            is_lost = x.has_lost_lod if node.type in _MAKE_SEQUENCES else not keeps_lod
            results[value] = replace(x, origin=call, has_lost_lod=is_lost and bool(x.lengths))
    return results


def _results_of(g: Graph, call: Call) -> list[Tensor]:
    """As in fluidc, narrow dtypes are computed in wider ones, and each result is rounded."""
    tensors = [x for given in call.inputs.values() for x in given]
    lengths = next((x.lengths for x in tensors if x.lengths), "")

    def prepared(x: Tensor) -> Tensor:
        if x.lengths and call.type != "lod_reset":
            x = g.with_lengths(x, lengths)
        return g.converted(x, WIDER.get(x.dtype, x.dtype))

    inputs = {slot: list(map(prepared, given)) for slot, given in call.inputs.items()}
    g.dimensions.required = []
    results = _converted(g, call._replace(inputs=inputs), lengths)
    results[0] = with_sizes_checked(g, results[0])
    if call.type == "empty_array":
        return results
    return [g.converted(x, spec.dtype) for x, spec in zip(results, call.specs, strict=True)]


def _converted(g: Graph, call: Call, lengths: str) -> list[Tensor]:
    """A result that the converter gives by name alone has the sequences with these `lengths`."""
    if call.type not in CONVERTERS:
        require(is_formula(call.definition), "it has no counterpart there")
        return convert_formula(g, call)
    slots, sequence_slots = SLOTS[call.type]
    for slot, given in call.inputs.items():
        require(slot in slots, f"{call.type} has the input {slot}")
        is_plain = not any(x.lengths for x in given)
        require(is_plain or slot in sequence_slots, f"{call.type} has sequences as {slot}")
    made = CONVERTERS[call.type](g, call)
    if isinstance(made, Tensor):
        return [made]
    return [
        x if isinstance(x, Tensor) else Tensor(x, spec.shape, spec.dtype, lengths)
        for x, spec in zip([made] if isinstance(made, str) else made, call.specs, strict=True)
    ]
