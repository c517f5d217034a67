"""A model as its streams share it: a program for a step, and one for the first states."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.execution import flags
from fluidc.fluid_api.execution.executor import plan_for
from fluidc.fluid_api.execution.lowering import lower
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.io.pruning import pruned_for_inference
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.ir.graph import Graph, Value
from fluidc.graph_compiler.ops.values import describe
from fluidc.streaming.frames import Input, Steps
from fluidc.streaming.normal_form import drop_statistics_updates
from fluidc.streaming.refusals import refuse
from fluidc.streaming.states import Arrays, State

# A feed of the start program, with an element for each stream.
ROWS = "rows@stream"


def needed_part(program: Program, fetches: Sequence[str], given: Sequence[str] = ()) -> Program:
    """A copy in inference mode."""
    program = pruned_for_inference(program, given, fetches)
    drop_statistics_updates(program)
    return program


def graph_and_feeds(program: Program, fetches: Sequence[str]) -> tuple[Graph, list[Value]]:
    lowered = lower(program, (), fetches)
    graph = lowered.graph
    for name in lowered.stores:
        writer = next(node for node in graph.nodes if any(v.name == name for v in node.writes))
        refuse(writer, f"it changes '{name}' in the scope, which all streams share")
    return graph, [value for value in graph.params if not value.is_weight]


class StepModel:
    """Holds nothing of any stream, so any number of threads can use it."""

    def __init__(
        self,
        program: Program,
        fetches: list[str],
        states: list[State],
        framing: Steps,
        start: Program,
        start_inputs: list[Input],
    ) -> None:
        """`start_inputs` are the feeds of `start` that are known to have a row for each stream."""
        self.states, self.framing = states, framing
        self.state_feeds = [state.feed for state in states]
        self.fetch_count = len(fetches)
        self._fetches = fetches + [state.next for state in states]
        self._program = needed_part(program, self._fetches, self.state_feeds)
        self.seed = program.random_seed
        fed = [value.name for value in graph_and_feeds(self._program, self._fetches)[1]]
        self._feeds = tuple(fed)
        self.feeds = set(fed).difference(self.state_feeds)
        for name in set(fed) - self.feeds:
            self._program.global_block().var(name).need_check_feed = False

        self._initial = [state.initial for state in states if state.initial]
        self._start = needed_part(
            start, self._initial, [s.feed for s in states if s.feed == s.initial]
        )
        self._start_feeds = tuple(v.name for v in graph_and_feeds(self._start, self._initial)[1])
        self.start_feeds = set(self._start_feeds) - {ROWS}
        self._start_inputs = start_inputs
        self.compile()

    def compile(self) -> None:
        """Make the step's plan for the flags as they are now."""
        options = flags.options
        self.plan = plan_for(self._program, self._feeds, self._fetches, False)
        self.options = options

    def streams_in_start_feed(self, feed: Mapping[str, Any]) -> int:
        counts = (each.rows_in(feed) for each in self._start_inputs if each.feed.name in feed)
        return next(counts, 1)

    def check_count(self, count: int) -> None:
        if count > 1 and (fixed := [s.feed for s in self.states if s.batch_axis is None]):
            raise ValueError(
                f"the state '{fixed[0]}' has a fixed shape, so a step serves 1 stream, not {count}"
            )

    def first_states(self, count: int, feed: Mapping[str, Any], scope: Scope) -> Arrays:
        """The states of `count` new streams. One that is itself a feed is zeros unless given."""
        self.check_count(count)
        zeros = [np.zeros(state.shape_for(count), state.dtype) for state in self.states]
        given = {s.initial: z for s, z in zip(self.states, zeros, strict=True) if s.initial}
        given |= {**feed, ROWS: np.zeros(count, np.float32)}
        if missing := [name for name in self._start_feeds if name not in given]:
            raise ValueError(f"a new stream's states need {missing}: call reset(keys, feed) first")
        plan = plan_for(self._start, self._start_feeds, self._initial, False)
        computed = dict(zip(self._initial, plan.run(given, scope, self.seed)[0], strict=True))
        arrays = []
        for state, default in zip(self.states, zeros, strict=True):
            array = computed[state.initial] if state.initial else default
            if array.shape != default.shape or array.dtype != default.dtype:
                raise ValueError(
                    f"the first state '{state.initial}' of {count} streams must be "
                    f"{describe(default)}, but is {describe(array)}"
                )
            arrays.append(array)
        return arrays
