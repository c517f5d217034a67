"""Copies of a model's variables, in memory."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from fluidc.fluid_api.execution.scope import Scope, global_scope, private_scope_guard
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.io.checkpoints import Checkpoint
from fluidc.fluid_api.io.variables import (
    Tensors,
    assign,
    current_values,
    get_program_persistable_vars,
)
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.ops.values import Item


def copy_of_state(program: Program) -> Checkpoint:
    """The program's parameters and optimizer state as they are now."""
    return _copied(current_values(get_program_persistable_vars(program), global_scope()))


def _arrays(tensors: Mapping[str, LoDTensor]) -> Tensors:
    items = tensors.items()
    return {name: Item(t.array, t.offsets) for name, t in items if isinstance(t.array, np.ndarray)}


def _copied(values: Tensors) -> Checkpoint:
    # Optimizers update in place.
    tensors = {name: Item(array.copy(), lod) for name, (array, lod) in values.items()}
    return Checkpoint(tensors, global_scope().random_step, None)


def assigned_variables(program: Program) -> list[str]:
    """The names of the persistable variables that a run of `program` may change."""
    written = {name for block in program.blocks for op in block.ops for name in op.output_arg_names}
    return sorted(written & {variable.name for variable in get_program_persistable_vars(program)})


@contextlib.contextmanager
def preserved(names: Iterable[str]) -> Iterator[None]:
    """Afterwards, these variables of the global scope have the values that they have now."""
    scope = global_scope()
    tensors = {name: tensor for name in names if (tensor := scope.find_tensor(name)) is not None}
    before = _copied(_arrays(tensors)).tensors
    try:
        yield
    finally:
        assign(before, scope)


@contextlib.contextmanager
def own_random_stream() -> Iterator[None]:
    """What programs draw inside does not change what they draw afterwards."""
    scope = global_scope()
    step = scope.random_step
    try:
        yield
    finally:
        scope.random_step = step


def scope_with(state: Checkpoint) -> Scope:
    """A new scope that shares these arrays, for saving them."""
    with private_scope_guard(scope := Scope()):
        state.restore()
    return scope
