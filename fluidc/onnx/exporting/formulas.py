"""ONNX forms of the primitives, and through them of every operator that is written in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType, as_var_type
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.algebra.primitives import AlongLines, Predicate, Primitive, Reduction
from fluidc.graph_compiler.ops.algebra.symbols import Symbol
from fluidc.graph_compiler.ops.registry import OpDef, parameter_name, parameters_of
from fluidc.onnx.exporting.along_axes import along_lines, reduced
from fluidc.onnx.exporting.functions import OF_ANY_NUMBERS, OF_FLOATS
from fluidc.onnx.exporting.graph import Graph, Integer
from fluidc.onnx.exporting.integers import OF_INTEGERS
from fluidc.onnx.exporting.tensors import Call, Tensor, require

# These primitives have ONNX's names.
_SAME = (
    *("add", "sub", "mul", "div", "pow", "max", "min", "abs", "sign", "floor", "ceil", "round"),
    *("sqrt", "exp", "log", "sin", "cos", "tanh", "clip", "greater", "equal"),
)
_KINDS = {name: name.title() for name in _SAME} | {"greater_equal": "GreaterOrEqual"}
# OpenVINO's give a number for a NaN.
_LOSE_NAN = ("max", "min", "clip", "exp")


class Size(int):
    """A size that only a run can tell. Like any unknown size it equals -1, but it has a name."""

    g: Graph
    name: str

    def __new__(cls, g: Graph, name: str) -> Size:
        size = super().__new__(cls, -1)
        size.g, size.name = g, name
        return size

    def _combined(self, kind: str, other: int) -> Size:
        return Size(self.g, self.g(kind, self.name, self.g.vector(_integer(other))))

    def __mul__(self, other: int) -> Size:
        return self if other == 1 else self._combined("Mul", other)

    __rmul__ = __mul__

    def __floordiv__(self, other: int) -> Size:
        return self if other == 1 else self._combined("Div", other)

    def _refuse(self, *_: Any) -> Any:
        raise UnsupportedError("it needs a size that the model leaves unknown")

    def __lt__(self, other: int) -> bool:
        # Checks of shapes ask this to find out that it is unknown.
        return other == 0 or self._refuse()

    __gt__ = __int__ = __float__ = __add__ = __radd__ = __sub__ = __mod__ = _refuse


def _integer(size: int) -> Integer:
    return size.name if isinstance(size, Size) else size


def _is_kept(new: int, old: int) -> bool:
    return new is old if old < 0 else new == old


def _resolved(target: Sequence[int], own: Sequence[int]) -> list[int]:
    """`target` with a size for its -1, which ONNX cannot infer once another size is 0."""
    sizes = list(target)
    open_axes = [axis for axis, size in enumerate(sizes) if size < 0 and not isinstance(size, Size)]
    if not open_axes:
        return sizes
    require(len(open_axes) == 1, "it needs sizes that the model leaves unknown")
    pairs = enumerate(zip(sizes, own, strict=False))
    kept = [axis for axis, (new, old) in pairs if _is_kept(new, old)]
    rest = math.prod(size for axis, size in enumerate(own) if axis not in kept)
    given = math.prod(size for axis, size in enumerate(sizes) if axis not in kept + open_axes)
    require(not isinstance(given, Size), "it needs sizes that the model leaves unknown")
    # The runtime counts all elements better itself.
    if kept or not isinstance(rest, Size):
        sizes[open_axes[0]] = rest // given
    return sizes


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
        g, x, own, shape = self.g, self.tensor, self.shape, list(shape)
        row, new_row = x.shape[1:], tuple(shape[1:])
        if shape[0] == -1 and -1 not in row + new_row and math.prod(row) == math.prod(new_row):
            shape[0] = own[0]
        if len(shape) == len(own) and all(map(_is_kept, shape, own)):
            return self
        shape = _resolved(shape, own)
        sizes = list(map(_integer, shape))
        if x.lengths:
            require(_is_kept(shape[0], own[0]), "it changes the rows of sequences")
            sizes[0] = g.sizes(x.name, 0, 2)
        return self._result(g.reshape(x.name, *sizes), shape)

    def transpose(self, order: Sequence[int]) -> Traced:
        x, moved = self.tensor, list(order)
        if x.lengths:
            moved = [0, 1, *map(x.axis, order[1:])]
        return self._result(self.g("Transpose", x.name, perm=moved), [x.shape[a] for a in order])

    def cast(self, dtype: Any) -> Traced:
        return Traced(self.g, self.g.converted(self.tensor, as_var_type(dtype)))

    def native(self, kind: str, *others: Traced, **attrs: Any) -> Traced:
        """One of ONNX's own element-wise operators."""
        tensors = [self.tensor, *(other.tensor for other in others)]
        shape, lengths = _broadcast(tensors)
        name = self.g(kind, *(x.name for x in tensors), **attrs)
        return Traced(self.g, Tensor(name, shape, self.tensor.dtype, lengths))

    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Any:
        g, x = self.g, self.tensor
        if isinstance(primitive, AlongLines):
            return self._result(along_lines(g, primitive.name, x, scalars), x.shape)
        if isinstance(primitive, Reduction):
            (axes,) = scalars
            shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
            return self._result(reduced(g, primitive.name, x, axes), shape)
        return _pointwise(g, primitive, operands, scalars)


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
    values = operands[1:] if kind == "select" else operands
    typed = [x.dtype for x in values if isinstance(x, Traced | np.generic)]
    dtype = as_var_type(np.result_type(*typed))
    if kind in OF_ANY_NUMBERS:
        return OF_ANY_NUMBERS[kind](*operands, *scalars)
    if kind in OF_FLOATS and dtype in FLOATS:
        return OF_FLOATS[kind](*operands)
    working: VarType = VarType.INT32 if dtype == VarType.BOOL else dtype
    if kind in ("both", "either"):
        working = VarType.BOOL

    def name_of(operand: Any, wanted: VarType = working) -> str:
        if isinstance(operand, Size):
            return g.cast(operand.name, wanted)
        if isinstance(operand, Traced):
            return g.converted(operand.tensor, wanted).name
        return g.constant(operand, wanted)

    names = [name_of(operand) for operand in (*values, *scalars)]
    if kind == "select":
        name = g("Where", name_of(operands[0], VarType.BOOL), *names)
    elif kind in ("both", "either"):
        name = g("And" if kind == "both" else "Or", *names)
    elif kind == "not_equal":
        name = g.differs(*names)
    elif kind in OF_INTEGERS and dtype not in FLOATS:
        name = OF_INTEGERS[kind](g, names[0], names[1], working)
    else:
        require(kind in _KINDS, f"ONNX has no {kind} of {NUMPY_DTYPES[dtype]}")
        name = g(_KINDS[kind], *names)
    if kind in _LOSE_NAN and dtype in FLOATS:
        for operand in (name_of(x) for x in values if isinstance(x, Traced)):
            name = g("Where", g("IsNaN", operand), operand, name)
    if isinstance(primitive, Predicate):
        dtype = working = VarType.BOOL
    shape, lengths = _broadcast([x.tensor for x in operands if isinstance(x, Traced)])
    return Traced(g, Tensor(name, shape, working, lengths)).cast(dtype)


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
