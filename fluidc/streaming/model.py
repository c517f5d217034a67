"""A model as its streams share it: a plan for a step, and one for the first states."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from fluidc.fluid_api.execution import flags
from fluidc.fluid_api.execution.feeds import Feed
from fluidc.fluid_api.execution.lowering import Lowered
from fluidc.fluid_api.execution.plan import Plan
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.ir.copying import copied
from fluidc.graph_compiler.ir.graph import Graph, Value
from fluidc.graph_compiler.ops.values import describe
from fluidc.graph_compiler.options import Options
from fluidc.streaming.frames import Input, Padded, Ragged, Steps
from fluidc.streaming.states import Arrays
from fluidc.streaming.stepped import ROWS, State, SteppedGraph

# For each of the two graphs, the plans of a few settings of the flags are kept.
_MOST_PLANS = 8


class Steppable(ABC):
    """What a Stream runs. It holds nothing of any stream, so any number of threads can use it."""

    states: list[State]
    state_feeds: list[str]
    # What a step is fed, and what the first states may be computed from.
    feeds: set[str]
    start_feeds: set[str]
    fetch_count: int
    framing: Steps
    # `plan.run(feed, scope, seed)` gives the fetches and the next states, and their LoDs.
    plan: Any
    seed: int
    # The flags that the plan was made for.
    options: Options

    @abstractmethod
    def compile(self) -> None:
        """Make the step's plan for the flags as they are now."""

    @abstractmethod
    def streams_in_start_feed(self, feed: Mapping[str, Any]) -> int: ...

    @abstractmethod
    def first_states(self, count: int, feed: Mapping[str, Any], scope: Scope) -> Arrays:
        """The states of `count` new streams. One that is itself a feed has a default."""

    def check_count(self, count: int) -> None:
        if count > 1 and (fixed := [s.feed for s in self.states if s.batch_axis is None]):
            raise ValueError(
                f"the state '{fixed[0]}' has a fixed shape, so a step serves 1 stream, not {count}"
            )


class StepModel(Steppable):
    """The model of a typed graph."""

    def __init__(
        self, stepped: SteppedGraph, program: Program | None = None, **fixed_options: Any
    ) -> None:
        """The `program` that it was made of has its seed and its precision, and checks feeds.

        `fixed_options` are fields of `Options`, which hold whatever the flags say.
        """
        self.stepped, self._program, self._fixed_options = stepped, program, fixed_options
        self.states, self.fetch_count = stepped.states, stepped.fetch_count
        self.state_feeds = [state.feed for state in self.states]
        self.feeds = {value.name for value in _inputs(stepped.step)}.difference(self.state_feeds)
        self.start_feeds = {value.name for value in _inputs(stepped.start)} - {ROWS}
        self.seed = 0 if program is None else program.random_seed
        self.framing = self._framing()
        self._plan_of = functools.lru_cache(_MOST_PLANS)(self._make_plan)
        self.compile()

    def compile(self) -> None:
        options = flags.options
        self.plan = self._plan_of(self.stepped.step, options)
        self.options = options

    def _make_plan(self, graph: Graph, options: Options) -> Plan:
        feeds = [Feed(v.name, v.spec, self._is_checked(v, graph)) for v in _inputs(graph)]
        lowered = Lowered(copied(graph), [value.name for value in graph.results], [])
        return Plan(lowered, feeds, options._replace(**self._fixed_options), self._program)

    def _is_checked(self, value: Value, graph: Graph) -> bool:
        time = self.stepped.time
        if value.name == ROWS or (graph is self.stepped.step and value.name in self.state_feeds):
            return False
        if self._program is None or (time is not None and value.name in time.input_axes):
            return value.shape is not None
        return bool(self._program.global_block().var(value.name).need_check_feed)

    def _input(self, value: Value, time_axis: int = 0) -> Input:
        """The plan checks its shape, once a frame has got its axis of time."""
        batch_axis = self.stepped.batch_axes.get(value.name, 0)
        return Input(Feed(value.name, value.spec, is_checked=False), batch_axis, time_axis)

    def _framing(self) -> Steps:
        step, time = self.stepped.step, self.stepped.time
        inputs = [value for value in step.params if value.name in self.feeds]
        if time is None:
            leaders = (self._input(v) for v in inputs if v.name in self.stepped.batch_axes)
            return Steps(next(leaders, None))
        axes = time.input_axes
        frames = [self._input(value, axes[value.name]) for value in inputs if value.name in axes]
        return Ragged(frames) if time.is_ragged else Padded(frames, time.fetch_axes, time.stride)

    def streams_in_start_feed(self, feed: Mapping[str, Any]) -> int:
        for value in self.stepped.start.params:
            if value.name in feed and value.name in self.stepped.batch_axes:
                return self._input(value).rows_in(feed)
        return 1

    def first_states(self, count: int, feed: Mapping[str, Any], scope: Scope) -> Arrays:
        self.check_count(count)
        arrays = [state.default_for(count) for state in self.states]
        computed = [position for position, state in enumerate(self.states) if state.initial]
        start, given = self.stepped.start, {}
        for position, value in zip(computed, start.results, strict=True):
            if value in start.params:
                given[value.name] = arrays[position]
        given |= {**feed, ROWS: np.zeros(count, np.float32)}
        if missing := sorted(self.start_feeds - given.keys()):
            raise ValueError(f"a new stream's states need {missing}: call reset(keys, feed) first")
        results, _ = self._plan_of(start, flags.options).run(given, scope, self.seed)
        for position, array in zip(computed, results, strict=True):
            default = arrays[position]
            if array.shape != default.shape or array.dtype != default.dtype:
                raise ValueError(
                    f"the first state '{self.states[position].initial}' of {count} streams must be "
                    f"{describe(default)}, but is {describe(array)}"
                )
            arrays[position] = array
        return arrays


def _inputs(graph: Graph) -> list[Value]:
    return [value for value in graph.params if not value.is_weight]
