"""A model and its plans in words, and example inputs for the commands that run one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.interpreter.dry_runs import dry_run
from fluidc.graph_compiler.ops.values import Item
from fluidc.graph_compiler.options import Options
from fluidc.onnx.importing.model import Array, Model, Port
from fluidc.onnx.plans import Plan

# Smaller constants are shapes, axes and the like.
_SMALLEST_WEIGHT = 16


def sections_of(model: Model) -> dict[str, list[str]]:
    """Its inputs, outputs, weights and operators, under their titles."""
    graphs, metadata = list(model.graph.walk()), model.metadata
    constants = {name: x for graph in graphs for name, x in graph.constants.items()}
    weights = {name: x for name, x in constants.items() if x.size >= _SMALLEST_WEIGHT}
    counts = Counter(node.type for graph in graphs for node in graph.nodes)
    entries = [f"{key}: {value:.80}" for key, value in metadata.custom_metadata_map.items()]
    return {
        "model": [f"opset {model.opset}, by {metadata.producer_name or 'no producer'}", *entries],
        "inputs": [f"{port.name}: {port.described}" for port in model.inputs],
        "outputs": [f"{port.name}: {port.described}" for port in model.graph.outputs],
        f"parameters ({sum(x.size for x in weights.values()):,} values)": [
            f"{name}: {x.dtype}{list(x.shape)}" for name, x in weights.items()
        ],
        "operators": [f"{type}: {count}" for type, count in sorted(counts.items())],
    }


def plan_lines(plan: Plan, feed: Mapping[str, Array], options: Options) -> list[str]:
    graph = plan.function.graph
    findings = dry_run(graph, options, {x: Item(feed[x.name], ()) for x in graph.params})
    lines = [f"Sizes: {'these alone' if plan.is_exact else 'named, so other lengths share it'}"]
    loops = [
        (node, found) for node, found in findings.items() if node.type in ("scan", "while_loop")
    ]
    lines += [
        f"Loop {node.label}: "
        + (
            f"general path, because {found.obstacle or found.reason}"
            if found.obstacle or not found.layouts
            else "compiled"
        )
        for node, found in loops
    ]
    products = Counter(each[2] for found in findings.values() for each in found.products)
    lines += [f"Products: {count} in {verdict}" for verdict, count in sorted(products.items())]
    in_python = [
        f"  {node.label}: {'Python starts its native loop' if found.layouts else found.reason}"
        for node in graph.nodes
        if (found := findings[node]).reason
    ]
    return [*lines, "In Python:" + " nothing" * (not in_python), *dict.fromkeys(in_python)]


def example_feed(
    ports: Sequence[Port], shapes: Mapping[str, Sequence[int]], fills: Mapping[str, float]
) -> dict[str, Array]:
    """By default, floats are small and random, and others are 1. An open size needs a shape."""
    if unknown := {*shapes, *fills} - {port.name for port in ports}:
        raise ValueError(f"the model has no input '{min(unknown)}', only {[p.name for p in ports]}")
    generator, feed = np.random.default_rng(0), {}
    for port in ports:
        if port.name not in shapes and not port.is_static:
            sizes = ",".join(str(size) if type(size) is int else "N" for size in port.shape)
            raise ValueError(f"'{port.name}' has open sizes: give --shape {port.name}={sizes}")
        shape: Any = shapes.get(port.name, port.shape)
        if port.name not in fills and np.dtype(port.dtype).kind == "f":
            feed[port.name] = generator.normal(0, 0.1, shape).astype(port.dtype)
        else:
            feed[port.name] = np.full(shape, fills.get(port.name, 1), port.dtype)
    return feed
