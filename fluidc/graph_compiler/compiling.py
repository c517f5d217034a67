"""From a graph to a function of arrays.

    function = compile(graph)
    (y,) = function(x, weight)

`ir/builder.py` makes such a graph.
"""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from fluidc._kernels.runtime import run_isolated
from fluidc._kernels.weights import all_detached
from fluidc.graph_compiler.interpreter.compiled_graphs import CompiledGraph, Outcome, Stop
from fluidc.graph_compiler.interpreter.failures import raise_explained
from fluidc.graph_compiler.ir.graph import Graph
from fluidc.graph_compiler.ops.values import Lod, SelectedRows, TensorArray
from fluidc.graph_compiler.options import DEFAULTS, Options
from fluidc.graph_compiler.passes import optimize


def compile(graph: Graph, options: Options = DEFAULTS) -> Function:
    """The passes rewrite `graph`."""
    optimize(graph, options)
    return Function(graph, options)


class Function:
    """A graph that has been through the passes. Any number of threads can run it at once.

    Its weights, the params that are `is_weight`, should be held: see `_kernels/weights.pyx`.
    """

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = graph
        _allow_for_nesting(graph)
        self.compiled = CompiledGraph(graph, options, owns_results=True)

    def __call__(self, *values: Any, entropy: int = 0) -> list[Any]:
        """The results, which are the caller's own. It has no `pause`."""
        if len(values) != len(self.graph.params):
            raise TypeError(f"expected {len(self.graph.params)} inputs, but got {len(values)}")
        results, _ = self.run(list(values), None, entropy)
        owned = detached(results, list(values))
        for position, result in enumerate(results):
            if getattr(result, "ndim", None) == 0:
                owned[position] = owned[position].reshape(())
        return owned

    def run(self, values: list[Any], lods: list[Lod] | None = None, entropy: int = 0) -> Any:
        """The results and their LoDs. A result may be one of `values`, or a weight's own array.

        If the graph has a `pause`, it gives a Stop, with that node's inputs as its `values`.
        """
        compiled = self.compiled
        lods = [()] * len(values) if lods is None else lods
        try:
            if compiled.traced is None:
                return run_isolated(compiled.start, values, lods, entropy)
            outcome = compiled.start(values, lods, entropy)
            return outcome if type(outcome) is list else self._proceed([outcome], entropy)
        except Exception as error:
            self.raise_explained(error)

    def resume(self, stop: Stop, values: list[Any], entropy: int = 0) -> Any:
        """Go on with a value for each output of the `pause`. This can be done more than once."""
        try:
            outcome = run_isolated(stop.rest.resume, values, [()] * len(values))
            return outcome if type(outcome) is list else self._proceed([outcome], entropy)
        except Exception as error:
            self.raise_explained(error)

    def _proceed(self, outcome: list[Outcome], entropy: int) -> Outcome:
        return run_isolated(lambda: self.compiled.proceed(outcome.pop(), entropy))

    def raise_explained(self, error: Exception) -> NoReturn:
        feeds = [value for value in self.graph.params if not value.is_weight]
        raise_explained(error, self.graph, feeds)


def _allow_for_nesting(graph: Graph) -> None:
    """A body runs some calls deeper than its node, and Python's usual limit is 1000."""
    depth, graphs = 0, [graph]
    while graphs := [body for each in graphs for node in each.nodes for body in node.bodies]:
        depth += 1
    if depth > 20:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 12 * depth))


def detached(results: list[Any], given: list[Any]) -> list[Any]:
    """The results, none of which shares memory with a weight, with `given` or with another."""
    return all_detached(results, given, _copy_of)


def _copy_of(value: Any) -> Any:
    """Of a result that is not an array."""
    if isinstance(value, SelectedRows):
        return value.to_dense()
    if isinstance(value, TensorArray):
        return TensorArray([item._replace(array=item.array.copy()) for item in value.items()])
    return value
