"""The model of a program that is written as one step, with its states named by the user."""

from collections.abc import Mapping

from fluidc.fluid_api.execution.feeds import Feed
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.graph import Graph, Value
from fluidc.streaming.axis_links import Axis, axes_of
from fluidc.streaming.frames import Input, Steps
from fluidc.streaming.model import StepModel, graph_and_feeds, needed_part
from fluidc.streaming.roles import Role, Roles
from fluidc.streaming.states import State


def one_step_model(program: Program, fetches: list[str], pairs: Mapping[str, str]) -> StepModel:
    block = program.global_block()
    states = [_state(block.var(name), block.var(pairs[name])) for name in sorted(pairs)]
    results = fetches + list(pairs.values())
    graph, feeds = graph_and_feeds(needed_part(program, results, list(pairs)), results)
    axes = {state.feed: state.batch_axis for state in states if state.batch_axis is not None}
    if unread := sorted(pairs.keys() - {feed.name for feed in feeds}):
        raise ValueError(f"nothing reads the state '{unread[0]}'")

    leader = None
    if len(axes) == len(states) and (axis := _counting_axis(graph, feeds, axes)):
        leader = Input(Feed(block.var(axis.value.name)), axis.number)
    start_inputs = [Input(Feed(block.var(name)), number) for name, number in axes.items()]
    return StepModel(program, fetches, states, Steps(leader), program, start_inputs)


def _counting_axis(graph: Graph, feeds: list[Value], state_axes: dict[str, int]) -> Axis | None:
    """The axis of a feed that tells how many streams a step has, if any does."""
    roles = Roles(graph, feeds)
    for feed in feeds:
        if feed.name in state_axes:
            roles.spread(Axis(feed, state_axes[feed.name]), Role.BATCH)
    plain = [feed for feed in feeds if feed.name not in state_axes and not feed.lod_level]
    lined_up = [axis for feed in plain for axis in axes_of(feed) if axis in roles.found]
    unknown = [Axis(feed, 0) for feed in plain if feed.static_shape[:1] == (-1,)]
    return next(iter(lined_up + unknown), None)


def _state(old: Variable, new: Variable) -> State:
    if old.persistable or old.lod_level or not old.shape or old.shape.count(-1) > 1:
        raise ValueError(
            "a state must be a feed without sequences, whose only unknown size is the batch, "
            f"but one is {old}"
        )
    sizes = zip(old.shape, new.shape, strict=False)
    differs = len(old.shape) != len(new.shape) or any(a != b and min(a, b) >= 0 for a, b in sizes)
    if differs or old.dtype != new.dtype:
        raise ValueError(f"the state {old} cannot be followed by {new}")
    axis = old.shape.index(-1) if -1 in old.shape else None
    shape = tuple(1 if size == -1 else size for size in old.shape)
    return State(old.name, new.name, shape, NUMPY_DTYPES[old.dtype], axis, old.name)
