"""What every layer is built with: checking arguments, making parameters, appending operators."""

from collections.abc import Mapping, Sequence
from typing import Any

from fluidc.errors import user_line
from fluidc.fluid_api.layers.sharing import shared_or_new
from fluidc.fluid_api.params.initializer import ConstantInitializer, Initializer, XavierInitializer
from fluidc.fluid_api.params.param_attr import ParamAttr, WeightNormParamAttr
from fluidc.fluid_api.programs import quirks, unique_name
from fluidc.fluid_api.programs.defaults import (
    default_main_program,
    default_startup_program,
    program_guard,
)
from fluidc.fluid_api.programs.program import Block, as_list
from fluidc.fluid_api.programs.variable import Parameter, Variable
from fluidc.graph_compiler.dtypes import FLOATS, as_var_type
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.registry import Spec, parameter_name

Inputs = Mapping[str, Variable | Sequence[Variable] | None]

# Fluid numbers a layer's results, `tmp_0` and so on, in the order in which it declares them. For
# these operators that is not the order of their slots, and a fetch by name would show it.
_DECLARED_FIRST = {
    "batch_norm": ("SavedMean", "SavedVariance"),
    "beam_search": ("selected_scores",),
    "gru_unit": ("Gate", "ResetHiddenPrev"),
    "huber_loss": ("Residual",),
    "layer_norm": ("Mean", "Variance"),
    "linear_chain_crf": ("Alpha", "EmissionExps", "TransitionExps"),
    "lstm_unit": ("C",),
    "smooth_l1_loss": ("Diff",),
}


def current_block() -> Block:
    return default_main_program().current_block()


def check_variable(value: Any, argument: str, layer: str) -> Variable:
    if not isinstance(value, Variable):
        raise TypeError(f"{layer}: {argument} must be a Variable, but is a {type(value).__name__}")
    return value


def refuse_ignored(message: str) -> None:
    """Refuse an argument that cannot be honoured. Paddle ignores it, and so does its alias."""
    if not quirks.active.ignores_arguments:
        raise ValueError(f"{message} (at {user_line()})")


def temporary(key: str, **declaration: Any) -> Variable:
    """A new variable of the current block: `key_0`, or else the next number that is free."""
    block, name = current_block(), unique_name.generate(key)
    # After `unique_name.guard()` a name can come up twice in one program.
    while block.find_visible(name) is not None:
        name = unique_name.generate(key)
    return block.create_var(name, **declaration)


def _declared(
    name: str,
    attr: ParamAttr,
    shape: Sequence[int],
    dtype: Any,
    initializer: Initializer,
    is_repeat: bool,
) -> Parameter:
    """A parameter of the main program, whose twin in the startup program is initialized once."""
    options: dict[str, Any] = {
        "trainable": attr.trainable,
        "optimize_attr": {"learning_rate": attr.learning_rate},
        "regularizer": attr.regularizer,
        "do_model_average": attr.do_model_average,
    }
    parameter = current_block().create_parameter(name, shape, dtype, **options)
    if not is_repeat:
        parameter.set_training(**options)
    startup = default_startup_program().global_block()
    startup.program.is_startup = True
    is_new = not startup.has_var(name)
    twin = startup.create_parameter(name, shape, dtype, trainable=attr.trainable)
    if is_new:
        initializer(twin, startup)
    return parameter


def shared_name(weight: Variable) -> str:
    """The name that a ParamAttr needs to get this result of `Layer.parameter` again."""
    return weight.name if isinstance(weight, Parameter) else weight.name.rpartition(".tmp_")[0]


class Layer:
    """One call of a layer. Its name, such as `fc_0`, prefixes its parameters and results."""

    def __init__(self, kind: str, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"{kind}: name must be a string, but is a {type(name).__name__}")
        self.kind, self._stem = kind, name or kind
        self.name = name or unique_name.generate(kind)

    def variable(self, **declaration: Any) -> Variable:
        """A new temporary in the current block."""
        return temporary(f"{self.name}.tmp", **declaration)

    def skip_name(self) -> None:
        """Pass over the number of a temporary that only Fluid has."""
        unique_name.generate(f"{self.name}.tmp")

    def variable_named(self, name: str | None, **declaration: Any) -> Variable:
        """For the few results to which Fluid gives a name as it is, if there is one to spare."""
        if name is None or current_block().find_visible(name) is not None:
            return self.variable(**declaration)
        return current_block().create_var(name, **declaration)

    def parameter(
        self,
        attr: Any,
        shape: Sequence[int],
        dtype: Any,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
        is_repeat: bool = False,
    ) -> Variable:
        """The parameter that `attr` describes; a name used before gives the same parameter.

        As in Fluid, the first `attr` initializes it and the last decides how it trains. One that
        gives only a name leaves the parameter as it is, as does `is_repeat` in a cell's later uses.
        """
        attr = ParamAttr.to_attr(attr)
        if not isinstance(attr, ParamAttr):
            argument = "bias_attr" if is_bias else "param_attr"
            raise ValueError(f"{self.kind}: {argument} must describe one parameter, but is {attr}")
        if attr.name:
            name = attr.name
            is_repeat |= attr.is_only_a_name and not quirks.active.trains_by_fluids_rules
        else:
            new_name = unique_name.generate(f"{self.name}.{'b' if is_bias else 'w'}")
            name = shared_or_new(new_name, self.kind, self._stem, shape)
            is_repeat |= name != new_name
        is_weight = not is_bias and as_var_type(dtype) in FLOATS
        usual = XavierInitializer() if is_weight else ConstantInitializer()
        initializer = attr.initializer or default_initializer or usual
        if not isinstance(attr, WeightNormParamAttr):
            return _declared(name, attr, shape, dtype, initializer, is_repeat)
        return self._normalized_weight(name, attr, shape, dtype, initializer, is_repeat)

    def _normalized_weight(
        self,
        name: str,
        attr: WeightNormParamAttr,
        shape: Sequence[int],
        dtype: Any,
        initializer: Initializer,
        is_repeat: bool,
    ) -> Variable:
        if attr.dim is not None and not -len(shape) <= attr.dim < len(shape):
            raise ValueError(f"{self.kind}: '{name}' is {list(shape)}, and has no dim {attr.dim}")
        kept = None if attr.dim is None else attr.dim % len(shape)
        axes = [axis for axis in range(len(shape)) if axis != kept]
        sizes = [size if axis == kept else 1 for axis, size in enumerate(shape)]
        layer, startup = Layer("weight_norm", name), default_startup_program()
        is_new = not startup.global_block().has_var(f"{name}_g")
        length = _declared(f"{name}_g", attr, sizes, dtype, ConstantInitializer(), is_repeat)
        direction = _declared(f"{name}_v", attr, shape, dtype, initializer, is_repeat)
        if is_new:
            with program_guard(startup):
                first_length, first = map(startup.global_block().var, (length.name, direction.name))
                layer.op("assign", {"X": layer._norm(first, axes)}, outputs={"Out": first_length})
        factor = layer.op("elementwise_div", {"X": length, "Y": layer._norm(direction, axes)})
        return layer.op("elementwise_mul", {"X": direction, "Y": factor})

    def _norm(self, x: Variable, axes: list[int]) -> Variable:
        squares = self.op("square", {"X": x})
        if axes:
            squares = self.op("reduce_sum", {"X": squares}, {"dim": axes, "keep_dim": True})
        return self.op("sqrt", {"X": squares})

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
        given = {slot: as_list(values) for slot, values in inputs.items() if values is not None}
        for slot in definition.inputs:
            for value in given.get(slot.name) or ([] if slot.optional else [None]):
                self._check_input(value, parameter_name(slot.name))
        try:
            specs = definition.infer_outputs(given, attrs)
        except (ValueError, TypeError, IndexError) as error:
            listing = "".join(f"\n  {slot} = {v}" for slot, vs in given.items() for v in vs)
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.kind}: {error}{listing}\n  built at {user_line()}") from None

        slots = [*specs, *definition.spare]
        dtype = next((spec.dtype for slot_specs in specs.values() for spec in slot_specs), None)
        made = {}
        for name in dict.fromkeys([*_DECLARED_FIRST.get(type, ()), *slots]):
            if name in specs:
                made[name] = self._outputs(specs[name], (outputs or {}).get(name))
            else:
                made[name] = [self.variable(dtype=dtype, stop_gradient=True)]
        current_block().append_op(type, given, {name: made[name] for name in slots}, attrs)
        if definition.is_random and default_startup_program() is not default_main_program():
            default_startup_program().is_startup = True
        results = [made[s.name] if s.many else made[s.name][0] for s in definition.outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def _outputs(self, specs: Sequence[Spec], existing: Any) -> list[Variable]:
        """The variables of one output slot: new ones, or else `existing` with these specs."""
        if existing is None:
            return [self.variable(**spec._asdict()) for spec in specs]
        variables = [check_variable(v, "the output", self.kind) for v in as_list(existing)]
        for variable, spec in zip(variables, specs, strict=True):
            if not variable.is_data and not (variable.persistable and variable.shape):
                variable.shape, variable.dtype = spec.shape, spec.dtype
                variable.lod_level = spec.lod_level or 0
        return variables

    def _check_input(self, value: Any, argument: str) -> None:
        variable = check_variable(value, argument, self.kind)
        if variable.sameness is not None and variable.sameness.problem:
            raise ValueError(variable.sameness.problem)
        if current_block().find_visible(variable.name) is None:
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


def emit(type: str, inputs: Inputs, name: str | None = None, **attrs: Any) -> Any:
    """Append one operator, as a layer of its own."""
    return Layer(type, name).op(type, inputs, attrs)


def emit_named(type: str, inputs: Inputs, name: str | None, **attrs: Any) -> Variable:
    """As `emit`, where the result itself takes `name`."""
    layer = Layer(type, name)
    return layer.op(type, inputs, attrs, {"Out": layer.variable_named(name)})
