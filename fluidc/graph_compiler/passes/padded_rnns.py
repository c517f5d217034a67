"""Paddle's `rnn` is a plain time-major loop, among operators that a `scan` has attributes for.

states = steps[-1]                                      FinalStates
reverse(loop(reverse(x)))                               reverse
new * mask - old * (mask - 1), for a `sequence_mask`    Lengths
transpose(loop(transpose(x)))                           the layout "batch_major"
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.gradient_requests import gradient_requests
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.liveness import read_for_effects, sources_in, values_behind
from fluidc.graph_compiler.ir.row_form import obstacle
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.math.elementwise import elementwise_mul, elementwise_sub
from fluidc.graph_compiler.ops.math.scaling import scale
from fluidc.graph_compiler.ops.nn.dropout import dropout
from fluidc.graph_compiler.ops.sequence.sequence_ids import sequence_mask
from fluidc.graph_compiler.ops.tensor.rearranging import reverse
from fluidc.graph_compiler.ops.tensor.shaping import transpose
from fluidc.graph_compiler.ops.tensor.slicing import plain_slice
from fluidc.graph_compiler.passes.origins import Origins, become_copy, has_attributes

Readers = Mapping[Value, list[Node]]
# It returns the nodes that must follow the loop.
Rewrite = Callable[[Node, Origins, Readers], list[Node]]


def restore_padded_rnns(root: Graph) -> None:
    if not any(_is_time_major(loop) for graph in root.walk() for loop in graph.nodes_of(scan)):
        return
    for rewrite in (_use_final_states, _run_backwards, _use_lengths, _use_batch_major):
        _apply(root, rewrite)


def _apply(root: Graph, rewrite: Rewrite) -> None:
    origins = Origins(root)
    for graph in root.walk():
        readers, after = origins.readers_in(graph), {}
        for loop in filter(_is_time_major, graph.nodes_of(scan)):
            if not any(map(origins.is_marked, loop.outputs["Outputs"])):
                after[loop] = rewrite(loop, origins, readers)
        graph.insert(before={}, after=after)
    drop_dead_code(root)


def _is_time_major(loop: Node) -> bool:
    return loop.attrs["layout"] == "time_major" and not gradient_requests(loop.bodies[0])


def _takes_every_step(loop: Node) -> bool:
    return not loop.inputs.get("Lengths") and not loop.attrs["hold_outputs"]


def _new_states(loop: Node) -> list[Value]:
    first = len(loop.outputs["Outputs"])
    return loop.bodies[0].results[first : first + len(loop.outputs["FinalStates"])]


def _use_final_states(loop: Node, origins: Origins, readers: Readers) -> list[Node]:
    if loop.attrs["reverse"] or not _takes_every_step(loop):
        return []
    states = map(origins.original, _new_states(loop))
    finals = dict(zip(states, loop.outputs["FinalStates"], strict=True))
    for position, output in enumerate(loop.outputs["Outputs"]):
        final = finals.get(origins.original(loop.bodies[0].results[position]))
        if final is None or origins.is_marked(final):
            continue
        for reader in readers[output]:
            is_slice = reader.op is plain_slice and len(reader.reads) == 1
            if is_slice and has_attributes(reader, axes=[0], starts=[-1], decrease_axis=[0]):
                become_copy(reader, final)
    return []


def _flips_time(node: Node | None) -> bool:
    return node is not None and node.op is reverse and has_attributes(node, axis=[0])


def _swaps_first_axes(node: Node | None) -> bool:
    if node is None or node.op not in transpose.spellings:
        return False
    return has_attributes(node, axis=[1, 0, *range(2, len(node.attrs["axis"]))])


def _run_backwards(loop: Node, origins: Origins, readers: Readers) -> list[Node]:
    flips = [origins.maker(x, reverse) for x in loop.inputs["Inputs"]]
    if not _takes_every_step(loop) or not all(map(_flips_time, flips)):
        return []
    loop.inputs["Inputs"] = [flip.input() for flip in flips if flip]
    loop.attrs["reverse"] = not loop.attrs["reverse"]
    flips_back = []
    for position, output in enumerate(loop.outputs["Outputs"]):
        loop.outputs["Outputs"][position] = in_order = output.renamed(output.name)
        flips_back.append(loop.derived("reverse", {"X": [in_order]}, {"Out": [output]}, axis=[0]))
        for reader in filter(_flips_time, readers[output]):
            become_copy(reader, in_order)
    return flips_back


def _use_batch_major(loop: Node, origins: Origins, readers: Readers) -> list[Node]:
    swaps = [origins.maker(x, *transpose.spellings) for x in loop.inputs["Inputs"]]
    outputs = loop.outputs["Outputs"]
    swaps_back = [readers[output] for output in outputs]
    if not all(map(_swaps_first_axes, swaps)):
        return []
    if not all(nodes and all(map(_swaps_first_axes, nodes)) for nodes in swaps_back):
        return []
    loop.inputs["Inputs"] = [swap.input() for swap in swaps if swap]
    loop.attrs["layout"] = "batch_major"
    time_major = []
    for position, (output, nodes) in enumerate(zip(outputs, swaps_back, strict=True)):
        outputs[position] = swapped = nodes[0].output().renamed(output.name)
        slots = {"X": [swapped]}, {"Out": [output]}
        time_major.append(loop.derived("transpose2", *slots, axis=nodes[0].attrs["axis"]))
        for reader in nodes:
            become_copy(reader, swapped)
    return time_major


def _lengths_behind(mask: Value, origins: Origins) -> Value | None:
    swap = origins.constant_maker(mask, *transpose.spellings)
    if swap is None or not has_attributes(swap, axis=[1, 0]):
        return None
    maker = origins.constant_maker(swap.input(), sequence_mask)
    return None if maker is None else maker.input()


def _unmasked(state: Value, old: Value, mask: Value, origins: Origins) -> Value | None:
    """The `new` of `new * mask - old * (mask - 1)`."""
    difference = origins.maker(state, elementwise_sub)
    if difference is None:
        return None
    taken, kept = (origins.maker(difference.input(slot), elementwise_mul) for slot in "XY")
    if not (taken and kept and has_attributes(taken, axis=0) and has_attributes(kept, axis=0)):
        return None
    less_one = origins.constant_maker(kept.input("Y"), scale)
    if less_one is None or not has_attributes(less_one, scale=1, bias=-1):
        return None
    is_masking = less_one.reads == [mask] and taken.input("Y") is mask and kept.input() is old
    return taken.input() if is_masking else None


def _use_lengths(loop: Node, origins: Origins, readers: Readers) -> list[Node]:
    (body,), inputs = loop.bodies, loop.inputs["Inputs"]
    found = [_lengths_behind(x, origins) for x in inputs]
    places = [place for place, lengths in enumerate(found) if lengths]
    if len(places) != 1 or len(inputs) < 2 or not _takes_every_step(loop):
        return []
    lengths, mask = found[places[0]], body.params[places[0]]
    masked = list(map(origins.original, _new_states(loop)))
    olds = body.params[len(inputs) :]
    news = [_unmasked(state, olds[i], mask, origins) for i, state in enumerate(masked)]
    unmasked = {state: new for state, new in zip(masked, news, strict=True) if new}
    if not masked or None in news or loop.inputs.get("Carried"):
        return []
    emitted = body.results[: len(loop.outputs["Outputs"])]
    after: list[Node] = []
    if _reads_mask(Graph([], body.nodes, [*emitted, *unmasked.values()]), mask, {}):
        # The layers of `basic_gru` read the masked states below them, and it outputs the last.
        held = [_held_state(x, masked, origins) for x in emitted]
        step = Graph([], body.nodes, list(unmasked.values()))
        if None in held or _reads_mask(step, mask, unmasked) or obstacle(body.nodes):
            return []
        after = _hold_outputs(loop, [pair for pair in held if pair])
    body.replace_values(unmasked)
    del inputs[places[0]], body.params[places[0]]
    assert lengths is not None
    loop.inputs["Lengths"] = [lengths]
    return after


def _reads_mask(step: Graph, mask: Value, unmasked: Mapping[Value, Value]) -> bool:
    """Whether its results would depend on the mask, with these values replaced."""
    sources_of = sources_in(step)

    def replaced(values: Iterable[Value]) -> list[Value]:
        return [unmasked.get(value, value) for value in values]

    wanted = [*step.results, *replaced(read_for_effects(step))]
    return mask in values_behind(wanted, lambda value: replaced(sources_of(value)))


def _held_state(
    output: Value, masked: list[Value], origins: Origins
) -> tuple[int, Node | None] | None:
    """The position of the state that a step outputs, and any idle dropout that it passes."""
    idle = origins.maker(output, dropout)
    if idle is None or not idle.attrs["is_test"]:
        idle = None
    state = origins.original(idle.input() if idle else output)
    return (masked.index(state), idle) if state in masked else None


def _hold_outputs(loop: Node, held: list[tuple[int, Node | None]]) -> list[Node]:
    """Output i becomes state i. Returns the nodes that make the earlier outputs of those."""
    (body,), outputs = loop.bodies, loop.outputs["Outputs"]
    states = _new_states(loop)
    count = max((position + 1 for position, _ in held), default=0)
    stacked = [
        Value(f"{state.name}@steps", (-1, *state.static_shape), state.dtype) for state in states
    ]
    body.results = states[:count] + states
    loop.outputs["Outputs"], loop.attrs["hold_outputs"] = stacked[:count], count > 0
    nodes = []
    for output, (position, idle) in zip(outputs, held, strict=True):
        type, attrs = ("dropout", idle.attrs) if idle else ("assign", {})
        nodes.append(loop.derived(type, {"X": [stacked[position]]}, {"Out": [output]}, **attrs))
    return nodes
