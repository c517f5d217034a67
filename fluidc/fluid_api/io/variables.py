"""Moving a program's variables between a scope and files. Nothing is set until all is checked."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from fluidc.errors import EnforceNotMet, UnsupportedError
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.io.checksums import checksum_of_writer
from fluidc.fluid_api.io.disk import Writer
from fluidc.fluid_api.io.file_kinds import Kind
from fluidc.fluid_api.io.snapshots import Snapshot
from fluidc.fluid_api.io.tensor_files import TensorReader, write_tensors
from fluidc.fluid_api.programs.dependencies import with_nested
from fluidc.fluid_api.programs.program import Program, Role
from fluidc.fluid_api.programs.variable import Parameter, Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ops.values import Item, describe, lod_problem

Tensors = dict[str, Item]

_WITHOUT_VALUES = (VarType.FEED_MINIBATCH, VarType.FETCH_LIST, VarType.READER, VarType.RAW)


def is_parameter(var: Variable) -> bool:
    """Whether `var` is a parameter."""
    return isinstance(var, Parameter)


def is_persistable(var: Variable) -> bool:
    """Whether `var` keeps a value from run to run, and so belongs in a checkpoint."""
    return var.persistable and var.type not in _WITHOUT_VALUES


def is_belong_to_optimizer(var: Variable) -> bool:
    """Whether `var` is persistable, but neither a parameter nor a checked input."""
    return is_persistable(var) and not is_parameter(var) and not var.need_check_feed


def get_program_parameter(program: Program) -> list[Variable]:
    """The program's parameters."""
    return list(filter(is_parameter, program.list_vars()))


def get_program_persistable_vars(program: Program) -> list[Variable]:
    """The program's parameters, optimizer state and other persistable variables."""
    return list(filter(is_persistable, program.list_vars()))


def in_name_order(variables: Iterable[Variable]) -> list[Variable]:
    """Each variable once, in the order of a combined file."""
    by_name: dict[str, Variable] = {}
    for variable in variables:
        if not isinstance(variable, Variable):
            raise TypeError(f"expected Variables, but one is a {type(variable).__name__}")
        if variable.type not in _WITHOUT_VALUES:
            by_name.setdefault(variable.name, variable)
    return [by_name[name] for name in sorted(by_name)]


def current_values(variables: Iterable[Variable], scope: Scope) -> Tensors:
    values = {}
    for variable in in_name_order(variables):
        name, tensor = variable.name, scope.find_tensor(variable.name)
        if tensor is None or tensor.array is None:
            raise EnforceNotMet(f"cannot save '{name}': it has no value. Run the startup program")
        if not isinstance(tensor.array, np.ndarray):
            raise UnsupportedError(f"cannot save '{name}': it is {describe(tensor.array)}")
        if problem := lod_problem(tensor.offsets, len(tensor.array)):
            raise EnforceNotMet(f"cannot save '{name}': {problem}")
        values[name] = Item(tensor.array, tensor.offsets)
    return values


def tensor_writers(tensors: Tensors, combined: str | None) -> dict[str, Writer | None]:
    """One file for each tensor, or all in the file `combined`."""
    if combined is not None:
        return {combined: partial(write_tensors, tensors.values())}
    return {name: partial(write_tensors, [item]) for name, item in tensors.items()}


def checksum_of_tensor(item: Item) -> str:
    """That of a file which holds it alone."""
    return checksum_of_writer(partial(write_tensors, [item]))


def read_tensors(files: Snapshot, variables: Iterable[Variable], combined: str | None) -> Tensors:
    if combined is not None:
        wanted = in_name_order(variables)
        with files.open(combined, kind_holding(wanted)) as file:
            return read_combined(file, wanted)
    tensors: Tensors = {}
    for variable in in_name_order(variables):
        with files.open(variable.name, Kind.TENSOR) as file:
            tensors |= read_combined(file, [variable])
    return tensors


def kind_holding(variables: list[Variable]) -> Kind:
    return Kind.TENSOR if len(variables) == 1 else Kind.COMBINED


def read_combined(file: BinaryIO, variables: Iterable[Variable]) -> Tensors:
    reader = TensorReader(file)
    tensors: Tensors = {}
    wanted = in_name_order(variables)
    for variable in wanted:
        if tensors and reader.is_at_end():
            raise ValueError(f"it is cut short, or holds {len(tensors)} of {len(wanted)} tensors")
        tensors[variable.name] = item = reader.read()
        _check_fit(variable, item.array)
    reader.expect_end()
    return tensors


def read_single(files: Snapshot, name: str) -> Item:
    """The tensor in a file that no variable declares."""
    with files.open(name, Kind.TENSOR) as file:
        item = (reader := TensorReader(file)).read()
        reader.expect_end()
    return item


def from_state(state: Mapping[str, Any], variables: Iterable[Variable]) -> Tensors:
    """Private copies of the arrays that `state` has for `variables`."""
    tensors = {}
    for variable in in_name_order(variables):
        if variable.name not in state:
            raise ValueError(f"it has no value for '{variable.name}'")
        value = state[variable.name]
        if not hasattr(value, "__array__"):
            raise ValueError(f"'{variable.name}' must be an array, but is {describe(value)}")
        array = np.asarray(value).copy(order="C")
        tensors[variable.name] = item = Item(np.atleast_1d(array), ())
        _check_fit(variable, item.array)
    return tensors


def _check_fit(variable: Variable, array: Any) -> None:
    dtype, shape = NUMPY_DTYPES[variable.dtype], variable.shape or array.shape
    sizes_fit = len(shape) == array.ndim and all(
        size in (-1, found) for size, found in zip(shape, array.shape, strict=True)
    )
    if not (sizes_fit and array.dtype == dtype) and not _is_result(variable, array):
        raise ValueError(f"'{variable.name}' must be {dtype}{list(shape)}, not {describe(array)}")


def _is_result(variable: Variable, array: Any) -> bool:
    """A result that is merely kept has whatever form its last run gave it."""
    if is_parameter(variable) or array.dtype not in NUMPY_DTYPES.values():
        return False
    return variable.is_data or any(
        variable.name in op.output_arg_names and variable.name not in op.input_arg_names
        for block in variable.block.program.blocks
        for op in block.ops
        if op.role is Role.FORWARD and op.inputs
    )


def is_recomputed(variable: Variable) -> bool:
    """Whether this is a numbered result, such as `fc_0.tmp_1`, that a run writes before any use.

    Training resumes as well without it, and its number may differ in the program that saved.
    """
    name = variable.name
    if is_parameter(variable) or not re.search(r"(^|\.)tmp_\d+$", name):
        return False
    for op in variable.block.program.global_block().ops:
        parts = list(with_nested(op))
        if any(name in part.input_arg_names for part in parts):
            return False
        if any(name in part.output_arg_names for part in parts):
            return len(parts) == 1
    return False


def assign(tensors: Tensors, scope: Scope) -> None:
    for name, (array, lod) in tensors.items():
        scope.tensor_to_write(name).adopt(array, lod)
