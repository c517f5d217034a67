"""A region's values as Terms, whose shapes have named dimensions, by each operator's row rule."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ops.algebra.terms import Region, Term
from fluidc.graph_compiler.ops.control.maps import map_rows
from fluidc.graph_compiler.ops.registry import Reach, parameter_name, parameters_of
from fluidc.graph_compiler.ops.values import Shape
from fluidc.runtime.tracing import current


def describe_node(node: Node) -> str:
    return node.type + (f" at {node.origin}" if node.origin else "")


def without_maps(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, with those of each map in its place."""
    for node in nodes:
        if node.op is not map_rows or node.body is None:
            yield node
            continue
        yield from without_maps(node.body.nodes)
        outputs = node.outputs["Out"]
        for inside, outside in zip(node.body.results[: len(outputs)], outputs, strict=True):
            yield node.derived("assign", {"X": [inside]}, {"Out": [outside]})


def obstacle(nodes: Iterable[Node], reach: Reach = Reach.ANY) -> str | None:
    """Why these nodes cannot be compiled, whatever their shapes are."""
    for node in nodes:
        if node.op.rows is None or node.op.rows.reach > reach:
            return f"{describe_node(node)} has no compiled form"
        named, _ = parameters_of(node.op.rows.function)
        for slot, values in node.inputs.items():
            if values and parameter_name(slot) not in named:
                return f"{describe_node(node)} takes {slot} as a tensor"
    return None


class RowForm:
    """No gradient passes through the values that `stopped` names."""

    def __init__(self, region: Region, stopped: Collection[str] = ()) -> None:
        self.region, self.stopped = region, stopped
        self._terms: dict[Value, Term] = {}

    def can_hold(self, shape: Shape, dtype: np.dtype[Any]) -> bool:
        return 0 not in shape and (dtype == self.region.dtype or dtype.kind in "biu")

    def define(self, value: Value, term: Term) -> None:
        self._terms[value] = term.without_gradient() if value.name in self.stopped else term

    def capture(self, value: Value, position: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        if self.can_hold(shape, dtype):
            row = self.region.captured(position, math.prod(shape))
            self._terms[value] = Term(row, shape, self.region, dtype)

    def capture_all(self, values: Iterable[Value], operands: Iterable[Any]) -> None:
        for position, (value, operand) in enumerate(zip(values, operands, strict=True)):
            self.capture(value, position, operand.shape, operand.dtype)

    def add_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.add(node)

    def term_of(self, value: Value) -> Term:
        if value not in self._terms:
            raise NoCompiledForm(f"'{value.name}' is empty, or not a {self.region.dtype} tensor")
        return self._terms[value]

    def add(self, node: Node) -> None:
        try:
            with current.in_precision(node.precision):
                results = self._apply(node)
        except (ValueError, IndexError, ZeroDivisionError, NoCompiledForm) as error:
            raise NoCompiledForm(f"{describe_node(node)}: {error}") from None
        slots = node.op.outputs
        for slot, result in zip(slots, results if len(slots) > 1 else [results], strict=True):
            terms = result if slot.many else [result]
            for value, term in zip(node.outputs[slot.name], terms, strict=True):
                self.define(value, term)

    def _apply(self, node: Node) -> Any:
        assert node.op.rows is not None
        terms = self._with_rows({value: self.term_of(value) for value in node.reads})
        arguments: dict[str, Any] = {"stream": node.stream}
        for slot in node.op.inputs:
            operands = [terms[value] for value in node.inputs.get(slot.name, ())]
            for term in operands:
                if term.dtype != self.region.dtype and not node.op.rows.any_dtype:
                    raise NoCompiledForm(f"it computes in {term.dtype}")
            if slot.name not in node.op.differentiable:
                operands = [term.without_gradient() for term in operands]
            arguments[parameter_name(slot.name)] = (
                operands if slot.many else next(iter(operands), None)
            )
        names, attributes = parameters_of(node.op.rows.function)
        attrs = {key: node.attrs[key] for key in attributes}
        return node.op.rows.function(*(arguments[name] for name in names), **attrs)

    def _with_rows(self, terms: dict[Value, Term]) -> dict[Value, Term]:
        """If an operator reads only outer tensors, the widest that has rows gives it them."""
        extent = self.region.extent
        if extent is None or any(term.has_rows for term in terms.values()):
            return terms
        for value in sorted(terms, key=lambda value: -terms[value].ndim):
            term = terms[value]
            if term.row.key is not None and term.shape[: len(extent)] == extent:
                return {**terms, value: term.per_row()}
        return terms
