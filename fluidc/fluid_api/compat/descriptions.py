"""The `desc` of a variable or an operator. Fluid keeps them in C++; here they are views."""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.programs.program import Operator
from fluidc.fluid_api.programs.variable import Variable, normal_shape
from fluidc.graph_compiler.dtypes import VarType, as_var_type


class VariableDescription:
    def __init__(self, variable: Variable) -> None:
        self._variable = variable

    def _set(self, name: str, value: Any) -> None:
        setattr(self._variable, name, value)
        self._variable.block.program.mark_changed()

    def name(self) -> str:
        return self._variable.name

    def type(self) -> VarType:
        return self._variable.type

    def shape(self) -> list[int]:
        return list(self._variable.shape)

    def set_shape(self, shape: Sequence[int]) -> None:
        self._set("shape", normal_shape(shape))

    def dtype(self) -> VarType:
        return self._variable.dtype

    def set_dtype(self, dtype: Any) -> None:
        self._set("dtype", as_var_type(dtype))

    def lod_level(self) -> int:
        return self._variable.lod_level

    def set_lod_level(self, lod_level: int) -> None:
        self._set("lod_level", int(lod_level))

    def persistable(self) -> bool:
        return self._variable.persistable

    def set_persistable(self, persistable: bool) -> None:
        self._set("persistable", persistable)

    def need_check_feed(self) -> bool:
        return self._variable.need_check_feed

    def set_need_check_feed(self, need_check_feed: bool) -> None:
        self._set("need_check_feed", bool(need_check_feed))


class OperatorDescription:
    def __init__(self, op: Operator) -> None:
        self._op = op
        self.input, self.output, self.attr, self.has_attr = (
            op.input,
            op.output,
            op.attr,
            op.has_attr,
        )

    def type(self) -> str:
        return self._op.type

    def input_names(self) -> list[str]:
        return self._op.input_names

    def output_names(self) -> list[str]:
        return self._op.output_names

    def input_arg_names(self) -> list[str]:
        return self._op.input_arg_names

    def output_arg_names(self) -> list[str]:
        return self._op.output_arg_names

    def attr_names(self) -> list[str]:
        return self._op.attr_names

    def set_input(self, slot: str, names: Sequence[str]) -> None:
        self._op.inputs[slot] = list(names)
        self._op.block.program.mark_changed()

    def set_output(self, slot: str, names: Sequence[str]) -> None:
        self._op.outputs[slot] = list(names)
        self._op.block.program.mark_changed()

    def __getattr__(self, name: str) -> Any:
        if name in ("_set_attr", "_rename_input", "_rename_output"):
            return getattr(self._op, name)
        raise AttributeError(f"an operator's desc has no {name} in fluidc")
