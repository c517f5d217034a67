"""Rewriting an inference model with 8-bit weights."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fluidc.fluid_api.execution.precision import with_their_weights
from fluidc.fluid_api.io.file_kinds import Kind, kind_at
from fluidc.fluid_api.io.folders import PathLike
from fluidc.fluid_api.io.inference import Model, ModelFiles, is_quantized, read_model
from fluidc.fluid_api.programs.program import Operator, Program
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.layer_names import checked_layers, is_of_layer
from fluidc.graph_compiler.ops.nn.quantized import (
    FEWEST_ELEMENTS,
    VERSION,
    ScaleLayout,
    is_worth_codes,
    quantize,
)
from fluidc.graph_compiler.ops.sequence.cudnn_lstm import weight_sections
from fluidc.graph_compiler.ops.values import Item
from fluidc.runtime.mpi.ranks import may_save

_SUFFIXES = {"Codes": "int8", "Scales": "scales", "Balance": "balance"}
_COLUMNS, _ROWS, _TABLE = (
    ScaleLayout("columns", True),
    ScaleLayout("rows", True),
    ScaleLayout("rows", False),
)
_READERS_OF_FILTERS = ("conv2d", "depthwise_conv2d", "conv2d_transpose", "unsqueeze2")
_LAYOUTS = {
    ("mul", "Y"): _COLUMNS,
    ("matmul", "Y"): _COLUMNS,
    ("lstm", "Weight"): _COLUMNS,
    ("lstmp", "Weight"): _COLUMNS,
    ("lstmp", "ProjWeight"): _COLUMNS,
    ("sequence_conv", "Filter"): _COLUMNS,
    ("cudnn_lstm", "W"): _ROWS,
    ("gru", "Weight"): ScaleLayout("gru", True),
    ("gru_unit", "Weight"): ScaleLayout("gru", True),
    ("lookup_table", "W"): _TABLE,
    ("lookup_table_v2", "W"): _TABLE,
}


def quantize_model(
    source_dir: PathLike,
    target_dir: PathLike,
    exclude: str | Iterable[str] = (),
    model_filename: str | None = None,
    params_filename: str | None = None,
) -> list[str]:
    """Copy an inference model, with its float32 weights of 1,024 elements or more in 8 bits.

    Args:
        source_dir: A folder that `save_inference_model` wrote.
        target_dir: Another folder, for the copy. It may hold an earlier quantized model.
        exclude: The parameters or the layers, as in `fc_0.w_0` or `fc_0`, that stay as they are.
        model_filename, params_filename: As for `load_inference_model`, in both folders.

    Returns:
        The names of the weights that were quantized.
    """
    if os.path.realpath(source_dir) == os.path.realpath(target_dir):
        raise ValueError(f"the target must be another folder than the source, '{source_dir}'")
    model_name = os.path.basename(model_filename or "__model__")
    params_name = params_filename and os.path.basename(params_filename)
    model = read_model(source_dir, model_name, params_name)
    if is_quantized(model.program):
        raise ValueError(f"'{source_dir}' is quantized already")
    excluded = with_their_weights(model.program, checked_layers(exclude, model.tensors, "exclude"))
    _split_flat_weights(model, excluded)
    layouts = _layouts(model.program)
    done = [
        name
        for name in layouts
        if not is_of_layer(name, excluded) and _replace(model, name, layouts[name])
    ]
    if not done:
        raise ValueError(
            f"'{source_dir}' has no float32 weight of {FEWEST_ELEMENTS} elements to quantize"
        )
    files = ModelFiles.of(model.program, model_name, model.tensors, params_name)
    _check_target(Path(target_dir), files)
    files.write(target_dir)
    return done


def use_quantized_weights(program: Program, quantized: Program) -> None:
    """Make `program` compute its weights from codes and scales, where `quantized` does."""
    block, source = program.global_block(), quantized.global_block()
    for op in source.ops:
        if op.type == "dequantize_weight" and block.has_var(name := op.output_arg_names[0]):
            for own in map(source.var, op.input_arg_names):
                block.create_var(own.name, shape=own.shape, dtype=own.dtype, persistable=True)
            _make_temporary(program, name)
            block.insert_op(0, op.type, op.inputs, op.outputs, op.attrs)


def _check_target(folder: Path, files: ModelFiles) -> None:
    """Weights without a model file are a checkpoint. Other checks know what else may be there."""
    if os.path.isfile(folder / files.model_name) or not may_save():
        return
    for name in files.writers():
        if kind_at(folder / name) in (Kind.TENSOR, Kind.COMBINED):
            raise FileExistsError(
                f"cannot save '{folder / name}': it holds weights that are not a quantized "
                "model's. Choose another folder"
            )


def _split_flat_weights(model: Model, excluded: frozenset[str]) -> None:
    """Replace the one vector of each `layers.lstm` with its matrices and its biases."""
    block = model.program.global_block()
    readers = defaultdict(list)
    for op in (op for each in model.program.blocks for op in each.ops):
        for name in op.input_arg_names + op.output_arg_names:
            readers[name].append(op)
    for name in [name for name in model.tensors if not is_of_layer(name, excluded)]:
        if len(readers[name]) != 1 or (op := readers[name][0]).type != "cudnn_lstm":
            continue
        if op.input("W") != [name]:
            continue
        hidden, directions = op.attr("hidden_size"), 1 + op.attrs.get("is_bidirec", False)
        sections = weight_sections(
            op.attr("input_size"), hidden, op.attrs.get("num_layers", 1), directions
        )
        parts = np.split(model.tensors.pop(name).array, np.cumsum(sections)[:-1])
        names = [f"{name}.part_{number}" for number in range(len(parts))]
        for number, (own, part) in enumerate(zip(names, parts, strict=True)):
            array = part.reshape(4 * hidden, -1) if number < len(parts) // 2 else part
            block.create_var(own, shape=array.shape, dtype=array.dtype, persistable=True)
            model.tensors[own] = Item(array, ())
        op.inputs["W"] = names
        _make_temporary(model.program, name)


def _make_temporary(program: Program, name: str) -> None:
    for block in program.blocks:
        if block.has_var(name):
            block.var(name).persistable = False


def _layouts(program: Program) -> dict[str, ScaleLayout]:
    """For each parameter that no operator changes, by the first product or lookup that reads it."""
    ops = [op for block in program.blocks for op in block.ops]
    written = {name for op in ops for name in op.output_arg_names}
    uses = defaultdict(list)
    for name, layout in (use for op in ops for use in _uses(op)):
        uses[name].append(layout)
    first = {name: max(found, key=lambda use: use.is_multiplied) for name, found in uses.items()}
    return {name: layout for name, layout in first.items() if name not in written}


def _uses(op: Operator) -> Iterator[tuple[str, ScaleLayout]]:
    for slot, names in op.inputs.items():
        for weight in map(op.block.visible_var, names):
            layout = _LAYOUTS.get((op.type, slot))
            if op.type in _READERS_OF_FILTERS and len(weight.shape) > 2:
                yield weight.name, _TABLE
            elif layout and len(weight.shape) == 2:
                is_transposed = op.attrs.get("transpose_Y") or op.attrs.get("transpose_y")
                yield weight.name, _ROWS if is_transposed else layout


def _replace(model: Model, name: str, layout: ScaleLayout) -> bool:
    """Make the parameter the result of its codes and scales, if that is worth it."""
    block = model.program.global_block()
    if name not in model.tensors or block.var(name).dtype != VarType.FP32:
        return False
    weight = model.tensors[name].array
    if not is_worth_codes(weight.shape) or (stored := quantize(weight, layout)) is None:
        return False
    inputs = {slot: f"{name}.{_SUFFIXES[slot]}" for slot in stored}
    if any(map(block.has_var, inputs.values())):
        raise ValueError(f"cannot quantize '{name}': the model has one of {list(inputs.values())}")
    for own, array in zip(inputs.values(), stored.values(), strict=True):
        block.create_var(own, shape=array.shape, dtype=array.dtype, persistable=True)
        model.tensors[own] = Item(array, ())
    del model.tensors[name]
    _make_temporary(model.program, name)
    attrs = {"version": VERSION, **layout._asdict()}
    block.insert_op(len(model.feeds), "dequantize_weight", inputs, {"Out": name}, attrs)
    return True
