"""A graph as native calls, between which Python runs the nodes that have no task.

Most graphs have no such node, and are one call. See `runtime/traced.py` for how a traced function
stops, and goes on with further inputs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fluidc._kernels.weights import unshared
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.interpreter.failures import check_arguments
from fluidc.graph_compiler.interpreter.invocations import Frame, Invocation
from fluidc.graph_compiler.interpreter.native_nodes import trace_node
from fluidc.graph_compiler.interpreter.schedules import Schedule
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ops.control.control_flow import Body, pause
from fluidc.graph_compiler.ops.values import Lod
from fluidc.graph_compiler.options import Options
from fluidc.runtime import arrays, keys
from fluidc.runtime.traced import Continuation, Input, TracedFunction
from fluidc.runtime.tracing import NotYetComputed, current, side_by_side

# With more stretches of Python than this, or more traces, the nodes run one after another.
_MOST_STRETCHES, _MOST_TRACES = 64, 512


class Stretch:
    """The entries from `start` to `stop`, which run in Python. There may be none."""

    def __init__(self, schedule: Schedule, start: int, stop: int) -> None:
        self.entries, self.stop = schedule.entries[start:stop], stop
        nodes = [entry.node for entry in self.entries]
        written = dict.fromkeys(value for node in nodes for value in node.writes)
        read = dict.fromkeys(value for node in nodes for value in node.reads)
        self.reads = [value for value in read if value not in written and value is not NOTHING]
        self.operands = {value for entry in self.entries for value in entry.invocation.operands}
        self.writes = [value for value in written if schedule.last_lod_read[value] >= stop]
        self.is_pause = any(node.op is pause for node in nodes)
        if self.is_pause:
            self.reads, self.writes = nodes[0].reads, nodes[0].writes
        self._protects_views = bool(schedule.overwritten)

    def run(self, values: list[Any], lods: list[Lod], entropy: int) -> tuple[list[Any], list[Lod]]:
        frame = Frame(entropy)
        frame.define(self.reads, values, lods)
        for entry in self.entries:
            entry.invocation.run(frame)
            entry.drop_unneeded(frame)
        results = [frame.values.get(value) for value in self.writes]
        if self._protects_views:
            pairs = zip(self.writes, results, strict=True)
            results = [result if value.is_weight else unshared(result) for value, result in pairs]
        return results, [frame.lods[value] for value in self.writes]


class Stop(NamedTuple):
    """A run that waits for `stretch` to be run on these values. `rest` is resumed with its
    results.
    """

    stretch: Stretch
    values: list[Any]
    lods: list[Lod]
    rest: Any


# A run that has ended gives the list [results, their LoDs].
Outcome = Stop | list[Any]


class CompiledGraph:
    """Holds no value of any run, so any number of threads can run it at once.

    With `owns_results`, the tasks copy each result that would share its memory.
    """

    def __init__(
        self,
        graph: Graph,
        options: Options,
        captured: Sequence[Value] = (),
        owns_results: bool = False,
    ) -> None:
        invocations = [Invocation(node, options, _bodies_of(node, options)) for node in graph.nodes]
        self.schedule = schedule = Schedule(graph, [*graph.params, *captured], invocations)
        self._owns_results, self._traces = owns_results, 0
        self._is_outermost = graph.dimensions is not None
        self.draws = any(node.draws for node in graph.nodes)
        self._stored_names = {value.name for node in graph.nodes for value in node.writes}
        self._exposed = [i for i, v in enumerate(schedule.params) if not v.is_weight]
        self._exposed = self._exposed if schedule.overwritten else []
        # None if its nodes run one after another.
        self.traced: TracedFunction | None = None
        if options.makes_tasks and _gains_from_tasks(schedule):
            self.traced = TracedFunction(self._trace, list(map(self.input_for, schedule.params)))

    def input_for(self, value: Value) -> Input:
        changes = value in self.schedule.overwritten or value.name in self._stored_names
        is_frozen = value.is_fixed and not changes
        return Input(value.name, value.static_shape, is_weight=value.is_weight, is_frozen=is_frozen)

    def __call__(self, values: Sequence[Any], lods: Sequence[Lod], entropy: Any) -> tuple[Any, ...]:
        """As a loop's or a branch's body. If that is being traced, its nodes join the trace."""
        if current.trace is None:
            outcome = self.start(list(values), list(lods), entropy)
            return tuple(outcome if type(outcome) is list else self.proceed(outcome, entropy))
        frame = Frame(entropy)
        frame.define(self.schedule.params, values, lods)
        for entry in self.schedule.entries:
            entry.protect_views(frame)
            trace_node(entry, frame, current.trace)
            entry.drop_unneeded(frame)
        return tuple(self._results(frame))

    def start(self, values: list[Any], lods: list[Lod], entropy: int) -> Outcome:
        """It takes over both lists."""
        for position in self._exposed:
            values[position] = unshared(values[position])
        if self.traced is not None:
            try:
                if self.draws:
                    return self.traced.call([*values, keys.as_array(entropy)], [*lods, ()])
                return self.traced.call(values, lods)
            except OverflowError:
                # No task has run. One node after another, the error is that of an operator.
                pass
        return self._begin(values, lods, entropy)

    def _begin(self, values: list[Any], lods: list[Any], entropy: Any) -> Outcome:
        if self._is_outermost:
            check_arguments(self.schedule.params, values)
        frame = Frame(entropy)
        frame.define(self.schedule.params, values, lods)
        return self.advance(frame, 0)

    def proceed(self, outcome: Outcome, entropy: int) -> Outcome:
        """Up to its end, or to a pause."""
        while isinstance(outcome, Stop) and not outcome.stretch.is_pause:
            rest = outcome.rest
            results = outcome.stretch.run(outcome.values, outcome.lods, entropy)
            del outcome
            outcome = rest.resume(*results)
        return outcome

    def _trace(self, values: list[Any], lods: list[Any]) -> Outcome:
        count = len(self.schedule.params)
        return self._begin(values[:count], lods[:count], values[-1] if self.draws else 0)

    def advance(self, frame: Frame, start: int) -> Outcome:
        """Run or trace the entries from `start` on, as far as is possible."""
        entries = self.schedule.entries
        if current.trace is not None:
            return self._trace_from(frame, start)
        for position in range(start, len(entries)):
            if entries[position].node.op is pause:
                return self._stop(frame, position, position + 1)
            entries[position].run(frame)
        return self._results(frame)

    def _trace_from(self, frame: Frame, start: int) -> Outcome:
        entries, trace = self.schedule.entries, current.trace
        assert trace is not None
        self._traces += 1
        if self._traces > _MOST_TRACES:
            self.traced = None
        with contextlib.ExitStack() as open_group:
            for position in range(start, len(entries)):
                entry, group = entries[position], entries[position].node.group
                if group is not None and trace.postponed is None:
                    open_group.enter_context(side_by_side(trace))
                entry.protect_views(frame)
                try:
                    trace_node(entry, frame, trace)
                except NoCompiledForm as reason:
                    is_too_early = isinstance(reason, NotYetComputed) and bool(trace.tasks)
                    return self._stop(frame, position, position if is_too_early else None)
                entry.drop_unneeded(frame)
                if group is not None and entry.node is group.last:
                    open_group.close()
        values, lods = self._results(frame)
        return [self._owned(values), tuple(lods)] if self._owns_results else [values, lods]

    def _stop(self, frame: Frame, start: int, stop: int | None) -> Stop:
        stretch = Stretch(
            self.schedule, start, self._end_of_stretch(start) if stop is None else stop
        )
        values = [frame.values[v] if v in stretch.operands else None for v in stretch.reads]
        if stretch.is_pause and current.trace is not None:
            values = self._owned(values)
        lods = [frame.lods[value] for value in stretch.reads]
        for entry in stretch.entries:
            entry.drop_unneeded(frame)
        return Stop(stretch, values, lods, _Rest(self, frame, stretch))

    def _end_of_stretch(self, start: int) -> int:
        """An update begins a new one, so that the views of its weights are copied first."""
        entries, stop = self.schedule.entries, start + 1
        if entries[start].node.op is pause:
            return stop
        while stop < len(entries) and entries[stop].needs_python:
            if entries[stop].node.op is pause or entries[stop].exposed:
                break
            stop += 1
        return stop

    def _results(self, frame: Frame) -> list[Any]:
        results = self.schedule.results
        return [[frame.values[v] for v in results], [frame.lods[v] for v in results]]

    def _owned(self, values: list[Any]) -> list[Any]:
        owned, taken = [], set()
        for result in values:
            if isinstance(result, arrays.Deferred):
                is_private = result.is_whole and not result.buffer.is_frozen
                if not is_private or result.buffer in taken:
                    result = result.copy()
                taken.add(result.buffer)
            owned.append(result)
        return owned


class _Rest(Continuation):
    """What comes after a stretch."""

    def __init__(self, graph: CompiledGraph, frame: Frame, stretch: Stretch) -> None:
        self._graph, self._frame, self._stretch = graph, frame, stretch
        self.inputs = [Input(v.name, v.static_shape, is_weight=v.is_weight) for v in stretch.writes]

    def held(self) -> list[Any]:
        return [self._frame.entropy, *self._frame.values.values(), *self._frame.lods.values()]

    def resume(self, values: list[Any], lods: list[Any]) -> Outcome:
        frame, stretch = self._frame.copy(), self._stretch
        frame.define(stretch.writes, values, lods)
        # An updated weight is one array under two names, which its tasks must know.
        updated = {value.name: frame.values[value] for value in stretch.writes if value.is_weight}
        for entry in stretch.entries:
            for value in entry.node.overwritten:
                if value in frame.values and updated.get(value.name) is not None:
                    frame.values[value] = updated[value.name]
        return self._graph.advance(frame, stretch.stop)


def _gains_from_tasks(schedule: Schedule) -> bool:
    """A graph without inputs, such as a startup program, is hardly ever run again."""
    kinds = [entry.needs_python for entry in schedule.entries if not entry.is_constant]
    stretches = sum(needs_python for needs_python, _ in itertools.groupby(kinds))
    has_work = bool(schedule.params and schedule.entries)
    return has_work and stretches <= min(_MOST_STRETCHES, kinds.count(False))


def _bodies_of(node: Node, options: Options) -> list[Body]:
    captured = [] if node.is_gradient else node.inputs.get("Captured", [])
    return [_compiled_when_called(body, options, captured) for body in node.bodies]


def _compiled_when_called(body: Graph, options: Options, captured: list[Value]) -> Body:
    # Most compiled regions never need their general path.
    compiled = functools.cache(lambda: CompiledGraph(body, options, captured))
    return lambda values, lods, entropy: compiled()(values, lods, entropy)
