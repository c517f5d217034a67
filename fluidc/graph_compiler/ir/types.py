"""Finding each value's dtype, its shape in named dimensions, and what it holds if that is known.

A type is what a value has if the inputs are as declared. It is *certain* only if every run checks
that they are, and no rule on the way has assumed anything. A pass may choose between two right ways
to compute by any type, but a result may depend only on one that is certain.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType, as_var_type
from fluidc.graph_compiler.ir.constants import can_be_computed_early, constant_results, size_results
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ops.control.branches import branch
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.named_sizes import NamedSizes, static_form
from fluidc.graph_compiler.ops.registry import OpDef, Spec
from fluidc.graph_compiler.ops.tensor.constants import constant
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime.dimensions import Size, Undecided, frozen, is_static
from fluidc.runtime.size_tensors import MOST_ELEMENTS, items_of

# A constant may have this many more than those that it is made of. A larger one is left to runs.
MOST_NEW_ELEMENTS = 1 << 14
_TIME_AXES = {"time_major": 0, "batch_major": 1}


def infer_types(graph: Graph, most_new_elements: float = MOST_NEW_ELEMENTS) -> None:
    """From those of the params. What a value was declared with fills in what no rule can tell."""
    types = Types(NamedSizes(), most_new_elements)
    graph.dimensions = types.dimensions
    for value in graph.params:
        types.name_sizes(value)
    types.follow(graph)
    settle(graph)


def settle(graph: Graph) -> None:
    """Write all shapes in terms of the dimensions that unifying has left."""
    assert graph.dimensions is not None
    # A run is checked against the declarations of the inputs that are certain.
    values = [value for value in graph.params if not value.is_certain]
    for each in graph.walk():
        values += each.params if each is not graph else ()
        values += (value for node in each.nodes for value in node.writes)
    for value in values:
        _settle(value, graph.dimensions)


def _settle(value: Value, dimensions: NamedSizes) -> None:
    if value.shape is not None and not is_static(*value.shape):
        assumptions = dimensions.assumptions
        value.shape = tuple(map(dimensions.as_size, value.shape))
        value.is_certain &= dimensions.assumptions == assumptions


def _are_alike(a: Shape | None, b: Shape | None) -> bool:
    return a is not None and b is not None and list(map(frozen, a)) == list(map(frozen, b))


class Types:
    """Types the nodes of one graph, in the order in which they run."""

    def __init__(
        self, dimensions: NamedSizes, most_new_elements: float = MOST_NEW_ELEMENTS
    ) -> None:
        self.dimensions, self._most_new_elements = dimensions, most_new_elements
        self._renamed: dict[object, int] = {}

    def name_sizes(self, value: Value) -> None:
        """Give a name to each -1 in its declared shape, and to each size of an earlier typing."""
        if value.shape is not None:
            value.shape = tuple(map(self._own_size, value.shape))

    def _own_size(self, size: int) -> int:
        if not isinstance(size, Size) or size.dimensions is self.dimensions:
            return self.dimensions.as_size(size)
        if frozen(size) not in self._renamed:
            self._renamed[frozen(size)] = self.dimensions.new_size()
        return self._renamed[frozen(size)]

    def follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            for value in node.writes:
                value.is_certain, value.constant, value.sizes = False, None, None
            if node.bodies and not node.is_gradient:
                self._follow_bodies(node)
            elif node.op.infer_is_known:
                with contextlib.suppress(ValueError, IndexError, TypeError, ZeroDivisionError):
                    self._follow_operator(node)
            for value in node.writes:
                self.name_sizes(value)

    def _follow_operator(self, node: Node) -> None:
        first_new = len(self.dimensions.symbols)
        specs, is_certain = self.specs_of(node.op, node.inputs, node.attrs)
        for slot, values in node.outputs.items():
            for value, spec in zip(values, specs[slot], strict=True):
                if value.is_tensor and all(x.is_tensor for x in node.reads):
                    self._declare(value, spec.shape, first_new, is_certain)
                    value.dtype = spec.dtype
        self.find_contents(node)

    def _declare(self, value: Value, shape: Shape | None, first_new: int, is_certain: bool) -> None:
        """Where `shape` has a dimension that nothing else has, the declaration may know better."""
        declared, value.is_certain = value.shape, is_certain and shape is not None
        if shape is None:
            return
        value.shape = shape
        if declared is None or len(declared) != len(shape):
            return
        for axis, size in enumerate(static_form(declared)):
            if size >= 0 and self.dimensions.is_newer(shape[axis], first_new):
                value.shape = (*value.shape[:axis], size, *value.shape[axis + 1 :])
                value.is_certain = False

    def specs_of(
        self, op: OpDef, inputs: Mapping[str, list[Value]], attrs: Mapping[str, Any]
    ) -> tuple[dict[str, list[Any]], bool]:
        """A Spec for each output, whose shape may be None; and whether they are certain.

        Raises ValueError if the operator cannot take these inputs.
        """
        dimensions, reads = self.dimensions, [x for values in inputs.values() for x in values]
        assumptions = dimensions.assumptions
        if any(value.shape is None for value in reads):
            return self._without_shapes(op, inputs, attrs), False
        try:
            specs = op.infer_outputs(inputs, attrs, dimensions)
        except (Undecided, ValueError) as error:
            if op.formula is not None and isinstance(error, ValueError):
                raise
            # The rule may be written for -1 alone. If the inputs are at fault, it says so again.
            return self._by_static_shapes(op, inputs, attrs), False
        is_exact = op.infer is not None or op.rows is not None
        is_certain = is_exact and all(value.is_certain and value.is_tensor for value in reads)
        return specs, is_certain and dimensions.assumptions == assumptions

    def _by_static_shapes(
        self, op: OpDef, inputs: Mapping[str, list[Value]], attrs: Mapping[str, Any]
    ) -> dict[str, list[Any]]:
        plain = {slot: [value.spec for value in values] for slot, values in inputs.items()}
        return {
            slot: [s._replace(shape=tuple(map(self._own_size, s.shape)) or None) for s in specs]  # type: ignore[arg-type]
            for slot, specs in op.infer_outputs(plain, attrs).items()
        }

    def _without_shapes(
        self, op: OpDef, inputs: Mapping[str, list[Value]], attrs: Mapping[str, Any]
    ) -> dict[str, list[Any]]:
        """Only the dtypes are known, since a rule takes an unknown shape for that of a scalar."""
        try:
            specs = self._by_static_shapes(op, inputs, attrs)
        except (ValueError, IndexError):
            if any(slot.many for slot in op.outputs):
                raise
            first = next(value for values in inputs.values() for value in values)
            specs = {slot.name: [Spec((), first.dtype, 0)] for slot in op.outputs}
        return {slot: [s._replace(shape=None) for s in each] for slot, each in specs.items()}

    def find_contents(self, node: Node) -> None:
        """Set `constant` and `sizes` of its results, once they have their types."""
        if not can_be_computed_early(node) or not all(value.is_tensor for value in node.writes):
            return
        if all(value.constant is not None for value in node.reads):
            found = constant_results(node) if self._is_worth_keeping(node) else None
            for value, array in (found or {}).items():
                _set_constant(value, array)
        elif node.op.native and all(map(_may_hold_sizes, node.writes)):
            self._find_sizes(node)

    def _is_worth_keeping(self, node: Node) -> bool:
        def count(value: Value) -> float:
            is_known = value.shape is not None and is_static(*value.shape)
            return math.prod(value.static_shape) if is_known else math.inf

        given, made = sum(map(count, set(node.reads))), sum(map(count, node.writes))
        return node.op is constant or made <= given + self._most_new_elements

    def _find_sizes(self, node: Node) -> None:
        dimensions, reads = self.dimensions, node.reads
        sizes = {value: value.sizes for value in reads if value.sizes is not None}
        shapes: dict[Value, Any] = {value: value.shape for value in reads if value not in sizes}
        if node.op.reads_only_shapes:
            if None in shapes.values():
                return
        elif shapes:
            # Joining sizes with other integers keeps those that are known.
            if not (sizes and node.op.inputs[0].many and all(map(_may_hold_sizes, shapes))):
                return
            for value, shape in shapes.items():
                unknown = [dimensions.new_integer() for _ in range(math.prod(shape))]
                sizes[value] = np.array(unknown, object).reshape(shape)
        assumptions = dimensions.assumptions
        dtypes = {value: NUMPY_DTYPES[value.dtype] for value in reads}
        found = size_results(node, sizes, shapes, dtypes, dimensions) or {}
        for value, (items, dtype) in found.items():
            value.sizes = items
            value.is_certain &= dimensions.assumptions == assumptions
            if value.is_certain and is_static(*items.flat):
                _set_constant(value, np.array(items.tolist(), np.int64).astype(dtype))

    def _follow_bodies(self, node: Node) -> None:
        if node.op is scan:
            self.enter_scan(node)
        elif node.op is while_loop:
            self.enter_while(node)
        with self.inside(node):
            for body in node.bodies:
                self.follow(body)
        self.leave(node)

    @contextlib.contextmanager
    def inside(self, node: Node) -> Iterator[None]:
        """A scan takes at least one step. What another body requires may never matter."""
        is_optional = node.op in (while_loop, branch)
        with self.dimensions.without_learning() if is_optional else contextlib.nullcontext():
            yield

    def enter_scan(self, node: Node) -> None:
        """Type the params of its body."""
        params, time_axis = iter(node.bodies[0].params), _TIME_AXES.get(node.attrs["layout"])
        running = self.dimensions.new_size()
        for slot in ("Inputs", "InitialStates", "StaticInputs"):
            for outer in node.inputs.get(slot, ()):
                param, shape = next(params), outer.shape
                if shape and time_axis is None:
                    shape = (self.dimensions.new_size() if param.lod_level else running, *shape[1:])
                elif shape and slot == "Inputs" and time_axis is not None:
                    shape = shape[:time_axis] + shape[time_axis + 1 :] or (1,)
                self.name_sizes(param)
                self._declare(param, shape, len(self.dimensions.symbols), outer.is_certain)
                param.dtype = outer.dtype
        for param in params:
            self.name_sizes(param)
            param.is_certain = False

    def enter_while(self, node: Node) -> None:
        """A param is declared with -1 for each size that may change."""
        for param, first in zip(node.bodies[0].params, node.inputs["Carried"], strict=True):
            declared = param.shape
            self.name_sizes(param)
            param.is_certain = first.is_certain and _fits(first, param, declared)

    def leave(self, node: Node) -> None:
        """Type its outputs, once its bodies are."""
        first_new = len(self.dimensions.symbols)
        if node.op is scan:
            self._leave_scan(node, first_new)
        elif node.op is while_loop:
            self._leave_while(node, first_new)
        else:
            for position, value in enumerate(node.outputs["Out"]):
                self._either(value, [body.results[position] for body in node.bodies], first_new)

    def _leave_scan(self, node: Node, first_new: int) -> None:
        (body,), inputs, outputs = node.bodies, node.inputs["Inputs"], node.outputs["Outputs"]
        initial = node.inputs.get("InitialStates", [])
        old_states = body.params[len(inputs) : len(inputs) + len(initial)]
        new_states = body.results[len(outputs) : len(outputs) + len(initial)]
        for old, new in zip(old_states, new_states, strict=True):
            if not (new.is_certain and new.dtype == old.dtype and _are_alike(old.shape, new.shape)):
                _make_uncertain(body)
            if old.shape is not None and new.shape is not None and len(old.shape) == len(new.shape):
                list(map(self.dimensions.unify, old.shape, new.shape))
        time_axis, first = _TIME_AXES.get(node.attrs["layout"]), inputs[0].shape or ()
        for value, step in zip(outputs, body.results[: len(outputs)], strict=True):
            shape = None
            if step.shape and time_axis is None and first:
                is_nested = step.lod_level or body.params[0].lod_level
                shape = (self.dimensions.new_size() if is_nested else first[0], *step.shape[1:])
            elif step.shape is not None and time_axis is not None and len(first) > time_axis:
                shape = (*step.shape[:time_axis], first[time_axis], *step.shape[time_axis:])
            self._declare(value, shape, first_new, step.is_certain and time_axis is not None)
            value.dtype = step.dtype
        for value, start, new in zip(node.outputs["FinalStates"], initial, new_states, strict=True):
            self._either(value, [start] if time_axis is None else [start, new], first_new)
            # Padded layouts alone have final states.
            value.is_certain &= new.is_certain and time_axis is not None

    def _leave_while(self, node: Node, first_new: int) -> None:
        (body,), outputs = node.bodies, node.outputs["Out"]
        pairs = list(zip(body.params, body.results[: len(outputs)], strict=True))
        firsts = node.inputs["Carried"]
        for (param, new), first in zip(pairs, firsts, strict=True):
            if param.is_certain and not (new.is_certain and _keeps_sizes(first, param, new)):
                _make_uncertain(body)
        for value, (param, new), first in zip(outputs, pairs, firsts, strict=True):
            self._either(value, [first, new], first_new)
            value.is_certain &= param.is_certain

    def _either(self, value: Value, options: Sequence[Value], first_new: int) -> None:
        """`value` is one of `options`."""
        may_be_unset = NOTHING in options
        options = [option for option in options if option is not NOTHING]
        shapes = [option.shape for option in options if option.shape is not None]
        if not (value.is_tensor and options and len(shapes) == len(options)):
            return
        if len({option.dtype for option in options}) > 1 or len(set(map(len, shapes))) > 1:
            return
        assumptions, common = self.dimensions.assumptions, []
        for sizes in zip(*shapes, strict=True):
            own, *others = map(self.dimensions.as_size, sizes)
            is_shared = all(frozen(other) == frozen(own) for other in others)
            common.append(own if is_shared else self.dimensions.new_size())
        is_certain = (
            all(x.is_certain for x in options) and self.dimensions.assumptions == assumptions
        )
        self._declare(value, tuple(common), first_new, is_certain and not may_be_unset)
        value.dtype = options[0].dtype


def _fits(first: Value, param: Value, declared: Shape | None) -> bool:
    """Whether a loop's first value has what its param was declared with."""
    if declared is None or first.shape is None or len(declared) != len(first.shape):
        return False
    pairs = zip(declared, first.shape, strict=True)
    is_alike = all(frozen(a) in (frozen(-1), frozen(b)) for a, b in pairs)
    return is_alike and first.dtype == param.dtype


def _keeps_sizes(first: Value, param: Value, new: Value) -> bool:
    """Whether a step keeps each size that its param has from the first value."""
    assert first.shape is not None and param.shape is not None
    if new.shape is None or len(new.shape) != len(param.shape) or new.dtype != param.dtype:
        return False
    sizes = zip(
        *(map(frozen, shape) for shape in (first.shape, param.shape, new.shape)), strict=True
    )
    return all(after == before for start, before, after in sizes if before == start)


def _make_uncertain(body: Graph) -> None:
    """Its types hold for the first step, but a later one may have others."""
    if not any(param.is_certain for param in body.params):
        return
    for graph in body.walk():
        made = (value for node in graph.nodes if node.reads for value in node.writes)
        for value in (*graph.params, *made):
            value.is_certain, value.constant = False, None


def _may_hold_sizes(value: Value) -> bool:
    if value.dtype not in (VarType.INT32, VarType.INT64) or value.shape is None:
        return False
    return is_static(*value.shape) and math.prod(value.shape) <= MOST_ELEMENTS


def _set_constant(value: Value, array: Array) -> None:
    value.constant, value.shape, value.dtype = array, array.shape, as_var_type(array.dtype)
    value.sizes, value.is_certain = items_of(array) if array.dtype.kind == "i" else None, True
