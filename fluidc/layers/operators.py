"""What Python's operators on variables build."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from fluidc.graph import unique_name
from fluidc.graph.dtypes import FLOATS, NUMPY_DTYPES, VarType, as_var_type
from fluidc.graph.variable import Variable
from fluidc.layers import indexing
from fluidc.layers.broadcasts import warn_if_rows_cross
from fluidc.layers.builder import Layer, current_block
from fluidc.layers.creation import constant, value_attributes
from fluidc.layers.methods import mean, product, sum

_NUMBERS = (Real, np.bool_)
# A model file holds the numbers of `scale` as float32, which has every integer up to this one.
_LARGEST_EXACT = 2**24


class _Expression(Layer):
    """As in Fluid, it names its results `tmp_0` and so on, and takes no layer's number."""

    def __init__(self, type: str) -> None:
        super().__init__(type, type)

    def variable(self, **declaration: Any) -> Variable:
        block, name = current_block(), unique_name.generate("tmp")
        while block.find_visible(name) is not None:
            name = unique_name.generate("tmp")
        return block.create_var(name, **declaration)


def _apply(type: str, inputs: dict[str, Variable], **attrs: Any) -> Variable:
    return _Expression(type).op(type, inputs, attrs)


def _scaled(x: Variable, scale: float, bias: float = 0.0) -> Variable:
    return _apply("scale", {"X": x}, scale=float(scale), bias=float(bias), bias_after_scale=True)


def _constant(number: Any, dtype: VarType) -> Variable:
    attrs = {"shape": [1], **value_attributes(number, dtype)}
    return constant(_Expression("fill_constant"), "fill_constant", {}, attrs)


def _paired(type: str, x: Variable, y: Variable) -> Variable:
    """The right operand takes the left one's dtype. Batch axes line up with each other."""
    right = y if y.dtype == x.dtype else astype(y, x.dtype)
    is_batched = y.shape[:1] == (-1,) and (len(x.shape) >= len(y.shape) or x.shape[:1] == (-1,))
    axis = 0 if is_batched else -1
    result = _apply(type, {"X": x, "Y": right}, axis=axis)
    warn_if_rows_cross(type, x, y, axis)
    return result


def _is_fraction_for_integers(x: Variable, number: Any) -> bool:
    return x.dtype not in FLOATS and not float(number).is_integer()


def _fits_scale(x: Variable, number: Any) -> bool:
    """Whether `scale` can apply `number`. An integer tensor takes whole numbers only."""
    if _is_fraction_for_integers(x, number):
        raise TypeError(
            f"'{x.name}' is {NUMPY_DTYPES[x.dtype]}, so it cannot be combined with {number}: "
            "cast it first"
        )
    return x.dtype in FLOATS or abs(number) <= _LARGEST_EXACT


def binary(op: str, x: Variable, other: Any) -> Any:
    """`x <op> other`, for a variable or a number."""
    if isinstance(other, Variable):
        return _paired("elementwise_" + op, x, other)
    if not isinstance(other, _NUMBERS):
        return NotImplemented
    if _fits_scale(x, other):
        number = float(other)
        if op in ("add", "sub"):
            return _scaled(x, 1, number if op == "add" else -number)
        if op == "mul":
            return _scaled(x, number)
        if op == "div" and x.dtype in FLOATS and number:
            return _scaled(x, 1 / number)
    return _paired("elementwise_" + op, x, _constant(other, x.dtype))


def reflected(op: str, x: Variable, other: Any) -> Any:
    """`other <op> x`, for a number."""
    if not isinstance(other, _NUMBERS):
        return NotImplemented
    if op in ("add", "mul"):
        return binary(op, x, other)
    if _fits_scale(x, other) and op == "sub":
        return _scaled(x, -1, float(other))
    left = _constant(other, x.dtype)
    if x.lod_level or op in ("pow", "mod", "floordiv"):
        # The result takes its LoD from the left operand. And Paddle, running a saved model, would
        # swap the operands of these three if the left one were the smaller.
        left = _paired("elementwise_add", _apply("fill_zeros_like", {"X": x}), left)
    return _paired("elementwise_" + op, left, x)


def compare(op: str, x: Variable, other: Any) -> Any:
    """The comparison that the operator type `op` names."""
    if isinstance(other, _NUMBERS):
        if _is_fraction_for_integers(x, other):
            x = astype(x, VarType.FP64)
        other = _constant(other, x.dtype)
    return _paired(op, x, other) if isinstance(other, Variable) else NotImplemented


def negate(x: Variable) -> Variable:
    """`-x`."""
    return _scaled(x, -1)


def astype(x: Variable, dtype: Any) -> Variable:
    """`x.astype(dtype)`."""
    return _apply("cast", {"X": x}, in_dtype=int(x.dtype), out_dtype=int(as_var_type(dtype)))


def _method(builder: Callable[..., Any], op: str) -> Callable[[Variable, Any], Any]:
    return lambda x, other: builder(op, x, other)


def attach_to_variable() -> None:
    """Give Variable its operators. It sits below the builders, and cannot import them."""
    methods: dict[str, Callable[..., Any]] = {
        "astype": astype,
        "mean": mean,
        "sum": sum,
        "__matmul__": product,
        "__getitem__": indexing.subscript,
        "__neg__": negate,
        "build_equal": _method(compare, "equal"),
        "__ne__": _method(compare, "not_equal"),
        "__lt__": _method(compare, "less_than"),
        "__le__": _method(compare, "less_equal"),
        "__gt__": _method(compare, "greater_than"),
        "__ge__": _method(compare, "greater_equal"),
    }
    for op in ("add", "sub", "mul", "div", "floordiv", "pow", "mod"):
        name = "truediv" if op == "div" else op
        methods[f"__{name}__"] = _method(binary, op)
        methods[f"__r{name}__"] = _method(reflected, op)
    for name, method in methods.items():
        setattr(Variable, name, method)
