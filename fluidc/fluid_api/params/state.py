"""Variables that training keeps from step to step, under the names that checkpoints use."""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.params.initializer import ConstantInitializer
from fluidc.fluid_api.programs.defaults import default_main_program, default_startup_program
from fluidc.fluid_api.programs.variable import Variable


def state_variable(name: str, shape: Sequence[int], dtype: Any, value: float = 0.0) -> Variable:
    """A persistable variable of the global block, which the startup program fills with `value`."""
    declaration = {"shape": shape, "dtype": dtype, "persistable": True, "stop_gradient": True}
    startup = default_startup_program().global_block()
    if not startup.has_var(name):
        ConstantInitializer(value)(startup.create_var(name, **declaration), startup)
    return default_main_program().global_block().create_var(name, **declaration)
