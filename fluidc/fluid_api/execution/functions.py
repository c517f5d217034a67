"""A program as a function of arrays, with its pullback. It has no scope, and keeps no weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.execution.lowering import lower
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.compiling import compile, detached
from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ops.control.control_flow import pause
from fluidc.graph_compiler.ops.values import Array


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
        in_8_bits: Sequence[str] = (),
    ) -> None:
        graph = lower(program, [*inputs, *seeds], [*outputs, *gradients]).graph
        for node in (node for node in graph.nodes if node.type == "scan"):
            node.attrs.update(native_only=True, unread_padding=bool(node.inputs.get("Lengths")))
        params = {value.name: value for value in graph.params}
        graph.params, seeded = (
            [params.get(n) or Value(n) for n in names] for names in (inputs, seeds)
        )
        for name in in_8_bits:
            params[name].is_weight = True
        for node in (node for body in graph.walk() for node in body.nodes if in_8_bits):
            node.precision = "int8"
        if gradients:
            handed, graph.results = graph.results[: len(outputs)], graph.results[len(outputs) :]
            position = next(i for i, node in enumerate(graph.nodes) if node.type == "backward")
            graph.nodes.insert(position, Node(pause, {"X": handed}, {"Out": seeded}))
        self._function = compile(graph)

    def forward(self, inputs: list[Array]) -> tuple[list[Array], Any]:
        """The outputs, which are the caller's own, and what `backward` needs."""
        outcome = self._function.run(list(inputs))
        if type(outcome) is list:
            return detached(outcome[0], inputs), None
        return detached(outcome.values, inputs), outcome._replace(values=[])

    def backward(self, seeds: list[Array], residuals: Any) -> list[Array]:
        """The gradients. It can be called again with the same residuals."""
        return detached(self._function.resume(residuals, seeds)[0], seeds)
