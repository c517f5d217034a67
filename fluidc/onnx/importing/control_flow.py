"""If and Scan. `loops.py` has Loop."""

import functools
from collections.abc import Sequence
from typing import Any

from fluidc.onnx.importing import views
from fluidc.onnx.importing.building import Build, Tensor
from fluidc.onnx.importing.model import Graph
from fluidc.onnx.importing.scanning import scanned
from fluidc.onnx.importing.scopes import Scope
from fluidc.onnx.importing.sequences import TensorList
from fluidc.onnx.importing.shapes import Integers
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import moved_axis, reshaped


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
