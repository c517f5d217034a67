"""ONNX forms of the primitives, and through them of every operator that is written in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.graph.dtypes import FLOATS, NUMPY_DTYPES, VarType, as_var_type
from fluidc.onnx.graph import NARROW, Call, Graph, Tensor, require
from fluidc.ops import OPERATORS
from fluidc.ops.algebra import pointwise
from fluidc.ops.algebra.primitives import AlongLines, Predicate, Primitive, Reduction
from fluidc.ops.algebra.symbols import Symbol
from fluidc.ops.registry import OpDef, parameter_name, parameters_of

# These primitives have ONNX's names.
_SAME = (
    *("add", "sub", "mul", "div", "pow", "max", "min", "abs", "sign", "floor", "ceil", "round"),
    *("sqrt", "exp", "log", "sin", "cos", "asin", "acos", "atan", "erf"),
    *("sigmoid", "tanh", "relu", "softplus", "clip", "greater", "equal"),
)
_KINDS = {name: name.title() for name in _SAME} | {"greater_equal": "GreaterOrEqual"}
# onnxruntime has no float64 for these. They are well conditioned, so float32 comes close.
_FLOAT32_ONLY = ("atan", "erf")


class Size(int):
    """A size that only a run can tell. Like any unknown size it equals -1, but it has a name."""

    g: Graph
    name: str

    def __new__(cls, g: Graph, name: str) -> Size:
        size = super().__new__(cls, -1)
        size.g, size.name = g, name
        return size

    def _combined(self, kind: str, other: int) -> Size:
        name = other.name if isinstance(other, Size) else self.g.constant([other])
        return Size(self.g, self.g(kind, self.name, name))

    def __mul__(self, other: int) -> Size:
        return self if other == 1 else self._combined("Mul", other)

    __rmul__ = __mul__

    def __floordiv__(self, other: int) -> Size:
        return self._combined("Div", other)

    def _refuse(self, *_: Any) -> Any:
        raise UnsupportedError("it needs a size that the model leaves unknown")

    def __lt__(self, other: int) -> bool:
        # Checks of shapes ask this to find out that it is unknown.
        return other == 0 or self._refuse()

    __gt__ = __int__ = __float__ = __add__ = __radd__ = __sub__ = __mod__ = _refuse


class Traced(Symbol):
    """Stands for a tensor in Fluid's shape; applying a primitive to it appends ONNX nodes."""

    def __init__(self, g: Graph, tensor: Tensor) -> None:
        self.g, self.tensor, self.dtype = g, tensor, NUMPY_DTYPES[tensor.dtype]
        self.shape = tuple(
            size if size >= 0 else Size(g, g.sizes(tensor.name, axis, axis + 1))
            for axis, size in enumerate(tensor.shape, tensor.lod_level)
        )

    def _result(self, name: str, shape: Sequence[int]) -> Traced:
        sizes = tuple(-1 if size < 0 else size for size in shape)
        return Traced(self.g, Tensor(name, sizes, self.tensor.dtype, self.tensor.lengths))

    def reshape(self, shape: Sequence[int]) -> Traced:
        own, shape = self.shape, tuple(shape)
        is_kept = [new is old or new == old >= 0 for new, old in zip(shape, own, strict=False)]
        if len(shape) == len(own) and all(is_kept):
            return self
        row, new_row = self.tensor.shape[1:], shape[1:]
        if shape[0] == -1 and -1 not in row + new_row and math.prod(row) == math.prod(new_row):
            is_kept[0] = True
        require(is_kept[0] or not self.tensor.lengths, "it changes the rows of sequences")
        # To ONNX, a size of 0 is the input's own.
        sizes: list[Any] = [[0]] * self.tensor.lod_level
        for axis, size in enumerate(shape):
            if size < 0 and any(is_kept[axis : axis + 1]):
                sizes.append([0])
            else:
                sizes.append(size.name if isinstance(size, Size) else [size])
        require(sizes.count([-1]) < 2, "it needs sizes that the model leaves unknown")
        return self._result(self.g("Reshape", self.tensor.name, self.g.join(*sizes)), shape)

    def transpose(self, order: Sequence[int]) -> Traced:
        x, moved = self.tensor, list(order)
        if x.lengths:
            moved = [0, 1, *map(x.axis, order[1:])]
        return self._result(self.g("Transpose", x.name, perm=moved), [x.shape[a] for a in order])

    def cast(self, dtype: VarType) -> Traced:
        x = self.tensor
        if dtype == x.dtype:
            return self
        return Traced(self.g, Tensor(self.g.cast(x.name, dtype), x.shape, dtype, x.lengths))

    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Any:
        if not isinstance(primitive, Reduction | AlongLines):
            return _pointwise(self.g, primitive, operands, scalars)
        if self.tensor.dtype in NARROW:
            return primitive(self.cast(VarType.INT32), *scalars).cast(self.tensor.dtype)
        if isinstance(primitive, Reduction):
            return self._reduced(primitive.name, *scalars)
        return self._result(self._along_lines(primitive.name, scalars), self.tensor.shape)

    def _reduced(self, kind: str, axes: Sequence[int]) -> Traced:
        g, x = self.g, self.tensor
        own_axes = list(map(x.axis, axes))
        if kind == "sum":
            name = g("ReduceSum", x.name, g.constant(own_axes))
        else:
            name = g("Reduce" + kind.title(), x.name, axes=own_axes)
        return self._result(name, [1 if a in axes else size for a, size in enumerate(x.shape)])

    def _along_lines(self, kind: str, scalars: Sequence[Any]) -> str:
        g, x, axis = self.g, self.tensor, self.tensor.axis(-1)
        if kind == "cumsum":
            exclusive, reverse = map(int, scalars)
            return g("CumSum", x.name, g.constant(axis), exclusive=exclusive, reverse=reverse)
        if kind == "normalize":
            ones = g.full(_last_size(g, x), 1, x.dtype)
            return g("LayerNormalization", x.name, ones, axis=axis, epsilon=float(scalars[0]))
        require(kind in ("softmax", "log_softmax"), f"ONNX has no {kind}")
        return g(kind.title().replace("_", ""), x.name, axis=axis)


def _last_size(g: Graph, x: Tensor) -> str:
    return g.constant(x.shape[-1:]) if x.shape[-1] >= 0 else g.sizes(x.name, x.rank - 1, x.rank)


def _broadcast(tensors: Sequence[Tensor]) -> tuple[tuple[int, ...], str]:
    """The shape and the lengths of an element-wise result."""
    rank = max(len(x.shape) for x in tensors)
    lengths = next((x.lengths for x in tensors if x.lengths), "")
    shapes = [(1,) * (rank - len(x.shape)) + x.shape for x in tensors]
    for x, shape in zip(tensors, shapes, strict=True):
        fits = len(x.shape) == rank if x.lengths else shape[0] == 1
        require(fits or not lengths, "it mixes rows and sequences")
    return tuple(max(set(sizes) - {1}, default=1) for sizes in zip(*shapes, strict=True)), lengths


def _pointwise(
    g: Graph, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]
) -> Traced:
    kind = primitive.name
    if kind in _DERIVED:
        return _DERIVED[kind](*operands, *scalars)
    values = operands[1:] if kind == "select" else operands
    typed = [x.dtype for x in values if isinstance(x, Traced | np.generic)]
    dtype = as_var_type(np.result_type(*typed))
    if dtype == VarType.FP64 and kind in _IN_FLOAT64:
        return _IN_FLOAT64[kind](*values)
    if kind == "relu" and dtype not in FLOATS:
        return pointwise.maximum(values[0], 0)
    working = VarType.INT32 if dtype in NARROW else dtype
    if kind in _FLOAT32_ONLY:
        working = VarType.FP32

    def name_of(operand: Any, wanted: VarType = working) -> str:
        if isinstance(operand, Size):
            return g.cast(operand.name, wanted)
        if isinstance(operand, Traced):
            return operand.cast(wanted).tensor.name
        return g.constant(operand, wanted)

    if kind == "select":
        name = g("Where", name_of(operands[0], VarType.BOOL), *map(name_of, values))
    elif kind in ("both", "either"):
        name = g("And" if kind == "both" else "Or", *(name_of(x, VarType.BOOL) for x in values))
    elif kind == "not_equal":
        name = g("Not", g("Equal", *map(name_of, values)))
    elif kind == "mod":
        name = _modulo(g, name_of(values[0]), name_of(values[1]), working)
    else:
        require(kind in _KINDS, f"ONNX has no {kind}")
        name = g(_KINDS[kind], *map(name_of, (*values, *scalars)))
    if isinstance(primitive, Predicate):
        dtype = working = VarType.BOOL
    shape, lengths = _broadcast([x.tensor for x in operands if isinstance(x, Traced)])
    return Traced(g, Tensor(name, shape, working, lengths)).cast(dtype)


def _modulo(g: Graph, x: str, y: str, dtype: VarType) -> str:
    """With the sign of `y`, which ONNX offers for integers alone."""
    if dtype not in FLOATS:
        return g("Mod", x, y)
    rest = g("Mod", x, y, fmod=1)
    is_opposed = g("Less", g("Mul", rest, g("Sign", y)), g.constant(0, dtype))
    return g("Where", is_opposed, g("Add", rest, y), rest)


def _floor_divide(x: Traced, y: Traced) -> Traced:
    whole = (x - pointwise.modulo(x, y)) / y
    if x.dtype.kind != "f":
        return whole
    return pointwise.where(pointwise.equal(y, 0), x / y, pointwise.nearest_whole(whole))


def _scale(x: Traced, factor: float, offset: float) -> Traced:
    scaled = x if factor == 1 else pointwise.multiply(x, factor)
    return pointwise.add(scaled, offset) if offset else scaled


def _near_zero(x: Traced, square: float, cube: float, elsewhere: Traced) -> Traced:
    """A series that starts with x, where adding or taking 1 would round away its digits."""
    is_small = pointwise.greater(float(np.finfo(x.dtype).eps) ** 0.25, abs(x))
    return pointwise.where(is_small, x * (1 + x * (square + x * cube)), elsewhere)


_DERIVED: dict[str, Any] = {
    "copy": lambda x: x,
    "scale": _scale,
    "mul_add": lambda x, y, z: x * y + z,
    "floordiv": _floor_divide,
    "expm1": lambda x: _near_zero(x, 1 / 2, 1 / 6, pointwise.exp(x) - 1),
    "log1p": lambda x: _near_zero(x, -1 / 2, 1 / 3, pointwise.log(x + 1)),
}
# onnxruntime has no float64 for these, so they are made of others.
_IN_FLOAT64: dict[str, Any] = {
    "softplus": lambda x: pointwise.relu(x) + pointwise.log1p(pointwise.exp(-abs(x))),
    "asin": lambda x: pointwise.atan(x / pointwise.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: 2 * pointwise.atan(pointwise.sqrt((1 - x) / (1 + x))),
}


def is_formula(op: OpDef) -> bool:
    """Whether its row rule needs primitives alone, unless it has a converter of its own."""
    return op.rows is not None and op.rows.maps


def convert_formula(g: Graph, call: Call) -> Tensor:
    rule = OPERATORS[call.type].rows
    assert rule is not None
    names, attributes = parameters_of(rule.function)
    given = {parameter_name(slot): Traced(g, call(slot)) for slot in call.inputs}
    for name in given:
        require(name in names or len(names) == len(given) == 1, f"it has the input {name}")
    operands = [given.get(name) for name in names] if names[1:] else given.values()
    return rule.function(*operands, **{key: call.attrs[key] for key in attributes}).tensor
