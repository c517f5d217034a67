"""Shapes that a graph's values might have in one run, to explain it without running it."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.values import Shape

_ANY_SIZE = 13


class _Shapes(dict[Value, Shape]):
    def __missing__(self, value: Value) -> Shape:
        return tuple(size if size >= 0 else _ANY_SIZE for size in value.static_shape)


def example_shapes(graph: Graph, known: dict[Value, Shape]) -> dict[Value, Shape]:
    """Each operator's own rule is asked, so that a batch of beams fits its examples."""
    shapes = _Shapes(known)
    _follow(graph, shapes)
    return shapes


def _follow(graph: Graph, shapes: _Shapes) -> None:
    for node in graph.nodes:
        if node.body is None:
            # A rule may refuse the guessed sizes, and an operator that a pass made may have none.
            with contextlib.suppress(ValueError, IndexError):
                _infer(node, shapes)
        elif node.type in ("map", "while_loop", "if"):
            given = map(shapes.__getitem__, node.inputs.get("Carried", ()))
            shapes.update(zip(node.body.params, given, strict=False))
            _follow(node.body, shapes)
            results = map(shapes.__getitem__, node.body.results)
            shapes.update(zip(node.outputs["Out"], results, strict=False))


def _infer(node: Node, shapes: _Shapes) -> None:
    if node.is_gradient or node.op.in_place or not node.reads:
        return
    if node.op.infer is None and any(slot.many for slot in node.op.outputs):
        return
    inputs = {s: [replace(v, shape=shapes[v]) for v in vs] for s, vs in node.inputs.items()}
    for slot, specs in node.op.infer_outputs(inputs, node.attrs).items():
        for value, spec in zip(node.outputs.get(slot, ()), specs, strict=False):
            found = spec.shape if len(spec.shape) == len(value.static_shape) else shapes[value]
            choices = zip(value.static_shape, found, shapes[value], strict=True)
            shapes[value] = tuple(next(size for size in sizes if size >= 0) for sizes in choices)
