"""The helper functions of Fluid's modules that users' own layers and optimizers import."""

from collections.abc import Collection
from typing import Any

import numpy as np

from fluidc.fluid_api import io, layers
from fluidc.fluid_api.compat.executor import _fetch_var
from fluidc.fluid_api.compat.framework import grad_var_name
from fluidc.fluid_api.compat.members import members_of
from fluidc.fluid_api.data import feeder
from fluidc.fluid_api.execution.executor import Executor
from fluidc.fluid_api.layers import schedules, utils
from fluidc.fluid_api.optimizers import backward, clip, regularizer
from fluidc.fluid_api.optimizers.clip import Pairs
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import SCHEDULE_COUNTER, Program, Role
from fluidc.fluid_api.programs.variable import GRAD_SUFFIX, Parameter, Variable
from fluidc.graph_compiler.dtypes import as_numpy_dtype


@members_of(schedules)
class ScheduleHelpers:
    @staticmethod
    def _decay_step_counter(begin: int = 0) -> Variable:
        """The count of steps that a program's schedules share, as a float32 `[1]`."""
        with default_main_program().in_role(Role.SCHEDULE):
            step = layers.autoincreased_step_counter(SCHEDULE_COUNTER, begin)
        return layers.cast(step, "float32")


@members_of(backward)
class BackwardHelpers:
    calc_gradient = backward.gradients
    _append_grad_suffix_ = grad_var_name

    @staticmethod
    def _strip_grad_suffix_(name: str) -> str:
        return name.partition(GRAD_SUFFIX)[0]

    @staticmethod
    def _as_list(x: Any) -> list[Any]:
        if x is None:
            return []
        return list(x) if isinstance(x, list | tuple) else [x]


@members_of(clip)
class ClipHelpers:
    ClipByValue = clip.GradientClipByValue
    ClipByNorm = clip.GradientClipByNorm
    ClipByGlobalNorm = clip.GradientClipByGlobalNorm

    @staticmethod
    def append_gradient_clip_ops(param_grads: Pairs) -> Pairs:
        """The pairs after the clips that `set_gradient_clip` chose."""
        with default_main_program().in_role(Role.OPTIMIZE):
            return clip.clip_gradients(param_grads, None)


@members_of(regularizer)
class RegularizerHelpers:
    @staticmethod
    def append_regularization_ops(parameters_and_grads: Pairs, regularization: Any = None) -> Pairs:
        """The pairs, each with its parameter's regularizer or else `regularization` added."""
        with default_main_program().in_role(Role.OPTIMIZE):
            return [
                (parameter, regularizer.regularized(parameter, gradient, regularization))
                if gradient is not None
                else (parameter, gradient)
                for parameter, gradient in parameters_and_grads
            ]


@members_of(feeder)
class FeederHelpers:
    @staticmethod
    def convert_dtype(dtype: Any) -> str:
        """A dtype's name, such as "float32"."""
        return np.dtype(as_numpy_dtype(dtype)).name

    @staticmethod
    def check_type(
        input: Any, input_name: str, expected_type: Any, op_name: str, extra_message: str = ""
    ) -> None:
        if not isinstance(input, expected_type):
            raise TypeError(
                f"{op_name}: {input_name} must be {expected_type}, "
                f"but is {type(input)}. {extra_message}".rstrip()
            )

    @staticmethod
    def check_dtype(
        input_dtype: Any,
        input_name: str,
        expected_dtype: Collection[str],
        op_name: str,
        extra_message: str = "",
    ) -> None:
        if (name := FeederHelpers.convert_dtype(input_dtype)) not in expected_dtype:
            raise TypeError(
                f"{op_name}: the dtype of {input_name} must be in {expected_dtype}, "
                f"but is {name}. {extra_message}".rstrip()
            )

    @staticmethod
    def check_variable_and_dtype(
        input: Any,
        input_name: str,
        expected_dtype: Collection[str],
        op_name: str,
        extra_message: str = "",
    ) -> None:
        FeederHelpers.check_type(input, input_name, Variable, op_name, extra_message)
        FeederHelpers.check_dtype(input.dtype, input_name, expected_dtype, op_name, extra_message)


@members_of(utils)
class LayerHelpers:
    @staticmethod
    def convert_to_list(value: Any, n: int, name: str, dtype: Any = int) -> list[Any]:
        """`n` values, from as many or from one."""
        values = list(value) if isinstance(value, list | tuple) else [value] * n
        if len(values) != n or not all(isinstance(v, dtype | np.integer) for v in values):
            raise ValueError(f"{name} must be one {dtype.__name__} or {n}, but is {value!r}")
        return values

    @staticmethod
    def _contain_var(list_or_tuple: Collection[Any]) -> bool:
        return any(isinstance(item, Variable) for item in list_or_tuple)


@members_of(io)
class FileHelpers:
    @staticmethod
    def get_parameter_value(para: Parameter, executor: Executor) -> Any:
        """A parameter's current value, as an array."""
        if not isinstance(para, Parameter):
            raise TypeError(f"para must be a Parameter, but is {para!r}")
        return _fetch_var(para.name)

    @staticmethod
    def get_parameter_value_by_name(
        name: str, executor: Executor, program: Program | None = None
    ) -> Any:
        """As `get_parameter_value`."""
        parameter: Any = (program or default_main_program()).global_block().var(name)
        return FileHelpers.get_parameter_value(parameter, executor)
