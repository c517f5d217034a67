"""Saving and loading parameters and training state, in the global scope.

Every save replaces its files all at once or not at all. Every load reads and checks all of its
files before it sets any variable. The `executor` arguments have no work to do here.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import EnforceNotMet
from fluidc.fluid_api.execution.executor import plain_program
from fluidc.fluid_api.execution.loaded_models import before_writing, scope_for
from fluidc.fluid_api.execution.scope import Scope, global_scope
from fluidc.fluid_api.io import variables
from fluidc.fluid_api.io.completeness import SAME_NAMES, check_folder, check_state, some_of
from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.file_kinds import Kind, hint_at, kind_of
from fluidc.fluid_api.io.folders import PathLike, write_files
from fluidc.fluid_api.io.pickles import read_state, write_state
from fluidc.fluid_api.io.replacing import check_kinds, check_other_models
from fluidc.fluid_api.io.snapshots import Snapshot, blaming, read_folder
from fluidc.fluid_api.io.tensor_files import write_tensors
from fluidc.fluid_api.io.variables import is_belong_to_optimizer, is_parameter, is_persistable
from fluidc.fluid_api.programs import branch_order, quirks
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.serialization import serialize_program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.values import Array, Item, describe

__all__ = [
    "load",
    "load_params",
    "load_persistables",
    "load_program_state",
    "load_vars",
    "save",
    "save_params",
    "save_persistables",
    "save_vars",
    "set_program_state",
]

Predicate = Callable[[Variable], Any]

# The position of a seeded program's random stream: a file of its own, or a key of `.pdopt`.
RANDOM_STEP = "@RANDOM_STEP@"

_WEIGHTS_FROM_FOLDER = "To load the weights alone, use fluid.io.load_params"
_WEIGHTS_FROM_PICKLE = (
    "To load the weights alone, use fluid.set_program_state(program, "
    "fluid.load_program_state(path)), without the entries that do not fit"
)


class Checkpoint(NamedTuple):
    """What has been read and checked, but is in no scope yet."""

    tensors: variables.Tensors
    step: int | None
    # The program whose training goes on from here, if any.
    resumed: Program | None

    def restore(self, program: Program | None = None) -> None:
        """Set the variables in the global scope, or where `program` has them."""
        scope = global_scope() if program is None else scope_for(program, is_load=True)
        before_writing(self.tensors, scope)
        variables.assign(self.tensors, scope)
        is_seeded = self.resumed is not None and _draws_seeded_numbers(self.resumed)
        if self.step is not None or is_seeded:
            scope.random_step = self.step or 0


def save_vars(
    executor: Any,
    dirname: PathLike | None,
    main_program: Any = None,
    vars: Iterable[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> bytes | None:
    """Save variables' values from the global scope. All files change at once, or none does.

    Args:
        executor: Not used.
        dirname: The folder.
        main_program: By default the default main program.
        vars: The variables to save.
        predicate: Without `vars`, a function that picks among the program's variables.
        filename: One file for all. By default each variable has its own.

    Returns:
        None, or if `dirname` and `filename` are both None, the bytes of that one file.
    """
    program, chosen = _to_move("save", main_program, vars, predicate)
    tensors = variables.current_values(chosen, scope := scope_for(program))
    if dirname is None and filename is None:
        write_tensors(tensors.values(), memory := io.BytesIO())
        return memory.getvalue()
    folder, combined = _location(dirname, filename)
    files = variables.tensor_writers(tensors, combined)
    if vars is None and predicate is is_persistable:
        files |= _random_step_file(program, scope, combined)
    check_kinds(folder, dict.fromkeys(files, Kind.TENSOR))
    check_other_models(folder, tensors, combined)
    write_files(folder, files)
    return None


def save_params(
    executor: Any, dirname: PathLike | None, main_program: Any = None, filename: str | None = None
) -> bytes | None:
    """`save_vars` for the parameters."""
    return save_vars(executor, dirname, main_program, None, is_parameter, filename)


def save_persistables(
    executor: Any, dirname: PathLike | None, main_program: Any = None, filename: str | None = None
) -> bytes | None:
    """`save_vars` for all that training needs to resume: parameters, optimizer and schedule."""
    return save_vars(executor, dirname, main_program, None, is_persistable, filename)


def load_vars(
    executor: Any,
    dirname: PathLike | None,
    main_program: Any = None,
    vars: Iterable[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: str | bytes | None = None,
) -> None:
    """Load what `save_vars` saved. If `dirname` is None, `filename` holds the file's bytes."""
    program, chosen = _to_move("load", main_program, vars, predicate)
    if isinstance(filename, bytes):
        memory = io.BytesIO(filename)
        with blaming("the parameters in memory", memory, variables.kind_holding(chosen)):
            tensors = variables.read_combined(memory, chosen)
        Checkpoint(tensors, None, None).restore(program)
        return
    resumed = program if vars is None and predicate is is_persistable else None
    folder, combined = _location(dirname, filename)
    read = partial(_read_tensor_files, chosen=chosen, combined=combined, resumed=resumed)
    read_folder(folder, read).restore(program)


def load_params(
    executor: Any,
    dirname: PathLike | None,
    main_program: Any = None,
    filename: str | bytes | None = None,
) -> None:
    """`load_vars` for the parameters."""
    load_vars(executor, dirname, main_program, None, is_parameter, filename)


def load_persistables(
    executor: Any,
    dirname: PathLike | None,
    main_program: Any = None,
    filename: str | bytes | None = None,
) -> None:
    """`load_vars` for everything that `save_persistables` saves."""
    load_vars(executor, dirname, main_program, None, is_persistable, filename)


def save(program: Any, model_path: PathLike) -> None:
    """Write `model_path` + `.pdparams` (parameters), `.pdopt` (other state) and `.pdmodel`."""
    program, _ = _to_move("save", program, None, is_persistable)
    scope = scope_for(program)
    folder, prefix = os.path.split(model_path)
    if not prefix:
        raise ValueError(f"model_path must end in a file name, but is '{model_path}'")

    def arrays(predicate: Predicate) -> dict[str, Array]:
        tensors = variables.current_values(_chosen(program, None, predicate), scope)
        return {name: item.array for name, item in tensors.items()}

    description = serialize_program(program)
    others = arrays(is_belong_to_optimizer) | _random_state(program, scope)
    files: dict[str, Writer] = {
        ".pdparams": partial(write_state, arrays(is_parameter)),
        ".pdopt": partial(write_state, others),
        ".pdmodel": lambda file: file.write(description),
    }
    kinds = dict.fromkeys(files, Kind.PICKLE)
    kinds[".pdmodel"] = kind_of(io.BytesIO(description)) or Kind.PROGRAM
    check_kinds(folder, {prefix + suffix: kind for suffix, kind in kinds.items()})
    write_files(folder, {prefix + suffix: writer for suffix, writer in files.items()})


def load(
    program: Any,
    model_path: PathLike,
    executor: Any = None,
    var_list: Iterable[Variable] | None = None,
) -> None:
    """Load what `save` wrote, a folder of tensor files, or a combined file that holds `var_list`.

    With `var_list`, only those variables are loaded. Without it, a folder must have a file for
    each parameter, and other variables are loaded if it has theirs.
    """
    program, _ = _to_move("load", program, None, is_persistable)
    listed = None if var_list is None else list(var_list)
    only = _selection(listed)
    folder, name, prefix = _split_model_path(model_path)

    if only is not None:
        _check_declared(program, only)

    def from_file(files: Snapshot) -> Checkpoint | None:
        if files.has(prefix + ".pdparams"):
            return _read_pickles(files, prefix, program, only)
        if not name or not files.has(name):
            return None
        chosen = _combined_variables(files, name, listed)
        _check_declared(program, chosen)
        resumes = files.has(name + RANDOM_STEP)
        return _read_tensor_files(files, chosen, name, program if resumes else None)

    def from_folder(files: Snapshot) -> Checkpoint:
        names = set(files.names())
        chosen = only or [variable for variable in program.list_vars() if variable.name in names]
        if not chosen:
            raise FileNotFoundError(
                f"'{model_path}' has no file for any of the program's variables"
                + hint_at(files.folder, but=Kind.TENSOR)
            )
        resumes = RANDOM_STEP in names and _is_everything(program, only)
        checkpoint = _read_tensor_files(files, chosen, None, program if resumes else None)
        if only is None:
            check_folder(f"'{model_path}'", program, names)
        return checkpoint

    checkpoint = read_folder(folder, from_file)
    if checkpoint is None:
        checkpoint = read_folder(_existing_folder(model_path), from_folder)
    checkpoint.restore(program)


def load_program_state(
    model_path: PathLike, var_list: Iterable[Variable] | None = None
) -> dict[str, Any]:
    """The arrays, by name, of anything that `load` reads. No variable is changed."""
    listed = None if var_list is None else list(var_list)
    folder, name, prefix = _split_model_path(model_path)

    def from_file(files: Snapshot) -> dict[str, Any] | None:
        if files.has(prefix + ".pdparams"):
            state: dict[str, Any] = {}
            for part in filter(files.has, [prefix + ".pdparams", prefix + ".pdopt"]):
                with files.open(part, Kind.PICKLE) as file:
                    state |= read_state(file)
            if (only := _selection(listed)) is None:
                return state
            if absent := [v.name for v in only if v.name not in state]:
                raise EnforceNotMet(f"'{model_path}' has no value for {some_of(absent)}")
            return {v.name: state[v.name] for v in only}
        if not name or not files.has(name):
            return None
        tensors = variables.read_tensors(files, _combined_variables(files, name, listed), name)
        return {key: item.array for key, item in tensors.items()}

    def from_folder(files: Snapshot) -> dict[str, Any]:
        if listed is None:
            names = [key for key in files.names() if key != "__model__"]
            tensors = {key: variables.read_single(files, key) for key in names}
        else:
            tensors = variables.read_tensors(files, listed, None)
        return {key: item.array for key, item in tensors.items()}

    state = read_folder(folder, from_file)
    if state is None:
        state = read_folder(_existing_folder(model_path), from_folder)
    if not state:
        raise EnforceNotMet(f"there is nothing to load from '{model_path}'")
    return state


def set_program_state(program: Any, state_dict: Mapping[str, Any]) -> None:
    """Set each persistable variable that `state_dict` names.

    It may lack some of the program's weights, or have further ones. Both at once is an error, since
    the two then name their weights differently.
    """
    program = plain_program(program)
    chosen = [v for v in variables.get_program_persistable_vars(program) if v.name in state_dict]
    if not chosen:
        declared = (v.name for v in variables.get_program_persistable_vars(program))
        raise EnforceNotMet(
            f"there is nothing to set: state_dict has {some_of(map(str, state_dict))}, and the "
            f"program has {some_of(declared)}. {SAME_NAMES}"
        )
    with blaming("state_dict"):
        tensors = variables.from_state(state_dict, chosen)
        step = _checked_step(state_dict.get(RANDOM_STEP))
    check_state(program, [str(key) for key in state_dict if hasattr(state_dict[key], "__array__")])
    Checkpoint(tensors, step, None).restore(program)


def training_files(program: Program, combined: str) -> dict[str, Writer | None]:
    """What `save_persistables` writes, for a save that has other files too."""
    scope = scope_for(program)
    tensors = variables.current_values(_chosen(program, None, is_persistable), scope)
    return variables.tensor_writers(tensors, combined) | _random_step_file(program, scope, combined)


def read_training_files(files: Snapshot, program: Program, combined: str) -> Checkpoint:
    """What `load_persistables` reads, for a load that has other files too."""
    return _read_tensor_files(files, _chosen(program, None, is_persistable), combined, program)


def _chosen(
    program: Program, given: Iterable[Variable] | None, predicate: Predicate | None
) -> list[Variable]:
    return variables.in_name_order(
        filter(predicate, program.list_vars()) if given is None else given
    )


def _to_move(
    verb: str, main_program: Any, given: Iterable[Variable] | None, predicate: Predicate | None
) -> tuple[Program, list[Variable]]:
    """The program, and its variables to save or to load. There must be some."""
    program = plain_program(main_program)
    chosen = _chosen(program, given, predicate)
    if chosen:
        return chosen[0].block.program, chosen
    which = "the default main program" if main_program is None else "the program"
    if given is not None:
        problem = "vars is empty"
    elif not (kept := [v.name for v in variables.get_program_persistable_vars(program)]):
        problem = f"{which} has no persistable variables. Pass the program that holds the model"
    elif predicate is is_parameter:
        problem = f"{which} has no parameters. For a loaded model, use {verb}_persistables"
    else:
        problem = f"the predicate is false for each variable of {which}: {some_of(kept)}"
    raise EnforceNotMet(f"there is nothing to {verb}: {problem}")


def _selection(var_list: list[Variable] | None) -> list[Variable] | None:
    """The variables to which `var_list` limits a load. Paddle heeds it for a combined file only."""
    if var_list is None or quirks.active.files_may_be_incomplete:
        return None
    if not var_list:
        raise EnforceNotMet("there is nothing to load: var_list is empty")
    return variables.in_name_order(var_list)


def _check_declared(program: Program, var_list: list[Variable]) -> None:
    declared = {variable.name for variable in program.list_vars()}
    if strangers := [v.name for v in var_list if v.name not in declared]:
        raise LookupError(f"var_list has {strangers}, which the program does not")


def _is_everything(program: Program, only: list[Variable] | None) -> bool:
    """Whether a load of these variables resumes the program's training."""
    if only is None:
        return True
    return {v.name for v in only} >= {v.name for v in _chosen(program, None, is_persistable)}


def _location(dirname: PathLike | None, filename: str | None) -> tuple[PathLike, str | None]:
    """The folder, and the name of the combined file in it, if there is one."""
    if dirname is None:
        raise ValueError("dirname is None, but a folder is needed")
    return (dirname, None) if filename is None else os.path.split(os.path.join(dirname, filename))


def _split_model_path(model_path: PathLike) -> tuple[str, str, str]:
    """The folder, the last part of the path, and that part without a suffix of `save`'s."""
    folder, name = os.path.split(model_path)
    if name in (".", ".."):
        folder, name = os.fspath(model_path), ""
    if not os.path.isdir(folder or "."):
        _existing_folder(model_path)
    stem, suffix = os.path.splitext(name)
    return folder, name, stem if suffix in (".pdparams", ".pdopt", ".pdmodel") else name


def _existing_folder(model_path: PathLike) -> PathLike:
    if not os.path.isdir(model_path):
        raise FileNotFoundError(
            f"there is neither '{model_path}' nor '{model_path}.pdparams'"
            + hint_at(Path(model_path))
        )
    return model_path


def _combined_variables(
    files: Snapshot, name: str, var_list: list[Variable] | None
) -> list[Variable]:
    if var_list is not None:
        return variables.in_name_order(var_list)
    with files.open(name) as file:
        kind = kind_of(file)
    path = files.folder / name
    if kind is Kind.PICKLE or kind is Kind.DYGRAPH_STATE:
        raise ValueError(
            f"'{path}' is a pickle. fluid.load_program_state reads a dict of arrays from a file "
            "named .pdparams, and Paddle 2's paddle.load reads the rest"
        )
    if kind is Kind.COMBINED or kind is None:
        raise ValueError(
            f"'{path}' is taken for a combined file, so var_list must say what it holds. "
            "fluid.io.load_inference_model reads a model's, given params_filename"
        )
    raise ValueError(f"'{path}' is {kind}")


@contextlib.contextmanager
def _advising(remedy: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise type(error)(f"{error}. {remedy}") from None


def _needed(chosen: list[Variable], is_saved: Callable[[str], bool]) -> list[Variable]:
    return [v for v in chosen if is_saved(v.name) or not variables.is_recomputed(v)]


def _read_tensor_files(
    files: Snapshot, chosen: list[Variable], combined: str | None, resumed: Program | None
) -> Checkpoint:
    parameters = list(filter(is_parameter, chosen))
    if combined is None and parameters:
        tensors = variables.read_tensors(files, parameters, None)
        with _advising(_WEIGHTS_FROM_FOLDER):
            others = [variable for variable in chosen if not is_parameter(variable)]
            tensors |= variables.read_tensors(files, _needed(others, files.has), None)
    else:
        tensors = variables.read_tensors(files, chosen, combined)
    step = None
    if resumed is not None and files.has(step_file := (combined or "") + RANDOM_STEP):
        array = variables.read_single(files, step_file).array
        with blaming(f"'{files.folder / step_file}'"):
            step = _checked_step(array)
    return Checkpoint(tensors, step, resumed)


def _read_pickles(
    files: Snapshot, prefix: str, program: Program, only: list[Variable] | None
) -> Checkpoint:
    wanted = only or _chosen(program, None, is_persistable)
    resumed = program if _is_everything(program, only) else None
    if branch_order.depends_on_order(program) and files.has(prefix + ".pdmodel"):
        with files.open(prefix + ".pdmodel") as file:
            branch_order.check_same_order(program, file.read())
    with files.open(prefix + ".pdparams", Kind.PICKLE) as file:
        weights = read_state(file)
        with _advising("fluid.load_program_state shows what the file holds"):
            tensors = variables.from_state(weights, filter(is_parameter, wanted))
    others, step = list(filter(is_belong_to_optimizer, wanted)), None
    if others or (resumed and _draws_seeded_numbers(program) and files.has(prefix + ".pdopt")):
        with _advising(_WEIGHTS_FROM_PICKLE), files.open(prefix + ".pdopt", Kind.PICKLE) as file:
            state = read_state(file)
            tensors |= variables.from_state(state, _needed(others, state.__contains__))
            step = _checked_step(state.get(RANDOM_STEP)) if resumed else None
    return Checkpoint(tensors, step, resumed)


def _draws_seeded_numbers(program: Program) -> bool:
    return bool(program.random_seed) and any(
        op.type in OPERATORS and OPERATORS[op.type].is_random
        for block in program.blocks
        for op in block.ops
        if not op.attrs.get("is_test")
    )


def _random_state(program: Program, scope: Scope) -> dict[str, Array]:
    step = scope.random_step
    is_needed = step and _draws_seeded_numbers(program)
    return {RANDOM_STEP: np.array([step], np.int64)} if is_needed else {}


def _random_step_file(
    program: Program, scope: Scope, combined: str | None
) -> dict[str, Writer | None]:
    """Without a position to keep, the file of an earlier save is removed."""
    step = [Item(array, ()) for array in _random_state(program, scope).values()]
    return {(combined or "") + RANDOM_STEP: partial(write_tensors, step) if step else None}


def _checked_step(array: Any) -> int | None:
    if array is None:
        return None
    if not isinstance(array, np.ndarray) or array.shape != (1,) or array.dtype != np.int64:
        raise ValueError(f"{RANDOM_STEP} must be int64[1], but is {describe(array)}")
    return int(array[0])
