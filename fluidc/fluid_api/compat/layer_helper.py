"""The part of Fluid's LayerHelper that hand-written layers commonly use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.io.attributes import check_undeclared
from fluidc.fluid_api.layers.builder import Inputs, Layer, current_block
from fluidc.fluid_api.params.param_attr import ParamAttr
from fluidc.fluid_api.programs.defaults import default_main_program, default_startup_program
from fluidc.fluid_api.programs.program import Operator, Program
from fluidc.fluid_api.programs.variable import Parameter, Variable
from fluidc.graph_compiler.ops import OPERATORS

__all__ = ["LayerHelper"]


class LayerHelper:
    """Builds one layer. `kwargs` are the layer's arguments, usually given as `**locals()`."""

    def __init__(self, layer_type: str, **kwargs: Any) -> None:
        self._layer = Layer(layer_type, kwargs.get("name"))
        self.layer_type, self.name, self.kwargs = layer_type, self._layer.name, kwargs

    @property
    def main_program(self) -> Program:
        return default_main_program()

    @property
    def startup_program(self) -> Program:
        return default_startup_program()

    @property
    def param_attr(self) -> Any:
        return ParamAttr.to_attr(self.kwargs.get("param_attr"))

    @property
    def bias_attr(self) -> Any:
        return ParamAttr.to_attr(self.kwargs.get("bias_attr"))

    def input(self, input_param_name: str = "input") -> Any:
        given = self.multiple_input(input_param_name)
        if len(given) != 1:
            raise ValueError(
                f"{self.layer_type}: {input_param_name} must be one variable, but is {len(given)}; "
                "for several, use multiple_input"
            )
        return given[0]

    def multiple_input(self, input_param_name: str = "input") -> list[Variable]:
        given = self.kwargs.get(input_param_name, [])
        return list(given) if isinstance(given, list | tuple) else [given]

    def multiple_param_attr(self, length: int) -> list[Any]:
        given = self.param_attr
        attrs = given if isinstance(given, list) else [given]
        if len(attrs) not in (1, length):
            raise ValueError(f"{self.layer_type}: {len(attrs)} param_attrs for {length} inputs")
        return attrs * length if len(attrs) == 1 else attrs

    def iter_inputs_and_params(self, input_param_name: str = "input") -> Iterator[tuple[Any, Any]]:
        given = self.multiple_input(input_param_name)
        return zip(given, self.multiple_param_attr(len(given)), strict=True)

    def input_dtype(self, input_param_name: str = "input") -> Any:
        given = self.kwargs[input_param_name]
        return (given[0] if isinstance(given, list | tuple) else given).dtype

    def create_parameter(
        self,
        attr: Any,
        shape: Sequence[int],
        dtype: Any = None,
        is_bias: bool = False,
        default_initializer: Any = None,
    ) -> Variable | None:
        if attr is False:
            return None
        dtype = "float32" if dtype is None else dtype
        return self._layer.parameter(attr, shape, dtype, is_bias, default_initializer)

    def create_variable_for_type_inference(
        self, dtype: Any, stop_gradient: bool = False
    ) -> Variable:
        return self._layer.variable(dtype=dtype, stop_gradient=stop_gradient)

    def get_parameter(self, name: str) -> Parameter:
        found = self.main_program.global_block().var(name)
        if not isinstance(found, Parameter):
            raise ValueError(f"'{name}' is not a parameter")
        return found

    def create_variable(self, **declaration: Any) -> Variable:
        return current_block().create_var(**declaration)

    def create_global_variable(self, persistable: bool = False, **declaration: Any) -> Variable:
        return self.main_program.global_block().create_var(persistable=persistable, **declaration)

    def create_or_get_global_variable(self, name: str, **declaration: Any) -> tuple[Variable, bool]:
        """The variable, and whether it is new."""
        block = self.main_program.global_block()
        if block.has_var(name):
            return block.var(name), False
        return self.create_global_variable(name=name, **declaration), True

    def set_variable_initializer(self, var: Variable, initializer: Any) -> None:
        """Have the startup program give `var` its first value."""
        self.startup_program.is_startup = True
        block = self.startup_program.global_block()
        twin = block.create_var(var.name, shape=var.shape, dtype=var.dtype, persistable=True)
        initializer(twin, block)

    def append_op(
        self,
        type: str,
        inputs: Inputs | None = None,
        outputs: Inputs | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Operator:
        """Append an operator, and give its outputs their shapes."""
        if type not in OPERATORS or OPERATORS[type].internal:
            raise UnsupportedError(f"fluidc does not have the operator {type}")
        check_undeclared(OPERATORS[type], attrs or {})
        self._layer.op(type, inputs or {}, attrs, outputs)
        return current_block().ops[-1]

    def append_bias_op(
        self, input_var: Variable, dim_start: int = 1, dim_end: int | None = None
    ) -> Variable:
        shape = input_var.shape[dim_start:dim_end]
        bias = self.create_parameter(self.bias_attr, shape, input_var.dtype, is_bias=True)
        if bias is None:
            return input_var
        return self._layer.op("elementwise_add", {"X": input_var, "Y": bias}, {"axis": dim_start})

    def append_activation(self, input_var: Variable) -> Variable:
        return self._layer.activation(input_var, self.kwargs.get("act"))
