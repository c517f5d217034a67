"""Arithmetic, comparisons and logic, element by element.

Of two operands, the one of lower rank starts at `axis` of the other; by default they end together.
Then sizes of 1 stretch, as in NumPy. A result has the LoD of its first operand. Integers and bools
beside floats become floats.
"""

import math
from collections.abc import Sequence

from fluidc.fluid_api.layers.broadcasts import check_rows_pair
from fluidc.fluid_api.layers.builder import Layer, check_variable, emit, emit_named, temporary
from fluidc.fluid_api.layers.creation import constant, write
from fluidc.fluid_api.layers.promotion import fit_for, is_fraction, promoted
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import FLOATS

__all__ = [
    "addcmul",
    "addmm",
    "clamp",
    "clip",
    "clip_by_norm",
    "elementwise_add",
    "elementwise_div",
    "elementwise_equal",
    "elementwise_floordiv",
    "elementwise_max",
    "elementwise_min",
    "elementwise_mod",
    "elementwise_mul",
    "elementwise_pow",
    "elementwise_sub",
    "equal",
    "greater_equal",
    "greater_than",
    "increment",
    "less_equal",
    "less_than",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "scale",
    "sum",
    "sums",
]


def _arithmetic(
    type: str, x: Variable, y: Variable, axis: int, act: str | None, name: str | None
) -> Variable:
    layer = Layer(type, name)
    # Whoever gives an axis has chosen how the operands line up.
    if axis == -1:
        check_rows_pair(type, x, y)
    x, y = promoted(layer, x, y)
    return layer.activation(layer.op(type, {"X": x, "Y": y}, {"axis": axis}), act)


def elementwise_add(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x + y)`, with broadcasting.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.

    Example:
        >>> x, y = fluid.data("x", [2, 2]), fluid.data("y", [2])
        >>> feed = {"x": [[0, 0], [10, 10]], "y": [1, 2]}
        >>> run(layers.elementwise_add(x, y), **feed).tolist()
        [[1.0, 2.0], [11.0, 12.0]]
        >>> run(layers.elementwise_add(x, y, axis=0), **feed).tolist()
        [[1.0, 1.0], [12.0, 12.0]]
    """
    return _arithmetic("elementwise_add", x, y, axis, act, name)


def elementwise_sub(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x - y)`, with broadcasting.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.
    """
    return _arithmetic("elementwise_sub", x, y, axis, act, name)


def elementwise_mul(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x * y)`, element by element, with broadcasting.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.
    """
    return _arithmetic("elementwise_mul", x, y, axis, act, name)


def elementwise_div(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x / y)`, with broadcasting.

    A quotient of integers is an integer, cut off toward zero. Dividing one by zero is an error.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.
    """
    return _arithmetic("elementwise_div", x, y, axis, act, name)


def elementwise_max(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(max(x, y))`, element by element, with broadcasting.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.
    """
    return _arithmetic("elementwise_max", x, y, axis, act, name)


def elementwise_min(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(min(x, y))`, element by element, with broadcasting.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.
    """
    return _arithmetic("elementwise_min", x, y, axis, act, name)


def elementwise_pow(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x ** y)`, with broadcasting.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.
    """
    return _arithmetic("elementwise_pow", x, y, axis, act, name)


def elementwise_mod(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x % y)`, with broadcasting.

    The remainder has the sign of `y`. Dividing an integer by zero is an error.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.
    """
    return _arithmetic("elementwise_mod", x, y, axis, act, name)


def elementwise_floordiv(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x // y)`, with broadcasting.

    The quotient is rounded down. Dividing an integer by zero is an error.

    Args:
        x, y: Variables of floats, integers or bools.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, in the wider dtype, with the LoD of `x`.
    """
    return _arithmetic("elementwise_floordiv", x, y, axis, act, name)


def _compared(layer: Layer, x: Variable, y: Variable) -> dict[str, Variable]:
    check_rows_pair(layer.kind, x, y)
    x, y = promoted(layer, x, y, compares=True)
    return {"X": x, "Y": y}


def _compare(type: str, x: Variable, y: Variable, cond: Variable | None) -> Variable:
    layer = Layer(type)
    return constant(layer, type, _compared(layer, x, y), {}, cond)


def less_than(
    x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None
) -> Variable:
    """`x < y`, element by element.

    Args:
        x, y: Variables of floats, integers or bools. They broadcast as in NumPy.
        force_cpu: A hint, without effect.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("less_than", x, y, cond)


def less_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x <= y`, element by element.

    Args:
        x, y: Variables of floats, integers or bools. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("less_equal", x, y, cond)


def greater_than(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x > y`, element by element.

    Args:
        x, y: Variables of floats, integers or bools. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("greater_than", x, y, cond)


def greater_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x >= y`, element by element.

    Args:
        x, y: Variables of floats, integers or bools. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("greater_equal", x, y, cond)


def equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x == y`, element by element; floats are compared exactly.

    Args:
        x, y: Variables of floats, integers or bools. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("equal", x, y, cond)


def not_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x != y`, element by element; floats are compared exactly.

    Args:
        x, y: Variables of floats, integers or bools. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("not_equal", x, y, cond)


def elementwise_equal(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """`x == y`, element by element; floats are compared exactly.

    Args:
        x, y: Variables of floats, integers or bools. They broadcast as in NumPy.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    layer = Layer("elementwise_equal", name)
    return constant(layer, "equal", _compared(layer, x, y), {})


def _logical(
    type: str, x: Variable, y: Variable, out: Variable | None, name: str | None
) -> Variable:
    layer = Layer(type, name)
    return layer.op(type, _compared(layer, x, y), {}, {"Out": out})


def logical_and(
    x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
) -> Variable:
    """`x & y`: whether both are true.

    Args:
        x, y: Bools, or numbers, which are true unless 0. They broadcast as in NumPy.
        out: A variable to write the result to, instead of a new one.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _logical("logical_and", x, y, out, name)


def logical_or(
    x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
) -> Variable:
    """`x | y`: whether either is true.

    Args:
        x, y: Bools, or numbers, which are true unless 0. They broadcast as in NumPy.
        out: A variable to write the result to, instead of a new one.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _logical("logical_or", x, y, out, name)


def logical_xor(
    x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
) -> Variable:
    """`x ^ y`: whether exactly one is true.

    Args:
        x, y: Bools, or numbers, which are true unless 0. They broadcast as in NumPy.
        out: A variable to write the result to, instead of a new one.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _logical("logical_xor", x, y, out, name)


def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """`~x`: whether `x` is false.

    Args:
        x: Bools of any shape, or numbers, which are true unless 0.
        out: A variable to write the result to, instead of a new one.

    Returns:
        Bools with the shape and LoD of `x`.
    """
    return Layer("logical_not", name).op("logical_not", {"X": x}, {}, {"Out": out})


def scale(
    x: Variable,
    scale: float | Variable = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`act(scale * x + bias)`, or else `act(scale * (x + bias))`.

    Integers become float32 if `scale` or `bias` has a fraction.

    Args:
        x: Floats or integers of any shape.
        scale: A number, or a variable of one element, which gets no gradient.
        bias: A number.
        bias_after_scale: True for the first equation, and false for the second.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    layer = Layer("scale", name)
    x = fit_for(layer, x, scale, bias)
    tensor, factor = (scale, 1.0) if isinstance(scale, Variable) else (None, float(scale))
    attrs = {"scale": factor, "bias": float(bias), "bias_after_scale": bool(bias_after_scale)}
    return layer.activation(layer.op("scale", {"X": x, "ScaleTensor": tensor}, attrs), act)


def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    """`x + value` for a counter; by default it overwrites `x`.

    Args:
        x: One float or integer, such as `[1]`. A larger tensor is refused.
        value: The step. For an integer `x` it must be whole.
        in_place: Whether to write the sum to `x`.

    Returns:
        `x` itself, or without `in_place` a new variable like it.
    """
    is_cut_off = check_variable(x, "x", "increment").dtype not in FLOATS and is_fraction(value)
    if is_cut_off and not quirks.active.combines_by_fluids_rules:
        raise TypeError(f"increment: {x} cannot take a step of {value}; make it a float")
    outputs = {"Out": x if in_place else None}
    return Layer("increment").op("increment", {"X": x}, {"step": float(value)}, outputs)


def sums(input: Variable | Sequence[Variable], out: Variable | None = None) -> Variable:
    """`input[0] + input[1] + ...`, without broadcasting.

    Args:
        input: A list of tensors of one shape and dtype, or a single tensor.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor with the shape, dtype and LoD of the first.
    """
    layer = Layer("sum")
    terms = promoted(layer, *input) if isinstance(input, list | tuple) else input
    return write(layer, "sum", {"X": terms}, {}, out)


def sum(x: Variable | Sequence[Variable]) -> Variable:
    """`x[0] + x[1] + ...`, without broadcasting. For a sum along axes, see `reduce_sum`.

    Args:
        x: A list of tensors of one shape and dtype. A single tensor keeps its values.

    Returns:
        A tensor with the shape, dtype and LoD of the first.
    """
    return sums(x)


def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    """`minimum(maximum(x, min), max)`: `x`, limited to `[min, max]`.

    Args:
        x: Floats or integers of any shape. Integers become float32 if a bound has a fraction.
        min, max: Numbers, with `min <= max`. For variables, or only one bound, see `clamp`.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    layer, bounds = Layer("clip", name), {"min": float(min), "max": float(max)}
    x = fit_for(layer, x, *bounds.values())
    return layer.op("clip", {"X": x}, bounds, {"Out": layer.variable_named(name)})


def clamp(
    input: Variable,
    min: float | Variable | None = None,
    max: float | Variable | None = None,
    output: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """`minimum(maximum(input, min), max)`, where either bound may be left out.

    Args:
        input: Floats or integers of any shape.
        min, max: Each is a number, None, or a `[1]` variable of the input's dtype; at least one
            must be given. As in Fluid, such a variable has its `stop_gradient` set.
        output: A variable to write the result to, instead of a new one.

    Returns:
        A tensor with the shape, dtype and LoD of `input`.
    """
    if min is None and max is None:
        raise ValueError("clamp: at least one of min and max must be given")
    layer, attrs = Layer("clamp", name), {"min": -math.inf, "max": math.inf}
    input = fit_for(layer, input, *(bound for bound in (min, max) if bound is not None))
    for side, bound, type in (("min", min, "elementwise_max"), ("max", max, "elementwise_min")):
        if isinstance(bound, Variable):
            bound.stop_gradient = True
            input = layer.op(
                type, {"X": input, "Y": bound}, outputs={"Out": temporary("clamp.bound")}
            )
        elif bound is not None:
            attrs[side] = float(bound)
    return write(layer, "clip", {"X": input}, attrs, output)


def clip_by_norm(x: Variable, max_norm: float, name: str | None = None) -> Variable:
    """`x * min(1, max_norm / norm)`, with the Euclidean norm of all of `x`.

    Args:
        x: Floats of any shape, or a sparse gradient.
        max_norm: The largest norm of the result. It must be positive.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return emit_named("clip_by_norm", {"X": x}, name, max_norm=float(max_norm))


def addcmul(
    input: Variable,
    tensor1: Variable,
    tensor2: Variable,
    value: float = 1.0,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """`input + value * tensor1 * tensor2`, element by element.

    Args:
        input, tensor1, tensor2: Floats or integers, which broadcast as in NumPy.
        value: A number.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor of the broadcast shape, in the widest dtype, with the LoD of `input`.
    """
    product = elementwise_mul(tensor1, tensor2) * (value if is_fraction(value) else int(value))
    check_rows_pair("addcmul", input, product)
    layer = Layer("elementwise_add", name)
    input, product = promoted(layer, input, product)
    return write(layer, "elementwise_add", {"X": input, "Y": product}, {}, out)


def addmm(
    input: Variable,
    x: Variable,
    y: Variable,
    alpha: float = 1.0,
    beta: float = 1.0,
    name: str | None = None,
) -> Variable:
    """`beta * input + alpha * x @ y`.

    Args:
        input: Floats that broadcast to `[M, N]`.
        x: `[M, K]`, of the same dtype.
        y: `[K, N]`, of the same dtype.
        alpha, beta: The factors of the product and of `input`.

    Returns:
        `[M, N]`, with the LoD of `input`.
    """
    inputs = {"Input": input, "X": x, "Y": y}
    return emit("addmm", inputs, name, Alpha=float(alpha), Beta=float(beta))
