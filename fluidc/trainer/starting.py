"""Giving a model's variables their first values, without replacing weights that it already has."""

import weakref

import numpy as np

from fluidc.fluid_api.execution.executor import Executor
from fluidc.fluid_api.execution.loaded_models import before_writing
from fluidc.fluid_api.execution.scope import Scope, global_scope
from fluidc.fluid_api.io.variables import get_program_persistable_vars
from fluidc.fluid_api.programs.defaults import default_startup_program
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.variable import Parameter, Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ops.values import Array, describe

# The arrays that any Trainer has left, by their ids. Updates work in place, while starting, loading
# and setting give a variable a new array.
_trained: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_OWN_SCOPE = "build and train it under fluid.scope_guard(fluid.Scope())"


class Starter:
    """Made while `program` has no optimizer yet, whose state always starts afresh."""

    def __init__(self, program: Program, warm_start: bool | None) -> None:
        self._program, self._warm_start = program, warm_start
        self._own: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        if warm_start is None:
            self.refuse_weights_of_others()
        operators = program.global_block().ops
        self._counters = {op.output("Out")[0] for op in operators if op.type == "increment"}
        started = get_program_persistable_vars(default_startup_program())
        self._kept = {variable.name for variable in started if self._keeps(variable)}

    def _keeps(self, variable: Variable) -> bool:
        if (array := _array(variable)) is None:
            return False
        if not self._program.global_block().has_var(variable.name):
            # It belongs to another model that shares the startup program.
            return True
        if self._warm_start is False:
            return False
        dtype = NUMPY_DTYPES[variable.dtype]
        fits = array.shape == variable.shape and array.dtype == dtype
        if not isinstance(variable, Parameter):
            return fits and id(array) not in _trained and variable.name not in self._counters
        if not fits:
            raise ValueError(
                f"'{variable.name}' must be {dtype}{list(variable.shape)}, but the scope holds "
                f"{describe(array)} under that name. Pass warm_start=False to replace it, or for "
                f"a separate model, {_OWN_SCOPE}"
            )
        return True

    def start(self) -> None:
        """Run the startup program, for the variables that are not kept."""
        Executor().run(default_startup_program(), scope=(fresh := Scope()))
        scope = global_scope()
        before_writing(fresh.tensors.keys() - self._kept, scope)
        for name, tensor in fresh.tensors.items():
            if name not in self._kept:
                scope.tensor_to_write(name).adopt(tensor.array, tensor.offsets)
        scope.random_step = 0

    def note_trained(self) -> None:
        """Remember that the present values of the variables are this Trainer's work."""
        for variable in get_program_persistable_vars(self._program):
            if (array := _array(variable)) is not None:
                _trained[id(array)] = self._own[id(array)] = array

    def refuse_weights_of_others(self) -> None:
        """Models share a scope's variables by name, and only the user knows if that is meant."""
        if self._warm_start:
            return
        for parameter in self._program.all_parameters():
            key = id(_array(parameter))
            if key in _trained and key not in self._own:
                raise ValueError(
                    f"'{parameter.name}' holds what another Trainer has trained. Make this one "
                    "with warm_start=True to train on from there, or afterwards with "
                    f"warm_start=False to replace it. For a separate model, {_OWN_SCOPE}"
                )


def _array(variable: Variable) -> Array | None:
    tensor = global_scope().find_tensor(variable.name)
    return tensor.array if tensor is not None and isinstance(tensor.array, np.ndarray) else None
