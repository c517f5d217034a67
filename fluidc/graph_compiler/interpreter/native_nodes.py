"""Tracing one node: as constants, as work on weights that is kept, or else as native tasks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.interpreter.invocations import Frame
from fluidc.graph_compiler.interpreter.schedules import Entry
from fluidc.graph_compiler.ir.graph import Value
from fluidc.runtime import arrays
from fluidc.runtime.derived import derived, is_frozen
from fluidc.runtime.dimensions import Size
from fluidc.runtime.traced import Continuation, Opaque, leaves_of
from fluidc.runtime.tracing import Trace, current, tracing_into
from fluidc.runtime.views import View

# A larger constant is made anew in each run.
_MOST_CONSTANT_BYTES = 4 << 20
# A task on fewer elements costs less than checking that its weights are unchanged.
_FEWEST_DERIVED_ELEMENTS = 256
# The tests turn this on. Otherwise an operator whose tracing has a fault just runs in Python.
raises_faults = False


def trace_node(entry: Entry, frame: Frame, trace: Trace) -> None:
    """Raises NoCompiledForm if it must run in Python. There it also reports any bad input."""
    outer_owner, trace.owner = trace.owner, entry.node
    operands = [frame.values[value] for value in entry.invocation.operands]
    try:
        with trace.attempt():
            _trace(entry, frame, trace, operands)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise NoCompiledForm(str(error)) from None
    except (TypeError, AttributeError, OverflowError, MemoryError) as error:
        if raises_faults and all(isinstance(operand, View) for operand in operands):
            raise
        raise NoCompiledForm(str(error)) from None
    finally:
        trace.owner = outer_owner
    for value in entry.node.writes:
        if isinstance(frame.values[value], np.ndarray):
            frame.values[value] = arrays.deferred(frame.values[value])


def _trace(entry: Entry, frame: Frame, trace: Trace, operands: list[Any]) -> None:
    node, invocation = entry.node, entry.invocation
    if invocation.has_no_gradient(frame):
        invocation.run(frame)
        return
    is_settled = entry.is_pure and not any(frame.lods[value] for value in node.reads)
    if is_settled and all(map(_is_constant, operands)) and _fold(entry, frame):
        return
    can_be_kept = is_settled and _is_work_on_weights(entry, operands)
    if can_be_kept and not node.op.native:
        _derive(entry, frame)
        return
    if not node.op.native:
        raise NoCompiledForm("it has no native form")
    if node in trace.refused:
        raise NoCompiledForm("its task has refused the data")
    if any(isinstance(operand, Opaque) for operand in operands):
        raise NoCompiledForm("it reads something that Python has made, which is not a tensor")
    earlier_tasks = len(trace.tasks)
    invocation.run(frame)
    if can_be_kept and len(trace.tasks) > earlier_tasks:
        result = frame.values[node.writes[0]]
        is_plain = isinstance(result, View) and result.has_static_layout
        if is_plain and result.size >= _FEWEST_DERIVED_ELEMENTS and result.buffer.sizes is None:
            trace.drop_from(earlier_tasks)
            _derive(entry, frame)


def _is_constant(operand: Any) -> bool:
    if isinstance(operand, View):
        return operand.buffer.constant is not None and operand.has_static_layout
    unknown = View | Size | Opaque | Continuation
    return not any(isinstance(leaf, unknown) for leaf in leaves_of(operand))


def _run_on_arrays(entry: Entry, operands: list[Any]) -> Frame:
    frame, names = Frame(0), entry.invocation.operands
    frame.lods.update(dict.fromkeys(entry.node.reads, ()))
    frame.values.update(zip(names, operands, strict=True))
    with tracing_into(None):
        entry.invocation.run(frame, is_watched=False)
    return frame


def _fold(entry: Entry, frame: Frame) -> bool:
    """Compute it now, unless its results are too large to keep."""
    results = entry.node.writes
    if any(math.prod(value.static_shape) * 4 > _MOST_CONSTANT_BYTES for value in results):
        return False
    operands = [frame.values[value] for value in entry.invocation.operands]
    given = [x.within(x.buffer.constant) if isinstance(x, View) else x for x in operands]  # type: ignore[arg-type]
    found = _run_on_arrays(entry, given)
    if sum(getattr(found.values[value], "nbytes", 0) for value in results) > _MOST_CONSTANT_BYTES:
        return False
    frame.define(results, [found.values[v] for v in results], [found.lods[v] for v in results])
    return True


def _is_work_on_weights(entry: Entry, operands: list[Any]) -> bool:
    results: list[Value] = entry.node.writes
    if len(results) != 1 or not results[0].is_tensor or entry.node.is_gradient:
        return False
    are_frozen = all(isinstance(operand, View) and is_frozen(operand) for operand in operands)
    return are_frozen and not all(map(_is_constant, operands))


def _derive(entry: Entry, frame: Frame) -> None:
    node, (result,) = entry.node, entry.node.writes

    def compute(*operands: Any) -> Any:
        found = _run_on_arrays(entry, list(operands))
        if not isinstance(found.values[result], np.ndarray) or found.lods[result]:
            raise NoCompiledForm("its result is not a plain tensor")
        return found.values[result]

    slots = {slot: len(values) for slot, values in (node.inputs | node.outputs).items()}
    name = f"{node.type} {slots} {node.attrs} {node.precision}"
    sources = [frame.values[value] for value in entry.invocation.operands]
    assert current.trace is not None
    frame.define([result], [derived(name, compute, sources)], [()])
