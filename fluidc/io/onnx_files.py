"""From an inference model's folder to an ONNX file."""

import os
from collections.abc import Sequence

from fluidc.io.folders import PathLike, write_files
from fluidc.io.inference import read_model
from fluidc.onnx import onnx_bytes


def export_onnx(
    model_dir: PathLike,
    path: PathLike,
    model_filename: str | None = None,
    params_filename: str | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write the inference model in `model_dir` as the ONNX file `path`.

    Inputs keep their names, and so do outputs unless `output_names` has one for each. A tensor of
    sequences (LoD), `[rows, ...]`, becomes `[batch, time, ...]`, and such an input `x` gains a
    partner, `x_lengths`, of int64 `[batch]`.
    """
    model = read_model(model_dir, model_filename, params_filename)
    data = onnx_bytes(model.program, model.feeds, model.targets, model.tensors, output_names)
    folder, name = os.path.split(path)
    write_files(folder, {name: lambda file: file.write(data)})
