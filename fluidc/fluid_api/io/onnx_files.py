"""From an inference model's folder to an ONNX file."""

import os
from collections.abc import Sequence

from fluidc.fluid_api.io.file_kinds import Kind
from fluidc.fluid_api.io.folders import PathLike, write_files
from fluidc.fluid_api.io.inference import read_model
from fluidc.fluid_api.io.replacing import check_kinds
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
    data = onnx_bytes(model.program, model.feeds, model.targets, model.tensors, output_names)
    folder, name = os.path.split(path)
    check_kinds(folder, {name: Kind.ONNX})
    write_files(folder, {name: lambda file: file.write(data)})
