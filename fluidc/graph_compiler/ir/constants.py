"""Computing a node before any run: on constants, or on small tensors of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fluidc._kernels.runtime import run_isolated
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ops.registry import call_by_name, parameter_name
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, size_tensors
from fluidc.runtime.dimensions import Dimensions
from fluidc.runtime.tracing import Trace, tracing_into

# Whatever is wrong, the run that reaches the node reports it.
_FAILURES = (ValueError, IndexError, TypeError, ArithmeticError, NoCompiledForm)


def can_be_computed_early(node: Node) -> bool:
    op = node.op
    return node.is_pure and not (op.composite or node.is_gradient) and op.infer_is_known


def _results(node: Node, operand_of: Callable[[Value], Any]) -> dict[Value, Any] | None:
    """None if one of them has a LoD."""
    op = node.op
    known = op.by_name({slot: list(map(operand_of, given)) for slot, given in node.inputs.items()})
    for slot in op.inputs:
        count = len(node.inputs.get(slot.name, ()))
        known[parameter_name(slot.name) + "_lod"] = [()] * count if slot.many else ()
    returned = call_by_name(op.compute, {**known, "training": False, "entropy": 0}, node.attrs)
    found: dict[Value, Any] = {}
    for slot, result in zip(
        op.returns, returned if len(op.returns) > 1 else [returned], strict=True
    ):
        parts = result if slot.many else [result]
        if slot.name.endswith(".lod") and any(parts):
            return None
        if slot.name in node.outputs:
            found.update(zip(node.outputs[slot.name], parts, strict=True))
    return found


def constant_results(node: Node) -> dict[Value, Array] | None:
    """For a node that reads only constants. None unless it gives plain tensors."""
    try:
        with tracing_into(None):
            found = run_isolated(_results, node, lambda value: value.constant)
    except _FAILURES:
        return None
    if found is None or not all(isinstance(x, np.ndarray | np.generic) for x in found.values()):
        return None
    return {value: np.asarray(x) for value, x in found.items()}


def size_results(
    node: Node,
    sizes: Mapping[Value, Array],
    shapes: Mapping[Value, Shape],
    dtypes: Mapping[Value, np.dtype[Any]],
    dimensions: Dimensions,
) -> dict[Value, tuple[Array, np.dtype[Any]]] | None:
    """The elements of its results, as ints and named dimensions; None unless they follow.

    Each input is among `sizes`, or else has only one of the `shapes`. The tracer's own arithmetic
    on sizes does the work, and the tasks that it lists are dropped.
    """

    def stand_in(value: Value) -> Any:
        if value in sizes:
            return arrays.deferred(arrays.size_tensor(sizes[value], dtypes[value]))
        return arrays.empty(shapes[value], dtypes[value])

    try:
        with tracing_into(Trace(dimensions)):
            found = _results(node, stand_in)
    except _FAILURES:
        return None
    known = {}
    for value, result in (found or {}).items():
        if (items := size_tensors.items_of(result)) is None or result.dtype.kind != "i":
            return None
        known[value] = items, result.dtype
    return known or None
