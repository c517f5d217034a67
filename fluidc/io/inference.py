"""Inference models: a pruned program with its feeds, targets and parameters."""

import io
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import UnsupportedError, warn_once
from fluidc.graph import unique_name
from fluidc.graph.dtypes import VarType
from fluidc.graph.program import Program, name_of
from fluidc.graph.serialization import parse_into, serialize_program
from fluidc.graph.variable import Variable
from fluidc.io import variables
from fluidc.io.disk import Writer
from fluidc.io.file_kinds import Kind
from fluidc.io.folders import PathLike, write_files
from fluidc.io.program_checks import marked_names
from fluidc.io.pruning import pruned_for_inference, reads_and_writes
from fluidc.io.snapshots import Snapshot, blaming, read_folder
from fluidc.runtime.executor import plain_program
from fluidc.runtime.scope import Scope, global_scope

__all__ = ["load_inference_model", "save_inference_model"]

# For each scope, the model that last set each of its variables.
_sources: weakref.WeakKeyDictionary[Scope, dict[str, object]] = weakref.WeakKeyDictionary()


class Model(NamedTuple):
    """A model that has been read and checked, but is in no scope yet."""

    program: Program
    feeds: list[str]
    targets: list[str]
    tensors: variables.Tensors


def save_inference_model(
    dirname: PathLike,
    feeded_var_names: str | Sequence[str],
    target_vars: Variable | Sequence[Variable],
    executor: Any,
    main_program: Any = None,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
    program_only: bool = False,
) -> list[str]:
    """Save the part of a program that computes some outputs from some inputs, with its weights.

    The part is put in inference mode. The weights are those of the global scope.

    Args:
        dirname: The folder, which is made if need be.
        feeded_var_names: The names of the inputs.
        target_vars: The outputs.
        executor: Not used.
        main_program: By default the default main program.
        model_filename: The program's file; by default `__model__`.
        params_filename: One file for all parameters. By default each has its own.
        export_for_deployment: False saves the whole program, as `__model__.main_program`.
        program_only: Leave the parameters out.

    Returns:
        The names of the saved model's outputs.

    Example:
        >>> out = layers.fc(fluid.data("x", [-1, 3]), 2)
        >>> exe = fluid.Executor()
        >>> _ = exe.run(fluid.default_startup_program())
        >>> _ = fluid.io.save_inference_model("model", ["x"], [out], exe)
        >>> with fluid.scope_guard(fluid.Scope()):
        ...     program, inputs, outputs = fluid.io.load_inference_model("model", exe)
        ...     (result,) = exe.run(program, {"x": np.ones((5, 3), "float32")}, outputs)
        >>> inputs, result.shape
        (['x'], (5, 2))
    """
    files, outputs = model_files(
        feeded_var_names,
        target_vars,
        main_program,
        model_filename,
        params_filename,
        export_for_deployment,
        program_only,
    )
    write_files(dirname, files)
    return outputs


def model_files(
    feeded_var_names: str | Sequence[str],
    target_vars: Variable | Sequence[Variable],
    main_program: Any,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
    program_only: bool = False,
) -> tuple[dict[str, Writer | None], list[str]]:
    """What `save_inference_model` writes, and what it returns."""
    feeds = [feeded_var_names] if isinstance(feeded_var_names, str) else list(feeded_var_names)
    targets = [target_vars] if isinstance(target_vars, Variable) else list(target_vars)
    if not all(isinstance(name, str) for name in feeds) or len(set(feeds)) != len(feeds):
        raise ValueError(f"feeded_var_names must be distinct names, but is {feeds}")
    if not targets or not all(isinstance(target, Variable) for target in targets):
        raise ValueError(f"target_vars must be a list of Variables, but is {targets}")
    program = plain_program(main_program).clone()
    outputs = [_add_output(program, name_of(t), position) for position, t in enumerate(targets)]
    model_name = os.path.basename(model_filename or "__model__")
    if export_for_deployment:
        program = pruned_for_inference(program, feeds, outputs)
        _check_feeds(program, feeds)
        _mark(program, feeds, outputs)
    description = serialize_program(program)
    if export_for_deployment:
        _check_loadable(description)
    else:
        model_name += ".main_program"
    files = {}
    saved = [] if program_only else variables.get_program_persistable_vars(program)
    if tensors := variables.current_values(saved, global_scope()):
        files = variables.tensor_writers(tensors, _base_name(params_filename))
    if model_name in files:
        raise ValueError(f"the program and the parameters cannot share the file '{model_name}'")
    return {**files, model_name: lambda file: file.write(description)}, outputs


def load_inference_model(
    dirname: PathLike | None,
    executor: Any,
    model_filename: Any = None,
    params_filename: Any = None,
    pserver_endpoints: None = None,
) -> list[Any]:
    """Load what `save_inference_model` saved, here or in Paddle.

    The parameters go into the global scope, so load each model under a `scope_guard` of its own.

    Args:
        dirname: The folder. If it is None, the two file names are the files' contents, as bytes.
        executor: Not used.
        model_filename, params_filename: As they were when the model was saved.
        pserver_endpoints: Not supported.

    Returns:
        `[program, names of the inputs, output variables]`, to give to `Executor.run`.
    """
    if pserver_endpoints:
        raise UnsupportedError("parameter servers are not supported")
    if dirname is None:
        model = model_from_memory(model_filename, params_filename)
        source: object = hash(model_filename), hash(params_filename)
    else:
        source = os.path.realpath(dirname), model_filename or "__model__", params_filename
        model = read_model(dirname, _base_name(model_filename), _base_name(params_filename))
    _note_source(model.tensors, source)
    variables.assign(model.tensors, global_scope())
    return [model.program, model.feeds, list(map(model.program.global_block().var, model.targets))]


def read_model(
    folder: PathLike, model_filename: str | None = None, params_filename: str | None = None
) -> Model:
    def read(files: Snapshot) -> Model:
        return read_parameters(files, read_program(files, model_filename), params_filename)

    return read_folder(folder, read)


def read_program(files: Snapshot, filename: str | None) -> Program:
    with files.open(filename or "__model__", Kind.MODEL) as file:
        return parse_into(Program(), file.read())


def read_parameters(files: Snapshot, program: Program, filename: str | None) -> Model:
    wanted = variables.get_program_persistable_vars(program)
    return _model(program, variables.read_tensors(files, wanted, filename) if wanted else {})


def model_from_memory(description: bytes, parameters: bytes) -> Model:
    if not isinstance(description, bytes) or not isinstance(parameters, bytes):
        raise ValueError("without a folder, the program and the parameters must be given as bytes")
    with blaming("the model in memory", io.BytesIO(description), Kind.MODEL):
        program = parse_into(Program(), description)
    wanted, memory = variables.get_program_persistable_vars(program), io.BytesIO(parameters)
    with blaming("the model in memory", memory, variables.kind_holding(wanted)):
        return _model(program, variables.read_combined(memory, wanted))


def _note_source(tensors: variables.Tensors, source: object) -> None:
    """Warn if these tensors are about to replace the different ones of another loaded model."""
    replaced = []
    for name, item in tensors.items():
        scope = _scope_holding(name)
        sources, tensor = _sources.setdefault(scope, {}), scope.find_tensor(name)
        is_anothers = sources.get(name, source) != source
        if is_anothers and tensor is not None and not np.array_equal(tensor.array, item.array):
            replaced.append(name)
        sources[name] = source
    if replaced:
        warn_once(
            f"this model replaces weights of one that was loaded earlier, such as '{replaced[0]}'. "
            "To use both, load and run each under its own fluid.scope_guard(fluid.Scope())"
        )


def _scope_holding(name: str) -> Scope:
    scope: Scope | None = global_scope()
    while scope is not None and name not in scope.tensors:
        scope = scope.parent
    return scope or global_scope()


def _model(program: Program, tensors: variables.Tensors) -> Model:
    return Model(program, marked_names(program, "feed"), marked_names(program, "fetch"), tensors)


def _base_name(filename: str | None) -> str | None:
    return None if filename is None else os.path.basename(filename)


def _add_output(program: Program, name: str, position: int) -> str:
    """Copy a target into a variable of its own, under the name that Fluid gives it."""
    block = program.global_block()
    target = block.var(name)
    while block.has_var(name):
        name = unique_name.generate(f"save_infer_model/scale_{position}.tmp")
    block.create_var(
        name, shape=target.shape, dtype=target.dtype, lod_level=target.lod_level, type=target.type
    )
    if target.type == VarType.LOD_TENSOR and target.dtype != VarType.BOOL:
        identity = {"scale": 1.0, "bias": 0.0, "bias_after_scale": True}
        block.append_op("scale", {"X": target}, {"Out": name}, identity)
    else:
        block.append_op("assign", {"X": target}, {"Out": name})
    return name


def _check_feeds(program: Program, feeds: list[str]) -> None:
    block = program.global_block()
    if unused := [name for name in feeds if not block.has_var(name)]:
        raise ValueError(f"the targets do not depend on {unused}: remove it from feeded_var_names")
    read = {name for op in block.ops for name in reads_and_writes(op)[0]}
    inputs = {name for name, v in block.vars.items() if v.is_data and not v.persistable}
    if absent := sorted(inputs.intersection(read).difference(feeds)):
        warnings.warn(f"the targets also need {absent}, which feeded_var_names lacks", stacklevel=4)


def _mark(program: Program, feeds: list[str], outputs: list[str]) -> None:
    block = program.global_block()
    block.create_var("feed", type=VarType.FEED_MINIBATCH, persistable=True)
    block.create_var("fetch", type=VarType.FETCH_LIST, persistable=True)
    for column, name in enumerate(feeds):
        block.insert_op(0, "feed", {"X": "feed"}, {"Out": name}, {"col": column})
    for column, name in enumerate(outputs):
        block.append_op("fetch", {"X": name}, {"Out": "fetch"}, {"col": column})


def _check_loadable(description: bytes) -> None:
    try:
        parse_into(Program(), description)
    except (ValueError, UnsupportedError) as error:
        raise type(error)(f"cannot save a model that would not load again: {error}") from None
