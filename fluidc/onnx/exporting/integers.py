"""Exact arithmetic of integers, which wraps around as in fluidc.

onnxruntime takes powers, sums and products in float64, and the lowest integer over -1 ends its
process.
"""

from collections.abc import Callable
from dataclasses import replace

from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.repetition import Step, repeat
from fluidc.onnx.exporting.sizes import Integer
from fluidc.onnx.exporting.tensors import Tensor


def _where_used(g: Graph, is_wrong: str, x: str) -> str:
    """An operand does no harm beside an empty `x`."""
    return g("And", is_wrong, g("Greater", g("Size", x), g.constant(0)))


def _divided(g: Graph, x: str, y: str, dtype: VarType) -> tuple[str, str]:
    """The quotient, rounded toward zero, and what is left."""
    is_zero = g("Equal", y, g.constant(0, dtype))
    y = g.checked(y, _where_used(g, is_zero, x), "an integer is divided by zero", dtype)
    is_negation = g("Equal", y, g.constant(-1, dtype))
    divisor = g("Where", g("Or", is_negation, is_zero), g.constant(1, dtype), y)
    quotient = g("Where", is_negation, g("Neg", x), g("Div", x, divisor))
    return quotient, g("Sub", x, g("Mul", quotient, y))


def _floor_divide(g: Graph, x: str, y: str, dtype: VarType) -> str:
    quotient, rest = _divided(g, x, y, dtype)
    is_opposed = g("Less", g("Mul", g("Sign", rest), g("Sign", y)), g.constant(0, dtype))
    return g("Sub", quotient, g.cast(is_opposed, dtype))


def _modulo(g: Graph, x: str, y: str, dtype: VarType) -> str:
    return g("Sub", x, g("Mul", _floor_divide(g, x, y, dtype), y))


def _power(g: Graph, x: str, y: str, dtype: VarType) -> str:
    """By squaring, once for each bit of `y`."""
    zero, one, two = (g.constant(number, dtype) for number in (0, 1, 2))
    is_negative = _where_used(g, g("Less", y, zero), x)
    y = g.checked(y, is_negative, "an integer is raised to a negative power", dtype)
    result = one
    for _ in range(8 * NUMPY_DTYPES[dtype].itemsize - 1):
        is_odd = g("Equal", g("Mod", y, two), one)
        result = g("Mul", result, g("Where", is_odd, x, one))
        x, y = g("Mul", x, x), g("Div", y, two)
    return result


OF_INTEGERS: dict[str, Callable[[Graph, str, str, VarType], str]] = {
    "div": lambda *operands: _divided(*operands)[0],
    "floordiv": _floor_divide,
    "mod": _modulo,
    "pow": _power,
}


def reduced(g: Graph, kind: str, x: Tensor, axis: int) -> str:
    """The "sum" or the "prod" along one of ONNX's axes, which stays with a size of 1."""
    # It starts from the result for no elements.
    margins: list[tuple[Integer, Integer]] = [(0, 0)] * x.rank
    margins[axis] = 1, 0
    terms = g.pad(x.name, x.dtype, margins, int(kind == "prod"))
    if kind == "sum":
        return g.slice(g("CumSum", terms, g.constant(axis)), axis, -1)

    def step(number: str, products: list[Tensor]) -> Step:
        factor = g.gather(terms, g.unsqueeze(number, [0]), axis)
        return Step([products[0].like(g("Mul", products[0].name, factor))])

    ones = replace(x.like(g.slice(terms, axis, 0, 1)), shape=(-1,) * len(x.shape))
    return repeat(g, [ones], step, g.size(terms, axis))[0][0].name
