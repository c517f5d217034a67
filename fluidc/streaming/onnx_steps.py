"""A Stream's step as an ONNX model, whose states are further inputs and outputs."""

from collections.abc import Sequence

import numpy as np

from fluidc.fluid_api.execution.scope import Scope
from fluidc.graph_compiler.ir.copying import copied
from fluidc.graph_compiler.ops.values import Array
from fluidc.onnx.exporting import onnx_bytes
from fluidc.streaming.model import StepModel

BATCH = "batch"


def step_as_onnx(
    model: StepModel, scope: Scope, output_names: Sequence[str] | None
) -> tuple[bytes, dict[str, str]]:
    """The file's contents, and for each state's input, the output that is its next value."""
    stepped, graph = model.stepped, copied(model.stepped.step)
    params = {value.name: value for value in graph.params}
    weights = {name: _weight(name, scope) for name, value in params.items() if value.is_weight}
    # First states that follow from an input are the caller's to give.
    is_settled = model.start_feeds <= set(model.state_feeds)
    first = model.first_states(1, {}, scope) if is_settled else [np.zeros(1)] * len(model.states)
    axis_names = dict.fromkeys(stepped.batch_axes.items(), BATCH)
    pairs, defaults = {}, {}
    for state, array in zip(model.states, first, strict=True):
        name = params[state.feed].name = state.feed.replace("@stream", "")
        pairs[name] = f"next_{name}"
        if state.batch_axis is not None:
            axis_names[name, state.batch_axis] = BATCH
        if array.any():
            defaults[name] = array
    if output_names is None:
        output_names = [value.name for value in graph.results[: model.fetch_count]]
    elif not isinstance(output_names, list | tuple) or len(output_names) != model.fetch_count:
        raise ValueError(
            f"output_names must be a list of {model.fetch_count} names, but is {output_names!r}"
        )
    names = [*output_names, *pairs.values()]
    return onnx_bytes(graph, weights, names, defaults, axis_names), pairs


def _weight(name: str, scope: Scope) -> Array:
    tensor = scope.find_tensor(name)
    if tensor is None or tensor.array is None:
        raise ValueError(f"'{name}' has no value: run the startup program, or load it, first")
    return tensor.array
