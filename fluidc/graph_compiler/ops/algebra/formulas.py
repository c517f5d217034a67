"""Declaring an operator from its mathematics alone.

    @formula("swish")
    def swish(x: Tensor, *, beta: float = 1.0) -> Tensor:
        return x * sigmoid(beta * x)

That is its computation, its gradient, its `axes` rule, and its rule for compiled rows.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.following import following
from fluidc.graph_compiler.ops.algebra.primitives import Pointwise, Tensor
from fluidc.graph_compiler.ops.algebra.tape import Tape, Taped
from fluidc.graph_compiler.ops.algebra.terms import Term, together
from fluidc.graph_compiler.ops.axis_rules import element_wise
from fluidc.graph_compiler.ops.operands import check_same_dtype, dense_form, numeric, on_floats
from fluidc.graph_compiler.ops.registry import Function, Wanted, operator, parameter_name
from fluidc.graph_compiler.ops.sizes import check_shape
from fluidc.graph_compiler.ops.values import Array


def formula(
    type: str,
    inputs: str = "X",
    output: str = "Out",
    *,
    differentiable: str = "X",
    integers: bool = False,
    **declaration: Any,
) -> Callable[[Function], Function]:
    """The function takes a tensor for each of `inputs`, all of one dtype, and stays as it is.

    With `integers` it also serves for them. `declaration` is passed on to `operator`.
    """
    slots = [word.rstrip("?") for word in inputs.split()]
    positions = [slots.index(slot) for slot in differentiable.split()]
    declaration.setdefault("lod", slots[0])

    def declare(function: Function) -> Function:
        def compute(*arguments: Any, **attrs: Any) -> tuple[Array, Tape | None]:
            *given, training = arguments
            operands, dtype = _computable(given, integers)
            if not training:
                return function(*operands, **attrs).astype(dtype, copy=False), None
            taped = [None if array is None else Taped(array) for array in operands]
            result = function(*taped, **attrs)
            saved = Tape(result, [taped[position] for position in positions])
            return result.array.astype(dtype, copy=False), saved

        def gradient(saved: Tape, d_result: Array, wanted: Wanted) -> Any:
            wishes = [is_wanted or None for is_wanted in wanted]
            parts = saved.resume([d_result, *wishes], [()] * (1 + len(wishes)))
            parts = [None if p is None else p.astype(d_result.dtype, copy=False) for p in parts]
            return parts if len(parts) > 1 else parts[0]

        names = [*map(parameter_name, slots), "training"]
        ask_for(compute, names, attributes_of(function), function)
        ask_for(gradient, ["saved", "d_" + parameter_name(output), "wanted"])
        definition = operator(type, inputs, output + " saved", native=True, **declaration)(compute)
        definition.formula = function
        definition.axes = definition.axes or following(function, definition.inputs)
        definition.row_rule(maps=True)(function)
        if positions:
            definition.gradient(differentiable)(gradient)
        return function

    return declare


def of_one_shape(*tensors: Tensor) -> list[Tensor]:
    """The tensors, any of which may be None, once they are known to have one shape."""
    present = [tensor for tensor in tensors if tensor is not None]
    if isinstance(present[0], Term):
        present = together(present)
    for other in present[1:]:
        check_shape("every input", other.shape, present[0].shape)
    lined_up = iter(present)
    return [None if tensor is None else next(lined_up) for tensor in tensors]


def attributes_of(function: Function) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def ask_for(
    function: Function,
    names: Sequence[str],
    attributes: Sequence[inspect.Parameter] = (),
    wrapped: Function | None = None,
) -> None:
    """Give `function` the signature by which the registry knows what it needs."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    # The underscore tells an input from an attribute of the same name.
    parameters = [*(inspect.Parameter(name + "_", kind) for name in names), *attributes]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    if wrapped is not None:
        function.__annotations__, function.__doc__ = wrapped.__annotations__, wrapped.__doc__


def _computable(given: list[Any], integers: bool) -> tuple[list[Any], np.dtype[Any]]:
    """Dense arrays, of float32 if they were of float16; and the dtype that they came in."""
    x = given[0]
    if len(given) == 1 and type(x) is np.ndarray and x.dtype.char in "fd":
        return given, x.dtype
    arrays: list[Any] = [numeric(x), *map(dense_form, given[1:])]
    dtype = arrays[0].dtype
    if dtype.kind != "f" and not integers:
        raise ValueError(f"expected floating-point numbers, but got {dtype}: cast it first")
    for other in arrays[1:]:
        if other is not None:
            check_same_dtype(arrays[0], other)
    if dtype.char == "e":
        arrays = [None if array is None else array.astype(np.float32) for array in arrays]
    return arrays, dtype


def unary_operator(primitive: Pointwise, *, integers: bool = False, **declaration: Any) -> None:
    """Declare the operator that is just this primitive, which needs no tape."""

    def of_numbers(x: Array) -> Array:
        return primitive.compute((numeric(x),))

    def of_floats(x: Array) -> Array:
        return primitive.compute((x,))

    rule = primitive.gradients[0]
    declare = operator(primitive.name, lod="X", axes=element_wise(), native=True, **declaration)
    definition = declare(of_numbers if integers else on_floats(of_floats))
    definition.row_rule(maps=True)(lambda x: primitive(x))
    if rule is None:
        definition.gradient("X")(lambda d_out: None)
    elif "out" in primitive.needs:
        definition.gradient("X")(on_floats(lambda out, d_out: rule(d=d_out, out=out)))
    else:
        definition.gradient("X")(on_floats(lambda x, d_out: rule(d=d_out, x=x)))
