"""A model as a typed graph, for inputs of some shapes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from fluidc.graph_compiler.ir.graph import Graph, Value
from fluidc.onnx.importing.building import Build, dtype_of
from fluidc.onnx.importing.model import Array, Model
from fluidc.onnx.importing.scopes import Scope
from fluidc.onnx.importing.sizes import size
from fluidc.runtime.dimensions import frozen

# A named size is at least this. Models often treat 0 and 1 apart.
LEAST_NAMED_SIZE = 2


class Argument(NamedTuple):
    # Axes with the same name have the same size.
    shape: tuple[int | str, ...]
    # What it holds in every run of the graph, if that is to be relied on.
    contents: Array | None = None


def typed_graph(model: Model, arguments: Mapping[str, Argument], follows_inputs: bool) -> Graph:
    """It has a param for each argument. Raises NotKnown if these say too little.

    See `Build` for `follows_inputs`.
    """
    build, given, named = Build(model.opset, follows_inputs), {}, {}
    dtypes, dimensions = {p.name: p.dtype for p in model.graph.inputs}, build.graph.dimensions
    assert dimensions is not None
    for name, (shape, contents) in arguments.items():
        for each in shape:
            if isinstance(each, str) and each not in named:
                named[each] = dimensions.named(each, least=LEAST_NAMED_SIZE)
        x = build.input(name, [named[n] if isinstance(n, str) else n for n in shape], dtypes[name])
        for axis, each in enumerate(shape):
            if isinstance(each, str):
                build.size_tensors[frozen(named[each])] = size(x, axis)
        given[name] = x if contents is None else build.constant(contents)
    try:
        results = Scope(build, model.graph, given).results()
    finally:
        build.forget()
    for port, result in zip(model.graph.outputs, results, strict=True):
        if not isinstance(result, Value) or port.dtype not in (dtype_of(result), None):
            raise ValueError(f"its output '{port.name}' is not the {port.type} that it declares")
    return build.finish(results)
