"""Arithmetic, comparisons and logic, element by element.

Of two operands, the one of lower rank starts at `axis` of the other; by default they end together.
Then sizes of 1 stretch, as in NumPy. A result has the LoD of its first operand.
"""

import math
from collections.abc import Sequence

from fluidc.graph.variable import Variable
from fluidc.layers.broadcasts import warn_if_rows_cross
from fluidc.layers.builder import Layer, emit, emit_named, temporary
from fluidc.layers.creation import constant, write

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


def _is_range(x: Variable) -> bool:
    """Whether `x` is a range of unknown size, or a few steps from one, as frequencies are."""
    if x.shape != (-1,):
        return False
    for _ in range(8):
        writer = x.last_writer()
        if writer is None:
            return False
        if writer.type in ("range", "linspace"):
            return True
        sources = [writer.block.visible_var(name) for name in writer.input_arg_names]
        vectors = [source for source in sources if source.shape == (-1,)]
        if not vectors:
            return False
        x = vectors[0]
    return False


def _check_rows(type: str, x: Variable, y: Variable) -> None:
    """Unlike Python's operators, layers cross `[-1, 1]` with `[-1]`. A range is meant to."""
    if not isinstance(x, Variable) or not isinstance(y, Variable):
        return
    if len(x.shape) != len(y.shape) and not _is_range(x) and not _is_range(y):
        warn_if_rows_cross(type, x, y, -1)


def _arithmetic(
    type: str, x: Variable, y: Variable, axis: int, act: str | None, name: str | None
) -> Variable:
    layer = Layer(type, name)
    result = layer.op(type, {"X": x, "Y": y}, {"axis": axis})
    # Whoever gives an axis has chosen how the operands line up.
    if axis == -1:
        _check_rows(type, x, y)
    return layer.activation(result, act)


def elementwise_add(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x + y)`, with broadcasting.

    Args:
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.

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
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.
    """
    return _arithmetic("elementwise_sub", x, y, axis, act, name)


def elementwise_mul(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x * y)`, element by element, with broadcasting.

    Args:
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.
    """
    return _arithmetic("elementwise_mul", x, y, axis, act, name)


def elementwise_div(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x / y)`, with broadcasting.

    A quotient of integers is an integer, cut off toward zero. Dividing one by zero is an error.

    Args:
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.
    """
    return _arithmetic("elementwise_div", x, y, axis, act, name)


def elementwise_max(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(max(x, y))`, element by element, with broadcasting.

    Args:
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.
    """
    return _arithmetic("elementwise_max", x, y, axis, act, name)


def elementwise_min(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(min(x, y))`, element by element, with broadcasting.

    Args:
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.
    """
    return _arithmetic("elementwise_min", x, y, axis, act, name)


def elementwise_pow(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x ** y)`, with broadcasting.

    Args:
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.
    """
    return _arithmetic("elementwise_pow", x, y, axis, act, name)


def elementwise_mod(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x % y)`, with broadcasting.

    The remainder has the sign of `y`. Dividing an integer by zero is an error.

    Args:
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.
    """
    return _arithmetic("elementwise_mod", x, y, axis, act, name)


def elementwise_floordiv(
    x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
) -> Variable:
    """`act(x // y)`, with broadcasting.

    The quotient is rounded down. Dividing an integer by zero is an error.

    Args:
        x, y: Floats or integers of one dtype. Both must be variables.
        axis: The axis of the operand of higher rank at which the other starts. With -1 they end
            together. Then sizes of 1 stretch, as in NumPy.
        act: The name of an activation to apply to the result, such as `"relu"`.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `x`.
    """
    return _arithmetic("elementwise_floordiv", x, y, axis, act, name)


def _compare(type: str, x: Variable, y: Variable, cond: Variable | None) -> Variable:
    result = constant(Layer(type), type, {"X": x, "Y": y}, {}, cond)
    _check_rows(type, x, y)
    return result


def less_than(
    x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None
) -> Variable:
    """`x < y`, element by element.

    Args:
        x, y: Variables of one dtype, or int32 and int64. They broadcast as in NumPy.
        force_cpu: A hint, without effect.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("less_than", x, y, cond)


def less_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x <= y`, element by element.

    Args:
        x, y: Variables of one dtype, or int32 and int64. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("less_equal", x, y, cond)


def greater_than(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x > y`, element by element.

    Args:
        x, y: Variables of one dtype, or int32 and int64. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("greater_than", x, y, cond)


def greater_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x >= y`, element by element.

    Args:
        x, y: Variables of one dtype, or int32 and int64. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("greater_equal", x, y, cond)


def equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x == y`, element by element; floats are compared exactly.

    Args:
        x, y: Variables of one dtype, or int32 and int64. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("equal", x, y, cond)


def not_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """`x != y`, element by element; floats are compared exactly.

    Args:
        x, y: Variables of one dtype, or int32 and int64. They broadcast as in NumPy.
        cond: A variable to write the result to, such as the condition of a `While`.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _compare("not_equal", x, y, cond)


def elementwise_equal(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """`x == y`, element by element; floats are compared exactly.

    Args:
        x, y: Variables of one dtype, or int32 and int64. They broadcast as in NumPy.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    result = constant(Layer("elementwise_equal", name), "equal", {"X": x, "Y": y}, {})
    _check_rows("elementwise_equal", x, y)
    return result


def _logical(type: str, out: Variable | None, name: str | None, **inputs: Variable) -> Variable:
    return Layer(type, name).op(type, inputs, {}, {"Out": out})


def logical_and(
    x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
) -> Variable:
    """`x & y`: whether both are true.

    Args:
        x, y: Bools, or numbers of one dtype, which are true unless 0. They broadcast as in NumPy.
        out: A variable to write the result to, instead of a new one.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _logical("logical_and", out, name, X=x, Y=y)


def logical_or(
    x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
) -> Variable:
    """`x | y`: whether either is true.

    Args:
        x, y: Bools, or numbers of one dtype, which are true unless 0. They broadcast as in NumPy.
        out: A variable to write the result to, instead of a new one.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _logical("logical_or", out, name, X=x, Y=y)


def logical_xor(
    x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
) -> Variable:
    """`x ^ y`: whether exactly one is true.

    Args:
        x, y: Bools, or numbers of one dtype, which are true unless 0. They broadcast as in NumPy.
        out: A variable to write the result to, instead of a new one.

    Returns:
        Bools of the broadcast shape, with the LoD of `x`.
    """
    return _logical("logical_xor", out, name, X=x, Y=y)


def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """`~x`: whether `x` is false.

    Args:
        x: Bools of any shape, or numbers, which are true unless 0.
        out: A variable to write the result to, instead of a new one.

    Returns:
        Bools with the shape and LoD of `x`.
    """
    return _logical("logical_not", out, name, X=x)


def scale(
    x: Variable,
    scale: float | Variable = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`act(scale * x + bias)`, or else `act(scale * (x + bias))`.

    As in Fluid, for an integer `x` both `scale` and `bias` are first cut off to integers, so a
    `scale` of 0.5 multiplies by 0.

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
    tensor, factor = (scale, 1.0) if isinstance(scale, Variable) else (None, float(scale))
    attrs = {"scale": factor, "bias": float(bias), "bias_after_scale": bool(bias_after_scale)}
    return layer.activation(layer.op("scale", {"X": x, "ScaleTensor": tensor}, attrs), act)


def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    """`x + value` for a counter; by default it overwrites `x`.

    Args:
        x: One float or integer, such as `[1]`. A larger tensor is refused.
        value: The step. For an integer `x` it is cut off to an integer.
        in_place: Whether to write the sum to `x`.

    Returns:
        `x` itself, or without `in_place` a new variable like it.
    """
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
    return write(Layer("sum"), "sum", {"X": input}, {}, out)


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
        x: Floats or integers of any shape.
        min, max: Numbers, with `min <= max`. For variables, or only one bound, see `clamp`.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return emit_named("clip", {"X": x}, name, min=float(min), max=float(max))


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
        input, tensor1, tensor2: Floats or integers of one dtype, which broadcast as in NumPy.
        value: A number; a whole one for integers.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor of the broadcast shape, with the dtype and LoD of `input`.
    """
    inputs = {"X": input, "Y": elementwise_mul(tensor1, tensor2) * value}
    return write(Layer("elementwise_add", name), "elementwise_add", inputs, {}, out)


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
