"""From an inference model's folder to an ONNX file."""

import os
from collections.abc import Collection, Sequence

from fluidc.fluid_api.execution.lowering import lower, value_for
from fluidc.fluid_api.io.file_kinds import Kind
from fluidc.fluid_api.io.folders import PathLike, write_files
from fluidc.fluid_api.io.inference import read_model
from fluidc.fluid_api.io.replacing import check_kinds
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.ir.graph import Graph
from fluidc.onnx.exporting import onnx_bytes


def export_onnx(
    model_dir: PathLike,
    path: PathLike,
    model_filename: str | None = None,
    params_filename: str | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write an inference model as an ONNX file. It needs the extra `onnx`.

    Inputs keep their names. A tensor of sequences (LoD), `[rows, ...]`, becomes
    `[batch, time, ...]`, and such an input `x` gains a partner, `x_lengths`, of int64 `[batch]`.

    Args:
        model_dir: A folder that `save_inference_model` wrote.
        path: The file to write.
        model_filename, params_filename: As for `load_inference_model`.
        output_names: A name for each output. By default they keep theirs.
    """
    model = read_model(model_dir, model_filename, params_filename)
    weights = {
        name: tensor.array for name, tensor in model.tensors.items() if name not in model.feeds
    }
    graph = graph_of(model.program, model.feeds, model.targets, weights)
    write_onnx(path, onnx_bytes(graph, weights, output_names))


def write_onnx(path: PathLike, data: bytes) -> None:
    folder, name = os.path.split(path)
    check_kinds(folder, {name: Kind.ONNX})
    write_files(folder, {name: lambda file: file.write(data)})


def graph_of(
    program: Program, feeds: Sequence[str], targets: Sequence[str], weights: Collection[str]
) -> Graph:
    """Its params are the feeds, in their order and whether or not it reads them, and weights."""
    graph, block = lower(program, feeds, targets).graph, program.global_block()
    graph.results = graph.results[: len(targets)]
    read = {value.name: value for value in graph.params}
    graph.params = [read.pop(name, value_for(block.var(name))) for name in feeds]
    graph.params += [value for value in read.values() if value.name in weights]
    return graph
