"""What Python's operators on variables build."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np

from fluidc.fluid_api.layers import indexing
from fluidc.fluid_api.layers.broadcasts import check_rows_pair
from fluidc.fluid_api.layers.builder import Layer, current_block
from fluidc.fluid_api.layers.creation import constant, value_attributes
from fluidc.fluid_api.layers.methods import mean, product, sum
from fluidc.fluid_api.layers.promotion import arithmetic_dtype, is_fraction, wider_dtype
from fluidc.fluid_api.programs import quirks, truth, unique_name
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType, as_var_type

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


def _converted(x: Variable, dtype: VarType) -> Variable:
    return x if x.dtype == dtype else astype(x, dtype)


def _keeps_its_dtype(left: Variable) -> bool:
    """Paddle casts the right operand to the left one's dtype, and cannot compute with bools."""
    return quirks.active.combines_by_fluids_rules and left.dtype != VarType.BOOL


def _paired(type: str, x: Variable, y: Variable, dtype: VarType) -> Variable:
    """The operator on both as `dtype`. Batch axes line up with each other."""
    dtype = x.dtype if _keeps_its_dtype(x) else dtype
    is_batched = y.shape[:1] == (-1,) and (len(x.shape) >= len(y.shape) or x.shape[:1] == (-1,))
    axis = 0 if is_batched else -1
    check_rows_pair(type, x, y, axis)
    return _apply(type, {"X": _converted(x, dtype), "Y": _converted(y, dtype)}, axis=axis)


def _for_number(op: str, x: Variable, number: Any) -> Variable:
    """`x` in the dtype in which it is combined with `number`."""
    if x.dtype in FLOATS:
        return x
    is_float = not isinstance(number, Integral | np.bool_)
    if _keeps_its_dtype(x):
        is_float = is_float and is_fraction(number)
    if is_float or (op == "div" and x.is_count):
        return astype(x, VarType.FP32)
    if x.dtype == VarType.BOOL:
        return astype(x, VarType.FP32 if op == "div" else VarType.INT64)
    return x if _holds(x.dtype, number) else astype(x, VarType.INT64)


def _holds(dtype: VarType, number: Any) -> bool:
    if dtype == VarType.BOOL:
        return number in (0, 1)
    limits = np.iinfo(NUMPY_DTYPES[dtype])
    return limits.min <= number <= limits.max


def _fits_scale(x: Variable, number: Any) -> bool:
    return x.dtype in FLOATS or abs(number) <= _LARGEST_EXACT


def binary(op: str, x: Variable, other: Any) -> Any:
    """`x <op> other`, for a variable or a number."""
    if isinstance(other, Variable):
        dtype = arithmetic_dtype(x.dtype, other.dtype)
        is_share = x.is_count or other.is_count or x.dtype == VarType.BOOL
        if op == "div" and is_share and dtype not in FLOATS:
            x, dtype = astype(x, VarType.FP32), VarType.FP32
        return _paired("elementwise_" + op, x, other, dtype)
    if not isinstance(other, _NUMBERS):
        return NotImplemented
    x = _for_number(op, x, other)
    if _fits_scale(x, other):
        number = float(other)
        if op in ("add", "sub"):
            return _scaled(x, 1, number if op == "add" else -number)
        if op == "mul":
            return _scaled(x, number)
        if op == "div" and x.dtype in FLOATS and number:
            return _scaled(x, 1 / number)
    return _paired("elementwise_" + op, x, _constant(other, x.dtype), x.dtype)


def reflected(op: str, x: Variable, other: Any) -> Any:
    """`other <op> x`, for a number."""
    if not isinstance(other, _NUMBERS):
        return NotImplemented
    if op in ("add", "mul"):
        return binary(op, x, other)
    x = _for_number(op, x, other)
    if _fits_scale(x, other) and op == "sub":
        return _scaled(x, -1, float(other))
    left = _constant(other, x.dtype)
    if x.lod_level or op in ("pow", "mod", "floordiv"):
        # The result takes its LoD from the left operand. And Paddle, running a saved model, would
        # swap the operands of these three if the left one were the smaller.
        left = _paired("elementwise_add", _apply("fill_zeros_like", {"X": x}), left, x.dtype)
    return _paired("elementwise_" + op, left, x, x.dtype)


def compare(op: str, x: Variable, other: Any) -> Any:
    """The comparison that the operator type `op` names."""
    if isinstance(other, _NUMBERS):
        if x.dtype not in FLOATS and (is_fraction(other) or not _holds(x.dtype, other)):
            x = astype(x, VarType.FP64)
        other = _constant(other, x.dtype)
    if not isinstance(other, Variable):
        return NotImplemented
    return _paired(op, x, other, wider_dtype(x.dtype, other.dtype))


def equality(op: str, x: Variable, other: Any) -> Any:
    """`==` or `!=`, with which Python also searches a list of variables: see `graph/truth.py`."""
    if not isinstance(other, Variable):
        return compare(op, x, other)
    block, answer = current_block(), (x.name == other.name) == (op == "equal")
    start = len(block.ops)
    try:
        result = compare(op, x, other)
        result.sameness = truth.Sameness(answer, block.ops[start:])
    except (ValueError, TypeError) as error:
        # A search meets variables of any shape and program, so only a use of the result may fail.
        truth.take_back(block, len(block.ops) - start)
        result = Variable(block, f"{op}({x.name}, {other.name})", dtype=VarType.BOOL)
        result.sameness = truth.Sameness(answer, [], str(error))
    return result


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
        "__eq__": _method(equality, "equal"),
        "__ne__": _method(equality, "not_equal"),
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
