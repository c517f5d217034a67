"""Copies of a model's variables, in memory."""

import numpy as np

from fluidc.graph.program import Program
from fluidc.io.checkpoints import Checkpoint
from fluidc.io.variables import Tensors, current_values, get_program_persistable_vars
from fluidc.ops.values import Item
from fluidc.runtime.scope import Scope, global_scope, scope_guard


def copy_of_state(program: Program) -> Checkpoint:
    """The program's parameters and optimizer state as they are now."""
    return _copied(current_values(get_program_persistable_vars(program), global_scope()))


def copy_of_scope() -> Checkpoint:
    """All arrays of the global scope as they are now."""
    tensors = global_scope().tensors.items()
    return _copied(
        {name: Item(t.array, t.offsets) for name, t in tensors if isinstance(t.array, np.ndarray)}
    )


def _copied(values: Tensors) -> Checkpoint:
    # Optimizers update in place.
    tensors = {name: Item(array.copy(), lod) for name, (array, lod) in values.items()}
    return Checkpoint(tensors, global_scope().random_step, None)


def scope_with(state: Checkpoint) -> Scope:
    """A new scope that shares these arrays, for saving them."""
    with scope_guard(scope := Scope()):
        state.restore()
    return scope
