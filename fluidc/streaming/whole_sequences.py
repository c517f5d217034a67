"""The model of a program over whole sequences: its hidden states become feeds and fetches."""

from fluidc.fluid_api.execution.feeds import Feed
from fluidc.fluid_api.programs.program import Operator, Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ops.sizes import with_size
from fluidc.graph_compiler.ops.values import Shape
from fluidc.streaming.axis_links import CONVOLUTIONS, image_axes
from fluidc.streaming.editing import insert_before, new_variable
from fluidc.streaming.frames import Input, Padded, Ragged, Steps
from fluidc.streaming.model import ROWS, StepModel, graph_and_feeds, needed_part
from fluidc.streaming.normal_form import normalize
from fluidc.streaming.refusals import Proof, check_operators, refuse
from fluidc.streaming.roles import (
    LOD_LAYERS,
    SIZED_LIKE,
    Role,
    Roles,
    counted_axes,
    memories_of,
)
from fluidc.streaming.states import State
from fluidc.streaming.windows import causal_window, paddings_of

_END = 2**31 - 1


def whole_sequence_model(program: Program, fetches: list[str]) -> StepModel:
    program = needed_part(program, fetches)
    normalize(program)
    program = needed_part(program, fetches)
    graph, feeds = graph_and_feeds(program, fetches)
    check_operators(graph)
    roles = Roles(graph, feeds)
    roles.spread_from_layers()
    proof = Proof(roles)
    for result in graph.results:
        if result not in proof.strides and result not in proof.latest:
            raise ValueError(f"cannot stream the fetch '{result.name}': it depends on no frame")

    start, block = _start_program(program, roles), program.global_block()
    rewriter = _Rewriter(program, roles)
    for node in graph.nodes:
        rewriter.rewrite(node)
    for value in proof.strides:
        if (axis := roles.axis_with(Role.TIME, value)) is not None:
            block.var(value.name).shape = with_size(value.static_shape, axis, -1)
    axes = {feed.name: roles.axis_with(Role.BATCH, feed) for feed in feeds}
    rows = [Input(Feed(block.var(name)), axis) for name, axis in axes.items() if axis is not None]
    framing = _framing(program, roles, [feed for feed in feeds if feed in proof.strides], proof)
    return StepModel(program, fetches, rewriter.states, framing, start, rows)


def _framing(program: Program, roles: Roles, feeds: list[Value], proof: Proof) -> Steps:
    is_ragged, inputs = Role.TOKENS in roles.found.values(), []
    for value in feeds:
        variable = program.global_block().var(value.name)
        batch_axis = roles.axis_with(Role.TOKENS if is_ragged else Role.BATCH, value)
        if batch_axis is None or value.lod_level > 1 or (is_ragged and batch_axis):
            wanted = "one level of sequences" if is_ragged else "an axis for the batch"
            raise ValueError(f"cannot stream the feed {variable}: it must have {wanted}")
        # The plan checks the shape, once a frame has got its axis of time.
        variable.need_check_feed = True
        unchecked = Feed(Variable(variable.block, variable.name, variable.shape, variable.dtype))
        inputs.append(Input(unchecked, batch_axis, roles.time_axis(value) or 0))
    if is_ragged:
        return Ragged(inputs)
    return Padded(inputs, list(map(roles.time_axis, roles.graph.results)), proof.stride)


def _writer(program: Program, node: Node) -> Operator:
    op = program.global_block().var(node.writes[0].name).last_writer()
    assert op is not None
    return op


def _start_program(program: Program, roles: Roles) -> Program:
    """A copy in which what was sized like the batch needs no frames."""
    start = program.clone()
    start.global_block().create_var(ROWS, shape=[-1], is_data=True)
    for node in (node for node in roles.graph.nodes if node.type in SIZED_LIKE):
        if roles.found.get(counted_axes(node)[1]) is Role.BATCH:
            op = _writer(start, node)
            if node.type == "sequence_state":
                op.type, op.attrs["shape"] = SIZED_LIKE[0], [-1, *op.attrs["shape"]]
            op.inputs, op.attrs["input_dim_idx"] = {"Input": [ROWS]}, 0
    return start


class _Rewriter:
    """Makes the program take each state as a feed, and give its next value."""

    def __init__(self, program: Program, roles: Roles) -> None:
        self.program, self.block, self.roles = program, program.global_block(), roles
        self.states: list[State] = []

    def rewrite(self, node: Node) -> None:
        if node.type == "scan":
            self._carry_memories(node)
        elif node.type in LOD_LAYERS:
            self._carry_last_steps(node)
        elif node.type in CONVOLUTIONS:
            self._carry_history(node)
        elif node.type in ("reshape", "reshape2"):
            self._take_any_length(node)

    def _take_any_length(self, reshape: Node) -> None:
        if (axis := self.roles.axis_with(Role.TIME, reshape.output())) is not None:
            sizes = with_size(tuple(reshape.attrs["shape"]), axis, 0)
            _writer(self.program, reshape).attrs["shape"] = list(sizes)

    def _add_state(
        self, node: Node, like: Value, shape: Shape, axis: int, initial: str | None
    ) -> tuple[Variable, Variable]:
        """The variables for a state before and after the step."""
        share = with_size(shape, axis, 1)
        if -1 in share:
            refuse(node, f"only the batch of its state may be unknown, but it is {list(shape)}")
        old, new = (new_variable(self.block, stem, shape, like.dtype) for stem in ("state", "next"))
        old.is_data = True
        self.states.append(
            State(old.name, new.name, share, NUMPY_DTYPES[like.dtype], axis, initial)
        )
        return old, new

    def _take_last_step(self, steps: Variable | str, last: Variable) -> None:
        self.block.append_op("sequence_pool", {"X": steps}, {"Out": last}, {"pooltype": "LAST"})

    def _carry_memories(self, node: Node) -> None:
        op = _writer(self.program, node)
        finals, op.attrs["presorted"] = op.output("FinalStates"), []
        for position, memory in enumerate(memories_of(node)):
            axis = self.roles.axis_with(Role.BATCH, memory.old) or 0
            shape = memory.old.static_shape
            old, new = self._add_state(node, memory.initial, shape, axis, memory.initial.name)
            op.inputs["InitialStates"][position] = old.name
            if node.attrs["layout"] == "sequences":
                steps = new_variable(self.block, "steps", shape, old.dtype, lod_level=1)
                op.attrs["step_outputs"] = [*op.attrs["step_outputs"], memory.new.name]
                op.outputs["Outputs"].append(steps.name)
                self._take_last_step(steps, new)
            elif finals:
                self.states[-1] = self.states[-1]._replace(next=finals[position])
            else:
                op.outputs.setdefault("FinalStates", []).append(new.name)

    def _carry_last_steps(self, node: Node) -> None:
        op = _writer(self.program, node)
        for slot, steps in zip(("H0", "C0"), node.writes, strict=False):
            initial = node.input(slot).name if slot in node.inputs else None
            old, new = self._add_state(node, steps, (-1, *steps.static_shape[1:]), 0, initial)
            op.inputs[slot] = [old.name]
            self._take_last_step(steps.name, new)

    def _carry_history(self, node: Node) -> None:
        """The frames before a chunk take the place of the padding."""
        x = node.input("Input")
        axis = self.roles.axis_with(Role.TIME, x)
        window = None if axis is None else causal_window(node, axis)
        if axis is None or window is None or not window.before:
            return
        if self.roles.axis_with(Role.BATCH, x) != 0:
            refuse(node, f"axis 0 of '{x.name}' must follow the batch")
        old, new = self._add_state(node, x, with_size(x.static_shape, axis, window.before), 0, None)
        joined = new_variable(self.block, "joined", with_size(x.static_shape, axis, -1), x.dtype)
        op, tail = _writer(self.program, node), {"starts": [-window.before], "ends": [_END]}
        insert_before(
            op,
            ("concat", {"X": [old, x.name]}, {"Out": joined}, {"axis": axis}),
            ("slice", {"Input": joined}, {"Out": new}, {"axes": [axis], **tail}),
        )
        paddings = paddings_of(node)
        paddings[2 * image_axes(node).index(axis)] = 0
        op.inputs["Input"], op.attrs["paddings"] = [joined.name], paddings
