"""A graph that is written as one step, with its states named by the caller."""

from collections.abc import Mapping, Sequence

from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.axes import ValueAxis, axes_of
from fluidc.graph_compiler.ir.graph import Graph, Value
from fluidc.graph_compiler.ops.sizes import shapes_agree
from fluidc.graph_compiler.ops.values import Array
from fluidc.streaming.roles import AxisRole, Roles
from fluidc.streaming.stepped import State, SteppedGraph


def with_given_states(
    graph: Graph, names: Sequence[str], defaults: Mapping[str, Array] | None = None
) -> SteppedGraph:
    """The params `names` are the states, and the last results their next values, in that order.

    `defaults` may have one stream's first value for some of them. The others start as zeros.
    """
    params = {value.name: value for value in graph.params}
    if unread := [name for name in names if name not in params]:
        raise ValueError(f"nothing reads the state '{unread[0]}'")
    olds = [params[name] for name in names]
    news = graph.results[len(graph.results) - len(names) :]
    states = [
        _state(old, new, (defaults or {}).get(old.name))
        for old, new in zip(olds, news, strict=True)
    ]
    axes = {state.feed: state.batch_axis for state in states if state.batch_axis is not None}
    if len(axes) == len(states) and (axis := _counting_axis(graph, axes)):
        axes[axis.value.name] = axis.number
    return SteppedGraph(graph, states, Graph(olds, [], olds), axes)


def _counting_axis(graph: Graph, state_axes: dict[str, int]) -> ValueAxis | None:
    """The axis of an input that tells how many streams a step has, if any does."""
    roles = Roles(graph)
    feeds = [value for value in graph.params if not value.is_weight]
    for feed in feeds:
        if feed.name in state_axes:
            roles.spread(ValueAxis(feed, state_axes[feed.name]), AxisRole.BATCH)
    plain = [feed for feed in feeds if feed.name not in state_axes and not feed.lod_level]
    lined_up = [axis for feed in plain for axis in axes_of(feed) if axis in roles.found]
    unknown = [ValueAxis(feed, 0) for feed in plain if feed.static_shape[:1] == (-1,)]
    return next(iter(lined_up + unknown), None)


def _state(old: Value, new: Value, default: Array | None) -> State:
    shape = old.static_shape
    if old.is_weight or old.lod_level or not shape or shape.count(-1) > 1:
        raise ValueError(
            "a state must be a feed without sequences, whose only unknown size is the batch, "
            f"but one is {old}"
        )
    if old.dtype != new.dtype or not (new.shape is None or shapes_agree(shape, new.static_shape)):
        raise ValueError(f"the state {old} cannot be followed by {new}")
    axis = shape.index(-1) if -1 in shape else None
    share = tuple(1 if size == -1 else size for size in shape)
    return State(old.name, share, NUMPY_DTYPES[old.dtype], axis, old.name, default)
