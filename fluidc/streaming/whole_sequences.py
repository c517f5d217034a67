"""The pass that makes a step of a graph over whole sequences: hidden states become params.

y, _ = scan(cell, x, zeros)         ->   y, next_h = scan(cell, x, h)
y = conv(pad(x, 2 before))          ->   joined = concat(history, x)
                                         y, next_history = conv(joined), joined[-2:]
"""

import contextlib
from collections.abc import Iterator

from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.axes import links_of
from fluidc.graph_compiler.ir.copying import copied
from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.liveness import part_for
from fluidc.graph_compiler.ir.types import infer_types
from fluidc.graph_compiler.ops.control.control_flow import pause
from fluidc.graph_compiler.ops.control.scan import scan, sequence_state
from fluidc.graph_compiler.ops.nn.convolution import conv2d
from fluidc.graph_compiler.ops.nn.sliding import image_axes
from fluidc.graph_compiler.ops.sequence.rank_tables import shrink_rnn_memory
from fluidc.graph_compiler.ops.sizes import with_size
from fluidc.graph_compiler.ops.tensor.shaping import reshape
from fluidc.graph_compiler.ops.values import Shape
from fluidc.graph_compiler.passes import normalize
from fluidc.graph_compiler.passes.composites import expand_composites
from fluidc.streaming.lengths import drop_lengths
from fluidc.streaming.refusals import Proof, check_operators, refuse
from fluidc.streaming.roles import AxisRole, Roles, memories_of
from fluidc.streaming.stepped import ROWS, State, SteppedGraph, Time
from fluidc.streaming.windows import causal_window, paddings_of

_END = 2**31 - 1


def with_found_states(graph: Graph) -> SteppedGraph:
    """Raises ValueError unless chunks give what the whole sequence gives."""
    graph = _with_plain_loops(graph)
    check_operators(graph)
    roles = Roles(graph)
    roles.spread_from_layers()
    _allow_any_length(roles)
    proof = Proof(roles)
    time, batch_axes = _time_of(proof), {}
    for value in graph.params:
        if (axis := roles.axis_with(AxisRole.BATCH, value)) is not None:
            batch_axes[value.name] = axis

    without_frames = _sized_without_frames(roles)
    rewriter = _Rewriter(roles)
    graph.nodes = [new for node in graph.nodes for new in rewriter.rewritten(node)]
    start = copied(part_for(without_frames, rewriter.first_values))
    graph.update_captures()
    _drop_unused(graph)
    return SteppedGraph(graph, rewriter.states, start, batch_axes, time)


def _with_plain_loops(original: Graph) -> Graph:
    """A typed copy in which each recurrence is a `scan` that takes all its steps."""
    graph = copied(original)
    with _keeping_memories(graph):
        normalize(graph)
    drop_dead_code(graph)
    drop_lengths(graph)
    infer_types(graph)
    expand_composites(graph)
    _drop_unused(graph)
    return graph


@contextlib.contextmanager
def _keeping_memories(graph: Graph) -> Iterator[None]:
    """Stored files have each memory of Paddle's DynamicRNN, even one that no fetch needs."""
    readers = set()
    for body in graph.walk():
        if memories := [node.output() for node in body.nodes_of(shrink_rnn_memory)]:
            # An operator with effects is never dropped.
            readers.add(reader := Node(pause, {"X": memories}, {"Out": []}))
            body.nodes.append(reader)
    yield
    for body in graph.walk():
        body.nodes = [node for node in body.nodes if node not in readers]


def _drop_unused(graph: Graph) -> None:
    drop_dead_code(graph)
    uses = graph.use_counts()
    graph.params = [value for value in graph.params if uses[value]]


def _allow_any_length(roles: Roles) -> None:
    """From here on, an operator has a link along time only if that holds for any length."""
    for node in roles.graph.all_nodes():
        if node.op in reshape.spellings and len(node.reads) == 1:
            _leave_length_open(node, roles)
    for (value, axis), role in roles.found.items():
        if role is AxisRole.TIME:
            value.shape, value.constant = with_size(value.static_shape, axis, -1), None


def _leave_length_open(node: Node, roles: Roles) -> None:
    sizes = list(node.attrs["shape"])
    for source, target, _ in links_of(node):
        if roles.found.get(target) is AxisRole.TIME:
            if source.number == target.number:
                sizes[target.number] = 0
            elif -1 not in sizes:
                sizes[target.number] = -1
    node.attrs["shape"] = sizes


def _time_of(proof: Proof) -> Time:
    roles, graph = proof.roles, proof.roles.graph
    for result in graph.results:
        if result not in proof.strides and result not in proof.latest:
            raise ValueError(f"cannot stream the fetch '{result.name}': it depends on no frame")
    is_ragged, input_axes = AxisRole.TOKENS in roles.found.values(), {}
    for value in filter(proof.strides.__contains__, graph.params):
        batch_axis = roles.axis_with(AxisRole.TOKENS if is_ragged else AxisRole.BATCH, value)
        if batch_axis is None or value.lod_level > 1 or (is_ragged and batch_axis):
            wanted = "one level of sequences" if is_ragged else "an axis for the batch"
            raise ValueError(f"cannot stream the feed {value}: it must have {wanted}")
        input_axes[value.name] = roles.time_axis(value) or 0
    return Time(input_axes, list(map(roles.time_axis, graph.results)), proof.stride, is_ragged)


def _sized_without_frames(roles: Roles) -> Graph:
    """The graph, but what was sized like the batch is sized like ROWS."""
    rows, nodes = Value(ROWS, (-1,)), []
    for node in roles.graph.nodes:
        link = roles.count_links.get(node)
        if link is None or roles.found.get(link.target) is not AxisRole.BATCH:
            nodes.append(node)
            continue
        attrs = {**node.attrs, "input_dim_idx": 0}
        if node.op is sequence_state:
            attrs["shape"] = [-1, *attrs["shape"]]
        slots = {"Input": [rows]}, node.outputs
        nodes.append(node.derived("fill_constant_batch_size_like", *slots, **attrs))
    return Graph([*roles.graph.params, rows], nodes)


class _Rewriter:
    """Makes the graph take each state as a param, and give its next value."""

    def __init__(self, roles: Roles) -> None:
        self.roles, self.graph = roles, roles.graph
        self.states: list[State] = []
        self.first_values: list[Value] = []

    def rewritten(self, node: Node) -> list[Node]:
        if node.op is scan:
            return self._carry_memories(node)
        return self._carry_history(node) if node.op in conv2d.spellings else [node]

    def _add_state(
        self, node: Node, like: Value, shape: Shape, axis: int, initial: Value | None
    ) -> Value:
        """Its param. Stored files know the states by these names, and in this order."""
        share = with_size(shape, axis, 1)
        if -1 in share:
            refuse(node, f"only the batch of its state may be unknown, but it is {list(shape)}")
        old = Value(f"state@stream_{len(self.states)}", with_size(shape, axis, -1), like.dtype)
        state = State(old.name, share, NUMPY_DTYPES[like.dtype], axis, None)
        if initial is not None:
            state = state._replace(initial=initial.name)
            self.first_values.append(initial)
        self.states.append(state)
        self.graph.params.append(old)
        return old

    def _add_next_value(self, old: Value) -> Value:
        self.graph.results.append(old.renamed(old.name + "@next"))
        return self.graph.results[-1]

    def _carry_memories(self, loop: Node) -> list[Node]:
        after, loop.attrs["presorted"] = [], []
        for position, memory in enumerate(memories_of(loop)):
            axis = self.roles.axis_with(AxisRole.BATCH, memory.old) or 0
            shape = memory.old.static_shape
            old = self._add_state(loop, memory.initial, shape, axis, memory.initial)
            loop.inputs["InitialStates"][position] = old
            if loop.attrs["layout"] != "sequences":
                self.graph.results.append(memory.final)
                continue
            # A loop over sequences has no final states.
            slots = {"X": [_all_steps_of(memory.new, loop)]}, {"Out": [self._add_next_value(old)]}
            after.append(loop.derived("sequence_pool", *slots, pooltype="LAST"))
        return [loop, *after]

    def _carry_history(self, conv: Node) -> list[Node]:
        """The frames before a chunk take the place of the padding."""
        x = conv.input("Input")
        axis = self.roles.axis_with(AxisRole.TIME, x)
        window = None if axis is None else causal_window(conv, axis)
        if axis is None or window is None or not window.before:
            return [conv]
        if self.roles.axis_with(AxisRole.BATCH, x) != 0:
            refuse(conv, f"axis 0 of '{x.name}' must follow the batch")
        old = self._add_state(conv, x, with_size(x.static_shape, axis, window.before), 0, None)
        joined = x.renamed(x.name + "@joined")
        join = conv.derived("concat", {"X": [old, x]}, {"Out": [joined]}, axis=axis)
        slots = {"Input": [joined]}, {"Out": [self._add_next_value(old)]}
        tail = conv.derived("slice", *slots, axes=[axis], starts=[-window.before], ends=[_END])
        paddings = paddings_of(conv)
        paddings[2 * image_axes(conv.attrs["data_format"]).index(axis)] = 0
        conv.inputs["Input"], conv.attrs["paddings"] = [joined], paddings
        return [join, tail, conv]


def _all_steps_of(value: Value, loop: Node) -> Value:
    """The output of a loop over sequences that holds this value of its step. It may be new."""
    results, outputs = loop.bodies[0].results, loop.outputs["Outputs"]
    if value not in results[: len(outputs)]:
        results.insert(len(outputs), value)
        shape = (-1, *value.static_shape[1:])
        outputs.append(Value(value.name + "@steps", shape, value.dtype, lod_level=1))
    return outputs[results.index(value)]
