"""What every layer is built with: checking arguments, making parameters, appending operators."""

from collections.abc import Mapping, Sequence
from typing import Any

from fluidc.errors import user_line
from fluidc.graph import unique_name
from fluidc.graph.defaults import default_main_program, default_startup_program
from fluidc.graph.dtypes import FLOATS, as_var_type
from fluidc.graph.program import Block
from fluidc.graph.variable import Parameter, Variable
from fluidc.ops import OPERATORS
from fluidc.ops.registry import parameter_name
from fluidc.training.initializer import ConstantInitializer, Initializer, XavierInitializer
from fluidc.training.param_attr import ParamAttr

Inputs = Mapping[str, Variable | Sequence[Variable] | None]


def current_block() -> Block:
    return default_main_program().current_block()


def check_variable(value: Any, argument: str, layer: str) -> Variable:
    if not isinstance(value, Variable):
        raise TypeError(f"{layer}: {argument} must be a Variable, but is a {type(value).__name__}")
    return value


class Layer:
    """One call of a layer. Its name, such as `fc_0`, prefixes its parameters and results."""

    def __init__(self, kind: str, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"{kind}: name must be a string, but is a {type(name).__name__}")
        self.kind = kind
        self.name = name or unique_name.generate(kind)

    def variable(self, **declaration: Any) -> Variable:
        """A new temporary in the current block."""
        block, name = current_block(), unique_name.generate(f"{self.name}.tmp")
        # After `unique_name.guard()` a name can come up twice in one program.
        while block._find_var_recursive(name) is not None:
            name = unique_name.generate(f"{self.name}.tmp")
        return block.create_var(name, **declaration)

    def parameter(
        self,
        attr: Any,
        shape: Sequence[int],
        dtype: Any,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Parameter:
        """The parameter that `attr` describes; a name used before gives the same parameter."""
        attr = ParamAttr._to_attr(attr)
        if not isinstance(attr, ParamAttr):
            argument = "bias_attr" if is_bias else "param_attr"
            raise ValueError(f"{self.kind}: {argument} must describe one parameter, but is {attr}")
        name = attr.name or unique_name.generate(f"{self.name}.{'b' if is_bias else 'w'}")
        parameter = current_block().create_parameter(
            name,
            shape,
            dtype,
            trainable=attr.trainable,
            optimize_attr={"learning_rate": attr.learning_rate},
            regularizer=attr.regularizer,
            do_model_average=attr.do_model_average,
        )
        startup = default_startup_program().global_block()
        is_new = not startup.has_var(name)
        twin = startup.create_parameter(name, shape, dtype, trainable=attr.trainable)
        if is_new:
            is_weight = not is_bias and as_var_type(dtype) in FLOATS
            usual = XavierInitializer() if is_weight else ConstantInitializer()
            (attr.initializer or default_initializer or usual)(twin, startup)
        return parameter

    def op(
        self,
        type: str,
        inputs: Inputs,
        attrs: Mapping[str, Any] | None = None,
        outputs: Inputs | None = None,
    ) -> Any:
        """Append an operator; return its output, or a tuple with one entry per output slot.

        `outputs` gives existing variables to write to; the other outputs are made here.
        """
        definition = OPERATORS[type]
        attrs = {key: value for key, value in (attrs or {}).items() if value is not None}
        given = {slot: _listed(values) for slot, values in inputs.items() if values is not None}
        for slot in definition.inputs:
            for value in given.get(slot.name) or ([] if slot.optional else [None]):
                self._check_input(value, parameter_name(slot.name))
        try:
            specs = definition.infer_outputs(given, attrs)
        except (ValueError, TypeError, IndexError) as error:
            listing = "".join(f"\n  {slot} = {v}" for slot, vs in given.items() for v in vs)
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.kind}: {error}{listing}\n  built at {user_line()}") from None

        made = {}
        for name, slot_specs in specs.items():
            existing = (outputs or {}).get(name)
            if existing is None:
                made[name] = [self.variable(**spec._asdict()) for spec in slot_specs]
                continue
            made[name] = [check_variable(v, "the output", self.kind) for v in _listed(existing)]
            for variable, spec in zip(made[name], slot_specs, strict=True):
                if not variable.is_data and not (variable.persistable and variable.shape):
                    variable.shape, variable.dtype = spec.shape, spec.dtype
                    variable.lod_level = spec.lod_level or 0
        dtype = next((spec.dtype for slot_specs in specs.values() for spec in slot_specs), None)
        spare = {name: self.variable(dtype=dtype, stop_gradient=True) for name in definition.spare}
        current_block().append_op(type, given, {**made, **spare}, attrs)
        results = [made[s.name] if s.many else made[s.name][0] for s in definition.outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def _check_input(self, value: Any, argument: str) -> None:
        variable = check_variable(value, argument, self.kind)
        if current_block()._find_var_recursive(variable.name) is None:
            raise ValueError(
                f"{self.kind}: '{variable.name}' belongs to another program, or to a loop or "
                f"branch that has ended (at {user_line()})"
            )

    def activation(self, x: Variable, act: str | None) -> Variable:
        """`x` through the operator that `act` names, if any."""
        if act is None:
            return x
        definition = OPERATORS.get(act) if isinstance(act, str) else None
        required = [s.name for s in definition.inputs if not s.optional] if definition else None
        if definition is None or definition.internal or required != ["X"]:
            raise ValueError(f"{self.kind}: act must name an activation, but is {act!r}")
        return self.op(act, {"X": x})


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def emit(type: str, inputs: Inputs, name: str | None = None, **attrs: Any) -> Any:
    """Append one operator, as a layer of its own."""
    return Layer(type, name).op(type, inputs, attrs)
