"""Loop. One that counts its way through tensors is a `scan`, and most others are `while`."""

import functools
from typing import Any

import numpy as np

from fluidc._kernels.sizes import NEGATIVE
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing import views
from fluidc.onnx.importing.building import Build, NotKnown, Tensor, rank
from fluidc.onnx.importing.loop_bodies import Changes, Ending, LoopBody, changed_axes
from fluidc.onnx.importing.model import Graph
from fluidc.onnx.importing.scanning import scanned
from fluidc.onnx.importing.sequences import TensorList
from fluidc.onnx.importing.sizes import (
    Count,
    are_equal,
    as_tensor,
    cast,
    least,
    most,
    only_entry,
    settled,
    static,
    symbol,
)
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import moved_axis, reshaped
from fluidc.onnx.importing.whiles import While
from fluidc.runtime.dimensions import possible_signs

# Exporters spell "no limit" with a number like this.
_ENDLESS = 2**31 - 1
_MOST_UNROLLED_NODES = 200_000


@converter("Loop")
def loop(
    build: Build, limit: Tensor = None, condition: Tensor = None, *initial: Any, body: Graph
) -> list[Any]:
    own = LoopBody(build, body, initial)
    starts = build.constant([True]) if condition is None else reshaped(condition, [1])
    limits = [] if limit is None else [only_entry(limit)]
    count = _step_count(own, limits, starts)
    ending = None if count is None else _as_scan(own, count)
    if ending is None and any(isinstance(initial[i], TensorList) for i in own.states):
        if count is None:
            raise NotKnown("the length of a sequence that a loop changes")
        ending = _unrolled(own, static(count))
    if ending is None:
        ending = While(own, limits if count is None else [count], count is None).ending(starts)
    states, stacks, count = ending
    finals = list(initial)
    counters = own.counted(as_tensor(build, count))
    for position in own.counters:
        finals[position] = counters[own.old[position]]
    for position, state in zip(own.states, states, strict=True):
        finals[position] = state
    for position in own.appended:
        finals[position] = initial[position].followed_by(stacks.pop(0))
    return finals + stacks


def _step_count(body: LoopBody, limits: list[Count], starts: Tensor) -> Count:
    """None unless it is settled when the loop begins."""
    further = body.limits(body.goes_on)
    finite = [n for n in limits + (further or []) if not (isinstance(n, int) and n >= _ENDLESS)]
    if further is None or not finite:
        return None
    count = most(functools.reduce(least, finite), 0)
    return settled(count * only_entry(cast(starts, np.int64)))


def _may_run_out(length: int, start: int, count: Count) -> bool:
    known = symbol(count)
    return known is None or bool(possible_signs(length - start - known) & NEGATIVE)


def _steps_of(x: Tensor, axis: int, start: int, count: Count) -> Tensor:
    x, build = moved_axis(x, axis, 0), x.builder
    if _may_run_out(x.shape[0], start, count):
        # This checks the positions, as the loop would.
        return build("take", x, views.positions(build, count) + start)
    if are_equal(x.shape[0] - start, symbol(count)):
        return views.sliced(x, 0, start, views.END)
    return views.sliced(x, 0, start, count + start)


def _as_scan(body: LoopBody, count: Count) -> Ending | None:
    """None unless it uses its counters only to read one step of some tensors."""
    names, found = body.results, body.step_inputs()
    reads = {*names, *(name for node in body.needed_for(names, list(found)) for name in node.reads)}
    found = {node: place for node, place in found.items() if node.outputs[0] in reads}
    initial = [body.initial[i] for i in body.states]
    counters = body.counted(body.build.constant([0], np.int64))
    if not found or reads & counters.keys() or any(isinstance(x, TensorList) for x in initial):
        return None
    # The shape of an index is that of the first step's.
    first = body.scope(counters)
    first.convert(body.needed_for([node.inputs[1] for node in found]))
    inputs = []
    for node, (whole, axis, start) in found.items():
        axis = checked_axis(axis, rank(whole))
        if node.type == "Slice" and _may_run_out(whole.shape[axis], start, count):
            return None
        added = {"Slice": 1, "SequenceAt": 0}.get(node.type, rank(first[node.inputs[1]]))
        inputs.append((_steps_of(whole, axis, start, count), range(axis, axis + added)))

    def step(xs: list[Tensor], states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given = {
            node.outputs[0]: views.unsqueezed(x, axes)
            for node, x, (_, axes) in zip(found, xs, inputs, strict=True)
        }
        results = body.step(given, states, names, list(found))
        if changed_axes(states, results[: len(states)]):
            raise Changes
        return results[len(states) :], results[: len(states)]

    try:
        stacks, finals = scanned(step, [x for x, _ in inputs], initial)
    except Changes:
        return None
    return finals, stacks, count


def _unrolled(body: LoopBody, count: int) -> Ending:
    if count * (len(body.graph.nodes) + 1) > _MOST_UNROLLED_NODES:
        raise ValueError(f"it changes a sequence, and has too many steps to unroll: {count}")
    states, names, steps = [body.initial[i] for i in body.states], body.results, []
    if not count and len(names) > len(states):
        raise ValueError("it takes no step, so the shapes of what it stacks are not known")
    for number in range(count):
        results = body.step(body.counted(as_tensor(body.build, number)), states, names)
        states = results[: len(states)]
        steps.append(results[len(states) :])
    return states, [views.stacked(items, 0) for items in zip(*steps, strict=True)], count
