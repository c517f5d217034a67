"""Converting the nodes of one graph, whose names hide those of the graphs around it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fluidc.graph_compiler.ir.graph import Value
from fluidc.onnx.importing.building import Build, NotKnown, Tensor, dtype_of
from fluidc.onnx.importing.model import MOST_AXES, Array, Graph, Node
from fluidc.onnx.importing.table import CONVERTERS
from fluidc.runtime.dimensions import Undecided, is_static

# A loop's body may be converted several times, which multiplies where loops are nested.
_MOST_CONVERSIONS = 1_000_000
# What a converter, or one of the engine's shape rules, raises for operands that make no sense.
_FAULTS = (ValueError, IndexError, TypeError, AttributeError, KeyError, ArithmeticError)


class NodeError(ValueError):
    """Its message names the node."""


class Scope:
    def __init__(self, build: Build, graph: Graph, given: Mapping[str, Any]) -> None:
        self.build, self.graph, self.outer = build, graph, build.scope
        # A tensor or a sequence for each name.
        self.values = dict(given)

    def __getitem__(self, name: str) -> Any:
        if name in self.values:
            return self.values[name]
        if name not in self.graph.constants:
            return self.outer[name]
        array, weights = self.graph.constants[name], self.build.weights
        if id(array) not in weights:
            weights[id(array)] = self.build.constant(array)
            weights[id(array)].name = name
        return weights[id(array)]

    def results(self) -> list[Any]:
        """Converts the nodes whose outputs have no values yet."""
        self.convert(self.graph.nodes)
        return [self[port.name] for port in self.graph.outputs]

    def convert(self, nodes: Iterable[Node]) -> None:
        build = self.build
        earlier = build.scope, getattr(build, "node", None), build.label
        try:
            for node in nodes:
                if not all(name in self.values for name in node.outputs if name):
                    build.scope, build.node, build.label = self, node, str(node)
                    self._convert(node)
        finally:
            build.scope, build.node, build.label = earlier  # type: ignore[assignment]

    def _convert(self, node: Node) -> None:
        build = self.build
        build.converted_nodes += 1
        if build.converted_nodes > _MOST_CONVERSIONS:
            raise NodeError(f"{node}: the model unfolds into over {_MOST_CONVERSIONS} nodes")
        inputs = [self[name] if name else None for name in node.inputs]
        attrs = {name.lower(): value for name, value in node.attrs.items()}
        try:
            results = CONVERTERS[node.type].function(build, *inputs, **attrs)
        except NodeError:
            raise
        except Undecided:
            raise NotKnown(f"a size in {node}") from None
        except _FAULTS as error:
            given = ", ".join(_described(x) for x in inputs[:6] if x is not None)
            raise NodeError(f"{node} cannot take {given}: {error!s:.300}") from error
        results = results if isinstance(results, list | tuple) else [results]
        if len(results) < len(node.outputs):
            raise NodeError(f"{node} gives {len(results)} outputs, not {len(node.outputs)}")
        for name, result in zip(node.outputs, results[: len(node.outputs)], strict=True):
            if name and isinstance(result, Value):
                if len(result.static_shape) > MOST_AXES:
                    raise NodeError(f"{node} gives more than {MOST_AXES} axes")
                result = _as_constant_if_known(result)
                build.reads[result] += self.graph.uses[name] - (result in inputs)
            self.values[name] = result


def _as_constant_if_known(x: Tensor) -> Tensor:
    if x.constant is None and x.sizes is not None and is_static(*x.sizes.flat):
        items: Array = np.array(x.sizes.tolist(), np.int64).reshape(x.sizes.shape)
        return x.builder.constant(items, dtype_of(x))
    return x


def _described(x: Any) -> str:
    if not isinstance(x, Value):
        return "a sequence"
    return f"{dtype_of(x)}{'' if x.shape is None else list(x.shape)}"
