"""If, Scan and Loop. A Loop that counts its way through tensors is a `scan`, and others `while`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc._kernels.sizes import NEGATIVE
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing import views
from fluidc.onnx.importing.building import Build, NotKnown, Tensor, dtype_of, rank, shape_of
from fluidc.onnx.importing.loop_bodies import LoopBody
from fluidc.onnx.importing.model import Graph, Node
from fluidc.onnx.importing.scanning import scanned, unwrapped, wrapped
from fluidc.onnx.importing.scopes import Scope
from fluidc.onnx.importing.sequences import TensorList
from fluidc.onnx.importing.shapes import Integers
from fluidc.onnx.importing.sizes import (
    Count,
    are_equal,
    as_tensor,
    cast,
    least,
    most,
    only_entry,
    settled,
    size,
    static,
    symbol,
)
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import moved_axis, reshaped
from fluidc.runtime.dimensions import is_static, possible_signs

# Exporters spell "no limit" with a number like this.
_ENDLESS = 2**31 - 1
_MOST_UNROLLED_NODES = 200_000
# (the last states, a stack for each appended tensor and each item, the number of steps)
Ending = tuple[list[Any], list[Tensor], Count]


class _Changes(Exception):
    """A step gives states other sizes. It has the (position, axis) of each."""


@converter("If")
def branch(build: Build, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> list[Any]:
    build.prefer_contents(condition)
    if condition.constant is not None:
        return Scope(build, then_branch if condition.constant.item() else else_branch, {}).results()

    def side(graph: Graph) -> list[Tensor]:
        results = Scope(build, graph, {}).results()
        if any(isinstance(result, TensorList) for result in results):
            build.contents(condition, "which sequence a branch gives")
        return results

    sides = (functools.partial(side, graph) for graph in (then_branch, else_branch))
    return build.branch(reshaped(condition, [1]), *sides)


@converter("Scan", lambda node, opset: "of opset 8" if opset < 9 else "")
def scan(
    build: Build,
    *operands: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Integers = (),
    scan_input_directions: Integers = (),
    scan_output_axes: Integers = (),
    scan_output_directions: Integers = (),
) -> list[Tensor]:
    count = len(operands) - num_scan_inputs
    if not 0 <= count < len(operands) == len(body.inputs) or len(body.outputs) < count:
        raise ValueError("its body does not suit its inputs")

    def settings(axes: Integers, directions: Integers, tensors: Sequence[Tensor]) -> Any:
        zeros = [0] * len(tensors)
        return zip(tensors, axes or zeros, directions or zeros, strict=True)

    def step(inputs: list[Tensor], states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        names = [port.name for port in body.inputs]
        results = Scope(build, body, dict(zip(names, states + inputs, strict=True))).results()
        return results[count:], results[:count]

    inputs = [
        views.flipped(moved_axis(x, axis, 0), 0) if backwards else moved_axis(x, axis, 0)
        for x, axis, backwards in settings(scan_input_axes, scan_input_directions, operands[count:])
    ]
    outputs, finals = scanned(step, inputs, operands[:count])
    return finals + [
        moved_axis(views.flipped(y, 0) if backwards else y, 0, axis)
        for y, axis, backwards in settings(scan_output_axes, scan_output_directions, outputs)
    ]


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
    states, stacks, count = ending or _as_while(
        own, limits if count is None else [count], starts, count is None
    )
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


def _results_of(body: LoopBody) -> list[str]:
    """The new states, and what is stacked."""
    return [*(body.new[i] for i in body.states), *body.appended.values(), *body.items]


def _step(
    body: LoopBody,
    given: dict[str, Any],
    states: Sequence[Any],
    names: list[str],
    read: Sequence[Node] = (),
) -> list[Any]:
    """The values of these names. The outputs of the nodes in `read` are among the `given`."""
    scope = body.scope(given | {body.old[i]: x for i, x in zip(body.states, states, strict=True)})
    scope.convert(body.needed_for(names, read))
    return [scope[name] for name in names]


def _changed_axes(old: Sequence[Tensor], new: Sequence[Tensor]) -> set[tuple[int, int]]:
    found = set()
    for position, (before, after) in enumerate(zip(old, new, strict=True)):
        if rank(before) != rank(after) or before.dtype != after.dtype:
            raise ValueError(f"a step turns the carried value {before} into {after}")
        pairs = enumerate(zip(before.shape, after.shape, strict=True))
        found |= {(position, axis) for axis, (a, b) in pairs if not are_equal(a, b)}
    return found


def _steps_of(x: Tensor, axis: int, start: int, count: Count) -> Tensor:
    x, build = moved_axis(x, axis, 0), x.builder
    known = symbol(count)
    if known is None or possible_signs(x.shape[0] - start - known) & NEGATIVE:
        # This checks the positions, as the loop would.
        return build("take", x, views.positions(build, count) + start)
    if are_equal(x.shape[0] - start, known):
        return views.sliced(x, 0, start, views.END)
    return views.sliced(x, 0, start, count + start)


def _as_scan(body: LoopBody, count: Count) -> Ending | None:
    """None unless it uses its counters only to read one step of some tensors."""
    names, found = _results_of(body), body.step_inputs()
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
        axis, known = checked_axis(axis, rank(whole)), symbol(count)
        may_run_out = known is None or possible_signs(whole.shape[axis] - start - known) & NEGATIVE
        if node.type == "Slice" and may_run_out:
            return None
        added = {"Slice": 1, "SequenceAt": 0}.get(node.type, rank(first[node.inputs[1]]))
        inputs.append((_steps_of(whole, axis, start, count), range(axis, axis + added)))

    def step(xs: list[Tensor], states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given = {
            node.outputs[0]: views.unsqueezed(x, axes)
            for node, x, (_, axes) in zip(found, xs, inputs, strict=True)
        }
        results = _step(body, given, states, names, list(found))
        if _changed_axes(states, results[: len(states)]):
            raise _Changes
        return results[len(states) :], results[: len(states)]

    try:
        stacks, finals = scanned(step, [x for x, _ in inputs], initial)
    except _Changes:
        return None
    return finals, stacks, count


def _unrolled(body: LoopBody, count: int) -> Ending:
    if count * (len(body.graph.nodes) + 1) > _MOST_UNROLLED_NODES:
        raise ValueError(f"it changes a sequence, and has too many steps to unroll: {count}")
    states, names, steps = [body.initial[i] for i in body.states], _results_of(body), []
    if not count and len(names) > len(states):
        raise ValueError("it takes no step, so the shapes of what it stacks are not known")
    for number in range(count):
        results = _step(body, body.counted(as_tensor(body.build, number)), states, names)
        states = results[: len(states)]
        steps.append(results[len(states) :])
    return states, [views.stacked(items, 0) for items in zip(*steps, strict=True)], count


def _as_while(body: LoopBody, limits: list[Count], starts: Tensor, decides: bool) -> Ending:
    """If it `decides`, its body's condition counts too."""
    build, initial = body.build, [body.initial[i] for i in body.states]
    names = _results_of(body) + [body.goes_on] * decides
    are_scalar, count = [not rank(x) for x in initial], len(initial)
    zero, first = build.constant([0], np.int64), wrapped(initial, are_scalar)
    changing: set[tuple[int, int]] = set()
    items: list[Tensor] = []

    def goes_on(number: Tensor, conditions: list[Tensor]) -> Tensor:
        finite = [n for n in limits if not (isinstance(n, int) and n >= 2**62)]
        conditions = conditions + [number < n for n in finite]
        return functools.reduce(functools.partial(build, "logical_and"), conditions)

    def with_kept_sizes(position: int, x: Tensor) -> Tensor:
        """The builder forgets all sizes of a value that changes."""
        shape = enumerate(first[position].shape)
        kept = [is_static(n) and (position, axis) not in changing for axis, n in shape]
        if all(is_static(n) for n, is_kept in zip(x.shape, kept, strict=True) if is_kept):
            return x
        return reshaped(x, [size(first[position] if k else x, a) for a, k in enumerate(kept)])

    def step(carried: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        *old, number = carried
        old = [with_kept_sizes(position, x) for position, x in enumerate(old)]
        results = _step(body, body.counted(number), unwrapped(old, are_scalar), names)
        conditions = [reshaped(results.pop(), [1])] if decides else []
        new, items[:] = wrapped(results[:count], are_scalar), results[count:]
        named = {
            (p, a) for p, _ in changing for a, n in enumerate(first[p].shape) if not is_static(n)
        }
        if further := _changed_axes(old, new) - changing - named:
            raise _Changes(*further)
        number = number + 1
        vectors = [views.with_rank(item, 1) for item in items]
        return [*new, number, *vectors], goes_on(number, conditions)

    def run() -> list[Tensor]:
        while True:
            try:
                positions = sorted({position for position, _ in changing})
                return build.while_loop(
                    begins, step, [*first, zero], positions, len(names) - count - decides
                )
            except _Changes as changes:
                changing.update(changes.args)

    def skip() -> list[Tensor]:
        shapes = [[n if is_static(n) else 0 for n in shape_of(x) or [1]] for x in items]
        empties = [
            build.constant(np.zeros([0, *s]), dtype_of(x))
            for s, x in zip(shapes, items, strict=True)
        ]
        return [*first, zero, *empties]

    begins = goes_on(zero, [starts])
    is_sure = begins.constant is not None and begins.constant.all()
    results = run() if is_sure or len(names) == count + decides else build.branch(begins, run, skip)
    finals = [with_kept_sizes(position, x) for position, x in enumerate(results[:count])]
    stacks = unwrapped(results[count + 1 :], [not rank(item) for item in items])
    return unwrapped(finals, are_scalar), stacks, results[count]
