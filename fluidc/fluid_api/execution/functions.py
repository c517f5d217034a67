"""A program as a function of arrays, with its pullback. It has no scope, and keeps no weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fluidc._kernels.runtime import run_isolated
from fluidc._kernels.weights import all_detached
from fluidc.fluid_api.execution.flags import Options
from fluidc.fluid_api.execution.lowering import lower
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.codegen import compile_graph
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.control.control_flow import Body
from fluidc.graph_compiler.ops.values import Array, Lod
from fluidc.graph_compiler.passes import optimize


class Function:
    """The program's gradients, for the `seeds` of its outputs, become the second half.

    Its recurrences are native, or raise NoCompiledForm. Past a row's length, they output zeros.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[str],
        outputs: Sequence[str],
        seeds: Sequence[str] = (),
        gradients: Sequence[str] = (),
    ) -> None:
        graph = lower(program, [*inputs, *seeds], [*outputs, *gradients]).graph
        for node in (node for node in graph.nodes if node.type == "scan"):
            node.attrs.update(native_only=True, unread_padding=bool(node.inputs.get("Lengths")))
        optimize(graph)
        params = {value.name: value for value in graph.params}
        given, seeded = ([params.get(n) or Value(n) for n in names] for names in (inputs, seeds))
        forward, backward = _split(graph.nodes, seeded)
        pullback = Graph(seeded, backward, graph.results[len(outputs) :])
        residuals = pullback.free_values()
        self._count = len(outputs)
        results = graph.results[: self._count] + residuals
        self._forward = compile_graph(Graph(given, forward, results), Options())
        self._backward = compile_graph(pullback, Options(), residuals)

    def forward(self, inputs: list[Array]) -> tuple[list[Array], list[Any]]:
        """The outputs, which are the caller's own, and what `backward` needs."""
        results = run_isolated(_call, self._forward, inputs, self._count)
        return results[: self._count], results[self._count :]

    def backward(self, seeds: list[Array], residuals: list[Any]) -> list[Array]:
        """The gradients. It can be called again with the same residuals."""
        return run_isolated(_call, self._backward, seeds + residuals, None)


def _split(nodes: list[Node], seeds: list[Value]) -> tuple[list[Node], list[Node]]:
    """The nodes that need no seed, and the others."""
    late, early_nodes, late_nodes = set(seeds), [], []
    for node in nodes:
        if late.isdisjoint(node.reads):
            early_nodes.append(node)
        else:
            late_nodes.append(node)
            late.update(node.writes)
    return early_nodes, late_nodes


def _call(body: Body, values: list[Any], owned: int | None) -> list[Any]:
    no_lods: list[Lod] = [()] * len(values)
    results, _ = body(values, no_lods, 0)
    results[:owned] = all_detached(results[:owned], values, lambda value: value)
    return results
