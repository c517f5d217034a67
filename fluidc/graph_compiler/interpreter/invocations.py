"""Calling one node's function with what it asks for. See `ops/registry.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fluidc._kernels.weights import forget
from fluidc.graph_compiler.interpreter.failures import blame, checked_for_nan
from fluidc.graph_compiler.ir.graph import NOTHING, Node, Value
from fluidc.graph_compiler.ops.control.control_flow import Body
from fluidc.graph_compiler.ops.registry import SAVED, Function, parameter_name, parameters_of
from fluidc.graph_compiler.ops.values import Lod
from fluidc.graph_compiler.options import Options
from fluidc.graph_compiler.regions import maps, scans, whiles  # noqa: F401  # They are compilers.
from fluidc.runtime.keys import mix
from fluidc.runtime.tracing import current


class Frame:
    """The values of a graph that are alive in one run."""

    __slots__ = ("entropy", "lods", "values")

    def __init__(self, entropy: Any) -> None:
        self.entropy = entropy
        self.values: dict[Value, Any] = {NOTHING: None}
        self.lods: dict[Value, Lod] = {NOTHING: ()}

    def define(self, names: Sequence[Value], values: Sequence[Any], lods: Sequence[Lod]) -> None:
        self.values.update(zip(names, values, strict=True))
        self.lods.update(zip(names, lods, strict=True))

    def copy(self) -> Frame:
        twin = Frame(self.entropy)
        twin.values, twin.lods = dict(self.values), dict(self.lods)
        return twin


Argument = Callable[[Frame], Any]


class Invocation:
    """A node that is ready to be run in any frame."""

    def __init__(self, node: Node, options: Options, bodies: Sequence[Body]) -> None:
        self.node, self._bodies = node, bodies
        asked, attributes = parameters_of(node.op.compute)
        attrs = {key: node.attrs[key] for key in attributes if key in node.attrs}
        self.function: Function = functools.partial(node.op.compute, **attrs)
        self._watched = checked_for_nan(self.function) if options.check_nan_inf else self.function
        if options.timer:
            self._watched = options.timer(self._watched, node.type, node.origin)
        self._arguments = [self._argument(parameter) for parameter in asked]
        # Of its other inputs it takes only the LoD, if anything.
        self.operands = self._inputs_asked_for(asked)
        self._targets = [
            (
                slot.name.endswith(".lod"),
                slot.many,
                node.outputs.get(slot.name.removesuffix(".lod")),
            )
            for slot in node.op.returns
        ]
        self._lod_sources = [
            (value, (node.inputs.get(node.op.lod.get(slot, "")) or [NOTHING])[0])
            for slot, values in node.outputs.items()
            for value in values
        ]
        self._seeds = [v for slot, vs in node.inputs.items() if slot.startswith("d_") for v in vs]
        self._updated = [value for slot in node.op.in_place for value in node.inputs.get(slot, ())]

    def _inputs_asked_for(self, asked: Sequence[str]) -> list[Value]:
        slots = (slot for slot in self.node.inputs if parameter_name(slot) in asked)
        return [value for slot in slots for value in self.node.inputs[slot]]

    def _argument(self, parameter: str) -> Argument:
        node = self.node
        for slot in node.op.inputs:
            name, values = parameter_name(slot.name), node.inputs.get(slot.name, [])
            if parameter in (name, name + "_lod"):
                return _reader(values, slot.many, reads_lod=parameter != name)
        if parameter == "entropy":
            return lambda frame: frame.entropy if node.body else mix(frame.entropy, node.stream)
        fixed: Any
        if parameter == "compiler":
            fixed = node.op.compiler(node) if node.op.compiler and node.is_compiled else None
        elif parameter in ("body", "else_body"):
            fixed = self._bodies[0 if parameter == "body" else 1]
        else:
            fixed = {
                "training": SAVED in node.outputs,
                "wanted": node.wanted,
                "recording": node.recording,
            }[parameter]
        return lambda frame: fixed

    def has_no_gradient(self, frame: Frame) -> bool:
        """Whether it is a gradient operator that is given only zeros."""
        if self.node.wanted is None:
            return False
        return all(frame.values[seed] is None for seed in self._seeds)

    def run(self, frame: Frame, is_watched: bool = True) -> None:
        for value, source in self._lod_sources:
            frame.lods[value] = frame.lods[source]
        if self.has_no_gradient(frame):
            frame.values.update(dict.fromkeys(self.node.writes))
            return
        function = self._watched if is_watched and current.trace is None else self.function
        outer_precision, current.precision = current.precision, self.node.precision
        try:
            self._assign(frame, function(*[argument(frame) for argument in self._arguments]))
        except Exception as error:
            blame(error, self.node, frame.values)
            raise
        finally:
            current.precision = outer_precision
            for value in self._updated:
                forget(frame.values[value])

    def _assign(self, frame: Frame, results: Any) -> None:
        if len(self._targets) <= 1:
            results = [results] if self._targets else []
        for (is_lod, is_list, values), result in zip(self._targets, results, strict=True):
            table: dict[Value, Any] = frame.lods if is_lod else frame.values
            if values and is_list:
                table.update(zip(values, result, strict=True))
            elif values:
                # NumPy gives a scalar where a tensor of rank 0 is meant.
                table[values[0]] = np.asarray(result) if isinstance(result, np.generic) else result


def _reader(values: list[Value], is_list: bool, reads_lod: bool) -> Argument:
    if is_list and reads_lod:
        return lambda frame: [frame.lods[value] for value in values]
    if is_list:
        return lambda frame: [frame.values[value] for value in values]
    first = values[0] if values else NOTHING
    return (lambda frame: frame.lods[first]) if reads_lod else (lambda frame: frame.values[first])
