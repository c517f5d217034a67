"""Inference models: a pruned program with its feeds, targets and parameters."""

import io
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.execution.executor import plain_program
from fluidc.fluid_api.execution.loaded_models import place_model, scope_for
from fluidc.fluid_api.execution.scope import global_scope
from fluidc.fluid_api.io import checksums, variables
from fluidc.fluid_api.io.completeness import refuse_incomplete
from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.file_kinds import Kind, kind_of
from fluidc.fluid_api.io.folders import PathLike, write_files
from fluidc.fluid_api.io.program_checks import marked_names
from fluidc.fluid_api.io.pruning import pruned_for_inference
from fluidc.fluid_api.io.replacing import check_kinds, check_other_models
from fluidc.fluid_api.io.snapshots import Snapshot, blaming, read_folder
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.dependencies import reads_and_writes
from fluidc.fluid_api.programs.messages import parse_message
from fluidc.fluid_api.programs.program import Program, name_of
from fluidc.fluid_api.programs.serialization import SEAL_TAG, parse_into, serialize_program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType

__all__ = ["load_inference_model", "save_inference_model"]


class Model(NamedTuple):
    """A model that has been read and checked, but is in no scope yet."""

    program: Program
    feeds: list[str]
    targets: list[str]
    tensors: variables.Tensors


class Description(NamedTuple):
    """What a model's file holds."""

    program: Program
    # In the order of the tensors' names. Only a quantized model has them.
    tensor_checksums: list[str]


class ModelFiles(NamedTuple):
    """A model that is ready to be written."""

    description: bytes
    model_name: str
    tensors: variables.Tensors
    params_name: str | None

    @classmethod
    def of(
        cls, program: Program, model_name: str, tensors: variables.Tensors, params_name: str | None
    ) -> "ModelFiles":
        tensors = dict(sorted(tensors.items()))
        # Paddle and `save_params` may replace the weights of other models, so those get none.
        checked = tensors.values() if is_quantized(program) else []
        description = serialize_program(program, list(map(variables.checksum_of_tensor, checked)))
        return cls(description, model_name, tensors, params_name)

    def writers(self) -> dict[str, Writer | None]:
        files = variables.tensor_writers(self.tensors, self.params_name) if self.tensors else {}
        if self.model_name in files:
            raise ValueError(
                f"the program and the parameters cannot share the file '{self.model_name}'"
            )
        return {**files, self.model_name: lambda file: file.write(self.description)}

    def write(self, folder: PathLike) -> None:
        files, kind = self.writers(), kind_of(io.BytesIO(self.description)) or Kind.MODEL
        check_kinds(folder, dict.fromkeys(files, Kind.TENSOR) | {self.model_name: kind})
        check_other_models(folder, self.tensors, self.params_name, self.model_name)
        write_files(folder, files)


def is_quantized(program: Program) -> bool:
    return any(op.type == "dequantize_weight" for op in program.global_block().ops)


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
    files, outputs = _exported(
        feeded_var_names,
        target_vars,
        main_program,
        model_filename,
        params_filename,
        export_for_deployment,
        program_only,
    )
    files.write(dirname)
    return outputs


def model_files(
    feeds: Sequence[str], targets: Sequence[Variable], program: Program
) -> tuple[dict[str, Writer | None], list[str]]:
    """What `save_inference_model` writes and returns, for a save that has other files too."""
    files, outputs = _exported(feeds, targets, program)
    return files.writers(), outputs


def _exported(
    feeded_var_names: str | Sequence[str],
    target_vars: Variable | Sequence[Variable],
    main_program: Any,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
    program_only: bool = False,
) -> tuple[ModelFiles, list[str]]:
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
    else:
        model_name += ".main_program"
    saved = [] if program_only else variables.get_program_persistable_vars(program)
    tensors = variables.current_values(saved, scope_for(program))
    files = ModelFiles.of(program, model_name, tensors, _base_name(params_filename))
    if export_for_deployment:
        _check_loadable(files.description)
    return files, outputs


def load_inference_model(
    dirname: PathLike | None,
    executor: Any,
    model_filename: Any = None,
    params_filename: Any = None,
    pserver_endpoints: None = None,
) -> list[Any]:
    """Load what `save_inference_model` saved, here or in Paddle.

    The program always computes with its own weights. They also go into the global scope, unless
    that has others of the same names which were trained, set or used. `load_params` replaces those.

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
    else:
        model = read_model(dirname, _base_name(model_filename), _base_name(params_filename))
    place_model(model.program, model.tensors, global_scope())
    return [model.program, model.feeds, list(map(model.program.global_block().var, model.targets))]


def read_model(
    folder: PathLike, model_filename: str | None = None, params_filename: str | None = None
) -> Model:
    def read(files: Snapshot) -> Model:
        return read_parameters(files, read_program(files, model_filename), params_filename)

    return read_folder(folder, read)


def read_program(files: Snapshot, filename: str | None) -> Description:
    with files.open(filename or "__model__", Kind.MODEL) as file:
        return _parse_description(file.read())


def _parse_description(data: bytes) -> Description:
    program = parse_into(Program(), data)
    # A tool that has edited the program may have changed its weights too.
    if not data.startswith(SEAL_TAG) or not is_quantized(program):
        return Description(program, [])
    return Description(program, list(parse_message("ProgramDesc", data).fluidc_tensor_checksums))


def read_parameters(files: Snapshot, description: Description, filename: str | None) -> Model:
    wanted = variables.get_program_persistable_vars(description.program)
    tensors = variables.read_tensors(files, wanted, filename) if wanted else {}
    _verify(tensors, description, lambda name: f"'{files.folder / (filename or name)}'")
    return _model(description.program, tensors)


def model_from_memory(model_bytes: bytes, parameters: bytes) -> Model:
    if not isinstance(model_bytes, bytes) or not isinstance(parameters, bytes):
        raise ValueError("without a folder, the program and the parameters must be given as bytes")
    source, memory = "the model in memory", io.BytesIO(parameters)
    with blaming(source, io.BytesIO(model_bytes), Kind.MODEL):
        description = _parse_description(model_bytes)
    wanted = variables.get_program_persistable_vars(description.program)
    with blaming(source, memory, variables.kind_holding(wanted)):
        tensors = variables.read_combined(memory, wanted)
    _verify(tensors, description, lambda name: source)
    return _model(description.program, tensors)


def _verify(
    tensors: variables.Tensors, description: Description, source_of: Callable[[str], str]
) -> None:
    if description.tensor_checksums:
        for name, expected in zip(sorted(tensors), description.tensor_checksums, strict=True):
            with blaming(source_of(name)):
                checksums.verify(variables.checksum_of_tensor(tensors[name]), expected)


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
        refuse_incomplete(
            f"the targets also need {absent}, which feeded_var_names lacks",
            "Add them, or choose targets that need no labels",
        )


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
